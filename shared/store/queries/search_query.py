"""The words and phrases of a query, and where they stand in a text."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

from agentaudit.shared.store.search.words import LETTER, fold, words_of
from agentaudit.shared.values.text import clean_text

_is_letter = re.compile(LETTER).match
_QUOTED = re.compile(r'["“「]\s*+([^"“”「」]++)["”」]')
# These mean nothing once they are split into words: `issue_refund`, `21.7%` and `--force`.
_JOINED = re.compile(
    rf"(?<!{LETTER})(?:(?:{LETTER}++_++)+{LETTER}++|\d++(?:[.,]\d++)++%?|\d++%|--{LETTER}++)"
)
_GAP = r"(?:\*\*)?\s+(?:\*\*)?"  # a page does not show Markdown's marks
_IN_NUMBER = re.compile(r"(?<=\d[.,])\d|(?<=\d)[.,]\d").match  # a place inside 21.7
_MAX_WORDS = 8  # that the index is asked for
_MAX_COMPOSED = 4  # characters that folding may join into one


class Piece(NamedTuple):
    """What must stand in a text: the beginning of a word, or a whole phrase."""

    text: str
    is_phrase: bool = False

    def spans(self, folded: str) -> Iterator[tuple[int, int]]:
        words = self.text.split()
        if words[0] not in folded:
            return
        # Matches may overlap, and only the later one begin a word.
        pattern, start = re.compile(_GAP.join(map(re.escape, words))), -1
        while found := pattern.search(folded, start + 1):
            start, end = found.span()
            cuts = _cuts_word(folded, start)
            if self.is_phrase:
                cuts = cuts or _cuts_word(folded, end)
                cuts = cuts or bool(_IN_NUMBER(folded, start) or _IN_NUMBER(folded, end))
            if not cuts:
                yield start, end


class SearchQuery:
    """What a query asks for: its phrases and words or, if it has none, its punctuation as typed."""

    def __init__(self, q: str) -> None:
        self.text = clean_text(q).strip()
        words = words_of([self.text])
        self.words = sorted(words, key=len, reverse=True)[:_MAX_WORDS]
        rest = _QUOTED.sub(" ", folded := fold(self.text))
        pieces = [Piece(phrase, is_phrase=True) for phrase in _QUOTED.findall(folded)]
        pieces += map(Piece, _JOINED.findall(rest) if self.words else rest.split())
        self.is_plain = not pieces and len(words) <= _MAX_WORDS
        """Whether it has only those words, so that the index decides a match."""
        self.pieces = [*dict.fromkeys(pieces), *map(Piece, words_of([_JOINED.sub(" ", rest)]))]

    @cached_property
    def clues(self) -> list[str]:
        """What the JSON text of every match holds, as far as JSON leaves it unescaped."""
        return [one for piece in self.pieces for one in re.split(r'[\s"\\/·]', piece.text)]

    def missing(self, text: str, pieces: list[Piece] | None = None) -> list[Piece]:
        """Return those of the pieces that the text lacks."""
        folded = fold(text)
        asked = self.pieces if pieces is None else pieces
        return [piece for piece in asked if not any(piece.spans(folded))]


def match_spans(text: str, q: str) -> list[tuple[int, int]]:
    """Return where the query's words stand in the text: in order, and not overlapping."""
    folded = fold(text)
    found = sorted(span for piece in _pieces(q) for span in piece.spans(folded))
    spans: list[tuple[int, int]] = []
    for start, end in _unfolded(text, found):
        if spans and start <= spans[-1][1]:
            spans[-1] = (spans[-1][0], max(end, spans[-1][1]))
        else:
            spans.append((start, end))
    return spans


def first_match(text: str, pieces: list[Piece]) -> int | None:
    """Return where the first of the pieces to be found starts."""
    folded = fold(text)
    found = (span for piece in pieces for span in piece.spans(folded))
    return next((start for start, _ in _unfolded(text, found)), None)


@lru_cache(maxsize=8)
def _pieces(q: str) -> list[Piece]:
    return SearchQuery(q).pieces


def _cuts_word(folded: str, at: int) -> bool:
    return bool(at and _is_letter(folded, at - 1) and _is_letter(folded, at))


def _unfolded(text: str, spans: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Map ordered ranges of the folded text back to the text: `ß` folds to two letters."""
    if text.isascii():
        yield from spans
        return
    at = folded_at = 0
    for start, end in spans:
        at, length = _advance(text, at, start - folded_at)
        folded_at += length
        stop, length = _advance(text, at, end - folded_at)
        yield at, stop + (folded_at + length < end)


def _advance(text: str, start: int, room: int) -> tuple[int, int]:
    """Return where the longest text from `start` that folds into `room` ends, and its size."""

    def length(end: int) -> int:
        return len(fold(text[start:end]))

    if length(start + room) == room < length(start + room + 1):
        return start + room, room
    last = min(len(text), start + (room + 1) * _MAX_COMPOSED)
    end = bisect_right(range(last + 1), room, lo=start, key=length) - 1
    return end, length(end)
