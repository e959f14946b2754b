"""Chooses the few passages that together cover most of a claim."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from agentaudit.shared.explain.claims import Claim
from agentaudit.shared.explain.evidence import Evidence
from agentaudit.shared.explain.passages import Passage, keys_of
from agentaudit.shared.explain.terms import Term

_MAX_SOURCES = 12
_HINT = 0.2  # for a word's beginning, or a character without its neighbours
_ASKED = 0.5  # for a word that the user only asked about
_ECHOED = 0.65  # of a claim, for the user's words to be its source
_MIN_GAIN = 1.0

Credits = list[float]  # how well each term is matched, from 0 to 1


@dataclass(frozen=True)
class Context:
    """What the answer says around a sentence."""

    subject: frozenset[str] = frozenset()  # the ids in the lines that it stands under
    recent: frozenset[str] = frozenset()  # the ids last mentioned
    cited: frozenset[int | None] = frozenset()


@dataclass(frozen=True)
class Match:
    claim: Claim
    candidates: dict[Passage, Credits]
    chosen: dict[Passage, Credits]  # best first

    @cached_property
    def covered(self) -> Credits:
        rows = [[0.0] * len(self.claim.terms), *self.chosen.values()]
        return [max(column) for column in zip(*rows, strict=True)]

    @property
    def share(self) -> float:
        everything = list(range(len(self.claim.terms)))
        return self.weigh(everything, self.covered) / self.weigh(everything)

    @cached_property
    def clauses(self) -> list[list[int]]:
        """The positions of each clause's terms."""
        clauses = defaultdict(list)
        for place, term in enumerate(self.claim.terms):
            clauses[term.clause].append(place)
        return list(clauses.values())

    def share_of_words(self, credits: Credits) -> float:
        """Figures are left out: they are checked one by one."""
        words = [i for i, term in enumerate(self.claim.terms) if term.kind != "figure"]
        if all(self.claim.terms[i].kind == "light" for i in words):
            return max(credits)
        return self.weigh(words, credits) / self.weigh(words)

    def weigh(self, places: list[int], credits: Credits | None = None) -> float:
        terms = self.claim.terms
        return sum(terms[i].weight * (1 if credits is None else credits[i]) for i in places)


def find_match(claim: Claim, evidence: Evidence, context: Context) -> Match:
    terms = claim.terms
    named = (term.needs for term in terms if term.kind in ("figure", "name"))
    anchors = frozenset(() if claim.ids else context.subject or context.recent).union(*named)
    rows = {passage: _credits(terms, passage) for passage in evidence.candidates(terms, anchors)}
    worth = [term.weight * evidence.rarity(term) for term in terms]
    whole = sum(worth)
    hits, leaning = {}, {}
    for passage, row in rows.items():
        if _is_relevant(claim, passage, row, anchors):
            hits[passage] = [(i, credit) for i, credit in enumerate(row) if credit]
            shared = sum(worth[i] * credit for i, credit in hits[passage]) / whole
            leaning[passage] = (1 + 0.3 * shared) * _leaning(passage, anchors, context)
            if claim.denies and passage.flag is False:
                leaning[passage] *= 1.5

    covered = [0.0] * len(terms)
    chosen: dict[Passage, Credits] = {}

    def merit(passage: Passage) -> float:
        new = sum(worth[i] * (c - covered[i]) for i, c in hits[passage] if c > covered[i])
        beside = passage.record and any(other.record is passage.record for other in chosen)
        return new * leaning[passage] * (1.2 if beside else 1)

    while hits and len(chosen) < _MAX_SOURCES and merit(best := max(hits, key=merit)):
        gain = sum(terms[i].weight for i, c in hits.pop(best) if c == 1 > covered[i])
        if gain >= _MIN_GAIN / (2 if best.record else 1) or not chosen:
            chosen[best] = rows[best]
            covered = list(map(max, covered, rows[best]))
        elif not best.record:
            break
    return Match(claim, rows, chosen)


def _credits(terms: list[Term], passage: Passage) -> Credits:
    keys = passage.keys
    row = [_HINT * (term.hint in keys) if keys.isdisjoint(term.needs) else 1.0 for term in terms]
    if passage.is_users and passage.asks:
        for place, term in enumerate(terms):
            names_an_id = any(after.sort == "id" for after in terms[place + 1 : place + 3])
            if term.kind not in ("figure", "name") and not names_an_id:
                row[place] = min(row[place], _ASKED)
    return row


def _is_relevant(claim: Claim, passage: Passage, row: Credits, anchors: frozenset[str]) -> bool:
    """Rules out coincidences: a field's name without its value, a small number or a year by
    itself, and the stray words that any reply shares with what the user said.
    """
    matched = [term for term, credit in zip(claim.terms, row, strict=True) if credit > _HINT]
    if passage.record:
        values = keys_of(passage.terms)
        # A count of 0 answers "none left", and is no source for other talk of its name.
        if (
            passage.flag is not None
            and (claim.denies or "#0" not in values)
            and any(
                term.kind != "light" and passage.label.intersection(term.needs) for term in matched
            )
        ):
            return True
        held = [term for term in matched if values.intersection(term.needs)]
        if all(term.kind == "word" and _is_small_number(term) for term in held):
            # "One" and "three" must count the thing that the field counts.
            counted = (b for a, b in pairwise(claim.terms) if a in held)
            return any(passage.label.intersection(term.needs) for term in counted)
        sorts = {term.sort for term in held}
        if sorts == {"year"} and any(term.sort == "date" for term in claim.terms):
            return False
        if claim.is_chinese or passage.is_bare:
            return True  # its name is in another language, or it has none
    if passage.is_users and not any(term.kind in ("figure", "name") for term in matched):
        share = sum(term.weight * credit for term, credit in zip(claim.terms, row, strict=True))
        return share >= _ECHOED * sum(term.weight for term in claim.terms)
    if len(matched) == 1 and len(claim.terms) > 1 and _is_small_number(matched[0]):
        alone = len(passage.terms) == 1 and not passage.record  # the user's reply "3"
        return matched[0].kind == "figure" and (alone or passage.nearness(anchors) > 0)
    return True


def _is_small_number(term: Term) -> bool:
    return term.needs[0].startswith("#") and len(term.needs[0]) <= 3


def _leaning(passage: Passage, anchors: frozenset[str], context: Context) -> float:
    """Among equals: what was cited, this run, tools before the user, and the right record."""
    place = passage.document.place
    leaning = 1.0 if place.turn is None else 0.8
    if place.kind == "user_input":
        leaning *= 0.7
    elif place.part == "arguments":
        leaning *= 0.2
    elif passage.reference is not None and passage.reference in context.cited:
        leaning *= 1.2
    return leaning * (1 + 0.2 * min(passage.nearness(anchors), 5))
