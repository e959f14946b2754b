"""Follows each sentence of an answer to its sources."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from agentaudit.shared.attachments import STAND_IN
from agentaudit.shared.explain import prefilter
from agentaudit.shared.explain.citations import CitationChecker
from agentaudit.shared.explain.claims import Claim, read_claim
from agentaudit.shared.explain.documents import as_text, gather
from agentaudit.shared.explain.evidence import Evidence, is_evidence
from agentaudit.shared.explain.matching import Context
from agentaudit.shared.explain.passages import read_passages
from agentaudit.shared.explain.results import Citation, Explanation, Sentence, TextRange, Verdict
from agentaudit.shared.explain.sentences import Piece, shortened, split_answer
from agentaudit.shared.explain.terms import Term
from agentaudit.shared.explain.verdicts import judge, sources_of

_MAX_CHARACTERS = 50_000
_MAX_PASSAGES = 8_000
_MAX_TERMS = 4_000
_SENTENCE_COST = 4  # in terms
_MAX_SENTENCE_LENGTH = 800


def explain(
    answer: str,
    references: Iterable[Any] = (),
    tool_calls: Iterable[Any] = (),
    user_input: str = "",
    *,
    earlier: Iterable[Any] = (),
    instructions: str = "",
) -> list[Sentence]:
    """One item for each sentence of the answer, with the passages that its wording matches.

    It matches wording, and does not prove truth. `earlier` holds the conversation's earlier
    turns, oldest first: mappings or objects with `user_input`, `references` (or
    `retrieved_chunks`) and `tool_calls`.
    """
    answer = STAND_IN.sub(lambda found: " " * len(found[0]), as_text(answer))
    claims, unread = _read_claims(answer)
    sentences = []
    if claims:
        found = gather(references, tool_calls, user_input, earlier)
        excerpts = prefilter.excerpts(found.documents, list(claims.values()))
        passages = (passage for excerpt in excerpts for passage in read_passages(*excerpt))
        evidence = Evidence(filter(is_evidence, islice(passages, _MAX_PASSAGES)))
        checker = CitationChecker(answer[:unread], evidence, found.references)
        for piece, context in _contexts(claims):
            sentences.append(_trace(answer, piece, claims[piece], context, evidence, checker))
        if next(passages, None) or not (found.complete and prefilter.fits(found.documents)):
            sentences = list(map(_in_doubt, sentences))
    if answer[unread:].strip():
        sentences.append(Sentence(unread, len(answer), "no_claim", complete=False))
    return sentences


def explain_run(answer: str, run: Any, earlier: Iterable[Any] = ()) -> Explanation:
    sentences = explain(
        answer, run.retrieved_chunks, run.tool_calls, run.user_input, earlier=earlier
    )
    return Explanation(sentences, [], True)


def _read_claims(answer: str) -> tuple[dict[Piece, Claim], int]:
    """As many claims as the limits allow, and where the text left unread begins."""
    claims: dict[Piece, Claim] = {}
    head, room = answer[:_MAX_CHARACTERS], _MAX_TERMS
    asking: int | None = None  # the depth of a request whose list may follow
    for piece in split_answer(head):
        for start, end in shortened(head, piece.start, piece.end, _MAX_SENTENCE_LENGTH):
            if room <= 0 or end == len(head) < len(answer):
                return claims, start
            requested = asking is not None and piece.depth > asking
            claim = read_claim(head[start:end], piece.kind, requested)
            if not requested:
                asking = piece.depth if claim.asks_for_list else None
            claims[piece._replace(start=start, end=end)] = claim
            room -= len(claim.terms) + _SENTENCE_COST
    return claims, len(head)


def _contexts(claims: dict[Piece, Claim]) -> Iterator[tuple[Piece, Context]]:
    above: dict[int, frozenset[str]] = {}  # by depth
    recent: frozenset[str] = frozenset()
    for piece, claim in claims.items():
        above = {depth: ids for depth, ids in above.items() if depth < piece.depth}
        yield piece, Context(above[max(above)] if above else frozenset(), recent)
        if claim.ids:
            above[piece.depth] = recent = claim.ids


def _in_doubt(sentence: Sentence) -> Sentence:
    sure = sentence.verdict != "unsupported" and not sentence.unsourced
    return replace(sentence, complete=sure and all(mark.supports for mark in sentence.citations))


def _trace(
    answer: str,
    piece: Piece,
    claim: Claim,
    context: Context,
    evidence: Evidence,
    checker: CitationChecker,
) -> Sentence:
    start, end = piece.start, piece.end
    marks = [] if piece.kind == "code" else checker.marks(answer[start:end])
    judgment = None
    if claim.terms and claim.stance != "chats":
        judgment = judge(claim, evidence, replace(context, cited=frozenset(m.index for m in marks)))
    citations = tuple(
        Citation(start + m.start, start + m.end, m.index, checker.supports(m, marks, judgment))
        for m in marks
    )
    if judgment is None or (claim.stance == "labels" and (judgment.reason or not marks)):
        # A price in a question back is still worth showing; the 2 of "1 or 2?" is not.
        figures = [t for t in claim.figures if t.end - t.start > 1 and piece.kind != "code"]
        unsourced = [term for term in figures if not evidence.holding(term)]
        return Sentence(start, end, "no_claim", (), _spans(unsourced, start), citations)
    verdict: Verdict = "unsupported" if judgment.reason else "supported"
    sources, spans = sources_of(judgment.passages), _spans(judgment.unsourced, start)
    sentence = Sentence(start, end, verdict, sources, spans, citations, judgment.reason)
    if judgment.reason:
        why: Any = {"wording": "not_found", "figure": "figure_not_found", "conflict": "other_value"}
        return replace(sentence, risk=0.6, why=why[judgment.reason])
    return replace(sentence, match="close", why="same_wording")


def _spans(terms: list[Term], offset: int) -> tuple[TextRange, ...]:
    """The parts of one date become one span."""
    spans: list[TextRange] = []
    for term in terms:
        joins = spans and spans[-1].end == offset + term.start
        spans.append(
            TextRange(spans.pop().start if joins else offset + term.start, offset + term.end)
        )
    return tuple(spans)
