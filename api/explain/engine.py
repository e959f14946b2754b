"""Follows each sentence of an answer to its sources."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from agentaudit.api.explain.citations import counts_from_zero, find_citations
from agentaudit.api.explain.claims import read_claim
from agentaudit.api.explain.evidence import Evidence, documents_of
from agentaudit.api.explain.matching import find_match
from agentaudit.api.explain.results import Citation, Sentence, Span
from agentaudit.api.explain.sentences import split_answer
from agentaudit.shared.event import clean
from agentaudit.shared.shapes import read_chunks, read_tool_calls


def explain(
    answer: str,
    references: Iterable[Any] = (),
    tool_calls: Iterable[Any] = (),
    user_input: str = "",
    *,
    earlier: Iterable[Any] = (),
) -> list[Sentence]:
    """One item for each sentence of the answer, with the passages that its wording matches.

    `earlier` holds the conversation's earlier turns, oldest first: mappings or objects with
    `user_input`, `references` (or `retrieved_chunks`) and `tool_calls`.
    """
    chunks = read_chunks(clean(list(references)))
    documents = list(
        documents_of(chunks, read_tool_calls(clean(list(tool_calls))), user_input, None)
    )
    for turn, run in reversed(list(enumerate(earlier))):
        get = (
            run.get if isinstance(run, Mapping) else lambda name, run=run: getattr(run, name, None)
        )
        found = read_chunks(get("references") or get("retrieved_chunks"))
        documents += documents_of(
            found, read_tool_calls(get("tool_calls")), get("user_input") or "", turn
        )
    for document in documents:
        document.spans = [(0, min(len(document.text), 100_000))]
    evidence = Evidence.read(documents)
    sentences = []
    for start, end, role in split_answer(answer):
        claim = read_claim(answer[start:end], role)
        if claim.stance != "asserts":
            sentences.append(Sentence(start, end, "no_claim"))
            continue
        match = find_match(claim.terms, evidence, frozenset())
        share = sum(t.weight * c for t, c in zip(claim.terms, match.covered, strict=True))
        unsourced = tuple(
            Span(start + t.start, start + t.end)
            for t in claim.figures
            if not any(evidence.holding(t))
        )
        ok = not unsourced and share >= 0.7 * sum(t.weight for t in claim.terms)
        sources = tuple(replace(p.document.place, start=p.start, end=p.end) for p in match.credits)
        cited = {s.index for s in sources if s.kind == "reference" and s.turn is None}
        marks = find_citations(answer[start:end], len(chunks), counts_from_zero(answer))
        citations = tuple(Citation(start + a, start + b, i, ok and i in cited) for a, b, i in marks)
        reason = None if ok else "figure" if unsourced else "wording"
        sentences.append(
            Sentence(
                start,
                end,
                "supported" if ok else "unsupported",
                sources,
                unsourced,
                citations,
                reason,
            )
        )
    return sentences
