"""The rules in force: the user's, from the file in `AUDIT_REDACT_RULES`, and the built-in ones."""

import re
import tomllib
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from agentaudit.shared.errors import SetupError
from agentaudit.shared.redaction.extractors import Rule
from agentaudit.shared.redaction.markers import KIND
from agentaudit.shared.redaction.names import NameClassifier, Sensitivity, snake_case
from agentaudit.shared.redaction.patterns import Pattern, PatternSet, expand, literal, rule_file

_Name = Annotated[str, Field(pattern=r"[^\W_]", max_length=100)]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class UserPattern(_Table):
    pattern: str = Field(min_length=1)

    @field_validator("pattern")
    @classmethod
    def _usable(cls, source: str) -> str:
        fault = Pattern(source).syntax_error()
        if fault:
            # RE2 quotes the pattern after the colon, and a pattern may spell out a secret.
            cause = fault.partition(":")[0]
            raise ValueError(f"{cause} (the syntax is RE2's: no look-around, no back-reference)")
        if re.search(r"\\[AzC]|\(\?[a-zA-Z]*-[a-zA-Z]*m", source.replace("\\\\", "")):
            raise ValueError(r"\A, \z, \C and (?-m) are not supported; ^ and $ match at each line")
        return source


class UserRule(UserPattern):
    kind: str = Field(pattern=f"^{KIND}$")
    catches: str | None = None
    leaves: str | None = None

    @model_validator(mode="after")
    def _meets_its_cases(self) -> Self:
        pattern = Pattern(self.pattern)
        if self.catches is not None and not any(pattern.matches(self.catches)):
            raise ValueError("the pattern does not match its `catches`")
        if self.leaves is not None and any(pattern.matches(self.leaves)):
            raise ValueError("the pattern matches its `leaves`")
        return self


class UserRules(_Table):
    secret_names: tuple[_Name, ...] = ()
    harmless_names: tuple[_Name, ...] = ()
    rule: tuple[UserRule, ...] = ()
    exception: tuple[UserPattern, ...] = ()


def load_user_rules(path: Path) -> UserRules:
    try:
        return _parsed(path.read_text("utf-8-sig"))
    except OSError as error:
        cause = error.strerror
    except UnicodeError:
        cause = "it is not UTF-8"
    except tomllib.TOMLDecodeError as error:
        cause = f"it is not TOML: {error}"
    except ValidationError as error:
        cause = "; ".join(
            " ".join(str(part + 1) if isinstance(part, int) else part for part in fault["loc"])
            + f": {fault['msg'].removeprefix('Value error, ')}"
            for fault in error.errors()
        )
    raise SetupError(f"AUDIT_REDACT_RULES names a file that cannot be used ({path}): {cause}")


@lru_cache(maxsize=16)
def _parsed(text: str) -> UserRules:
    return UserRules.model_validate(tomllib.loads(text))


_COUNT = re.compile(r"\{(\d+)(?:,\d*)?\}")


class RuleSet:
    def __init__(self, pii: bool, user: UserRules | None) -> None:
        user = user or UserRules.model_construct()
        secret_names = user.secret_names
        self.names = NameClassifier(secret_names, user.harmless_names)
        self.exceptions = [Pattern(entry.pattern) for entry in user.exception]
        stems = "|".join(literal(snake_case(name).rpartition("_")[2]) for name in secret_names)
        files = ["keys", "contexts", "environment"]
        if pii:
            files.append("personal")
        own = [Rule(r.kind, Pattern(r.pattern), r.pattern) for r in user.rule]
        self._rules = own + [
            built_in_rule(entry, {"stem": stems})
            for name in files
            for entry in rule_file(name)["rule"]
        ]
        sharing: dict[str, list[int]] = {}
        for index, rule in enumerate(self._rules):
            sharing.setdefault(rule.trigger, []).append(index)
        self._triggers = PatternSet(list(sharing))
        self._by_trigger = list(sharing.values())

    def triggered(self, data: bytes) -> list[Rule]:
        """Return the rules that could find something in a text, given as UTF-8."""
        hits = self._triggers.occurring(data)
        if not hits:
            return []
        rules = (self._rules[i] for i in sorted(i for hit in hits for i in self._by_trigger[hit]))
        return [rule for rule in rules if rule.pattern.occurs_in(data)]


@lru_cache(maxsize=16)
def load_rules(pii: bool, user: UserRules | None) -> RuleSet:
    return RuleSet(pii, user)


def built_in_rule(entry: Mapping[str, Any], extra: Mapping[str, str] | None = None) -> Rule:
    if "shape" in entry:
        shape = expand(entry["shape"])
        # Long counts would multiply the states of the one automaton that seeks every trigger.
        trigger = _COUNT.sub(lambda count: f"{{{min(int(count[1]), 6)},}}", shape)
        trigger = entry.get("trigger", trigger)
        pattern = Pattern(rf"(?:\b|_)(?P<secret>{shape})")
        return Rule(entry["kind"], pattern, trigger, check=entry.get("check", "key"))
    source = expand(entry.get("pattern", ""), extra)
    sensitivity = None
    if "sensitivity" in entry:
        sensitivity = Sensitivity(entry["sensitivity"])
    return Rule(
        kind=entry.get("kind", "secret"),
        pattern=Pattern(source),
        trigger=expand(entry.get("trigger", ""), extra) or source,
        read=entry.get("read", "match"),
        check=entry.get("check", "any"),
        one_line=entry.get("one_line", False),
        sensitivity=sensitivity,
    )
