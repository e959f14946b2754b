"""Finds passages that give another figure or name in the place of a claim's."""

from collections.abc import Iterator

from agentaudit.shared.explain.evidence import Evidence
from agentaudit.shared.explain.matching import Context, Match
from agentaudit.shared.explain.passages import Passage
from agentaudit.shared.explain.terms import Term

_SAME_WORDING = 0.7  # of a clause
_SHORT = 8  # terms: in a longer claim, a word may not belong to the figure


def find_rivals(match: Match, evidence: Evidence, context: Context) -> Iterator[Passage]:
    for clause in match.clauses:
        yield from _other_figures(match, clause, evidence, context)
    yield from _other_name(match)


def _other_name(match: Match) -> Iterator[Passage]:
    """A short claim is one passage's words, but for a name where that passage has another."""
    terms = match.claim.terms
    claimed = {key for term in terms for key in term.needs}
    for passage, row in match.chosen.items():
        missing = [term.kind for term, credit in zip(terms, row, strict=True) if credit < 1]
        if missing == ["name"] and 2 < len(terms) <= _SHORT and match.share < 1:
            names = (term for term in passage.terms if term.kind == "name")
            if any(claimed.isdisjoint(name.needs) for name in names):
                yield passage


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
        if not any(holder.record for holder in holders):
            yield from _own_fields(match, clause, term, holders)
        for passage, row in match.chosen.items():
            fit = match.weigh(words, row)
            close = fit >= max(best + 1, _SAME_WORDING * match.weigh(words))
            if close and not passage.record and _has_rival(passage, terms, place):
                yield passage


def _own_fields(
    match: Match, clause: list[int], figure: Term, holders: list[Passage]
) -> Iterator[Passage]:
    """A policy's figure, given for a record that has a figure of its own under those words."""
    terms = [match.claim.terms[i] for i in clause]
    said = {term.needs[-1] for term in terms if term.kind != "figure"}
    least = max(2, *(len(holder.keys & said) for holder in holders))
    for passage in match.chosen:
        if passage.record and any(t.sort == "id" and t.needs[0] in passage.keys for t in terms):
            for field in passage.record.fields:
                if len(field.label & said) >= least and _gives_another(field, figure, match):
                    yield field


def _gives_another(field: Passage, figure: Term, match: Match) -> bool:
    claimed = {key for term in match.claim.figures for key in term.needs}
    figures = [term for term in field.terms if term.sort == figure.sort]
    return bool(figures) and all(claimed.isdisjoint(term.offers) for term in figures)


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
    said = {key for term in terms if term.kind != "figure" for key in term.needs}
    best = max(holders, key=lambda holder: len(holder.label & said))
    if len(terms) > _SHORT or not best.record:
        return

    # The business fare, given as the economy fare.
    for field in best.record.fields:
        if (
            field.label & said > best.label & said
            and best.label & said
            and _gives_another(field, figure, match)
        ):
            yield field
    # One flight's fare, given as another's.
    if subject and not any(holder.nearness(subject) for holder in holders):
        for field in evidence.labelled(best.label):
            if (
                field.document is best.document
                and field.nearness(subject)
                and _gives_another(field, figure, match)
            ):
                yield field
