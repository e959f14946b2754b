"""The answer as HTML: Markdown, with each sentence's degree and its marks laid over it."""

from collections.abc import Iterator
from typing import Any

from flask import get_template_attribute
from markupsafe import Markup

from agentaudit.api.pages import markdown
from agentaudit.api.pages.marking import Marks, plain
from agentaudit.api.pages.sources import Statement
from agentaudit.shared.explain import Citation, TextRange

_Mark = Statement | TextRange | Citation  # a sentence, a figure with no source, the agent's mark


def draw_answer(
    answer: str, statements: list[Statement], page: str = "", focus: str = ""
) -> Markup:
    """Draw an answer. The page opens at the sentence whose id is `focus`.

    `page` is the address of the run's own page, if the answer is drawn on another.
    """
    marks = Marks(_ranges(statements))
    html: list[Markup] = []
    last_piece: dict[int, int] = {}
    for part in markdown.render(answer):
        if isinstance(part, Markup):
            html.append(part)
            continue
        for start, end, over in marks.pieces(part.start, part.start + len(part.text)):
            piece = _inner(plain(answer[start:end]), over, page)
            for statement in over:
                if isinstance(statement, Statement):
                    piece = _macro("sentence", piece, statement, answer)
                    last_piece[statement.number] = len(html)
            html.append(piece)
    for number, place in last_piece.items():
        html[place] += _macro("marks", statements[number], answer, page, focus)
    return Markup().join(html)


def _ranges(statements: list[Statement]) -> Iterator[tuple[int, int, _Mark]]:
    for statement in statements:
        sentence = statement.sentence
        if statement.degree != "plain":
            yield sentence.start, sentence.end, statement
            yield from ((figure.start, figure.end, figure) for figure in sentence.unsourced)
        for citation in sentence.citations:
            if sentence.verdict != "no_claim" or citation.index is None:
                yield citation.start, citation.end, citation


def _inner(text: Markup, over: list[_Mark], page: str) -> Markup:
    citations = [mark for mark in over if isinstance(mark, Citation)]
    if citations:
        return _macro("citation", text, citations, page)
    if any(isinstance(mark, TextRange) for mark in over):
        return _macro("figure", text)
    return text


def _macro(name: str, *arguments: Any) -> Markup:
    return Markup(get_template_attribute("detail/marks.html", name)(*arguments))
