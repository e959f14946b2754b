"""Splits prose and Markdown into sentences, by their offsets."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from agentaudit.shared.explain.marks import MARK

PieceKind = Literal["text", "heading", "code"]

_LINE = re.compile(r"[^\n\r]+")
_FENCE = re.compile(r"[ \t]*(`{3,}(?!.*`)|~{3,})")
_MARKER = re.compile(
    r"[ \t>]*(?:(?P<heading>#{1,6} )|[-*+•] (?:\[[ xX]\] )?|[-•](?=[^\x00-\x7f]))?[ \t]*"
    r"(?:\d{1,2}(?:[.)] |[.、．）](?!\d))|[(（]\d{1,2}[)）]|[一二三四五六七八九十]、)?[ \t]*"
)
_TABLE_RULE = re.compile(r"\r?\n[ \t|:]*-[-: \t]*\|[-|: \t]*(?:\r?\n|$)")
_BOLD_LINE = re.compile(r"\*\*[^*.。]+\*\*[:：]?")
_CLOSERS = "[\"'”’)）」』*_]*"
_END = re.compile(
    rf"(?:[。！？]+[”’)）」』]*(?:\*\*(?=\s|$))?|[.!?]{{1,6}}{_CLOSERS}(?=\s|$|{MARK})"
    rf"|[!?](?=[\u3400-\u9fff]))(?: ?(?:{MARK}))*"
)
_ABBREVIATION = re.compile(
    r"(?:\b(?:Mr|Mrs|Ms|Dr|Prof|St|Mt|Jr|Sr|Gen|Lt|Col|Capt|Sgt|Rev|Sen|Gov|Rep|Inc|Ltd|Co|Corp"
    r"|Bros|vs|v|e\.g|i\.e|approx|Ph\.D|(?<![\d-])[A-Z]))\.$"
)
_BEFORE_NUMBER = re.compile(r"\b(?:No|no|Vol|Fig|p|pp|c|ca|Jan|Feb|Aug|Sept?|Oct|Nov|Dec)\. \d")
_LOWER_CASE = re.compile(r"\s+[a-z]")
_WORD = re.compile(r"[^\W_]")


class Piece(NamedTuple):
    start: int
    end: int
    kind: PieceKind = "text"
    depth: int = 0  # greater for a list item than for the line that it stands under


def split_answer(text: str) -> Iterator[Piece]:
    """Markers of lists and headings are left out. A table row or a code block is one piece."""
    done = 0
    for line in _LINE.finditer(text):
        start, end = line.span()
        if start < done:
            continue
        if fence := _FENCE.match(line[0]):
            closing = re.compile(rf"\n[ \t]*{fence[1]}").search(text, end)
            done = closing.end() if closing else len(text)
            yield from _trimmed(text, end, closing.start() if closing else done, "code")
        elif _TABLE_RULE.match(text, end):
            yield from _trimmed(text, start, end, "heading")
        elif line[0].lstrip().startswith("|"):
            yield from _trimmed(text, start, end)
        elif marker := _MARKER.match(text, start, end):
            depth = len(marker[0]) - len(marker[0].lstrip()) + bool(marker[0].strip())
            if marker["heading"] or _BOLD_LINE.fullmatch(text[marker.end() : end].rstrip()):
                pieces = _trimmed(text, marker.end(), end, "heading")
            else:
                pieces = _split_line(text, marker.end(), end)
            for piece in pieces:
                yield piece._replace(depth=0 if marker["heading"] else depth)


def split_prose(text: str) -> Iterator[Piece]:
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


def _split_line(text: str, start: int, end: int) -> Iterator[Piece]:
    for stop in _END.finditer(text, start, end):
        if not _goes_on(text, stop):
            yield from _trimmed(text, start, stop.end())
            start = stop.end()
    yield from _trimmed(text, start, end)


def _goes_on(text: str, stop: re.Match[str]) -> bool:
    dot = stop.start()
    near = max(dot - 8, 0)
    if text[dot] in "！？" and text.rfind("《", max(dot - 30, 0), dot) > text.rfind(
        "》", max(dot - 30, 0), dot
    ):
        return True
    if text.startswith(("，", "、", "；"), stop.end()):  # the stop ended a quotation
        return True
    if _LOWER_CASE.match(text, stop.end()) and text[dot].isascii():
        return True
    return stop[0] == "." and bool(
        _ABBREVIATION.search(text, near, dot + 1) or _BEFORE_NUMBER.search(text, near, dot + 3)
    )


def _trimmed(text: str, start: int, end: int, kind: PieceKind = "text") -> Iterator[Piece]:
    piece = text[start:end]
    if _WORD.search(piece):
        yield Piece(end - len(piece.lstrip()), start + len(piece.rstrip()), kind)
