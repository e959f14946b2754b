"""Turns any Python value into strict JSON, in bounded time, without changing or consuming it."""

import dataclasses
import json
import math
import sys
from array import array
from collections import UserString
from collections.abc import Iterator, Mapping, MappingView, Sequence, Set
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from itertools import islice
from types import ModuleType, SimpleNamespace
from typing import Any

from pydantic import BaseModel, RootModel

from agentaudit.shared.values import jsontext
from agentaudit.shared.values.jsontext import Json
from agentaudit.shared.values.text import bytes_as_text, clean_text, free_name

CYCLE = "[cycle]"
MAX_ITEMS = 2**20  # read from a collection that may be computed, and so endless
MAX_DIGITS = 4000  # JSON readers refuse an integer of more than 4,300
_MAX_DECIMAL_BITS = 400_000  # writing an integer in decimal takes quadratic time

_TOO_LONG = 10**MAX_DIGITS
_SHORT_TEXT = 128
_MIN_BUDGET = 16 * 1024 * 1024
_CONTAINER_COST, _OBJECT_COST, _ITEM_COST = 64, 8, 2
_MAX_LEVELS_COUNTED = 100_000
_MAX_UNWRAPS = 8
_PLAIN = (str, dict, list, tuple, int, float, bool)


def clean(value: Any, max_depth: int = 100) -> Json:
    """Return a copy of `value` as strict JSON, at most `max_depth` levels deep. Never raises."""
    return Serializer(max_depth).value(value)


