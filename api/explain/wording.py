"""Decides whether enough of a claim's wording was found.

Prose is judged by a logistic model over a few measures, which `benchmarks/explain.py --fit`
fits. There is no labelled data for JSON, so its rule is set by reasoning.
"""

import math
import re
from typing import NamedTuple

from agentaudit.api.explain.matching import Credits, Match
from agentaudit.api.explain.passages import Passage, keys_of
from agentaudit.api.explain.terms import Term

_STRETCH = 8  # terms
_COPIED = 8  # characters
_LEAST_SHARE = 0.5  # the model knows long sentences; a short one can miss little and be new
_LEAST_SHARE_OF_VALUES = 0.65
_TERSE = 200  # characters of a tool's result that is a message, not a document
_NOT_LETTERS = re.compile(r"\W+")


class Measures(NamedTuple):
    bias: float
    coverage: float  # the share matched, each clause by its one best passage
    gap: float  # the most weight missing from any one stretch
    ending: float  # the weight missing from the last stretch, where a sentence makes its point
    reworded: float  # the log of the longest run that is not copied letter for letter
    names: float  # names that no chosen passage has


CHINESE = Measures(bias=1.3, coverage=5.7, gap=0, ending=-0.75, reworded=-1.43, names=0)
ENGLISH = Measures(bias=0.65, coverage=1.77, gap=-0.23, ending=0, reworded=0, names=-0.98)


def is_enough(match: Match) -> bool:
    if is_prose(match):
        return _share_of_words(match, match.covered) > _LEAST_SHARE and model_accepts(match)
    for term, credit in zip(match.claim.terms, match.covered, strict=True):
        if credit < 1 and term.sort not in ("", "year"):
            return False
        if term.negated and not _is_denied(term, match):
            return False
    credits = _with_names_of_values(match)
    longer = (clause for clause in match.clauses if match.weigh(clause) >= 3)
    return _share_of_words(match, credits) >= _LEAST_SHARE_OF_VALUES and all(
        match.weigh(clause, credits) > _LEAST_SHARE * match.weigh(clause) for clause in longer
    )


def is_prose(match: Match) -> bool:
    """Whether it rests on documents, and not on a tool's values or on what the user said."""
    if any(passage.record for passage in match.chosen):
        return False
    tools = [p for p in match.chosen if p.document.place.kind == "tool_call"]
    terse = any(len(p.document.text) < _TERSE for p in tools) and bool(match.claim.figures)
    return not terse and not all(passage.is_users for passage in match.chosen)


def _is_denied(term: Term, match: Match) -> bool:
    """A denial needs a source that denies something too."""
    return any(
        passage.flag is False or any(other.negated for other in passage.terms)
        for passage in match.chosen
        if term.kind == "figure" or passage.flag is False or passage.keys.intersection(term.needs)
    ) or (term.kind == "figure" and len(match.claim.figures) > 1)


def model_accepts(match: Match) -> bool:
    weights = CHINESE if match.claim.is_chinese else ENGLISH
    return sum(weight * value for weight, value in zip(weights, measure(match), strict=True)) > 0


def measure(match: Match) -> Measures:
    terms, rows = match.claim.terms, match.chosen.values()
    found = sum(max((match.weigh(c, row) for row in rows), default=0) for c in match.clauses)
    missing = [term.weight * (1 - c) for term, c in zip(terms, match.covered, strict=True)]
    names = sum(t.kind == "name" and c < 1 for t, c in zip(terms, match.covered, strict=True))
    return Measures(
        bias=1,
        coverage=found / sum(term.weight for term in terms),
        gap=max(sum(missing[i : i + _STRETCH]) for i in range(len(missing))),
        ending=sum(missing[-_STRETCH:]),
        reworded=math.log1p(_longest_reworded(match)),
        names=min(names, 2),
    )


def _longest_reworded(match: Match) -> int:
    around = (p.document.text[max(p.start - 200, 0) : p.end + 200] for p in match.chosen)
    source = _NOT_LETTERS.sub("", "".join(around)).lower()
    text = _NOT_LETTERS.sub("", match.claim.text).lower()
    longest = copied_to = 0
    for start in range(max(len(text) - _COPIED, 0) + 1):
        if text[start : start + _COPIED] in source:
            longest, copied_to = max(longest, start - copied_to), start + _COPIED
    return max(longest, len(text) - copied_to)


def _share_of_words(match: Match, credits: Credits) -> float:
    words = [i for i, term in enumerate(match.claim.terms) if term.kind != "figure"]
    if all(match.claim.terms[i].kind == "light" for i in words):
        return max(credits)
    return match.weigh(words, credits) / match.weigh(words)


def _with_names_of_values(match: Match) -> Credits:
    """An answer names a tool's value in words of its own, so a value excuses words beside it."""
    terms, credits = match.claim.terms, list(match.covered)
    records = (r for p in match.chosen if p.record for r in p.record.lineage())
    names = {key for record in records for key in record.label}
    names.update(
        key
        for p in match.chosen
        if p.record
        for f in p.record.fields[:100]
        if f.flag is None
        for key in f.label
    )
    for place, term in enumerate(terms):
        if term.kind == "light" or names.intersection(term.needs):
            credits[place] = max(credits[place], 0.7 if term.kind == "light" else 1)
    for passage in match.chosen:
        if passage.is_users or not (passage.record or passage.document.place.kind == "tool_call"):
            continue
        values = keys_of(passage.terms)
        held = (
            i
            for i, t in enumerate(terms)
            if t.kind in ("figure", "name") and values.intersection(t.needs)
        )
        if (at := next(held, None)) is None:
            continue
        allowance = _allowance(terms[at], passage, match.claim.is_chinese)
        clause = next(clause for clause in match.clauses if at in clause)
        for place in sorted(clause, key=lambda i: abs(i - at)):
            term = terms[place]
            excusable = term.kind in ("word", "character") or (
                term.kind == "name"
                and term.start < terms[at].start
                and ":" in match.claim.text[term.end : terms[at].start]
            )
            if credits[place] < 1 and excusable and term.weight <= allowance:
                credits[place], allowance = 1, allowance - term.weight
    return credits


def _allowance(value: Term, passage: Passage, is_chinese: bool) -> float:
    """The weight of words that one value excuses: more, the less the tool said about it."""
    if value.sort == "id":
        return 0  # what is said about an id is the claim
    if passage.is_bare:
        return 8
    distinctive = value.kind == "figure" and value.end - value.start > 2
    return 2.5 if distinctive or is_chinese else 1.5
