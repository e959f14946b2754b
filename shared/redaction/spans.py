"""The stretches of a text that are to go, and how they are cut out."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from agentaudit.shared.redaction.markers import MARKER, marker

_JSON_NAME_END = re.compile(r'(\\*"): ?\Z')


class Span(NamedTuple):
    start: int
    end: int
    kind: str
    """The marker's kind. An empty kind leaves no marker."""


class Cover:
    """Answers whether a span lies inside one of some stretches."""

    def __init__(self, stretches: Iterable[tuple[int, int]]) -> None:
        self._starts = [-1]
        self._ends = [-1]
        for start, end in sorted(stretches):
            if start <= self._ends[-1]:
                self._ends[-1] = max(end, self._ends[-1])
            else:
                self._starts.append(start)
                self._ends.append(end)

    def __contains__(self, span: Span) -> bool:
        return span.end <= self._ends[bisect_right(self._starts, span.start) - 1]


def cut(text: str, spans: list[Span]) -> str:
    """Put markers in the spans' places. Returns `text` itself if they hold only markers."""
    if not spans:
        return text
    markers = [Span(*found.span(), found[1]) for found in MARKER.finditer(text)]
    done = Cover(span[:2] for span in markers)
    fresh = [span for span in spans if span not in done]
    if not fresh:
        return text
    pieces, position, standing = [], 0, set(markers)
    # Markers are merged too, so that a span never takes half of one.
    for span in _merged(fresh + markers):
        if span not in standing:
            pieces += [text[position : span.start], _replacement(text, span)]
            position = span.end
    return "".join([*pieces, text[position:]])


def _merged(spans: list[Span]) -> list[Span]:
    """Join spans that overlap. The longest gives the kind; of equals, the first found."""
    merged: list[Span] = []
    longest = 0
    for span in sorted(spans, key=lambda span: span.start):
        length = span.end - span.start
        if merged and span.start < merged[-1].end:
            start, end, kind = merged[-1]
            merged[-1] = Span(start, max(end, span.end), span.kind if length > longest else kind)
            longest = max(longest, length)
        else:
            merged.append(span)
            longest = length
    return merged


def _replacement(text: str, span: Span) -> str:
    if not span.kind:
        return ""
    # A marker in place of a JSON number is quoted, or the JSON would no longer parse.
    name = _JSON_NAME_END.search(text, max(0, span.start - 20), span.start)
    quote = name[1] if name and text[span.start : span.end].isdigit() else ""
    return quote + marker(span.kind) + quote
