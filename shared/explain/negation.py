"""Finds passages that deny what a claim states, or state what it denies."""

from collections import defaultdict
from collections.abc import Iterator

from agentaudit.shared.explain.lexicon import OPPOSITES
from agentaudit.shared.explain.matching import Match
from agentaudit.shared.explain.passages import Passage, keys_of
from agentaudit.shared.explain.terms import Term

# Shares of a clause.
_SAME_WORDING = 0.7
_SAME_TOPIC = 0.5


def find_denials(match: Match) -> Iterator[Passage]:
    yield from _negation_slipped_in(match)
    for clause in match.clauses:
        yield from _flipped(match, clause)
        yield from _opposed(match, clause)


def _negation_slipped_in(match: Match) -> Iterator[Passage]:
    """The same three terms in a row, and only one side has a negation before the second."""
    stated: dict[tuple[str, ...], dict[bool, Passage]] = defaultdict(dict)
    for passage in match.chosen:
        if not passage.is_users:
            for run, negated in _runs(passage.terms):
                stated[run].setdefault(negated, passage)
    for run, negated in _runs(match.claim.terms):
        if stated[run].keys() == {not negated}:
            yield stated[run][not negated]


def _runs(terms: list[Term]) -> Iterator[tuple[tuple[str, ...], bool]]:
    solid = [term for term in terms if term.needs and (term.kind != "light" or term.negated)]
    keys = [term.hint or term.needs[0] for term in solid]
    for i in range(1, len(solid) - 1):
        if solid[i - 1].clause == solid[i + 1].clause:
            yield tuple(keys[i - 1 : i + 2]), solid[i].negated


def _flipped(match: Match, clause: list[int]) -> Iterator[Passage]:
    """One side denies a term that the other states, and no passage as close agrees."""
    terms = [match.claim.terms[i] for i in clause]
    denies = any(term.negated for term in terms)
    if len(match.claim.figures) > 1 and any(t.negated and t.kind == "figure" for t in terms):
        return  # "$375, not $299" corrects a figure
    fits = {passage: match.weigh(clause, row) for passage, row in match.candidates.items()}
    closest = max(fits.values(), default=0)
    least = _SAME_TOPIC if denies else _SAME_WORDING
    differing = []
    for passage, fit in fits.items():
        if passage.record:
            if passage in match.chosen and _field_differs(passage, terms, denies):
                yield passage
        elif fit == closest >= least * match.weigh(clause) and not passage.asks:
            if not _prose_differs(passage, terms, denies):
                return
            differing.append(passage)
    yield from differing


def _field_differs(field: Passage, terms: list[Term], denies: bool) -> bool:
    if field.flag is None:
        values = keys_of(field.terms)
        stated = not any(term.negated for term in field.terms)
        named = [term for term in terms if values.intersection(term.needs)]
        if stated:
            return any(term.negated and term.kind != "figure" for term in named)
        return bool(named) and not denies
    named = [
        term for term in terms if term.kind != "light" and field.label.intersection(term.needs)
    ]
    if field.flag:
        return any(term.negated for term in named)
    counts = any(term.sort == "number" for term in (*terms, *field.terms))
    return bool(named) and not denies and not counts


def _prose_differs(passage: Passage, terms: list[Term], denies: bool) -> bool:
    wanted = {key for term in terms for key in term.needs}
    shared = [term for term in passage.terms if wanted.intersection(term.offers)]
    if denies:
        denied = {key for term in terms if term.negated for key in term.needs}
        denying = {term.clause for term in passage.terms if term.negated}
        same = [term for term in shared if denied.intersection(term.offers)]
        return not any(term.clause in denying for term in same) if same else not denying
    stated = keys_of([term for term in shared if not term.negated])
    return any(
        term.negated and stated.isdisjoint(term.needs) and _is_main_clause(term.clause, shared)
        for term in shared
    )


def _is_main_clause(clause: int, shared: list[Term]) -> bool:
    return 2 * sum(term.weight for term in shared if term.clause == clause) >= sum(
        term.weight for term in shared
    )


def _opposed(match: Match, clause: list[int]) -> Iterator[Passage]:
    """The claim says "cancelled", no source does, and its source says "delivered"."""
    terms = match.claim.terms
    claimed = {key for term in terms for key in term.needs}
    if any(terms[i].negated for i in clause):
        return
    for place in clause:
        others = {other for key in terms[place].needs for other in OPPOSITES.get(key, ())} - claimed
        if not others or match.covered[place] == 1:
            continue
        rest = [i for i in clause if terms[i].needs[-1] != terms[place].needs[-1]]
        for passage, row in match.chosen.items():
            if not passage.record and match.weigh(rest, row) < _SAME_WORDING * match.weigh(rest):
                continue
            for near in passage.record.fields if passage.record else [passage]:
                if any(others.intersection(t.offers) and not t.negated for t in near.terms):
                    yield near
