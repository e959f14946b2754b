"""Splits prose and Markdown into sentences, by their offsets."""

import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from agentaudit.shared.explain.citations import MARK

PieceKind = Literal["text", "heading", "code"]

_LINE = re.compile(r"[^\n\r]+")
_FENCE = re.compile(r"[ \t]*(`{3,}(?!.*`)|~{3,})")
_MARKER = re.compile(
    r"[ \t>]*(?:(?P<heading>#{1,6} )|[-*+•] (?:\[[ xX]\] )?|[-•](?=[^\x00-\x7f]))?[ \t]*"
    r"(?:\d{1,2}(?:[.)] |[.、．）](?!\d))|[(（]\d{1,2}[)）]|[一二三四五六七八九十]、)?[ \t]*"
)
_TABLE_RULE = re.compile(r"\r?\n[ \t|:]*-[-: \t]*\|[-|: \t]*(?:\r?\n|$)")
_BOLD_LINE = re.compile(r"\*\*(?:\d\d?\. )?[^*.。]+\*\*[:：]?")
_CLOSERS = "[\"'”’)）」』*_]*"
_ABBREVIATIONS = (
    "Mr Mrs Ms Dr Prof St Mt Jr Sr Gen Lt Col Capt Sgt Rev Sen Gov Rep Inc Ltd Co Corp Bros vs v"
    " e.g i.e approx Ph.D"
)
_BEFORE_NUMBER = "No no Vol Fig p pp c ca Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec"


def _after(words: str) -> str:
    return "|".join(rf"(?<=\b{re.escape(word)}\.)" for word in words.split())


# A sentence ends with its closing quotes and citation marks. It goes on after an abbreviation or
# an initial, before a small letter, within a title, and where the stop only ended a quotation.
_END = re.compile(
    rf"[.!?。！？](?:(?<=[。！？])[。！？]*+(?![^《》\n]{{0,30}}》)[”’)）」』]*+(?:\*\*(?=\s|$))?+"
    rf"|(?<=[!?])(?=[\u3400-\u9fff])|(?<=[.!?])[.!?]{{0,5}}+{_CLOSERS}(?=\s|$|{MARK})(?!\s+[a-z])"
    rf"(?:(?<=[a-z]{{7}}\.)|(?!(?<=\b(?<![\d-])[A-Z]\.)|(?<=\*\*\d\.)|{_after(_ABBREVIATIONS)}"
    rf"|(?= \d)(?:{_after(_BEFORE_NUMBER)}))))(?: ?(?:{MARK}))*+(?![，、；])"
)
_WORD = re.compile(r"[^\W_]")


class AnswerPiece(NamedTuple):
    start: int
    end: int
    kind: PieceKind = "text"
    depth: int = 0  # greater for a list item than for the line that it stands under


def split_answer(text: str) -> Iterator[AnswerPiece]:
    """Markers of lists and headings are left out. A table row or a code block is one piece."""
    done = 0
    for line in _LINE.finditer(text):
        start, end = line.span()
        if start < done:
            continue
        kind: PieceKind = "text"
        depth, spans = 0, _trimmed(text, [(start, end)])
        if fence := _FENCE.match(line[0]):
            closing = re.compile(rf"\n[ \t]*{fence[1]}").search(text, end)
            done = closing.end() if closing else len(text)
            kind, spans = "code", _trimmed(text, [(end, closing.start() if closing else done)])
        elif _TABLE_RULE.match(text, end):
            kind = "heading"
        elif not line[0].lstrip().startswith("|") and (marker := _MARKER.match(text, start, end)):
            depth = len(marker[0]) - len(marker[0].lstrip()) + bool(marker[0].strip())
            if marker["heading"] or _BOLD_LINE.fullmatch(text[marker.end() : end].rstrip()):
                kind, spans = "heading", _trimmed(text, [(marker.end(), end)])
                depth = -1 if marker["heading"] or not depth else depth
            else:
                spans = _split_line(text, marker.end(), end)
        yield from (AnswerPiece(*span, kind, depth) for span in spans)


def split_prose(text: str) -> Iterator[tuple[int, int]]:
    for line in _LINE.finditer(text):
        marker = _MARKER.match(text, *line.span())
        yield from _split_line(text, marker.end() if marker else line.start(), line.end())


def shortened(text: str, start: int, end: int, longest: int) -> Iterator[tuple[int, int]]:
    """Cuts a span that never comes to a full stop, at its strongest lesser breaks."""
    while end - start > longest:
        cuts = (text.rfind(mark, start + longest // 2, start + longest) for mark in "\n；;，, ")
        stop = next((cut + 1 for cut in cuts if cut > 0), start + longest)
        yield start, stop
        start = stop
    yield start, end


def _split_line(text: str, start: int, end: int) -> list[tuple[int, int]]:
    stops = [stop.end() for stop in _END.finditer(text, start, end)]
    return _trimmed(text, zip([start, *stops], [*stops, end], strict=True))


def _trimmed(text: str, spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    pieces = ((start, end, text[start:end]) for start, end in spans)
    return [
        (end - len(piece.lstrip()), start + len(piece.rstrip()))
        for start, end, piece in pieces
        if _WORD.search(piece)
    ]
