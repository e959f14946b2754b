"""Decides whether a tool's values, or what the user said, support a claim.

An answer names such values in words of its own, so the model for documents does not apply.
There is no labelled data for this case: the rule is set by reasoning.
"""

import re

from agentaudit.shared.explain.claims import Claim
from agentaudit.shared.explain.matching import Credits, Match
from agentaudit.shared.explain.passages import Passage, keys_of
from agentaudit.shared.explain.terms import Term

_MIN_SHARE = 0.65
_MIN_SHARE_OF_CLAUSE = 0.5
_SHORT_CLAUSE = 3  # in weight: such a clause counts only as part of the whole
_TERSE = 200  # characters of a tool's result that is a message, not a document
_LIGHT_CREDIT = 0.7
_GLOSS = re.compile(r"(?:[A-Z][\w.]{0,20}[ -]){1,6}\([A-Z]{2,5}\)")  # Houston (IAH)
_LABEL = re.compile(r"[^:：\d]{1,30}[:：](?=.*\w)")  # Trip type: one-way


def rests_on_values(match: Match) -> bool:
    def is_value(passage: Passage) -> bool:
        terse = passage.document.place.kind == "tool_call" and len(passage.document.text) < _TERSE
        return passage.record is not None or (terse and bool(match.claim.figures))

    return any(map(is_value, match.chosen)) or all(passage.is_users for passage in match.chosen)


def is_enough(match: Match) -> bool:
    for term, credit in zip(match.claim.terms, match.covered, strict=True):
        if credit < 1 and term.sort not in ("", "year"):
            return False
        if term.negated and not _is_denied(term, match):
            return False
    credits = _with_names_of_values(match)
    return match.share_of_words(credits) >= _MIN_SHARE and all(
        match.weigh(clause, credits) > _MIN_SHARE_OF_CLAUSE * match.weigh(clause)
        for clause in match.clauses
        if match.weigh(clause) >= _SHORT_CLAUSE
    )


def _is_denied(term: Term, match: Match) -> bool:
    """A denial needs a source that denies something too."""
    if term.kind == "figure" and len(match.claim.figures) > 1:
        return True  # "$375, not $299" corrects a figure
    return any(
        passage.flag is False
        or (passage.keys.intersection(term.needs) and any(t.negated for t in passage.terms))
        for passage in match.chosen
    )


def _with_names_of_values(match: Match) -> Credits:
    """Credits the words that name fields nearby, and lets each value excuse words beside it."""
    terms, credits = match.claim.terms, list(match.covered)
    names = _names_of_fields(match)
    for place, term in enumerate(terms):
        if names.intersection(term.needs):
            credits[place] = 1
        elif term.kind == "light":
            credits[place] = max(credits[place], _LIGHT_CREDIT)
    for gloss in _GLOSS.finditer(match.claim.text):
        inside = [i for i, term in enumerate(terms) if gloss.start() <= term.start < gloss.end()]
        if inside and credits[inside[-1]] == 1:
            for place in inside:
                credits[place] = 1
    if label := _LABEL.match(match.claim.text):
        count = sum(term.start < label.end() for term in terms)
        if all(credit == 1 for credit in match.covered[count:]):
            credits[:count] = [max(credit, _LIGHT_CREDIT) for credit in credits[:count]]
    for passage in match.chosen:
        if passage.record or passage.document.place.kind == "tool_call":
            _excuse(match, passage, credits)
    return credits


def _names_of_fields(match: Match) -> set[str]:
    names: set[str] = set()
    for passage in match.chosen:
        if passage.record:
            names.update(*(record.label for record in passage.record.lineage()))
            names.update(*(field.label for field in passage.record.fields if field.flag is None))
    return names


def _excuse(match: Match, passage: Passage, credits: Credits) -> None:
    terms, values = match.claim.terms, keys_of(passage.terms)
    for clause in match.clauses:
        for at in clause:
            if terms[at].kind in ("figure", "name") and values.intersection(terms[at].needs):
                allowance = _allowance(terms[at], passage, match.claim)
                for _, place in sorted((abs(place - at), place) for place in clause):
                    term = terms[place]
                    if credits[place] < 1 and _is_plain(term) and term.weight <= allowance:
                        credits[place], allowance = 1, allowance - term.weight
                return


def _is_plain(term: Term) -> bool:
    return term.kind in ("word", "character")


def _allowance(value: Term, passage: Passage, claim: Claim) -> float:
    """The weight of words that one value excuses: more, the less the tool said about it."""
    if value.sort == "id":
        return 0  # what is said about an id is the claim
    if passage.is_bare:
        return 8
    distinctive = value.kind == "figure" and value.end - value.start > 2
    return 2.5 if distinctive or claim.is_chinese else 1
