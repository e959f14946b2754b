"""What a value looks like: random, a placeholder, code, a message. Only its start is read."""

import re
from enum import Enum

from agentaudit.shared.redaction.markers import MARKER
from agentaudit.shared.redaction.names import Role
from agentaudit.shared.redaction.vocabulary import words

SAMPLE = 256
_SEGMENT = re.compile("[A-Za-z0-9]+")
_WORD = re.compile("[A-Z]?[a-z]{2,}|[A-Z]{3,}(?![a-z])")
_PIECE = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
_UNSPEAKABLE = re.compile(r"[^aeiouy]{5}|[aeiou]{4}|^[^aeiouy]+$|q[^ul]|(.)\1\1")
_MASK = re.compile(r"[xX]{4,}|\*{3,}|\.{3,}|0{8,}|[•●…]+")
_UUID = re.compile("[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


class Setting(Enum):
    """How plainly a value is tied to its name."""

    LITERAL = "literal"  # a JSON field, or in quotes
    BARE = "bare"  # after = or :, where code has variables
    PROSE = "prose"  # in a sentence, where any word may follow


def is_secret(value: str, role: Role, setting: Setting) -> bool:
    value = value.strip()[:SAMPLE]
    if not value or MARKER.search(value):
        return False
    if role is Role.ALWAYS:
        return setting is not Setting.PROSE or _is_unlike_a_word(value)
    if is_placeholder(value) or words("reference").fullmatch(value):
        return False
    if setting is not Setting.LITERAL and is_code(value):
        return False
    if role is Role.PASSWORD:
        if setting is Setting.PROSE:
            return _is_unlike_a_word(value)
        return len(value) >= 3 and not is_message(value)
    if not value.isascii() or " " in value:
        return False
    if role is Role.FAINT and words("digest").fullmatch(value):
        return False
    if role in (Role.VAGUE, Role.FAINT):
        return len(value) >= 16 and is_random(value)
    if role is Role.CREDENTIAL and setting is not Setting.PROSE:
        return len(value) >= 6 and not is_message(value)
    return len(value) >= 8 and _is_unlike_a_word(value) and _is_opaque(value)


def is_placeholder(value: str) -> bool:
    if words("template").search(value) and not _is_bracketed_key(value):
        return True
    if _MASK.search(value) and _noise(_MASK.sub(" ", value)) < 14:
        return True
    return bool(words("stand_in").fullmatch(value)) and not is_random(value)


def _is_bracketed_key(value: str) -> bool:
    """People leave a template's brackets around the real thing, and ODBC quotes with braces."""
    inner = value.strip("<>[]{}()")
    return inner.isalnum() and (_noise(inner) >= 12 or bool(re.search(r"\d[A-Za-z].{8}", inner)))


def is_code(value: str) -> bool:
    code = words("code").match(value)
    return code is not None and (not re.fullmatch(r"\w*\d\w*.?", code[0]) or _noise(code[0]) < 7)


def is_message(value: str) -> bool:
    """A label or a sentence about a secret, such as a form shows."""
    return bool(words("message").search(value))


def is_random(value: str) -> bool:
    """Whether most of a value is neither words nor plain numbers."""
    value = value[:SAMPLE]
    return bool(_UUID.search(value)) or 2 * _noise(value) >= max(len(value), 12)


def is_key(value: str) -> bool:
    """For a text with a vendor's prefix: anything but a placeholder or a row of words."""
    value = value[:SAMPLE]
    noisy = _noise(_MASK.sub(" ", value)) >= (14 if _MASK.search(value) else 7)
    return noisy or bool(re.search(r"[1-9]\d{11}", value) or _UUID.search(value))


def _is_opaque(value: str) -> bool:
    """Not a name such as `billing-db-2` or `oauth2`, nor a count."""
    return is_key(value) or not words("slug").fullmatch(value)


def _is_unlike_a_word(value: str) -> bool:
    if len(value) < 4 or words("measure").fullmatch(value) or " " in value:
        return False
    if value.isdigit():
        return True
    return len(value) >= 6 and (bool(words("password_mark").search(value)) or is_random(value))


def _noise(value: str) -> int:
    """How many characters lie in runs that are not made of words."""
    return sum(len(run) for run in _SEGMENT.findall(value) if _is_noise(run))


def _is_noise(run: str) -> bool:
    if len(run) < 5 or run.isdigit():
        return False
    if len(run) >= 16 and len(run) < 4.5 * len(_PIECE.findall(run)):
        return True
    found = [w for w in _WORD.findall(run) if len(w) <= 24 and not _UNSPEAKABLE.search(w.lower())]
    letters = sum(map(len, found))
    # Chance makes short "words"; names are made of longer ones.
    return letters < 0.7 * len(run) or letters < 3.9 * len(found)
