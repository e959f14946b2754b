"""What a Python object holds, one level deep. Nothing here iterates an iterator."""

import dataclasses
import math
import sys
from array import array
from collections import UserString
from collections.abc import Iterator, Mapping, MappingView, Sequence, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from itertools import islice
from types import ModuleType, SimpleNamespace
from typing import Any

from pydantic import BaseModel, RootModel

from agentaudit.shared.event.decoding import bytes_as_text

MAX_ITEMS = 2**20  # read from a collection that may be computed, and so endless
MAX_DIGITS = 4000  # JSON readers refuse an integer of more than 4,300
_MAX_DECIMAL_BITS = 400_000  # writing an integer in decimal takes quadratic time


def unwrap(value: Any) -> Any:
    """A simpler stand-in: a scalar, or a dict or list whose members are still to be cleaned.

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
    if (fields := declared_fields(value)) is not None:
        return fields
    if isinstance(value, Mapping):
        return mapping_items(value)
    if isinstance(value, Iterator):
        return f"[{type_name(value)}: not read]"
    if isinstance(value, Set) and not isinstance(value, MappingView):
        return _in_order(_items(value))
    if isinstance(value, Sequence | MappingView | array):
        return _items(value)
    if hasattr(type(value), "to_dict"):
        # In a pandas table, rows that share a label would overwrite each other.
        unique = getattr(getattr(value, "index", None), "is_unique", True)
        return (value if unique else value.reset_index()).to_dict()
    if hasattr(type(value), "tolist"):
        return _array(value)
    return _describe(value)


def declared_fields(value: Any) -> dict[str, Any] | None:
    """The fields of a pydantic model, dataclass, attrs class, named tuple or namespace."""
    kind = type(value)
    if isinstance(value, BaseModel):  # not model_dump(), which would drain a generator
        names = [name for name, field in kind.model_fields.items() if not field.exclude]
        held = vars(value)
        return {name: held[name] for name in names if name in held} | (value.model_extra or {})
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
    elif hasattr(kind, "__attrs_attrs__"):
        names = [field.name for field in kind.__attrs_attrs__]
    elif isinstance(value, tuple) and hasattr(kind, "_fields"):
        names = kind._fields
    elif isinstance(value, SimpleNamespace) or hasattr(kind, "__fields_set__"):  # pydantic 1
        return dict(vars(value))
    else:
        return None
    return {name: _attribute(value, name) for name in names}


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


def long_integer_as_text(number: int) -> str:
    return hex(number) if number.bit_length() > _MAX_DECIMAL_BITS else str(Decimal(number))


def _decimal(number: Decimal) -> int | float | str:
    """A JSON number where one has the same value, else every digit as text."""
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


def _in_order(items: list[Any]) -> list[Any]:
    """A set's order differs between processes, and a replay must give the same event."""
    if all(type(item) in (int, float) for item in items):
        return sorted(items)
    return sorted(items, key=lambda item: (type_name(item), item if type(item) is str else ""))


def _array(value: Any) -> Any:
    """numpy's arrays and scalars, and what copies their interface."""
    shape = tuple(getattr(value, "shape", ()))
    if math.prod(max(length, 1) for length in shape) > MAX_ITEMS:
        return f"[cut: {type_name(value)} of shape {shape}]"
    if getattr(getattr(value, "dtype", None), "kind", "") in ("M", "m") and hasattr(value, "flat"):
        return value.astype(str).tolist()  # else nanosecond times come out as bare integers
    plain = value.tolist()
    return str(value) if type(plain) is type(value) else plain


def _describe(value: Any) -> Any:
    """An object's own account of itself, which may hide what it should; else its attributes."""
    kind: Any = type(value)
    if kind.__str__ is not object.__str__ or kind.__repr__ is not object.__repr__:
        try:
            return str(value)
        except Exception:
            return public_attributes(value) or f"[{type_name(value)}: unreadable]"
    return public_attributes(value) or f"[{type_name(value)}]"
