"""Finds a passage that has a claim's wording and says something else."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

from agentaudit.api.explain.evidence import Evidence
from agentaudit.api.explain.lexicon import OPPOSITES
from agentaudit.api.explain.matching import Context, Match
from agentaudit.api.explain.passages import Passage, keys_of
from agentaudit.api.explain.terms import Term

# Shares of a clause.
_SAME_WORDING = 0.7
_SAME_TOPIC = 0.5


def find_conflict(match: Match, evidence: Evidence, context: Context) -> Passage | None:
    if passage := _negation_slipped_in(match):
        return passage
    for clause in match.clauses:
        others = _other_figures(match, clause, evidence, context)
        for passage in chain(_flipped(match, clause), _opposed(match, clause), others):
            # What the user wished for, or the model asked for, is no fact to contradict.
            if not passage.is_users and passage.document.place.part != "arguments":
                return passage
    return None


def _negation_slipped_in(match: Match) -> Passage | None:
    """The same three terms in a row, and only one side has a negation before the second."""
    stated: dict[tuple[str, ...], dict[bool, Passage]] = defaultdict(dict)
    for passage in match.chosen:
        if not passage.is_users:
            for run, negated in _runs(passage.terms):
                stated[run].setdefault(negated, passage)
    for run, negated in _runs(match.claim.terms):
        if stated[run].keys() == {not negated}:
            return stated[run][not negated]
    return None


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
    says_zero = any("#0" in term.needs for term in terms)
    return (
        bool(named) and not denies and not says_zero and not any(t.sort == "number" for t in terms)
    )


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
            for near in passage.record.fields[:100] if passage.record else [passage]:
                if any(others.intersection(t.offers) and not t.negated for t in near.terms):
                    yield near


def _other_figures(
    match: Match, clause: list[int], evidence: Evidence, context: Context
) -> Iterator[Passage]:
    """The figure is in a source, but as something else: the clause's words go with another."""
    terms = match.claim.terms
    words = [i for i in clause if terms[i].kind != "figure"]
    subject = match.claim.ids or context.subject
    for place in clause:
        term = terms[place]
        holders = [p for p, row in match.candidates.items() if row[place] == 1]
        if term.sort in ("", "id") or not holders:
            continue
        if all(holder.record for holder in holders):
            yield from _rival_fields(match, term, holders, evidence, subject)
        best = max(match.weigh(words, match.candidates[holder]) for holder in holders)
        for passage, row in match.chosen.items():
            fit = match.weigh(words, row)
            close = fit >= max(best + 1, _SAME_WORDING * match.weigh(words))
            if close and not passage.record and _has_rival(passage, terms, place):
                yield passage


def _has_rival(passage: Passage, terms: list[Term], place: int) -> bool:
    """Another figure of its sort stands before the same unit, or after the same word."""
    claimed = {key for term in terms for key in term.needs}
    step = 1 if place + 1 < len(terms) and terms[place + 1].clause == terms[place].clause else -1
    if place + step < 0:
        return False
    beside = {*terms[place + step].needs, terms[place + step].hint}
    return any(
        other.sort == terms[place].sort
        and claimed.isdisjoint(other.offers)
        and 0 <= i + step < len(passage.terms)
        and beside.intersection(passage.terms[i + step].offers)
        for i, other in enumerate(passage.terms)
    )


def _rival_fields(
    match: Match, figure: Term, holders: list[Passage], evidence: Evidence, subject: frozenset[str]
) -> Iterator[Passage]:
    terms = match.claim.terms
    claimed = {key for term in terms for key in term.needs}
    said = {key for term in terms if term.kind != "figure" for key in term.needs}
    best = max(holders, key=lambda holder: len(holder.label & said))
    if len(match.claim.figures) > 3 or not best.record:
        return

    def is_rival(field: Passage) -> bool:
        figures = [term for term in field.terms if term.sort == figure.sort]
        return bool(figures) and all(claimed.isdisjoint(term.offers) for term in figures)

    # The business fare, given as the economy fare.
    for field in best.record.fields[:100]:
        if field.label & said > best.label & said and best.label & said and is_rival(field):
            yield field
    # One flight's fare, given as another's.
    if subject and not any(holder.nearness(subject) for holder in holders):
        for field in evidence.labelled(best.label):
            if field.document is best.document and field.nearness(subject) and is_rival(field):
                yield field
