"""Gives one claim its verdict."""

from dataclasses import dataclass, replace
from itertools import chain

from agentaudit.shared.explain import values, wording
from agentaudit.shared.explain.claims import Claim
from agentaudit.shared.explain.evidence import Evidence
from agentaudit.shared.explain.matching import Context, Match, find_match
from agentaudit.shared.explain.negation import find_denials
from agentaudit.shared.explain.passages import Passage
from agentaudit.shared.explain.results import Reason, Source
from agentaudit.shared.explain.terms import Term
from agentaudit.shared.explain.value_conflicts import find_rivals

# Shares of a claim's wording.
_NEAR = 0.12  # for an unsupported claim to list its nearest sources
_COMPARABLE = 0.5  # for a document to be in conflict with it


@dataclass(frozen=True)
class Judgment:
    match: Match
    reason: Reason | None  # None if the claim is supported
    unsourced: list[Term]
    passages: list[Passage]


def judge(claim: Claim, evidence: Evidence, context: Context) -> Judgment:
    match = find_match(claim, evidence, context)
    unsourced = [term for term in claim.figures if not evidence.holding(term)]
    passages = sorted(match.chosen, key=_is_arguments)
    # A year is often understood, so it decides only where the sources name other years.
    if any(term.sort != "year" or evidence.has_years for term in unsourced):
        return Judgment(match, "figure", unsourced, _nearest(match, passages))
    on_values = values.rests_on_values(match)
    if on_values or match.share >= _COMPARABLE:
        for conflict in chain(find_denials(match), find_rivals(match, evidence, context)):
            # What the user wished for, or the model asked for, is no fact to contradict.
            if not conflict.is_users and not _is_arguments(conflict):
                return Judgment(match, "conflict", unsourced, [conflict])
    is_enough = values.is_enough if on_values else wording.is_enough
    if all(map(_is_arguments, passages)) or not is_enough(match):
        return Judgment(match, "wording", unsourced, _nearest(match, passages))
    return Judgment(match, None, unsourced, passages)


def sources_of(passages: list[Passage]) -> tuple[Source, ...]:
    """Fields that follow one another become one source."""
    merged: list[tuple[Passage, int, int]] = []
    for passage in passages:
        for place, (first, start, end) in enumerate(merged):
            if passage.record and first.record is passage.record:
                between = first.document.text[min(end, passage.end) : max(start, passage.start)]
                if not between.strip(", \n"):
                    merged[place] = first, min(start, passage.start), max(end, passage.end)
                    break
        else:
            merged.append((passage, passage.start, passage.end))
    return tuple(replace(p.document.place, start=start, end=end) for p, start, end in merged)


def _is_arguments(passage: Passage) -> bool:
    return passage.document.place.part == "arguments"


def _nearest(match: Match, passages: list[Passage]) -> list[Passage]:
    return passages[:3] if match.share >= _NEAR else []
