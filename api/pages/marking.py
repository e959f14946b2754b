"""Stored text becomes HTML here: escaped, and cut wherever a mark begins or ends."""

import html
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from markupsafe import Markup

from agentaudit.shared.redaction import MARKER
from agentaudit.shared.store.queries import match_spans
from agentaudit.shared.values.attachments import STAND_IN

_Mark = TypeVar("_Mark")
_PLACEHOLDER = re.compile(f"{STAND_IN.pattern}|{MARKER.pattern}|(?P<override>[\u202d\u202e])")


def plain(text: str) -> Markup:
    """Escape text for an element's content. Quotes stay, so never use it in an attribute."""
    return Markup(_PLACEHOLDER.sub(_chip, html.escape(text, quote=False)))


def _chip(found: re.Match[str]) -> str:
    if found["size"]:
        return f'<span class="attachment">{found["kind"]} · {found["size"]} {found["unit"]}</span>'
    if found["override"]:  # it would show the characters after it in another order
        return f'<span class="attachment">U+{ord(found[0]):04X}</span>'
    return f'<span class="redacted">{found[0]}</span>'


class Marks(Generic[_Mark]):
    """Marked ranges of one text, which may overlap."""

    def __init__(self, ranges: Iterable[tuple[int, int, _Mark]]) -> None:
        ranges = list(ranges)
        self._cuts = sorted({0, *(place for start, end, _ in ranges for place in (start, end))})
        self._from_cut: list[list[_Mark]] = [[] for _ in self._cuts]
        for start, end, mark in ranges:
            for cut in range(bisect_left(self._cuts, start), bisect_left(self._cuts, end)):
                self._from_cut[cut].append(mark)

    def pieces(self, start: int, end: int) -> Iterator[tuple[int, int, list[_Mark]]]:
        """Yield the pieces from `start` to `end`, each with the marks that cover all of it."""
        cut = bisect_right(self._cuts, start)
        while start < end:
            stop = min(self._cuts[cut], end) if cut < len(self._cuts) else end
            yield start, stop, self._from_cut[cut - 1]
            start, cut = stop, cut + 1


def with_matches(text: str, search: str) -> Markup:
    """Return the text as HTML, with the words of a search marked."""
    ranges = match_spans(text, search) if search else []
    pieces = Marks((start, end, True) for start, end in ranges).pieces(0, len(text))
    return Markup().join(
        Markup("<mark>{}</mark>" if marks else "{}").format(plain(text[start:end]))
        for start, end, marks in pieces
    )


def split_at(text: str, ids: Iterable[str]) -> list[str]:
    """Return the text in pieces, of which every second is one of the ids, whole."""
    found = "|".join(re.escape(one) for one in sorted(ids, key=len, reverse=True) if one in text)
    return re.split(rf"(?<![\w./-])({found})(?![\w./…-])", text) if found else [text]
