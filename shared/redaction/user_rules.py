"""The user's own rules and exceptions: the TOML file that `AUDIT_REDACT_RULES` names."""

import re
import tomllib
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from agentaudit.shared.errors import SetupError
from agentaudit.shared.redaction.markers import KIND
from agentaudit.shared.redaction.patterns import Pattern

_Name = Annotated[str, Field(pattern=r"[^\W_]", max_length=100)]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class UserPattern(_Table):
    pattern: str = Field(min_length=1)

    @field_validator("pattern")
    @classmethod
    def _usable(cls, source: str) -> str:
        if fault := Pattern(source).fault():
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
