"""Renders Markdown without changing what it says.

The parser only finds the blocks. All text is cut from the source, so each piece is known by its
place, and a character is hidden only where it can be nothing but layout. CommonMark's own inline
rules would turn `2*150+3*20` into 2150+320. HTML stays text, and an image is never loaded.
"""

import html
import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup

from agentaudit.api.pages.marking import plain
from agentaudit.shared.values.attachments import STAND_IN

_MAX_CELLS = 20_000
_LINE_END = re.compile(r"\r\n?|\n")
_ALIGNMENTS = {"text-align:center": "center", "text-align:right": "right"}
_CONTAINERS = ("blockquote", "ul", "ol", "table", "thead", "tbody")
_TAG = re.compile("<[^>]*>")
_INLINE_TAG = re.compile(r"</?(?:strong|em|code|span)\b[^>]*>")

_LIST_MARKER = re.compile(r"[\s>]*([-+*]|\d+[.)])")
_QUOTE_MARKERS = re.compile(r"(?:\s*>(?:\s+|$)(?![\s\d=$¥€£]))*")  # "> 5 days" is a comparison
# A single # stays in "# of seats", "# 12 left" and "# a comment".
_HEADING_MARKER = re.compile(r"\s*(?:##+(?=\s+\S)|#(?=\s+(?:[^\sa-z\d]|\d+[.、]|\d{4}\b|\d+ ?年)))")
_ESCAPED_PIPE = re.compile(r"\\(?=\|)")
_CELL = re.compile(r"(?:\\.|`[^`]*+`|[^|])*+")

_CHINESE = r"\u3000-\u9fff\uff00-\uffef"
_SPACING = r"\s(\[\"'“‘—（【「《：，。；、！？"
_CLOSING = r"\s*.,;:!?)\]/=，。、；：！？）"
_STYLES = ("code", "words", "url", "strong", "em", "del")
_PARTICLES = "的了哦呢啦呀哈吧啊嗯亲好谢"  # after which tildes give a tone of voice: 好的~~
_INLINE = re.compile(
    rf"""
    (?<![A-Za-z0-9`\\]) (?P<ticks>``?) (?!`) (?P<code>[^`]++) (?P=ticks) (?!`)
  | (?<![A-Za-z0-9_\\]) (?P<image>!?) \[ (?P<words>(?:[^\[\]]|\[[^\[\]]*+\])*+) \]
    \( (?P<address>(?i:https?://|mailto:)(?:[^\s()]|\([^\s()]*+\))++|{STAND_IN.pattern}) \)
  | (?P<url><https?://[^\s<>]++>)
  | (?<![^{_SPACING}{_CHINESE}]) \*\* (?![{_CLOSING}]) (?P<strong>(?:[^*]|\*(?!\*))++)
    (?<![\s\\]) \*\* (?!\*) (?:(?<=[{_CHINESE}]\*\*)|(?![A-Za-z0-9]))
  | (?<![^{_SPACING}]) \* (?=[^\W\d_]) (?P<em>[^*]++) (?<![\s\\/(]) \* (?![\w*(])
  | (?<![^{_SPACING}{_CHINESE}]) (?<![{_PARTICLES}]) ~~ (?![{_CLOSING}]) (?P<del>[^~]++)
    (?<![\s{_PARTICLES}]) ~~ (?![~A-Za-z0-9])
    """,
    re.VERBOSE,
)
# Stars hide part of a name or an address in 张**和李**, 王**先生 and 北京**区**路.
_SURNAMES = (
    "王李张刘陈杨黄赵吴周徐孙马朱胡郭何林罗高郑梁谢宋唐许韩邓冯曹彭曾肖田董潘袁蔡蒋余杜叶程魏苏吕丁"
    "卢姚沈钟姜崔谭陆范汪廖石金韦贾夏付方邹熊白孟秦邱侯江尹薛闫段雷龙黎史陶贺毛郝顾龚邵万覃武钱戴严"
)
_MASK = re.compile(
    rf"[{_SURNAMES}]\*\*[^*]*[{_SURNAMES}]\*\*"
    r"|\w\*\*(?:[和与及省市区县镇村街路号]|先生|女士|小姐|同学|老师|公司|有限|银行|小区|医院)"
)


class Text(NamedTuple):
    """Text to show, not yet escaped, that begins at `start` in the source."""

    text: str
    start: int


Fragment = Markup | Text


def render(source: str) -> Iterator[Fragment]:
    return _Renderer(source).blocks()


