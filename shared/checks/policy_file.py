"""Reads a policy file, and refuses a mistake with its line and cause."""

import re
import tomllib
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from agentaudit.shared.checks.checks import finding_names
from agentaudit.shared.errors import AuditError
from agentaudit.shared.policy.expressions import ExpressionError, expression
from agentaudit.shared.policy.model import Policy
from agentaudit.shared.redaction import redact
from agentaudit.shared.values.text import detect_encoding

MAX_BYTES = 100_000

_Place = Sequence[str | int]
_ANY_VALUE = re.compile(r"""[=:](?:(?:\\{1,4}[sSwd]|\.)[+*]?)+(?=["')|])""")  # password=\S+
_CAUSES = {
    "extra_forbidden": "unknown key",
    "missing": "this key is missing",
    "tuple_type": 'should be a list, such as ["a"]; rules are written under [[rule]]',
    "string_pattern_mismatch": "should be up to 64 letters, digits, `_`, `-` and `.`",
}


class PolicyError(AuditError):
    """A policy file has mistakes. The message has a line for each."""


def read_policy(path: str | Path) -> Policy:
    """Read and check a policy file. Raises PolicyError, or SetupError without the library."""
    return check_policy(read_policy_text(path), str(path))


def read_policy_text(path: str | Path) -> str:
    with Path(path).open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise PolicyError(f"{path} is too large for a policy, which has up to {MAX_BYTES:,} bytes.")
    with suppress(UnicodeError):
        if "\0" not in (text := data.decode(detect_encoding(data))):
            return re.sub("\r+\n?", "\n", text)
    raise PolicyError(f"{path} cannot be read as text. Save it as UTF-8.")


def check_policy(text: str, source: str, redacted: Callable[[str], str] = redact) -> Policy:
    """Return the policy in a text. Secrets are refused first, so that no message quotes one."""
    if not text.strip():  # as a failed `policy show > FILE` leaves it
        raise PolicyError(f"{source} is empty. To have no rules, write only a `# comment` in it.")
    lines = text.split("\n")
    scanned = _ANY_VALUE.sub("", text)
    pairs = enumerate(zip(scanned.split("\n"), redacted(scanned).split("\n"), strict=False), 1)
    if secret := next((number for number, (line, clean) in pairs if line != clean), None):
        raise PolicyError(
            f"{source}, line {secret}: this holds a secret, or other text that is redacted."
            " No log has it, and a policy is stored for good. Remove it."
        )
    try:
        policy = Policy.model_validate(tomllib.loads(text))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        found = re.fullmatch(r"(.*) \(at line (\d+), column \d+\)", str(error))
        cause, line = found.groups() if found else (error, len(text.rstrip().split("\n")))
        raise PolicyError(f"{source}, line {line}: this is not TOML: {cause}") from None
    except ValidationError as error:
        mistakes = list(_wrong_keys(error))
    else:
        policy.require_library()
        mistakes = list(_wrong_meanings(policy))
    messages = []
    for place, cause, inner_line in mistakes[:10]:
        line = _line_of(lines, place)
        if inner_line:  # TOML drops a line break after opening quotes
            line += inner_line - 1 + bool(re.search(r"""=\s*("{3}|'{3})$""", lines[line - 1]))
        messages.append(f"{source}, line {line}: {place[-1]}: {cause}")
    if messages:
        raise PolicyError("\n".join(messages))
    return policy


def _wrong_keys(error: ValidationError) -> Iterator[tuple[_Place, str, int]]:
    causes: dict[_Place, str] = {}
    for fault in error.errors():
        place = fault["loc"][:3]
        cause = _CAUSES.get(fault["type"], fault["msg"].removeprefix("Input "))
        if place[2:] == ("title",):
            cause = 'should be text, or { en = "…", zh = "…" }'
        causes[place] = cause
    return ((place, cause, 0) for place, cause in causes.items())


def _wrong_meanings(policy: Policy) -> Iterator[tuple[_Place, str, int]]:
    for pattern, tool in policy.tools.items():
        try:
            if re.search(r"\bconfirmed\b", tool.amount):  # consent is judged by the amount
                raise ExpressionError("an amount cannot depend on `confirmed`")
            if tool.amount:
                expression(tool.amount).check(("INT", "DOUBLE"))
        except ExpressionError as error:
            yield ("tools", pattern, "amount"), str(error), error.line
    taken = dict.fromkeys(finding_names(), "one of our own findings")
    for number, rule in enumerate(policy.rules):
        if rule.name in taken:
            yield ("rule", number, "name"), f"`{rule.name}` is the name of {taken[rule.name]}", 0
        taken[rule.name] = "another rule"
        try:
            expression(rule.when).check(("BOOL",), has_call=bool(rule.tools))
        except ExpressionError as error:
            yield ("rule", number, "when"), str(error), error.line


def _line_of(lines: list[str], place: _Place) -> int:
    """Return the line that sets a key, or else its table. The parser keeps no positions."""

    def depth_reached(count: int) -> int:
        """Return how much of the place the statements have that begin in the first lines."""
        for end in range(count, len(lines) + 1):
            with suppress(tomllib.TOMLDecodeError):
                value: Any = tomllib.loads("\n".join(lines[:end]))
                break
        for depth, key in enumerate(place):
            try:
                value = value[key]
            except (LookupError, TypeError):
                return depth
        return len(place)

    return bisect_left(range(len(lines) + 1), depth_reached(len(lines)), key=depth_reached)
