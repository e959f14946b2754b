"""Decides whether documents hold enough of a claim's wording.

A logistic model for each script weighs a few measures. `benchmarks/explain.py` fits the weights.
"""

import math
import re
from typing import NamedTuple

from agentaudit.shared.explain.matching import Match

_STRETCH = 12  # terms
_COPIED = 8  # characters
_MIN_SHARE = 0.5  # the model knows long sentences; a short one can miss little and be new
_NOT_LETTERS = re.compile(r"\W+")


class Measures(NamedTuple):
    bias: float
    coverage: float  # the share matched, each clause by its one best passage
    gap: float  # the most weight missing from any one stretch
    ending: float  # the weight missing from the last stretch, where a sentence makes its point
    reworded: float  # the log of the longest run that is not copied letter for letter
    names: float  # names that no chosen passage has


CHINESE = Measures(bias=1.27, coverage=5.79, gap=0, ending=-0.61, reworded=-1.36, names=0)
ENGLISH = Measures(bias=0.65, coverage=1.67, gap=-0.17, ending=0, reworded=0, names=-1.0)


def is_enough(match: Match) -> bool:
    return match.share_of_words(match.covered) > _MIN_SHARE and model_accepts(match)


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
