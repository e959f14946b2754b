"""The agent's own citation marks, and the references that they mean."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_NUMBERS = r"\d{1,3}(?: ?[-–,，、] ?\d{1,3}){0,9}"
_LABEL = r"(?i:(?:ID|doc|document|ref|source|citation|chunk|来源|文档|资料)[ :：_]{0,2}|\^)"
MARK = (
    rf"\[\[{_NUMBERS}\]\]|\[{_LABEL}?{_NUMBERS}\](?:\([^()\s]{{1,500}}\))?"
    rf"|【{_LABEL}?{_NUMBERS}】|##\d{{1,3}}\$\$"
)
_MARK = re.compile(rf"`[^`\n]{{1,200}}`|({MARK})")  # `items[1]` is code
_RANGE = re.compile(r"(\d+)(?: ?[-–] ?(\d+))?")
_FROM_ZERO = re.compile(r"(?i:.ID)|##")  # RAGFlow's marks


@dataclass(frozen=True)
class Mark:
    start: int
    end: int
    index: int | None


def counts_from_zero(answer: str) -> bool:
    return any(number == 0 for _, _, number in _numbers(answer))


def find_marks(text: str, references: int, from_zero: bool) -> Iterator[Mark]:
    """Each mark, once for each reference that it names."""
    for start, end, number in _numbers(text):
        index = number if from_zero or _FROM_ZERO.match(text, start) else number - 1
        yield Mark(start, end, index if 0 <= index < references else None)


def _numbers(text: str) -> Iterator[tuple[int, int, int]]:
    for mark in _MARK.finditer(text):
        for first, last in _RANGE.findall((mark[1] or "").partition("(")[0]):
            low, high = int(first), int(last or first)
            for number in range(low, high + 1) if 0 <= high - low < 10 else (low, high):
                yield mark.start(), mark.end(), number
