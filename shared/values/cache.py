"""Caches that are limited by the size of what they hold, and that threads may share."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from threading import Lock
from typing import TYPE_CHECKING, Generic, TypeVar

MAX_CHARACTERS = 100_000  # Chinese takes the most memory when read: about 15 MB for this

Value = TypeVar("Value")


if TYPE_CHECKING:
    from functools import cached_property

    lazy = cached_property
else:

    class lazy:
        """A `cached_property` with no lock. In Python 3.11, all instances wait for the same one."""

        def __init__(self, function):
            self._function = function

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            value = vars(instance)[self._function.__name__] = self._function(instance)
            return value


class SizedCache(Generic[Value]):
    """Keeps the values that were used last. The very last stays, whatever its size."""

    def __init__(self, max_size: int) -> None:
        self._values: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()
        self._room = max_size
        self._lock = Lock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            if key not in self._values:
                return None
            self._values.move_to_end(key)
            return self._values[key][0]

    def put(self, key: Hashable, value: Value, size: int) -> None:
        with self._lock:
            _, freed = self._values.pop(key, (None, 0))
            self._values[key] = value, size
            self._room += freed - size
            while self._room < 0 and len(self._values) > 1:
                _, (_, freed) = self._values.popitem(last=False)
                self._room += freed


class TextCache(Generic[Value]):
    """Wraps a function of texts. What is read of a text grows with its length."""

    def __init__(self, function: Callable[..., Value]) -> None:
        self._function = function
        self._results = SizedCache[Value](MAX_CHARACTERS)

    def __call__(self, *texts: str) -> Value:
        result = self._results.get(texts)
        if result is None:
            result = self._function(*texts)
            size = 20 + sum(map(len, texts))  # an empty text takes room too
            if size <= MAX_CHARACTERS // 2:
                self._results.put(texts, result, size)
        return result
