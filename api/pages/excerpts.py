"""A source's text with its passages marked. What is far from them is folded, or cut if huge."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from flask import get_template_attribute
from markupsafe import Markup

from agentaudit.api.pages.marking import Marks, plain

CONTEXT = 160  # characters that stay in sight on each side of a passage
OPENING = 260  # and at the start of a text with no passage
MIN_FOLD_LENGTH = 300
MAX_BRIEF_LENGTH = 64  # a value this short is marked as a whole row
MAX_DEPTH = 6
_MAX_RECORD = 5000  # characters in which its name is looked for

_ROW = re.compile(r'( *)(?:"([^"\\]*+(?:\\.[^"\\]*+)*+)": )?(.*?),?$', re.MULTILINE)
_OUTER_BRACKETS = re.compile(r"[\[{]\n(?:  \{\n)?")
_LIST_START = re.compile(r"^( *)(.*)\[$", re.MULTILINE)
_NAMING_FIELD = re.compile(r"(?i)(?:\b|_)(?:id|number|name|title|code|sku)$|[号名称]$")
_ESCAPE = re.compile(r'\\(["\\nrt])')
_ESCAPED = {"n": "\n", "r": "", "t": "\t"}
_BREAK = re.compile(r"\n|[。！？；]|[.!?] ")


@dataclass(eq=False)
class Highlight:
    """A passage to mark. `anchor` becomes the id of its first mark.

    `key` names what points to it: a sentence, or an argument of which it is the origin.
    """

    start: int
    end: int
    key: str
    role: Literal["supports", "near", "origin"]
    anchor: str


class Limits(NamedTuple):
    """How much of a text shows. A longer fold is cut; the opening always shows."""

    max_fold: int
    opening: int = 0


class Block(NamedTuple):
    kind: Literal["shown", "folded", "cut"]
    length: int
    html: Markup


class Excerpt:
    """A text in blocks. With `fields` it is indented JSON, drawn as rows of names and values."""

    def __init__(
        self, text: str, highlights: list[Highlight], name: str, fields: bool, limits: Limits
    ) -> None:
        self.fields = fields
        self._text = text
        self._name = name
        self._marks = Marks((highlight.start, highlight.end, highlight) for highlight in highlights)
        self._placed: set[Highlight] = set()
        self._limits = limits
        self._groups = _number_groups(text) if fields else {}
        self.blocks = list(self._blocks(highlights))

    def _blocks(self, highlights: list[Highlight]) -> Iterator[Block]:
        done = 0
        for start, end in self._windows(highlights):
            yield from self._fold(done, start)
            yield Block("shown", end - start, self._record(start, end) + self._html(start, end))
            done = end
        yield from self._fold(done, len(self._text))

    def _windows(self, highlights: list[Highlight]) -> list[list[int]]:
        context = CONTEXT // 2 if self.fields else CONTEXT
        wanted = sorted((p.start - context, p.end + context) for p in highlights)
        if self._limits.opening or not highlights:
            wanted.insert(0, (0, self._limits.opening or OPENING))
        windows: list[list[int]] = []
        for start, end in wanted:
            start, end = self._break_before(start), self._break_after(end)
            if windows and start - windows[-1][1] < MIN_FOLD_LENGTH:
                windows[-1][1] = max(windows[-1][1], end)
            else:
                windows.append([start, end])
        return windows

    def _break_before(self, place: int) -> int:
        if place < MIN_FOLD_LENGTH:
            return 0
        return max(self._breaks(place - MIN_FOLD_LENGTH, place), default=place)

    def _break_after(self, place: int) -> int:
        if len(self._text) - place < MIN_FOLD_LENGTH:
            return len(self._text)
        return min(self._breaks(place, place + MIN_FOLD_LENGTH), default=place)

    def _breaks(self, start: int, end: int) -> list[int]:
        ends = [found.end() for found in _BREAK.finditer(self._text, start, end)]
        return [end for end in ends if not self.fields or self._text[end - 1] == "\n"]

    def _fold(self, start: int, end: int) -> Iterator[Block]:
        if end - start > self._limits.max_fold:
            yield Block("cut", end - start, Markup())
        elif end > start:
            yield Block("folded", end - start, self._html(start, end))

    def _html(self, start: int, end: int) -> Markup:
        if self.fields:
            return Markup().join(self._rows(start, end))
        return self._marked(start, end)

    def _record(self, start: int, end: int) -> Markup:
        """Name what the rows after a fold belong to, or they would read as the last record's."""
        names = list(_names_around(self._text, start, end)) if self.fields and start else []
        if not names:
            return Markup()
        row = Markup('<div class="row record"><span class="key">{}</span></div>')
        return row.format(Markup(" › ").join(map(self._shown, names)))

    def _rows(self, start: int, end: int) -> Iterator[Markup]:
        brackets = _OUTER_BRACKETS.match(self._text)
        outermost = brackets[0].count("\n") if brackets else 0
        opens_item = False
        for row in _ROW.finditer(self._text, start, end):
            indent, key, value = row.groups()
            depth = min(max(len(indent) // 2 - outermost, 0), MAX_DEPTH)
            if row.start() in self._groups:
                draw_group = get_template_attribute("detail/cards.html", "group_row")
                yield Markup(draw_group(self._groups[row.start()], depth))
                opens_item = False
                continue
            if key is None and value in ("", "{", "[", "}", "]"):
                opens_item = opens_item or value in ("{", "[")
                continue
            classes = (
                f"depth-{depth}"
                + " item" * opens_item
                + " brief" * (len(value) <= MAX_BRIEF_LENGTH)
            )
            cells = Markup().join(self._cells(row))
            yield Markup('<div class="row {}">{}</div>').format(classes, cells)
            opens_item = False

    def _cells(self, row: re.Match[str]) -> Iterator[Markup]:
        _, key, value = row.groups()
        if key is not None:
            # A passage that goes on to the value is marked there. An id may be a key alone.
            over = (one for *_, some in self._marks.pieces(*row.span(2)) for one in some)
            is_passage = any(one.end <= row.start(3) + (value in ("{", "[")) for one in over)
            name = self._marked(*row.span(2)) if is_passage else self._shown(key)
            yield Markup('<span class="key">{}</span> ').format(name)
        if value not in ("{", "["):
            quoted = len(value) > 2 and value[0] == value[-1] == '"'
            html = self._marked(row.start(3) + quoted, row.end(3) - quoted)
            yield Markup("<span>{}</span>").format(html)

    def _marked(self, start: int, end: int) -> Markup:
        return Markup().join(self._piece(*piece) for piece in self._marks.pieces(start, end))

    def _piece(self, start: int, end: int, highlights: list[Highlight]) -> Markup:
        html = self._shown(self._text[start:end])
        if not highlights:
            return html
        anchor = f"{self._name}-{start}"
        for highlight in set(highlights) - self._placed:
            highlight.anchor = anchor
        self._placed.update(highlights)
        return Markup('<mark id="{}" class="passage{}" data-sentences="{}">{}</mark>').format(
            anchor,
            "" if any(highlight.role == "supports" for highlight in highlights) else " near",
            " ".join(dict.fromkeys(highlight.key for highlight in highlights)),
            html,
        )

    def _shown(self, text: str) -> Markup:
        if self.fields:
            text = _ESCAPE.sub(lambda escape: _ESCAPED.get(escape[1], escape[1]), text)
        return plain(text)


def _names_around(text: str, start: int, end: int) -> Iterator[str]:
    """Yield a name for each object or list of indented JSON that is open at `start`."""
    line = text[start:end].partition("\n")[0]
    for depth in range(2, min(len(line) - len(line.lstrip()), 4 * MAX_DEPTH), 2):
        margin = "\n" + " " * depth
        opening = _ROW.match(text, max(text.rfind(margin + c, 0, start) for c in '"{[') + 1)
        if opening and opening[2] is not None:
            yield opening[2][:MAX_BRIEF_LENGTH]
        if opening and opening[3] == "{":
            last = text.find(margin + "}", opening.end())
            rows = _ROW.finditer(text, opening.end(), min(last, opening.end() + _MAX_RECORD))
            own = [row for row in rows if len(row[1]) == depth + 2 and row[3][-1:] not in "{[]}"]
            naming = [row for row in own if _NAMING_FIELD.search(row[2] or "")]
            for row in (naming if opening[2] else naming or own)[:1]:
                if row[3].strip('"') != opening[2]:
                    yield " ".join((row[2] or "", row[3].strip('"')))[: 2 * MAX_BRIEF_LENGTH]


def _number_groups(text: str) -> dict[int, int]:
    """Number each list that is an item of another. It has no name to set it apart."""
    numbers = {}
    counts: dict[int, int] = {}  # by indentation
    for line in _LIST_START.finditer(text):
        indent, key = len(line[1]), line[2]
        counts[indent + 2] = 0
        if indent and not key:
            counts[indent] = numbers[line.start()] = counts.get(indent, 0) + 1
    return numbers
