"""A cache that is limited by the length of its texts, since what is read of one grows with it."""

from collections import OrderedDict
from collections.abc import Callable
from threading import Lock
from typing import Generic, TypeVar

MAX_CHARACTERS = 100_000  # Chinese takes the most memory when read: about 15 MB for this

Result = TypeVar("Result")


class TextCache(Generic[Result]):
    """Wraps a function of texts, and keeps the results that were used last."""

    def __init__(self, function: Callable[..., Result]) -> None:
        self._function = function
        self._results: OrderedDict[tuple[str, ...], tuple[Result, int]] = OrderedDict()
        self._size = 0
        self._lock = Lock()

    def __call__(self, *texts: str) -> Result:
        with self._lock:
            if texts in self._results:
                self._results.move_to_end(texts)
                return self._results[texts][0]
        result = self._function(*texts)
        size = 20 + sum(map(len, texts))  # an empty text takes room too
        with self._lock:
            if size <= MAX_CHARACTERS // 2 and texts not in self._results:
                self._results[texts] = result, size
                self._size += size
            while self._size > MAX_CHARACTERS:
                _, (_, freed) = self._results.popitem(last=False)
                self._size -= freed
        return result