class Serializer:
    """Serializes the values of one event.

    Plain data met for the first time is always copied whole: it is in memory, so it is finite.
    What can outgrow memory (a value met again, or whatever an object yields) is paid for out of
    `budget`, roughly in bytes, and left out once that is spent. Text is kept or left out whole,
    never shortened: it is not yet redacted, and half a secret would not be recognised.
    """

    def __init__(self, max_depth: int = 100, budget: int = 0) -> None:
        self.too_deep = False
        self._max_depth = max_depth
        self._budget = max(budget, _MIN_BUDGET)
        self._reserve = self._budget // 4
        self._seen: dict[int, object] = {}  # holds each value, so that its id is not reused
        # What is being cleaned, and what led to a cycle: a tangle is written only once.
        self._open: dict[int, object] = {}
        self._cycles = 0
        self._objects_open = 0

    def value(self, value: Any) -> Json:
        if self._budget < self._reserve:  # one field that blows up must not starve the next
            self._budget, self._reserve = self._reserve, self._reserve // 2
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
        """Return text as it is, None as nothing, and anything else as its JSON."""
        if type(value) is str:
            return clean_text(value)
        if value is None:
            return ""
        with suppress(Exception):
            if (
                is_orm_row(value)
                and not isinstance(value, BaseModel)
                and not dataclasses.is_dataclass(value)
            ):
                value = _describe(value)  # such as a user's name, given as `user_id`
        return _as_text(self.value(value))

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
            return value if math.isfinite(value) else json.dumps(value)  # such as "NaN"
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
            uses[name] = uses.get(name, name in cleaned) + 1
            if uses[name] > 1:
                name = f"{name} ({uses[name]})"
            name = free_name(name, cleaned)
            cleaned[name] = self._clean(item, levels)
        return cleaned

    def _object(self, value: Any, levels: int) -> Json:
        identity = id(value)
        if identity in self._open:
            self._cycles += 1
            return CYCLE
        if not self._spend(_OBJECT_COST):
            return f"[cut: {type_name(value)}]"
        plain = self._unwrap(value)
        if type(plain) is str and self._seen_before(value):
            self._budget -= len(plain)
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
        if self._seen_before(number) and not self._spend(number.bit_length() // 3):
            return f"[cut: an integer of {number.bit_length()} bits, repeated]"
        if abs(number) < _TOO_LONG:
            return number
        return hex(number) if number.bit_length() > _MAX_DECIMAL_BITS else str(Decimal(number))

    def _count_levels(self, value: Any) -> str:
        """Return how deep the plain data goes. Each container counts once, so that this ends."""
        levels, layer = 0, [value]
        while layer and levels < _MAX_LEVELS_COUNTED:
            levels += 1
            layer = [
                item
                for held in layer
                for item in tuple(held.values() if type(held) is dict else held)
                if (type(item) is dict or type(item) is list or type(item) is tuple)
                and not self._seen_before(item)
            ]
        return f"over {levels}" if layer else str(levels)

    def _admit(self, value: Any) -> bool:
        """Charge a container or a long text to the budget, and return whether it fits."""
        if self._seen_before(value):
            # Working out a container's cost takes time, so that is paid for first.
            return (type(value) is str or self._spend(len(value))) and self._spend(_cost(value))
        if self._objects_open:  # it may have been made just now; but one may not spend all
            self._budget -= min(_cost(value), _MIN_BUDGET // 8)
        return True

    def _seen_before(self, value: object) -> bool:
        if id(value) in self._seen:
            return True
        self._seen[id(value)] = value
        return False

    def _spend(self, cost: int) -> bool:
        if cost > self._budget:
            return False
        self._budget -= cost
        return True


def _cost(value: Any) -> int:
    """Estimate the bytes that a value adds, leaving out long text and nested values."""
    if type(value) is str:
        return len(value)
    if type(value) is dict:
        value = (*value, *value.values())
    short = sum(len(item) for item in value if type(item) is str and len(item) <= _SHORT_TEXT)
    return _CONTAINER_COST + _ITEM_COST * len(value) + short


def _as_text(value: Json) -> str:
    return value if type(value) is str else jsontext.dump(value)


def unwrap(value: Any) -> Any:
    """Return what an object holds, one level deep: a scalar, a dict or a list.

    This runs the object's own code, so it may raise anything.
    """
    if isinstance(value, Enum):
        return value.value if type(value.value) in (str, int, float) else value.name
    # A subclass's own methods may say anything, so the base type's are used.
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int.__index__(value)
    if isinstance(value, float):
        return float.__float__(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes_as_text(bytes(value))
    if isinstance(value, Decimal):
        return _decimal(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return f"{value.total_seconds()}s"
    if isinstance(value, Fraction):
        return value.numerator if value.denominator == 1 else str(value)
    if isinstance(value, BaseException):
        return _exception(value)
    if isinstance(value, RootModel):
        return value.root
    if isinstance(value, type | ModuleType | UserString):
        return str(value)
    fields = declared_fields(value)
    return _members(value) if fields is None else fields


def _members(value: Any) -> Any:
    """Return what a collection, a table or an array holds. Any other object is described."""
    if hasattr(type(value), "_fetch_all"):  # Django's QuerySet, which even `str()` would run
        rows = vars(value).get("_result_cache")
        return f"[{type_name(value)}: not read]" if rows is None else list(rows)
    if isinstance(value, Mapping):
        return mapping_items(value)
    if isinstance(value, Iterator):
        return f"[{type_name(value)}: not read]"
    if isinstance(value, Set) and not isinstance(value, MappingView):
        return _sorted(_items(value))
    if isinstance(value, Sequence | MappingView | array):
        return _items(value)
    if hasattr(type(value), "to_dict"):
        # In a pandas table, rows that share a label would overwrite each other.
        if not getattr(getattr(value, "index", None), "is_unique", True):
            value = value.reset_index()
        return value.to_dict()
    if hasattr(type(value), "tolist"):
        return _array(value)
    return _describe(value)


def declared_fields(value: Any) -> dict[str, Any] | None:
    """Return the fields of an ORM row, pydantic model, dataclass, named tuple or the like."""
    kind = type(value)
    if is_orm_row(value) and not isinstance(value, BaseModel):
        return _columns(value)
    if isinstance(value, BaseModel):  # not model_dump(), which would drain a generator
        names = [name for name, field in kind.model_fields.items() if not field.exclude]
        held = vars(value)
        return {name: held[name] for name in names if name in held} | (value.model_extra or {})
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
    elif hasattr(kind, "__attrs_attrs__"):
        names = [field.name for field in kind.__attrs_attrs__]
    elif isinstance(value, Sequence) and hasattr(kind, "_fields"):
        names = value._fields  # type: ignore[attr-defined]
    elif isinstance(value, SimpleNamespace) or hasattr(kind, "__fields_set__"):  # pydantic 1
        return dict(vars(value))
    else:
        return None
    return {name: _attribute(value, name) for name in names}


def is_orm_row(value: Any) -> bool:
    kind = type(value)
    return hasattr(kind, "__mapper__") or hasattr(getattr(kind, "_meta", None), "concrete_fields")


def _columns(row: Any) -> dict[str, Any]:
    """Return a Django or SQLAlchemy row's columns, as far as they are loaded. No query is run."""
    loaded = {name: value for name, value in vars(row).items() if not name.startswith("_")}
    mapper = getattr(type(row), "__mapper__", None)
    if mapper is None:
        names = [field.attname for field in type(row)._meta.concrete_fields]
    else:
        names = mapper.column_attrs.keys()
        # A commit unloads every column, but the row's key is still known.
        keys = (mapper.get_property_by_column(column).key for column in mapper.primary_key)
        identity = vars(row)["_sa_instance_state"].identity or ()
        loaded = dict(zip(keys, identity, strict=False)) | loaded
        for name in mapper.relationships.keys():  # noqa: SIM118
            loaded.pop(name, None)
    return dict.fromkeys(names, "[not loaded]") | loaded


def public_attributes(value: Any) -> dict[str, Any]:
    held = dict(getattr(value, "__dict__", {}))
    for kind in type(value).__mro__:
        slots = vars(kind).get("__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            held[name] = _attribute(value, name)
    return {name: member for name, member in held.items() if not name.startswith("_")}


def _attribute(value: Any, name: str) -> Any:
    try:
        return getattr(value, name, None)
    except Exception as error:
        return f"[unreadable: {type_name(error)}]"


def type_name(value: Any) -> str:
    return str(vars(type)["__name__"].__get__(type(value)))  # past any metaclass


def _decimal(number: Decimal) -> int | float | str:
    """Return a JSON number where one has the same value, else every digit as text."""
    if not number.is_finite() or abs(number.adjusted()) >= MAX_DIGITS:
        return str(number)
    if int(number.as_tuple().exponent) >= 0:
        return int(number)
    nearest = float(number)
    return nearest if Decimal(repr(nearest)) == number else str(number)


def _exception(error: BaseException) -> Any:
    name = type_name(error)
    plain = type(error).__str__ in (BaseException.__str__, KeyError.__str__)
    if plain and any(isinstance(argument, list | dict | tuple) for argument in error.args):
        # str() would write out a shared structure without bound.
        return {name: error.args[0] if len(error.args) == 1 else error.args}
    if isinstance(error, BaseExceptionGroup):
        return {f"{name}: {error.message}": error.exceptions}
    message = str(error)
    return f"{name}: {message}" if message else name


def mapping_items(mapping: Any) -> dict[Any, Any]:
    held = dict(islice(mapping.items(), MAX_ITEMS))
    if len(held) == MAX_ITEMS and len(mapping) > MAX_ITEMS:
        held["…"] = f"[cut: {len(mapping) - MAX_ITEMS} more keys]"
    return held


def _items(collection: Any) -> list[Any]:
    items = list(islice(collection, MAX_ITEMS + 1))
    if len(items) > MAX_ITEMS:
        try:
            items[MAX_ITEMS] = f"[cut: {len(collection) - MAX_ITEMS} more items]"
        except OverflowError:
            items[MAX_ITEMS] = f"[cut: over {sys.maxsize} more items]"
    return items


def _sorted(items: list[Any]) -> list[Any]:
    """Sort a set's items, so that a replay in another process gives the same event."""
    if all(type(item) in (int, float) for item in items):
        return sorted(items)
    return sorted(items, key=lambda item: (type_name(item), item if type(item) is str else ""))


def _array(value: Any) -> Any:
    """Return the numbers of a numpy array or scalar, or of anything with that interface."""
    shape = tuple(getattr(value, "shape", ()))
    if math.prod(max(length, 1) for length in shape) > MAX_ITEMS:
        return f"[cut: {type_name(value)} of shape {shape}]"
    if getattr(getattr(value, "dtype", None), "kind", "") in ("M", "m") and hasattr(value, "flat"):
        return value.astype(str).tolist()  # else nanosecond times come out as bare integers
    plain = value.tolist()
    return str(value) if type(plain) is type(value) else plain


def _describe(value: Any) -> Any:
    """Return an object's own `str()`, which may hide its secrets, or else its attributes."""
    kind: Any = type(value)
    if kind.__str__ is not object.__str__ or kind.__repr__ is not object.__repr__:
        try:
            return str(value)
        except Exception:
            return public_attributes(value) or f"[{type_name(value)}: unreadable]"
    return public_attributes(value) or f"[{type_name(value)}]"


def is_clean(value: Any, max_depth: int) -> bool:
    """Return whether serializing would only copy a value. It must be a tree, as a parser makes.

    That is so for nearly all parsed JSON, and this is far quicker than the copy.
    """
    texts: list[str] = []
    layer = [value]
    levels = max_depth
    while layer:
        below: list[Any] = []
        for item in layer:
            kind = type(item)
            if kind is str:
                texts.append(item)
            elif kind is dict and levels:
                texts += item
                below += item.values()
            elif kind is list and levels:
                below += item
            elif kind is int:
                if item.bit_length() > 64:
                    return False
            elif not (item is None or kind is bool or (kind is float and math.isfinite(item))):
                return False
        layer, levels = below, levels - 1
    try:
        if sum(map(len, texts)) > _MIN_BUDGET:  # one long text may stand in many places
            return False
        text = "".join(texts)
    except TypeError:  # a key that is not text
        return False
    return clean_text(text) is text
