"""An index of passages, by the keys of their terms."""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from heapq import nlargest

from agentaudit.shared.explain.lexicon import IDENTIFYING, key_of
from agentaudit.shared.explain.passages import Passage
from agentaudit.shared.explain.terms import Term

_BEST = 24
_MAX_CANDIDATES = 80
_MAX_HOLDERS = 120
_FREE_TEXT = frozenset(map(key_of, ("query", "q", "thought", "text", "message", "question")))


def is_evidence(passage: Passage) -> bool:
    """A tool's arguments are the model's own words. They count only where they say what the
    result is about: an id, a date or a short name, and never an amount or free text.
    """
    if passage.document.place.part != "arguments":
        return True
    if not passage.record or passage.flag is not None or passage.label & _FREE_TEXT:
        return False
    if any(term.sort == "number" for term in passage.terms):
        return bool(passage.label & IDENTIFYING)
    return sum(term.weight for term in passage.terms if term.kind != "figure") <= 3


class Evidence:
    def __init__(self, passages: Iterable[Passage]) -> None:
        self.passages = list(passages)
        self._postings: defaultdict[str, list[Passage]] = defaultdict(list)
        for passage in self.passages:
            for key in passage.keys:
                self._postings[key].append(passage)

    @cached_property
    def has_years(self) -> bool:
        return any(term.sort == "year" for passage in self.passages for term in passage.terms)

    def holding(self, term: Term) -> list[Passage]:
        """The first passages that match the term."""
        return [p for key in term.needs for p in self._postings.get(key, ())[:_MAX_HOLDERS]]

    def labelled(self, label: frozenset[str]) -> list[Passage]:
        """The first fields that have just this name."""
        fewest = min((self._postings[key] for key in label), key=len, default=[])
        return [passage for passage in fewest[: 5 * _MAX_HOLDERS] if passage.label == label]

    def rarity(self, term: Term) -> float:
        """Near 0 for a term that is everywhere, and 1 for one that is in a single passage."""
        count = max(len(self._postings.get(key, ())) for key in term.needs)
        size = len(self.passages) + 2
        return math.log(1 + size / max(count, 1)) / math.log(1 + size)

    def candidates(self, terms: list[Term], anchors: frozenset[str]) -> list[Passage]:
        """The passages that share most with the terms, and the best for each figure and name."""
        scores: defaultdict[Passage, float] = defaultdict(float)
        holders = [dict.fromkeys(self.holding(term)) for term in terms]
        for term, passages in zip(terms, holders, strict=True):
            worth = term.weight * self.rarity(term)
            for passage in passages:
                scores[passage] += worth
        found = nlargest(_BEST, scores, key=scores.__getitem__)
        for term, passages in zip(terms, holders, strict=True):
            if term.kind in ("figure", "name") and len(found) < _MAX_CANDIDATES:
                found += nlargest(4, passages, key=lambda p: scores[p] + p.nearness(anchors))
            elif term.kind != "light" and len(found) < _MAX_CANDIDATES:
                found += nlargest(1, passages, key=scores.__getitem__)
        return list(dict.fromkeys(found))
