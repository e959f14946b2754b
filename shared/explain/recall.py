"""Chooses the earlier turns to read for an answer, at a cost that does not grow with their number.

The latest turns are always read. Once there are more, each turn is indexed by the keys of its words
and figures, and an older one is read again only for an answer that needs it.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from heapq import nlargest
from itertools import filterfalse, islice
from math import sqrt
from threading import Lock

from agentaudit.shared.explain import prefilter
from agentaudit.shared.explain.arguments import find_arguments
from agentaudit.shared.explain.claims import Claim
from agentaudit.shared.explain.documents import documents_of, has_evidence
from agentaudit.shared.explain.passages import Document, read_name
from agentaudit.shared.explain.terms import WEIGHTS, Term, read_terms
from agentaudit.shared.runs.conversation import Turn
from agentaudit.shared.runs.run import Run

RECENT_TURNS = 10
RECENT_BYTES = 1024 * 1024

_FOR_WORDING = 4  # older turns, beside those that are read for a figure
_FOR_ORIGINS = 3  # older turns that first gave an id which a later one repeats
_FOR_A_TEXT = 10  # older turns that may have an address
_MIN_SHARE = 0.1  # of a claim's weight, that an older turn must add. Less is a coincidence
_MAX_HOLDERS = 30  # of one key: the latest
_AT_ONCE = 20  # turns that are in memory while they are indexed
_EVIDENCE = " "  # a key that no text has, for a turn with a chunk or a tool result

ReadRuns = Callable[[Sequence[Turn]], dict[int, Run]]
"""Gives these turns' runs, by id, as far as they still exist."""


@dataclass
class TurnIndex:
    """For each key, the places in a history of the turns that have it. It holds no text."""

    ids: list[int] = field(default_factory=list)
    holders: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    lock: Lock = field(default_factory=Lock)


