"""Ranges of a text, and where a text can be divided without splitting a word."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from typing import TypeAlias

Range: TypeAlias = tuple[int, int]

_MAX_LINE_LENGTH = 4096
_SEPARATOR = re.compile(r"[\s,，。]")


class RangeSet:
    """Tells whether a range lies inside one of some ranges."""

    def __init__(self, ranges: Iterable[Range]) -> None:
        joined = [(-1, -1)]
        for start, end in sorted(ranges):
            add_range(joined, start, end)
        self._starts, self._ends = zip(*joined, strict=True)

    def covers(self, start: int, end: int) -> bool:
        return bool(end <= self._ends[bisect_right(self._starts, start) - 1])


def break_after(text: str, at: int) -> int:
    """Return the start of the next line or, within a very long line, of the next word."""
    limit = at + _MAX_LINE_LENGTH
    newline = text.find("\n", at, limit)
    if newline >= 0:
        return newline + 1
    if limit >= len(text):
        return len(text)
    separator = _SEPARATOR.search(text, limit, limit + _MAX_LINE_LENGTH)
    return separator.end() if separator else limit


def _break_before(text: str, at: int) -> int:
    if at <= 0:
        return 0
    limit = max(0, at - _MAX_LINE_LENGTH)
    newline = text.rfind("\n", limit, at)
    if newline >= 0 or limit == 0:
        return newline + 1
    separator = _SEPARATOR.search(text, limit, at)
    return separator.end() if separator else limit


def surroundings(text: str, ranges: Iterable[Range], margin: int) -> list[Range]:
    """Widen ascending ranges by a margin and then to whole lines, and join those that meet."""
    widened: list[Range] = []
    for start, end in ranges:
        add_range(widened, start - margin, end + margin)
    lines: list[Range] = []
    for start, end in widened:
        if not lines or end >= lines[-1][1]:
            add_range(lines, _break_before(text, start), break_after(text, end))
    return lines


def add_range(ranges: list[Range], start: int, end: int, gap: int = 0) -> None:
    """Append a range, or join it to the last one if no more than `gap` lies between them."""
    if ranges and start - ranges[-1][1] <= gap:
        ranges[-1] = (ranges[-1][0], max(end, ranges[-1][1]))
    else:
        ranges.append((start, end))
