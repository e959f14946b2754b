"""Chooses the few passages that together cover most of a claim."""

from dataclasses import dataclass

from agentaudit.api.explain.evidence import Evidence
from agentaudit.api.explain.passages import Passage
from agentaudit.api.explain.terms import Term

_MOST_SOURCES = 8
_HINT = 0.5
_LEAST_GAIN = 0.5


@dataclass(frozen=True)
class Match:
    terms: list[Term]
    credits: dict[Passage, list[float]]  # best passage first; for each, 0 to 1 by term

    @property
    def covered(self) -> list[float]:
        rows = [[0.0] * len(self.terms), *self.credits.values()]
        return [max(column) for column in zip(*rows, strict=True)]


def credit(term: Term, keys: frozenset[str] | set[str]) -> float:
    return 1.0 if not keys.isdisjoint(term.needs) else _HINT if term.hint in keys else 0.0


def find_match(terms: list[Term], evidence: Evidence, subject: frozenset[str]) -> Match:
    """`subject` holds the ids that the answer last spoke of: it picks among records."""
    worth = [term.weight * evidence.rarity(term) for term in terms]
    anchors = subject.union(*(term.needs for term in terms if term.kind in ("figure", "name")))
    rows = {passage: _credits(terms, passage) for passage in evidence.candidates(terms)}
    leaning = {passage: _leaning(passage, anchors) for passage in rows}
    hits = {passage: [(i, c) for i, c in enumerate(row) if c] for passage, row in rows.items()}
    covered = [0.0] * len(terms)
    chosen: dict[Passage, list[float]] = {}

    def merit(passage: Passage) -> float:
        new = sum(worth[i] * (c - covered[i]) for i, c in hits[passage] if c > covered[i])
        shared = sum(worth[i] * c for i, c in hits[passage])
        return new * (1 + 0.3 * shared / sum(worth)) * leaning[passage]

    while hits and len(chosen) < _MOST_SOURCES:
        best = max(hits, key=merit)
        gain = sum(terms[i].weight * max(c - covered[i], 0) for i, c in hits.pop(best))
        if chosen and gain < _LEAST_GAIN:
            break
        chosen[best] = rows[best]
        covered = list(map(max, covered, rows[best]))
    return Match(terms, chosen)


def _credits(terms: list[Term], passage: Passage) -> list[float]:
    return [credit(term, passage.keys) for term in terms]


def _leaning(passage: Passage, anchors: frozenset[str]) -> float:
    """Among equals: this run over earlier ones, tools over the user, and the right record."""
    place = passage.document.place
    leaning = 1.0 if place.turn is None else 0.9
    if place.kind == "user_input":
        leaning *= 0.7
    if place.part == "arguments":
        leaning *= 0.3
    if passage.record:
        near = {key for record in passage.record.lineage() for key in anchors & record.values}
        leaning *= 1 + 0.3 * len(near - passage.keys)
    return leaning
