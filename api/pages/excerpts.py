"""A source's text with its passages marked. What is far from them is folded, or cut if huge."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from markupsafe import Markup

from agentaudit.api.pages.marking import Marks, plain

CONTEXT = 160  # characters that stay in sight on each side of a passage
OPENING = 260  # and at the start of a text with no passage
MIN_FOLD_LENGTH = 300
BRIEF = 64  # a value this short is marked as a whole row
DEEPEST = 6

_ROW = re.compile(r'( *)(?:"([^"\\]*+(?:\\.[^"\\]*+)*+)": )?(.*?),?$', re.MULTILINE)
_OUTER_BRACKETS = re.compile(r"(?: *[\[{]\n)+")
_ESCAPE = re.compile(r'\\(["\\nrt])')
_ESCAPED = {"n": "\n", "r": "", "t": "\t"}
_PAUSE = re.compile(r"\n|[。！？；]|[.!?] ")


@dataclass(eq=False)
class Highlight:
    """Where a sentence's wording was found. `anchor` becomes the id of its first mark."""

    start: int
    end: int
    sentence: int
    supports: bool
    anchor: str


class Room(NamedTuple):
    """In characters. A longer fold is cut, and the opening is in sight wherever passages lie."""

    longest_fold: int
    opening: int = 0


class Block(NamedTuple):
    kind: Literal["shown", "folded", "cut"]
    length: int
    html: Markup


class Excerpt:
    """With `fields`, the text is indented JSON, and is drawn as rows of names and values."""

    def __init__(
        self, text: str, passages: list[Highlight], name: str, fields: bool, room: Room
    ) -> None:
        self.fields = fields
        self._text = text
        self._name = name
        self._marks = Marks((passage.start, passage.end, passage) for passage in passages)
        self._placed: set[Highlight] = set()
        self._room = room
        self.blocks = list(self._blocks(passages))

    def _blocks(self, passages: list[Highlight]) -> Iterator[Block]:
        done = 0
        for start, end in self._windows(passages):
            yield from self._fold(done, start)
            yield Block("shown", end - start, self._html(start, end))
            done = end
        yield from self._fold(done, len(self._text))

    def _windows(self, passages: list[Highlight]) -> list[list[int]]:
        context = CONTEXT // 2 if self.fields else CONTEXT
        wanted = sorted((p.start - context, p.end + context) for p in passages)
        if self._room.opening or not passages:
            wanted.insert(0, (0, self._room.opening or OPENING))
        windows: list[list[int]] = []
        for start, end in wanted:
            start = 0 if start < MIN_FOLD_LENGTH else self._pause_before(start)
            end = (
                len(self._text)
                if len(self._text) - end < MIN_FOLD_LENGTH
                else self._pause_after(end)
            )
            if windows and start - windows[-1][1] < MIN_FOLD_LENGTH:
                windows[-1][1] = max(windows[-1][1], end)
            else:
                windows.append([start, end])
        return windows

    def _pause_before(self, place: int) -> int:
        return max(self._pauses(place - MIN_FOLD_LENGTH, place), default=place)

    def _pause_after(self, place: int) -> int:
        return min(self._pauses(place, place + MIN_FOLD_LENGTH), default=place)

    def _pauses(self, start: int, end: int) -> list[int]:
        ends = [pause.end() for pause in _PAUSE.finditer(self._text, start, end)]
        return [end for end in ends if not self.fields or self._text[end - 1] == "\n"]

    def _fold(self, start: int, end: int) -> Iterator[Block]:
        if end - start > self._room.longest_fold:
            yield Block("cut", end - start, Markup())
        elif end > start:
            yield Block("folded", end - start, self._html(start, end))

    def _html(self, start: int, end: int) -> Markup:
        return Markup().join(self._rows(start, end)) if self.fields else self._marked(start, end)

    def _rows(self, start: int, end: int) -> Iterator[Markup]:
        brackets = _OUTER_BRACKETS.match(self._text)
        outermost = brackets[0].count("\n") if brackets else 0
        opens_item = False
        for row in _ROW.finditer(self._text, start, end):
            indent, key, value = row.groups()
            if key is None and value in ("", "{", "[", "}", "]"):
                opens_item = opens_item or value in ("{", "[")
                continue
            depth = min(max(len(indent) // 2 - outermost, 0), DEEPEST)
            classes = f"depth-{depth}" + " item" * opens_item + " brief" * (len(value) <= BRIEF)
            cells = Markup().join(self._cells(row))
            yield Markup('<div class="row {}">{}</div>').format(classes, cells)
            opens_item = False

    def _cells(self, row: re.Match[str]) -> Iterator[Markup]:
        _, key, value = row.groups()
        if key is not None:
            yield Markup('<span class="key">{}</span> ').format(self._shown(key))
        if value not in ("{", "["):
            quoted = len(value) > 2 and value[0] == value[-1] == '"'
            html = self._marked(row.start(3) + quoted, row.end(3) - quoted)
            yield Markup("<span>{}</span>").format(html)

    def _marked(self, start: int, end: int) -> Markup:
        return Markup().join(self._piece(*piece) for piece in self._marks.pieces(start, end))

    def _piece(self, start: int, end: int, passages: list[Highlight]) -> Markup:
        html = self._shown(self._text[start:end])
        if not passages:
            return html
        anchor = f"{self._name}-{start}"
        for passage in set(passages) - self._placed:
            passage.anchor = anchor
        self._placed.update(passages)
        return Markup('<mark id="{}" class="passage{}" data-sentences="{}">{}</mark>').format(
            anchor,
            "" if any(passage.supports for passage in passages) else " near",
            " ".join(dict.fromkeys(str(passage.sentence) for passage in passages)),
            html,
        )

    def _shown(self, text: str) -> Markup:
        if self.fields:
            text = _ESCAPE.sub(lambda escape: _ESCAPED.get(escape[1], escape[1]), text)
        return plain(text)
