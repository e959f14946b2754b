"""Any Python value as strict JSON, in bounded time, leaving the value itself untouched."""

import math
from typing import Any

from agentaudit.shared import jsontext
from agentaudit.shared.event.objects import MAX_DIGITS, long_integer_as_text, type_name, unwrap
from agentaudit.shared.event.text import clean_text, free_name
from agentaudit.shared.jsontext import Json

CYCLE = "[cycle]"

_TOO_LONG = 10**MAX_DIGITS
_SHORT_TEXT = 128
_MIN_ROOM = 16 * 1024 * 1024
_CONTAINER_COST, _OBJECT_COST, _ITEM_COST = 64, 8, 2
_MAX_LEVELS_COUNTED = 100_000
_MAX_UNWRAPS = 8
_PLAIN = (str, dict, list, tuple, int, float, bool)


def clean(value: Any, max_depth: int = 100) -> Json:
    """A copy of `value` that is strict JSON, nested at most `max_depth` levels. Never raises."""
    return Cleaner(max_depth).value(value)


class Cleaner:
    """Cleans the values of one event.

    Plain data met for the first time is always copied whole: it is in memory, so it is finite.
    What can outgrow memory (a value met again, or whatever an object yields) is paid for out of
    `room`, roughly in bytes, and left out once that is spent. Text is kept or left out whole,
    never shortened: it is not yet redacted, and half a secret would not be recognised.
    """

    def __init__(self, max_depth: int = 100, room: int = 0) -> None:
        self.too_deep = False
        self._max_depth = max_depth
        self._room = max(room, _MIN_ROOM)
        self._reserve = self._room // 4
        self._seen: dict[int, object] = {}  # holds each value, so that its id is not reused
        # What is being cleaned, and what led to a cycle: a tangle is written only once.
        self._open: dict[int, object] = {}
        self._cycles = 0
        self._objects_open = 0

    def value(self, value: Any) -> Json:
        if self._room < self._reserve:  # one field that blows up must not starve the next
            self._room, self._reserve = self._reserve, self._reserve // 2
        levels = self._max_depth
        while True:
            self._open.clear()
            self._objects_open = 0
            try:
                return self._clean(value, levels)
            except RecursionError:  # the caller's own stack is nearly full
                if levels <= 1:
                    raise
                levels = max(1, levels // 8)

    def text(self, value: Any) -> str:
        """Text as it is, None as nothing, and anything else as its JSON."""
        if type(value) is str:
            return clean_text(value)
        return "" if value is None else _as_text(self.value(value))

    def _clean(self, value: Any, levels: int) -> Json:
        kind = type(value)
        if kind is str:
            if len(value) > _SHORT_TEXT and not self._admit(value):
                return f"[cut: {len(value)} characters, repeated]"
            return clean_text(value)
        if kind is dict or kind is list or kind is tuple:
            return self._container(value, levels)
        if value is None or kind is bool:
            return value
        if kind is int:
            return value if value.bit_length() <= 64 else self._long_integer(value)
        if kind is float:
            return value if math.isfinite(value) else _not_finite(value)
        return self._object(value, levels)

    def _container(self, value: Any, levels: int) -> Json:
        identity = id(value)
        if identity in self._open:
            self._cycles += 1
            return CYCLE
        if value and not self._admit(value):
            return f"[cut: {len(value)} items, repeated]"
        if levels <= 0:
            self.too_deep = True
            return f"[cut: {self._count_levels(value)} more levels]"
        self._open[identity], cycles = value, self._cycles
        if type(value) is dict:
            cleaned: Json = self._dict(value, levels - 1)
        else:
            cleaned = [self._clean(item, levels - 1) for item in tuple(value)]
        if cycles == self._cycles:
            del self._open[identity]
        return cleaned

    def _dict(self, value: dict[Any, Any], levels: int) -> dict[str, Json]:
        cleaned: dict[str, Json] = {}
        renamed = []
        for key, item in value.copy().items():  # another thread may be changing it
            plain = (
                type(key) is str and key.isascii() and len(key) <= _SHORT_TEXT and "\0" not in key
            )
            name = key if plain else _as_text(self._clean(key, levels))
            if name is key:
                cleaned[key] = self._clean(item, levels)
            else:
                renamed.append((name, item))
        uses: dict[str, int] = {}
        for name, item in renamed:  # last, so that a key that was clean keeps its name
            uses[name] = use = uses.get(name, name in cleaned) + 1
            name = free_name(name if use == 1 else f"{name} ({use})", cleaned)
            cleaned[name] = self._clean(item, levels)
        return cleaned

    def _object(self, value: Any, levels: int) -> Json:
        identity = id(value)
        if identity in self._open:
            self._cycles += 1
            return CYCLE
        if not self._pay(_OBJECT_COST):
            return f"[cut: {type_name(value)}]"
        plain = self._unwrap(value)
        if type(plain) is str and self._met_before(value):
            self._room -= len(plain)
        self._open[identity], cycles = value, self._cycles
        self._objects_open += 1
        cleaned = self._clean(plain, levels)
        self._objects_open -= 1
        if cycles == self._cycles:
            del self._open[identity]
        return cleaned

    def _unwrap(self, value: Any) -> Any:
        plain = value
        try:
            for _ in range(_MAX_UNWRAPS):
                plain = unwrap(plain)
                if plain is None or any(type(plain) is kind for kind in _PLAIN):
                    return plain
        except Exception:
            pass  # the error's text may quote a secret in a form that no rule knows
        return f"[{type_name(value)}: unreadable]"

    def _long_integer(self, number: int) -> int | str:
        if self._met_before(number) and not self._pay(number.bit_length() // 3):
            return f"[cut: an integer of {number.bit_length()} bits, repeated]"
        return number if abs(number) < _TOO_LONG else long_integer_as_text(number)

    def _count_levels(self, value: Any) -> str:
        """How deep the plain data goes. Each container counts once, so that this ends."""
        levels, layer = 0, [value]
        while layer and levels < _MAX_LEVELS_COUNTED:
            levels += 1
            layer = [
                item
                for held in layer
                for item in tuple(held.values() if type(held) is dict else held)
                if (type(item) is dict or type(item) is list or type(item) is tuple)
                and not self._met_before(item)
            ]
        return f"over {levels}" if layer else str(levels)

    def _admit(self, value: Any) -> bool:
        """Whether there is room for this container or long text."""
        if self._met_before(value):
            # Working out a container's cost takes time, so that is paid for first.
            return (type(value) is str or self._pay(len(value))) and self._pay(_cost(value))
        if self._objects_open:  # it may have been made just now; but one may not spend all
            self._room -= min(_cost(value), _MIN_ROOM // 8)
        return True

    def _met_before(self, value: object) -> bool:
        if id(value) in self._seen:
            return True
        self._seen[id(value)] = value
        return False

    def _pay(self, cost: int) -> bool:
        if cost > self._room:
            return False
        self._room -= cost
        return True


def _cost(value: Any) -> int:
    """About the bytes that a value adds by itself. Long text and nested values pay their own."""
    if type(value) is str:
        return len(value)
    if type(value) is dict:
        value = (*value, *value.values())
    short = sum(len(item) for item in value if type(item) is str and len(item) <= _SHORT_TEXT)
    return _CONTAINER_COST + _ITEM_COST * len(value) + short


def _as_text(value: Json) -> str:
    return value if type(value) is str else jsontext.dump(value)


def _not_finite(number: float) -> str:
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"