class EarlierTurns:
    """The turns before a run. The turns of one conversation share the `index`, in any order."""

    def __init__(self, turns: Sequence[Turn], read: ReadRuns, index: TurnIndex) -> None:
        self._turns = turns
        self._read = read
        self._index = index
        self._recent: dict[int, Run | None] = {}
        self.first_recent = max(len(turns) - RECENT_TURNS, 0)
        while sum([turn.size for turn in turns[self.first_recent :]]) > RECENT_BYTES:
            self.first_recent += 1

    def __len__(self) -> int:
        return len(self._turns)

    def select(self, claims: Iterable[Claim], own: list[Document]) -> dict[int, Run]:
        """Return the runs to read for an answer and for its run's documents, by their place."""
        places = set(range(self.first_recent, len(self)))
        if self.first_recent:
            own_keys = _keys(own) if prefilter.fits(own) else set()
            with self._index.lock:
                self._update_index()
                self._add_for_arguments(places, own)
                self._add_for_claims(places, claims, own_keys)
                # With none, the answer would seem to have nothing to be compared with.
                if places.isdisjoint(evidence := self._holders([_EVIDENCE])):
                    places.update(sorted(evidence)[-1:])
        return self.runs(sorted(places))

    def have_evidence(self) -> bool:
        """Return whether a turn has a chunk or a tool result."""
        if self.first_recent:
            with self._index.lock:
                self._update_index()
                return bool(self._holders([_EVIDENCE]))
        return any(map(has_evidence, self.runs(range(len(self))).values()))

    def holding(self, text: str) -> dict[int, Run]:
        """Return the latest runs, and the older ones that have most of a short text's terms."""
        places = set(range(self.first_recent, len(self)))
        if self.first_recent:
            with self._index.lock:
                self._update_index()
                scores = _scores({term: self._holders(term.needs) for term in read_terms(text)})
            places.update(nlargest(_FOR_A_TEXT, scores, key=lambda place: (scores[place], -place)))
        return self.runs(sorted(places))

    def _add_for_arguments(self, places: set[int], own: list[Document]) -> None:
        """Add a turn that has each argument. An id came from the first turn that had it."""
        firsts: dict[int, None] = {}
        for passage, argument in find_arguments(own):
            terms = [argument]
            if not argument.figure:
                terms = read_terms(passage.document.text[argument.start : argument.end])
            scores = _scores({term: self._holders(term.needs) for term in terms})
            best = max(scores.values(), default=0)
            equals = {place for place, score in scores.items() if score == best}
            if equals and not argument.figure:
                firsts[min(equals)] = None
            if equals and places.isdisjoint(equals):
                places.add(max(equals))
        places.update(list(islice(filterfalse(places.__contains__, firsts), _FOR_ORIGINS)))

    def _add_for_claims(self, places: set[int], claims: Iterable[Claim], own: set[str]) -> None:
        """Add a turn for each figure that is lacking, and those that add the most wording."""
        gains: defaultdict[int, float] = defaultdict(float)
        for claim in claims:
            lacking = [term for term in claim.terms if own.isdisjoint(term.needs)]
            holders = {term: self._holders(term.needs) for term in lacking}
            scores = _scores(holders)
            enough = _MIN_SHARE * sum(WEIGHTS[term.kind] for term in claim.terms)
            for term, held in holders.items():
                if held and places.isdisjoint(held):
                    best = _best_of(held, scores)
                    if term.figure:
                        places.add(best)
                    elif scores[best] >= enough:
                        gains[best] += _weight(term, held)
            if scores and scores[best := _best_of(scores, scores)] >= enough:
                at_hand = max((scores.get(place, 0) for place in places), default=0)
                gains[best] += scores[best] - at_hand
        useful = [place for place, gain in gains.items() if gain > 0 and place not in places]
        places.update(nlargest(_FOR_WORDING, useful, key=lambda place: (gains[place], place)))

    def _holders(self, keys: Sequence[str]) -> set[int]:
        """Return the places of the first turn and the latest ones that have one of these keys."""
        found: set[int] = set()
        for key in keys:
            places = self._index.holders.get(key, [])
            end = bisect_left(places, len(self))
            found.update(places[: min(end, 1)], places[max(end - _MAX_HOLDERS, 0) : end])
        return found

    def _update_index(self) -> None:
        index, ids = self._index, [turn.id for turn in self._turns]
        if index.ids[: len(ids)] != ids[: len(index.ids)]:  # a turn has come late, or has gone
            index.ids.clear()
            index.holders.clear()
        for start in range(len(index.ids), len(ids), _AT_ONCE):
            places = range(start, min(start + _AT_ONCE, len(ids)))
            keys = {place: _turn_keys(run, place) for place, run in self.runs(places).items()}
            for place in places:
                for key in keys.get(place, ()):
                    index.holders[key].append(place)
                index.ids.append(ids[place])

    def runs(self, places: Sequence[int]) -> dict[int, Run]:
        """Return the runs that still exist. The latest are read once, and kept."""
        found = {place: self._recent.get(place) for place in places}
        if unread := {place: self._turns[place] for place, run in found.items() if not run}:
            read = self._read(list(unread.values()))
            found |= {place: read.get(turn.id) for place, turn in unread.items()}
            self._recent |= {place: found[place] for place in unread if place >= self.first_recent}
        return {place: run for place, run in found.items() if run}


def _scores(holders: dict[Term, set[int]]) -> defaultdict[int, float]:
    """Return how much of some terms each turn has."""
    scores: defaultdict[int, float] = defaultdict(float)
    for term, places in holders.items():
        weight = _weight(term, places)
        for place in places:
            scores[place] += weight
    return scores


def _best_of(places: Iterable[int], scores: dict[int, float]) -> int:
    return max(places, key=lambda place: (scores[place], place))  # of equals, the latest


def _weight(term: Term, holders: set[int]) -> float:
    return WEIGHTS[term.kind] / sqrt(len(holders) + 1)  # a rare term says more


def _turn_keys(run: Run, place: int) -> set[str]:
    keys = _keys(documents_of(run, place))
    return keys | {_EVIDENCE} if has_evidence(run) else keys


def _keys(documents: list[Document]) -> set[str]:
    """Return the keys of the sources. A model wrote the arguments, which an error may repeat."""
    keys: set[str] = set()
    for document in documents:
        if document.failed and document.arguments:
            keys |= _keys_in(document) - _keys_in(document.arguments)
        elif not document.is_arguments:
            keys |= _keys_in(document) | read_name(document.topic).keys
    return keys


def _keys_in(document: Document) -> set[str]:
    keys: set[str] = set()
    for passage in document.read():
        keys.update(passage.values, passage.label)
    return keys
