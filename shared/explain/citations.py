"""Finds the agent's own citation marks, and the references that they mean."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_NUMBERS = r"\d{1,3}(?: ?[-–,，、] ?\d{1,3}){0,9}"
_NAME = (
    "(?:passage|document|doc|reference|ref|source|citation|chunk)s?|来源|文档|资料|段落|参考资料"
)
_LABEL = rf"(?i:(?:ID|{_NAME})[ :：_]{{0,2}}|\^)"
_WORDED = (
    rf"(?i:(?:{_NAME}) ?#?{_NUMBERS}(?:(?:,? and |, | & |[和、])(?:(?:{_NAME}) ?)?\d\d?){{0,9}})"
)
MARK = (
    rf"\[\[{_NUMBERS}\]\]|\[{_LABEL}?{_NUMBERS}\](?:\([^()\s]{{1,500}}\))?"
    rf"|【{_LABEL}?{_NUMBERS}】|##\d{{1,3}}\$\$|[(（]{_WORDED}[)）]"
)
# `items[1]` is code. Without brackets, only "passage 2" and "资料2" are sure to be citations.
_BARE_MARK = rf"(?=[Pp]assage|[Dd]ocument|资料|文档){_WORDED}"
_MARK = re.compile(rf"`[^`\n]{{1,200}}`|({MARK}|{_BARE_MARK}(?![\d%]|\.\d))")
_ANY_MARK = re.compile(f"{MARK}|{_BARE_MARK}")
_MAY_CITE = re.compile(r"[\[【(（#]|assage|ocument|资料|文档")
_RANGE = re.compile(r"(\d+)(?: ?[-–] ?(\d+))?")
_FROM_ZERO = re.compile(r"(?i:.ID)|##")  # RAGFlow's marks
_MAX_MARKS = 30  # of one sentence


class Mark(NamedTuple):
    start: int
    end: int
    number: int
    from_zero: bool

    def reference(self, references: int, from_zero: bool) -> int | None:
        """Return the index of the reference meant, if there is one."""
        index = self.number if from_zero or self.from_zero else self.number - 1
        return index if 0 <= index < references else None


def may_cite(answer: str) -> bool:
    """Return False if no sentence of an answer has a mark."""
    return bool(_MAY_CITE.search(answer) and _ANY_MARK.search(answer))


def find_marks(text: str) -> list[Mark]:
    """Return each mark, once for each reference that it names."""
    return list(_marks(text))[:_MAX_MARKS] if _MAY_CITE.search(text) else []


def _marks(text: str) -> Iterator[Mark]:
    for mark in _MARK.finditer(text):
        from_zero = bool(_FROM_ZERO.match(mark[0]))
        for first, last in _RANGE.findall((mark[1] or "").partition("](")[0]):
            low, high = int(first), int(last or first)
            for number in range(low, high + 1) if 0 <= high - low < 10 else (low, high):
                yield Mark(*mark.span(), number, from_zero)