def preview(source: object) -> str:
    """Return the text on one line, without its layout."""
    pieces = []
    for part in render(str(source)):
        if isinstance(part, Text):
            pieces.append(part.text)
        elif part in ("<del>", "</del>"):  # or what was struck out would read as said
            pieces.append("~~")
        else:
            pieces.append(html.unescape(_TAG.sub(" ", _INLINE_TAG.sub("", part))))
    return " ".join("".join(pieces).split())


@cache
def _parser(tables: bool) -> MarkdownIt:
    parser = MarkdownIt("js-default", {"maxNesting": 20})  # time grows with the depth allowed
    # A definition such as `[1]: https://…` would vanish, and indented prose would turn into code.
    parser.disable(["inline", "reference", "code", "lheading"])
    if not tables:
        parser.disable("table")
    return parser


def _tables_fit(source: str) -> bool:
    """Say whether tables are cheap to parse. Padding can turn little text into a million cells."""
    lines = _LINE_END.split(source)
    return len(lines) * max(line.count("|") for line in lines) <= _MAX_CELLS


class _Renderer:
    """Walks the source once. `_place` is where the text that is not yet drawn begins."""

    def __init__(self, source: str) -> None:
        self._source = source
        ends = list(_LINE_END.finditer(source))
        self._starts = [0, *(end.end() for end in ends), len(source)]
        self._ends = [*(end.start() for end in ends), len(source)]
        self._place = 0
        self._open: list[str] = []

    def blocks(self) -> Iterator[Fragment]:
        tokens = _parser(_tables_fit(self._source)).parse(self._source)
        alignments: list[str] = []
        for number, token in enumerate(tokens):
            if token.nesting < 0:
                if token.tag in (*_CONTAINERS, "li"):
                    yield Markup("</{}>").format(self._open.pop())
            elif token.map:
                if token.type == "table_open":
                    alignments = _alignments(tokens, number)
                if token.type not in ("inline", "tbody_open"):
                    yield from self._unparsed(token.map[0])
                yield from self._block(token, range(*token.map), alignments)
        yield from self._unparsed(len(self._ends))

    def _block(self, token: Token, lines: range, alignments: list[str]) -> Iterator[Fragment]:
        if token.tag in (*_CONTAINERS, "li"):
            self._open.append(token.tag)
            # A wide table scrolls, which needs the keyboard's focus.
            focus = Markup(' tabindex="0"') if token.tag == "table" else ""
            yield Markup("<{}{}>").format(token.tag, focus)
        if token.tag == "li":
            yield self._list_marker(lines[0])
        elif token.tag == "p":
            yield from self._paragraph(lines)
        elif token.type == "heading_open":
            yield from self._heading(lines[0], "h3" if token.tag <= "h3" else "h4")
        elif token.tag == "tr":
            yield from self._row(lines[0], alignments)
        elif token.type == "fence":
            yield from self._fence(token, lines)
        elif token.tag == "hr" and token.markup.startswith("-"):  # **** may be a masked word
            self._take(lines[0])
            yield Markup("<hr>")

    def _take(self, line: int) -> tuple[int, int]:
        """Return the range of what is left of a line, without its containers' indentation."""
        start, end = max(self._place, self._starts[line]), self._ends[line]
        self._place = self._starts[line + 1]
        if "blockquote" in self._open:
            start = self._after(_QUOTE_MARKERS, start, end)
        if self._open:
            start = end - len(self._source[start:end].lstrip())
        return start, end

    def _after(self, pattern: re.Pattern[str], start: int, end: int) -> int:
        found = pattern.match(self._source, start, end)
        return found.end() if found else start

    def _unparsed(self, line: int) -> Iterator[Fragment]:
        """Show what no block has drawn before this line, such as text that is nested too deep."""
        start, end = self._place, self._starts[line]
        if self._source[start:end].strip("> \t\r\n"):
            text = self._source[start:end]
            yield from (Markup("<p>"), Text(text.rstrip(), start), Markup("</p>"))
        self._place = max(start, end)

    def _list_marker(self, line: int) -> Markup:
        """Draw the marker as it was sent: a browser would renumber it, or hide a minus sign."""
        marker = _LIST_MARKER.match(self._source, self._place, self._ends[line])
        if not marker:
            return Markup()
        self._place = marker.end()
        return Markup('<span class="marker">{} </span>').format(marker[1])

    def _paragraph(self, lines: range) -> Iterator[Fragment]:
        yield Markup("<p>")
        for line in lines:
            if line > lines[0]:
                yield Markup("\n")
            yield from self._inline(*self._take(line))
        yield Markup("</p>")

    def _heading(self, line: int, tag: str) -> Iterator[Fragment]:
        start, end = self._take(line)
        yield Markup("<{}>").format(tag)
        yield from self._inline(self._after(_HEADING_MARKER, start, end), end)
        yield Markup("</{}>").format(tag)

    def _fence(self, token: Token, lines: range) -> Iterator[Fragment]:
        start, end = self._take(lines[0])
        opening = self._source.find(token.markup, start, end)
        indentation = re.compile(rf"[ >]{{0,{opening - self._starts[lines[0]]}}}")
        yield Markup("<pre><code>")
        if token.info.strip():
            yield Markup('<span class="muted">{}</span>\n').format(plain(token.info))
        for line in lines[1 : 1 + len(token.content.removesuffix("\n").split("\n"))]:
            if token.content:
                end = self._ends[line]
                yield self._text(self._after(indentation, self._starts[line], end), end)
                yield Markup("\n")
        self._place = self._starts[lines.stop]
        yield Markup("</code></pre>")

    def _row(self, line: int, alignments: list[str]) -> Iterator[Fragment]:
        """Draw every cell of a row. The parser drops those beyond the header's."""
        start, end = self._take(line)
        end = start + len(self._source[start:end].rstrip())
        if self._source.startswith("|", start):
            start += 1
        tag, remaining = "td", iter(alignments)
        if self._open[-1] == "thead":
            tag = "th"
            self._take(line + 1)  # the row of dashes
        yield Markup("<tr>")
        while start < end:
            stop = self._after(_CELL, start, end)
            yield Markup('<{} class="{}">').format(tag, next(remaining, ""))
            yield from _without_escapes(self._inline(start, stop))
            yield Markup("</{}>").format(tag)
            start = stop + 1
        yield Markup("</tr>")

    def _inline(self, start: int, end: int) -> Iterator[Fragment]:
        line, done = self._source[start:end], 0
        for found in _INLINE.finditer(line):
            yield self._text(start + done, start + found.start())
            yield from self._styled(found, start)
            done = found.end()
        yield self._text(start + done, end)

    def _styled(self, found: re.Match[str], offset: int) -> Iterator[Fragment]:
        name = next(name for name in _STYLES if found[name] is not None)
        start, end = offset + found.start(name), offset + found.end(name)
        if name == "code":
            yield from (Markup("<code>"), self._text(start, end), Markup("</code>"))
        elif name == "url":
            yield from (self._text(start, end), _address(found["url"][1:-1], in_full=False))
        elif name == "words":
            yield from self._inline(start, end)
            yield _address(found["address"], in_full=bool(found["image"]) or start == end)
        else:
            stars = Markup('<span class="stars">**</span>') if _may_be_mask(found) else Markup()
            yield stars + Markup("<{}>").format(name)
            yield from self._inline(start, end)
            yield Markup("</{}>").format(name) + stars

    def _text(self, start: int, end: int) -> Text:
        return Text(self._source[start:end], start)


