"""The tests that a rule may put to what its pattern matched, by the name of its `check`."""

import base64
import re
from collections.abc import Callable

from agentaudit.shared.redaction import heuristics
from agentaudit.shared.redaction.names import Role
from agentaudit.shared.redaction.vocabulary import words


def _decoded(value: str) -> str:
    value = value[:4096].rstrip("=")
    try:
        return base64.urlsafe_b64decode(value[: len(value) - (len(value) % 4 == 1)] + "==").decode(
            "latin-1"
        )
    except ValueError:
        return ""


def _is_login(value: str) -> bool:
    """Base64 of `user:password`."""
    return bool(re.fullmatch(r"[!-9;-~]*:[ -~]*", _decoded(value)))


def _is_password(value: str) -> bool:
    """For a place where nothing but a password stands, so that even a plain word is one."""
    value = value[: heuristics.SAMPLE]
    return not heuristics.is_placeholder(value) and "[REDACTED" not in value


def _is_strong(value: str) -> bool:
    """For a value that is only near the word "password": it must look like nothing else."""
    value = value[: heuristics.SAMPLE]
    if not heuristics.is_secret(value, Role.PASSWORD, heuristics.Setting.PROSE):
        return False
    return bool(words("strong_password").fullmatch(value)) or _is_random_key(value)


def _is_foreign_token(value: str) -> bool:
    """A prefix, then a long random body that is no hash, UUID or ULID."""
    parts = words("token_prefix").match(value)
    if not parts or words("id_prefix").search(parts[0].lower()):
        return False
    body = value[parts.end() :]
    if not 28 <= len(body) <= 400 or body.count("-") + body.count("_") > 2 + len(body) // 12:
        return False
    flips = len(re.findall("[a-z][0-9]*[A-Z]", body[: heuristics.SAMPLE]))
    base36 = len(body) >= 32 and body.isalnum() and re.search("[g-zG-Z]", body) is not None
    return (flips >= 3 or base36) and _is_random_key(body)


def _is_labelled_token(value: str) -> bool:
    """A prefix that says "key", then a random body in any alphabet."""
    label = words("key_prefix").match(value)
    if not label or words("id_prefix").search(label[0].lower()):
        return False
    body = value[label.end() :]
    return bool(re.match("[A-Za-z0-9]{12}|.*[a-z][A-Z]", body)) and _is_random_key(body)


def _is_random_key(value: str) -> bool:
    return heuristics.is_key(value) and heuristics.is_random(value)


def _is_person(name: str) -> bool:
    return not words("nobody").fullmatch(name[: heuristics.SAMPLE])


def _passes_luhn(value: str) -> bool:
    digits = [int(digit) for digit in reversed(value) if digit.isdigit()]
    return (sum(digits[::2]) + sum(sum(divmod(2 * d, 10)) for d in digits[1::2])) % 10 == 0


def _is_resident_id(value: str) -> bool:
    """GB 11643, whose last character is the ISO 7064 MOD 11-2 check."""
    digits = [10 if char in "xX" else int(char) for char in value if char != " "]
    return sum(digit * 2**place for place, digit in enumerate(reversed(digits))) % 11 == 1


CHECKS: dict[str, Callable[[str], bool]] = {
    "any": lambda value: True,
    "key": heuristics.is_key,
    "random": _is_random_key,
    "unmasked": lambda value: "XXXXX" not in value,
    "both_cases": lambda value: heuristics.is_key(value) and value != value.lower(),
    "password": _is_password,
    "unlike_a_word": lambda value: heuristics.is_secret(
        value, Role.PASSWORD, heuristics.Setting.PROSE
    ),
    "unlike_prose": lambda value: (
        bool(words("password_mark").search(value)) or heuristics.is_random(value)
    ),
    "strong": _is_strong,
    "not_a_port": lambda value: not re.fullmatch(r"[\d.]{1,15}(?::\d{1,5}){1,2}|\d{1,5}", value),
    "not_an_option": lambda value: not re.match("[-/]|(?:LOGIN|PLAIN|TLS|SSL|XOAUTH2)$", value),
    "login": _is_login,
    "encoded_private_key": lambda value: "PRIVATE KEY" in _decoded(value[:80]),
    "foreign_token": _is_foreign_token,
    "labelled_token": _is_labelled_token,
    "person": _is_person,
    "email": lambda value: not words("not_an_address").search(value[-heuristics.SAMPLE :]),
    "phone": lambda value: 8 <= sum(map(str.isdigit, value)) <= 15,
    "luhn": _passes_luhn,
    "resident_id": _is_resident_id,
}
