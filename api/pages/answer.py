"""The answer as HTML: Markdown, with each sentence's verdict and its marks laid over it."""

from collections import defaultdict
from collections.abc import Iterator

from flask import get_template_attribute
from markupsafe import Markup

from agentaudit.api.pages import markdown
from agentaudit.api.pages.marking import Marks, plain
from agentaudit.api.pages.sources import Sources
from agentaudit.shared.explain import Citation, Sentence, TextRange

_Mark = int | TextRange | Citation  # a sentence's number, a figure with no source, the agent's mark


def draw_answer(answer: str, sentences: list[Sentence], sources: Sources) -> Markup:
    marks = Marks(_ranges(sentences))
    html: list[Markup] = []
    last_piece: dict[int, int] = {}
    for part in markdown.render(answer):
        if isinstance(part, Markup):
            html.append(part)
            continue
        for start, end, over in marks.pieces(part.start, part.start + len(part.text)):
            piece = _inner(plain(part.text[start - part.start : end - part.start]), over)
            number = next((mark for mark in over if isinstance(mark, int)), None)
            if number is not None:
                piece = Markup('<span class="sentence {}" data-sentence="{}">{}</span>').format(
                    sentences[number].verdict, number, piece
                )
                last_piece[number] = len(html)
            html.append(piece)
    draw_marks = get_template_attribute("detail/marks.html", "marks")
    for number, place in last_piece.items():
        html[place] += draw_marks(number, sentences[number], sources.links[number])
    return Markup().join(html)


def _ranges(sentences: list[Sentence]) -> Iterator[tuple[int, int, _Mark]]:
    for number, sentence in enumerate(sentences):
        if sentence.verdict != "no_claim":
            yield sentence.start, sentence.end, number
        yield from ((figure.start, figure.end, figure) for figure in sentence.unsourced)
        for citation in sentence.citations:
            if sentence.verdict != "no_claim" or citation.index is None:
                yield citation.start, citation.end, citation


def _inner(text: Markup, over: list[_Mark]) -> Markup:
    by_kind = defaultdict(list)
    for mark in over:
        by_kind[type(mark)].append(mark)
    if by_kind[Citation]:
        return Markup(
            get_template_attribute("detail/marks.html", "citation")(text, by_kind[Citation])
        )
    if by_kind[TextRange]:
        return Markup(get_template_attribute("detail/marks.html", "figure")(text))
    return text
