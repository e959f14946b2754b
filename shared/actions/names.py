"""Reads the names of tools and of fields, by the words in `names.toml`."""

import re
import tomllib
from functools import lru_cache
from importlib.resources import files

from agentaudit.shared.runs.calls import Effect
from agentaudit.shared.values.aliases import by_word

_DATA = tomllib.loads(files(__package__).joinpath("names.toml").read_text(encoding="utf-8"))
_KINDS = by_word(**_DATA["tools"])
FIELDS = {kind: frozenset(words.split()) for kind, words in _DATA["fields"].items()}

_MAX_LENGTH = 200
_KNOWN = sorted(set(_KINDS).union(*FIELDS.values()), key=len, reverse=True)
_CHINESE = "|".join(word for word in _KNOWN if not word.isascii())
_PART = re.compile(rf"{_CHINESE}|[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+|[^\W\d_]")
_WORD = re.compile("".join(rf"{word}\b|" for word in _KNOWN if "-" in word) + "[^-]+")
_WRITES = {"write", "write_or_thing", "write_or_subject"}
_SUBJECTS = {"subjects", "write_or_subject"}


@lru_cache(maxsize=4096)
def words_of(name: str) -> tuple[str, ...]:
    """Split a name in any casing: `checkInGuest` gives "check-in" and "guest"."""
    return tuple(_WORD.findall("-".join(_PART.findall(name[:_MAX_LENGTH])).lower()))


@lru_cache(maxsize=4096)
def guess_effect(name: str) -> Effect:
    """Return what a tool's name says that it does. What may write is never taken to read."""
    if name.startswith("mcp__"):  # mcp__server__tool
        name = name.split("__", 2)[-1]
    words = words_of(name)
    if not words or words == ("query",) or len(name) > _MAX_LENGTH:
        return "unknown"
    kinds = [_kind(word) for word in words]
    reader = _reading_word(kinds)
    if reader is None:
        is_run = "unknown" in kinds and "write" not in kinds  # "run_report"
        return "unknown" if is_run or _WRITES.isdisjoint(kinds) else "write"
    rest = kinds[reader + 1 :]
    if "joining" in rest:  # "find_and_replace"
        return "unknown" if _WRITES.isdisjoint(rest[rest.index("joining") :]) else "write"
    may_end_in_verb = kinds[reader] == "read_or_thing" and rest[-1:] == ["write_or_thing"]
    return "unknown" if "write" in rest or may_end_in_verb else "read"


def _kind(word: str) -> str:
    if word in _KINDS:
        return _KINDS[word]
    if word[:2] in ("re", "un") and _KINDS.get(word[2:]) in _WRITES:
        return "write"
    return "subjects" if re.search("[^s]s$", word) else "other"


def _reading_word(kinds: list[str]) -> int | None:
    """Return the place of the word that says "read", unless another verb may come before it."""
    for place, kind in enumerate(kinds):
        is_last = place == len(kinds) - 1
        if kind == "read" or (kind == "read_or_thing" and not is_last):
            return place
        if kind in ("read_or_thing", "views") and is_last:
            return place if place == 0 or kinds[place - 1] in _SUBJECTS else None
        if kind in ("write", "write_or_thing", "unknown", "joining"):
            break
    return None
