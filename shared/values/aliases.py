"""Finds a field under any of its names, and turns what it holds into text or a number."""

import json
import math
import re
from collections.abc import Set
from functools import cache, lru_cache

from agentaudit.shared.values import jsontext
from agentaudit.shared.values.jsontext import Json

OPENS_JSON = re.compile(r'\s*[\[{"]')
# Whole surrogate pairs and other escapes are matched too, so that they are stepped over.
_ESCAPE = re.compile(r"\\(?:ud[89ab]..\\ud[c-f]..|(u0000)|(ud[89a-f]..)|.)", re.IGNORECASE)
_EMPTY: tuple[Json, ...] = (None, "", [], {})
_TEXT_BLOCK_TYPES = ("text", "input_text", "output_text")
# Keys under which a format keeps its own records: ids, times, types, signatures and settings.
_BOOKKEEPING = re.compile(
    r"(?:^|[_.])(?:ids?|type|kind|index|status|state|timestamp|signature|stacktrace)$"
    r"|[a-z](?:Id|Type|Signature)$|^(?:provider|encrypted|langgraph_|checkpoint_|ls_|lc_|_)"
    r"|^(?:role|object|event|created_at|phase|logprobs|obfuscation|cache_control|caller|client)$"
)
_BASE64 = re.compile(r"(?:data:[^,]{0,100},)?[\w+/-]{200,}+={0,2}", re.ASCII)


class Aliases:
    """The names that one field goes by, best first. A dot steps into a nested object."""

    def __init__(self, names: str) -> None:
        paths = {name: name.split(".") for name in names.split()}
        self._paths = [(name, head, rest) for name, (head, *rest) in paths.items()]
        self._best = self._paths[0][0]  # tried first, since every event is read through these
        self.keys = frozenset(paths).union(path[0] for path in paths.values())
        self._paths_among = lru_cache(maxsize=64)(
            lambda keys: [path for path in self._paths if path[0] in keys or path[1] in keys]
        )

    def values(self, item: dict[str, Json]) -> list[Json]:
        found: list[Json] = []
        if not (keys := self.keys.intersection(item)):
            return found
        for name, head, rest in self._paths_among(keys):
            if name in item:  # OpenInference keeps the dots in its keys
                value = item[name]
            elif rest and head in item:
                value = item[head]
                for key in rest:
                    value = value.get(key) if isinstance(value, dict) else None
            else:
                continue
            if value is not None:
                found.append(value)
        return found

    def first(self, item: dict[str, Json]) -> Json:
        value = item.get(self._best)
        if value is not None or self.keys.isdisjoint(item):
            return value
        found = self.values(item)
        return found[0] if found else None

    def label(self, item: dict[str, Json]) -> str:
        if self.keys.isdisjoint(item):
            return ""
        value = item.get(self._best)
        if value and type(value) is str:
            return value
        for value in self.values(item):
            if type(value) in (str, int) and value != "":
                return str(value)
        return ""

    def number(self, item: dict[str, Json]) -> float | None:
        if self.keys.isdisjoint(item):
            return None
        number = as_number(item.get(self._best))
        if number is not None:
            return number
        for value in self.values(item):
            if (number := as_number(value)) is not None:
                return number
        return None


_aliases = cache(Aliases)


def label(item: Json, names: str) -> str:
    """Return the text under the first of these names, as `Aliases` reads them, or else nothing."""
    return _aliases(names).label(item) if isinstance(item, dict) else ""


def by_word(**groups: str) -> dict[str, str]:
    """Return the name of each word's group, given each group's words."""
    return {word: name for name, words in groups.items() for word in words.split()}


def without_empty(fields: dict[str, Json]) -> dict[str, Json]:
    return {name: value for name, value in fields.items() if value or value not in _EMPTY}


def is_empty(value: object) -> bool:
    """Return whether a value is None or is empty. No object's own code is run."""
    kind = type(value)
    return value is None or ((kind is str or kind is list or kind is dict) and not value)


def other_texts(fields: dict[str, Json], known: Set[str] = frozenset()) -> dict[str, Json]:
    """Return the members that hold text, and are neither `known` nor bookkeeping."""
    if fields.keys() <= known:
        return {}
    others = (name for name in fields if name not in known and not _BOOKKEEPING.search(name))
    return {name: value for name in others if (value := if_text(fields[name]))}


def if_text(value: Json) -> Json:
    """Return a value without its base64, or None if it holds no text but bookkeeping."""
    try:
        return _without_base64(value) if _has_text(value) else None
    except RecursionError:  # the limit on depth applies later
        return value


def _has_text(value: Json) -> bool:
    if isinstance(value, list):
        return any(map(_has_text, value))
    if isinstance(value, dict):
        return any(_has_text(value[name]) for name in value if not _BOOKKEEPING.search(name))
    return isinstance(value, str) and bool(value) and not _BASE64.fullmatch(value)


def _without_base64(value: Json) -> Json:
    if isinstance(value, list):
        return list(map(_without_base64, value))
    if isinstance(value, dict):
        return {name: _without_base64(member) for name, member in value.items()}
    if isinstance(value, str) and _BASE64.fullmatch(value):
        return f"[base64: {len(value)} characters]"
    return value


def as_list(value: Json) -> list[Json]:
    """Return a list as it is, null as no items, and any other value as one item."""
    if isinstance(value, list | tuple):
        return list(value)
    if value is None:
        return []
    return [value]


def as_number(value: Json) -> float | None:
    if type(value) not in (int, float, str):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def as_text(value: Json) -> str | None:
    """Return a string, or the text of content blocks. None if that would leave something out."""
    if isinstance(value, str):
        return value
    if not isinstance(value, list) or not value or not all(map(_is_text_block, value)):
        return None
    return "\n".join(block["text"] for block in value)


def _is_text_block(block: Json) -> bool:
    return (
        isinstance(block, dict)
        and isinstance(block.get("text"), str)
        and block.get("type", block.get("block_type")) in _TEXT_BLOCK_TYPES
    )


def decoded(value: Json) -> Json:
    """Return the JSON that a string holds, and anything else as it is. A bare number stays text."""
    for _ in range(2):  # senders often encode twice
        if not isinstance(value, str) or not OPENS_JSON.match(value):
            break
        try:
            value = _load(value)
        except (ValueError, RecursionError):
            break
    return value


def _load(text: str) -> Json:
    if "\\u0000" not in text:
        try:
            return jsontext.load(text)
        except (ValueError, TypeError):
            pass
    # Decoding must not bring back the NUL, half emoji or NaN that cleaning keeps out of a log.
    text = _ESCAPE.sub(lambda m: "\u2400" if m[1] else "\ufffd" if m[2] else m[0], text)
    return json.loads(text, parse_constant=str, strict=False)


def display(value: Json) -> str:
    """Return text as it is, nothing for null, and indented JSON for the rest."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    try:
        return jsontext.dump(value, indent=2)
    except ValueError:
        return "[too deeply nested to show]"
