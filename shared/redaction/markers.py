"""What stands where a secret stood: a marker in a text, a pseudonym for an id."""

import hashlib
import re
from collections import Counter

KIND = "[a-z][a-z0-9_]{0,39}"
_PSEUDONYM_PREFIX = "redacted-id-"
_PSEUDONYM = re.compile(f"{_PSEUDONYM_PREFIX}[0-9a-f]{{40}}")

MARKER = re.compile(
    rf"(?:\[REDACTED:(?={KIND}\])|redacted-(?=id-[0-9a-f]{{40}}))({KIND})(?:\]|-[0-9a-f]{{40}})"
)
"""A marker or a pseudonym. Group 1 is the kind; a pseudonym's is `id`."""


def marker(kind: str) -> str:
    return f"[REDACTED:{kind}]"


def pseudonym(text: str) -> str:
    """A stand-in for an id: the same on every machine, and its own pseudonym."""
    if is_pseudonym(text):
        return text
    digest = hashlib.sha256(b"agentaudit id\0" + text.encode("utf-8", "surrogatepass"))
    return _PSEUDONYM_PREFIX + digest.hexdigest()[:40]


def is_pseudonym(text: str) -> bool:
    return _PSEUDONYM.fullmatch(text) is not None


def count_markers(text: str) -> dict[str, int]:
    """How many markers of each kind a text holds."""
    if "[REDACTED:" not in text and _PSEUDONYM_PREFIX not in text:
        return {}
    return dict(Counter(MARKER.findall(text)))
