"""Markdown as HTML, with each piece of its text known by its place in the source.

Marks are laid over the parsed text, and not written into the source, so they cannot change how
it parses. Raw HTML stays text, and an image is named but never loaded.
"""

import re
import unicodedata
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline, emphasis
from markdown_it.token import Token
from markupsafe import Markup

from agentaudit.api.pages.marking import plain
from agentaudit.shared.attachments import STAND_IN

_MAX_CELLS = 20_000
_LINE_END = re.compile(r"\r\n?|\n")
_DESTINATION = re.compile(r"[^\]]{0,8}\]\((?:[^()]|\([^()]*+\))*+\)")
_OPENS_ELSEWHERE = re.compile(r"https?://|mailto:", re.IGNORECASE)
_ALIGNMENTS = {"text-align:center": "center", "text-align:right": "right"}
_HEADINGS = {"h1": "h3", "h2": "h3", "h3": "h3"}  # the page's own come first


class Text(NamedTuple):
    """Text to show, not yet escaped, that begins at `start` in the source."""

    text: str
    start: int


def _emphasis_beside_chinese(state: StateInline, silent: bool) -> bool:
    """Allow bold beside Chinese. CommonMark wants a space after `**注意：**`; Chinese has none."""
    start, first = state.pos, len(state.delimiters)
    if state.src[start] != "*" or not emphasis.tokenize(state, silent):
        return False
    before, after = state.src[start - 1 : start] or " ", state.src[state.pos : state.pos + 1] or " "
    if state.pos - start == 2 and {"W", "F"} & {*map(unicodedata.east_asian_width, before + after)}:
        for delimiter in state.delimiters[first:]:
            delimiter.open, delimiter.close = not after.isspace(), not before.isspace()
    return True


class _Parser(MarkdownIt):
    """A parser that keeps every address as written. `_address` decides what becomes a link."""

    def validateLink(self, url: str) -> bool:
        return True

    def normalizeLink(self, url: str) -> str:
        return url

    def normalizeLinkText(self, link: str) -> str:
        return link


@cache
def _parser(tables: bool) -> MarkdownIt:
    parser = _Parser("js-default", {"maxNesting": 20})  # time grows with the depth allowed
    parser.inline.ruler.before("emphasis", "emphasis_beside_chinese", _emphasis_beside_chinese)
    # A definition such as `[1]: https://…` would vanish, and indented prose would turn into code.
    return parser.disable(["reference", "code", "text_join", *([] if tables else ["table"])])


def _tables_fit(source: str) -> bool:
    """Say whether tables are cheap to parse. Padding can turn little text into a million cells."""
    lines = _LINE_END.split(source)
    return len(lines) * max(line.count("|") for line in lines) <= _MAX_CELLS


def render(source: str) -> Iterator[Markup | Text]:
    return _Renderer(source).blocks()


class _Renderer:
    def __init__(self, source: str) -> None:
        self._source = source
        self._lines = [0, *(end.end() for end in _LINE_END.finditer(source)), len(source)]
        self._place = 0
        self._limit = len(source)

    def blocks(self) -> Iterator[Markup | Text]:
        for token in _parser(_tables_fit(self._source)).parse(self._source):
            if token.map:
                first = token.map[0] + (token.type == "fence")
                self._place = max(self._place, self._lines[first])
                self._limit = self._lines[token.map[1]]
            if token.type == "inline":
                yield from self._inline(token.children or [])
            elif token.type == "fence":
                yield Markup("<pre><code>")
                for line in token.content.removesuffix("\n").split("\n"):
                    yield from (self._find(line), Markup("\n"))
                yield Markup("</code></pre>")
            elif not token.hidden:
                yield _tag(token)

    def _inline(self, tokens: list[Token]) -> Iterator[Markup | Text]:
        address = ""
        for token in tokens:
            if token.type == "text":
                yield self._find(token.content)
            elif token.type == "text_special":  # an escape or an entity
                yield Text(token.content, self._find(token.markup).start)
            elif token.type == "code_inline":
                yield from (Markup("<code>"), self._find(token.content), Markup("</code>"))
            elif token.type in ("softbreak", "hardbreak"):
                yield Markup("<br>")
            elif token.type == "link_open":
                address = str(token.attrs["href"])
            elif token.type in ("link_close", "image"):
                if token.type == "image":
                    address = str(token.attrs["src"])
                    yield self._find(token.content)
                if token.markup != "autolink":
                    skipped = _DESTINATION.match(self._source, self._place, self._limit)
                    self._place = skipped.end() if skipped else self._place
                yield _address(address)
            else:
                yield _tag(token)

    def _find(self, text: str) -> Text:
        start = self._source.find(text, self._place, self._limit)
        if start < 0:  # the parser changed it, as it does `\|` in a table
            return Text(
                text, max(self._source.find(text[:1], self._place, self._limit), self._place)
            )
        self._place = start + len(text)
        return Text(text, start)


def _address(address: str) -> Markup:
    """Draw a link's address. It follows the link's words, which may hold links to sources."""
    if _OPENS_ELSEWHERE.match(address):
        link = '<a class="outside" href="{0}" title="{0}" aria-label="{0}" rel="noreferrer">↗</a>'
        return Markup(link).format(address)
    if STAND_IN.fullmatch(address):
        return Markup(" {}").format(plain(address))
    if not address:
        return Markup()
    return Markup(' <span class="muted">({})</span>').format(plain(address))


def _tag(token: Token) -> Markup:
    name = _HEADINGS.get(token.tag, "h4") if token.type.startswith("heading") else token.tag
    if token.nesting < 0:
        return Markup("</{}>").format(name)
    if "start" in token.attrs:
        return Markup('<ol start="{}">').format(token.attrs["start"])
    if alignment := _ALIGNMENTS.get(str(token.attrs.get("style"))):
        return Markup('<{} class="{}">').format(name, alignment)
    return Markup("<{}>").format(name)
