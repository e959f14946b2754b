"""Follows each sentence of an answer to its sources."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from agentaudit.api.explain import skimming
from agentaudit.api.explain.citations import counts_from_zero, find_citations
from agentaudit.api.explain.claims import Claim, read_claim
from agentaudit.api.explain.documents import as_text, gather
from agentaudit.api.explain.evidence import Evidence, is_evidence
from agentaudit.api.explain.matching import Context
from agentaudit.api.explain.passages import Passage, read_passages
from agentaudit.api.explain.results import Citation, Sentence, Span
from agentaudit.api.explain.sentences import Piece, shortened, split_answer
from agentaudit.api.explain.terms import Term
from agentaudit.api.explain.verdicts import Finding, judge, sources_of

_MOST_CHARACTERS = 50_000
_MOST_TERMS = 4_000
_SENTENCE_COST = 4  # in terms
_LONGEST_SENTENCE = 800
_MOST_CITATIONS = 200  # that are checked against their reference alone


def explain(
    answer: str,
    references: Iterable[Any] = (),
    tool_calls: Iterable[Any] = (),
    user_input: str = "",
    *,
    earlier: Iterable[Any] = (),
) -> list[Sentence]:
    """One item for each sentence of the answer, with the passages that its wording matches.

    It matches wording, and does not prove truth. `earlier` holds the conversation's earlier
    turns, oldest first: mappings or objects with `user_input`, `references` (or
    `retrieved_chunks`) and `tool_calls`.
    """
    answer = as_text(answer)
    claims, unread = _read_claims(answer)
    sentences = []
    if claims:
        found = gather(references, tool_calls, user_input, earlier)
        excerpts = skimming.excerpts(found.documents, list(claims.values()))
        passages = (passage for excerpt in excerpts for passage in read_passages(*excerpt))
        tracer = _Tracer(answer, Evidence(filter(is_evidence, passages)), found.references)
        sentences = [tracer.trace(piece, claims[piece], c) for piece, c in _contexts(claims)]
        if not (found.complete and skimming.fits(found.documents)):
            sentences = list(map(_in_doubt, sentences))
    if answer[unread:].strip():
        sentences.append(Sentence(unread, len(answer), "no_claim", complete=False))
    return sentences


def _read_claims(answer: str) -> tuple[dict[Piece, Claim], int]:
    """As many claims as the limits allow, and where the text left unread begins."""
    claims: dict[Piece, Claim] = {}
    head, room = answer[:_MOST_CHARACTERS], _MOST_TERMS
    asking: int | None = None  # the depth of a request whose list may follow
    for piece in split_answer(head):
        for start, end in shortened(head, piece.start, piece.end, _LONGEST_SENTENCE):
            if room <= 0 or end == len(head) < len(answer):
                return claims, start
            requested = asking is not None and piece.depth > asking
            claim = read_claim(head[start:end], piece.role, requested)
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


class _Tracer:
    def __init__(self, answer: str, evidence: Evidence, references: int) -> None:
        self._answer = answer
        self._evidence = evidence
        self._references = references
        self._from_zero = counts_from_zero(answer[:_MOST_CHARACTERS])
        self._alone: dict[int, Evidence] = {}
        self._checks_left = _MOST_CITATIONS

    def trace(self, piece: Piece, claim: Claim, context: Context) -> Sentence:
        start, end = piece.start, piece.end
        text = "" if piece.role == "code" else self._answer[start:end]
        marks = list(find_citations(text, self._references, self._from_zero))
        context = replace(context, cited=frozenset(index for _, _, index in marks))
        finding = None
        if claim.terms and claim.stance != "chats":
            finding = judge(claim, self._evidence, context)
        citations = tuple(
            Citation(start + a, start + b, index, self._supports(claim, finding, marks, a, index))
            for a, b, index in marks
        )
        if finding is None or (claim.stance == "labels" and (finding.reason or not marks)):
            # A price in a question back is still worth showing; the 2 of "1 or 2?" is not.
            figures = [term for term in claim.figures if term.end - term.start > 1 and text]
            unsourced = [term for term in figures if not self._evidence.holding(term)]
            return Sentence(start, end, "no_claim", (), _spans(unsourced, start), citations)
        return Sentence(
            start,
            end,
            "unsupported" if finding.reason else "supported",
            sources_of(finding.passages),
            _spans(finding.unsourced, start),
            citations,
            finding.reason,
        )

    def _supports(
        self,
        claim: Claim,
        finding: Finding | None,
        marks: list[tuple[int, int, int | None]],
        position: int,
        index: int | None,
    ) -> bool:
        """Whether the reference supports the words that lead up to its mark."""
        if index is None or finding is None:
            return index is not None  # nothing is claimed, so a mark that leads somewhere is right
        before = [term for term in claim.terms if term.start < position]
        if not before and claim.stance == "labels":
            return True  # a line of a bibliography
        since = max((a for a, _, _ in marks if before and a < before[-1].start), default=0)
        terms = [term for term in before if term.start >= since] or claim.terms
        if not finding.reason:
            places = [
                i
                for i, term in enumerate(claim.terms)
                if terms[0].start <= term.start <= terms[-1].start
            ]
            rows = [row for p, row in finding.match.chosen.items() if _reference(p) == index]
            share = max((finding.match.weigh(places, row) for row in rows), default=0)
            if 3 * share >= finding.match.weigh(places):
                return True
        self._checks_left -= 1 + len(terms) // 20
        if self._checks_left < 0:
            return False
        if index not in self._alone:
            own = (p for p in self._evidence.passages if _reference(p) == index)
            self._alone[index] = Evidence(own)
        part = Claim(claim.text[terms[0].start : terms[-1].end], terms, "asserts")
        return judge(part, self._alone[index], Context()).reason is None


def _reference(passage: Passage) -> int | None:
    place = passage.document.place
    return place.index if place.kind == "reference" and place.turn is None else None


def _spans(terms: list[Term], offset: int) -> tuple[Span, ...]:
    """The parts of one date become one span."""
    spans: list[Span] = []
    for term in terms:
        joins = spans and spans[-1].end == offset + term.start
        spans.append(Span(spans.pop().start if joins else offset + term.start, offset + term.end))
    return tuple(spans)