def _may_be_mask(bold: re.Match[str]) -> bool:
    """Say whether the stars may stand for hidden characters, as in `张**和李**`."""
    after = bold.string[bold.end() : bold.end() + 1]
    is_mask = after.isdigit() or _MASK.match(bold.string, max(bold.start() - 1, 0))
    return bold.lastgroup == "strong" and bool(is_mask)


def _without_escapes(cell: Iterator[Fragment]) -> Iterator[Fragment]:
    """In a table, and only there, the backslash before a `|` is layout."""
    for part in cell:
        if isinstance(part, Markup):
            yield part
            continue
        start = part.start
        for piece in _ESCAPED_PIPE.split(part.text):
            yield Text(piece, start)
            start += len(piece) + 1


def _alignments(tokens: list[Token], table: int) -> list[str]:
    """Return the class of each column, which the parser notes on the header's cells."""
    classes = []
    for number in range(table, len(tokens)):
        if tokens[number].type == "thead_close":
            break
        if tokens[number].type == "th_open":
            classes.append(_ALIGNMENTS.get(str(tokens[number].attrs.get("style")), ""))
    return classes


def _address(address: str, in_full: bool) -> Markup:
    """Draw a link's address. It follows the link's words, which may hold links to sources."""
    if STAND_IN.fullmatch(address):
        return Markup(" {}").format(plain(address))
    if in_full:
        link = ' <a class="outside in-full" href="{0}" rel="noreferrer">{0} ↗</a>'
    else:
        link = '<a class="outside" href="{0}" title="{0}" aria-label="{0}" rel="noreferrer">↗</a>'
    return Markup(link).format(address)
