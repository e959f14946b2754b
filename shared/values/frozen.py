"""A frozen dataclass for the objects that each run is read into, of which there are many."""

from dataclasses import dataclass, field
from typing import TypeVar

from typing_extensions import dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(kind: type[T]) -> type[T]:
    """Only the type check keeps it frozen, since `frozen=True` triples the cost of making one."""
    return dataclass(unsafe_hash=True)(kind)
