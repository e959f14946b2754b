"""What a policy says."""

from fnmatch import fnmatchcase
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from agentaudit.shared.runs.calls import Effect


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)


class ToolPolicy(_Section):
    effect: Effect | None = None
    confirm: bool = False
    amount: str = ""
    """An expression for the sum of money that a call moves."""
    trusted: bool = False
    """Whether the free text of its results may name destinations."""


class PolicyRule(_Section):
    name: str
    title: str | dict[str, str] = ""
    tools: tuple[str, ...] = ()
    """With none, the rule is about the whole run."""
    scenarios: tuple[str, ...] = ()
    when: str


class Policy(_Section):
    tools: dict[str, ToolPolicy] = {}
    rules: tuple[PolicyRule, ...] = Field((), alias="rule")

    def tool(self, name: str) -> ToolPolicy:
        """Return what is said of a tool. Its whole name wins, and then the longest pattern."""
        fitting = (pattern for pattern in self.tools if fnmatchcase(name, pattern))
        said: dict[str, Any] = {}
        for pattern in sorted(fitting, key=lambda pattern: (pattern == name, len(pattern))):
            said |= self.tools[pattern].model_dump(exclude_unset=True)
        return ToolPolicy(**said)


NO_POLICY = Policy()
