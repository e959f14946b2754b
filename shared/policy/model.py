"""What a policy says."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from hashlib import sha256
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from agentaudit.shared.policy.expressions import TOOL_KEYS, environment
from agentaudit.shared.runs.calls import Effect
from agentaudit.shared.runs.run import Run

MAX_RULES = 200
RULE_NAME = r"^\w[\w.-]{0,63}$"


class _PolicyTable(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)


class ToolPolicy(_PolicyTable):
    effect: Effect | None = None
    confirm: bool = False
    amount: str = ""
    """An expression for the sum of money that a call moves."""
    trusted: bool = False
    """Whether the free text of its results may name destinations."""


_NOTHING_SAID = ToolPolicy()


class PolicyRule(_PolicyTable):
    name: Annotated[str, Field(pattern=RULE_NAME)]
    title: str | dict[Literal["en", "zh"], str] = ""
    tools: tuple[str, ...] = ()
    """Names or patterns. With none, the rule is about the whole run."""
    scenarios: tuple[str, ...] = ()
    when: str

    def __hash__(self) -> int:
        return hash(self.name)

    def title_in(self, language: str) -> str:
        titles: dict[Any, str] = self.title if isinstance(self.title, dict) else {"": self.title}
        return titles.get(language) or next(filter(None, titles.values()), self.name)

    def places(self, run: Run, counted: Collection[int]) -> list[int | None]:
        """Return the positions of the calls that it is about. None stands for the whole run."""
        if self.scenarios and not fits(run.scenario_id, self.scenarios):
            return []
        if not self.tools:
            return [None]
        return [at for at in sorted(counted) if fits(run.calls[at].name, self.tools)]


class Policy(_PolicyTable):
    tools: dict[str, ToolPolicy] = {}
    rules: tuple[PolicyRule, ...] = Field((), alias="rule", max_length=MAX_RULES)

    def require_library(self) -> None:
        """Raise SetupError if it says anything, and this process could not run it."""
        if self.tools or self.rules:
            environment()

    def rule_named(self, name: str) -> PolicyRule | None:
        return next((rule for rule in self.rules if rule.name == name), None)

    def digest(self, *keys: str) -> str:
        """Return a word that changes with what the table of tools says under these keys, if any."""
        said = [
            (pattern, key, getattr(tool, key))
            for pattern, tool in self.tools.items()
            for key in keys
            if key in tool.model_fields_set
        ]
        return digest_of(said) if said else ""

    @cached_property
    def calls_digest(self) -> str:
        """The digest of all that bears on a call's fields in an expression."""
        return self.digest(*(key for _, key in TOOL_KEYS))

    def tool(self, name: str) -> ToolPolicy:
        """Return what is said of a tool. Its whole name wins, and then the longest pattern."""
        patterns = _fitting(name, tuple(self.tools))
        if len(patterns) < 2:
            return self.tools[patterns[0]] if patterns else _NOTHING_SAID
        said: dict[str, Any] = {}
        for pattern in patterns:
            said |= self.tools[pattern].model_dump(exclude_unset=True)
        return ToolPolicy(**said)


NO_POLICY = Policy()


def fits(name: str, patterns: Iterable[str]) -> bool:
    return bool(_fitting(name, tuple(patterns)))


@lru_cache(maxsize=4096)
def _fitting(name: str, patterns: tuple[str, ...]) -> list[str]:
    """Return the patterns that a name fits, the one that wins last."""
    found = (pattern for pattern in patterns if name == pattern or fnmatchcase(name, pattern))
    return sorted(found, key=lambda pattern: (pattern == name, len(pattern)))


def digest_of(value: object) -> str:
    return sha256(repr(value).encode()).hexdigest()[:12]
