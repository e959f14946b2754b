"""Finds the passages that a claim rests on: one for each value, and a few for its wording."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from heapq import nlargest
from math import sqrt

from agentaudit.shared.explain import lexicon
from agentaudit.shared.explain.claims import Claim
from agentaudit.shared.explain.figures import Figure
from agentaudit.shared.explain.passages import Document, Name, Passage, read_name
from agentaudit.shared.explain.terms import WORD, Term
from agentaudit.shared.values.cache import lazy

MAX_HOLDERS = 200  # the passages that are looked at for one key
IDENTIFYING = lexicon.keys("identifying")
FREE_TEXT = lexicon.keys("free_text")
_MAX_CANDIDATES = 30
_MAX_FIGURES = 30  # of one claim; the rest need only be in some source
_MAX_SOURCES = 12
_SPOKEN_OF = 1.6  # the rank gained by a field of a result that the answer has already used
_ECHOED = 0.8  # of a claim, for the user's words to be its source


class Corpus:
    """An index of the passages, by the keys that some terms look for."""

    def __init__(self, passages: list[Passage], terms: list[Term]) -> None:
        self.passages = [p for p in passages if not p.document.is_arguments or _is_evidence(p)]
        self.fields: defaultdict[Name, list[Passage]] = defaultdict(list)
        for passage in self.passages:
            if passage.record and not passage.document.is_arguments:
                self.fields[passage.name].append(passage)
        self.keys: set[str] = set()  # at least those that are there and that a term looks for
        self.postings: defaultdict[str, list[Passage]] = defaultdict(list)
        wanted = {key for term in terms for key in term.needs}
        self._index(wanted, hints={term.hint for term in terms})
        self.rounded: set[str] = set()  # the keys that terms gain here
        for term in terms:
            if term.figure and term.figure.step and self.keys.isdisjoint(term.needs):
                near = self._rounding_to(term.figure)
                term.needs += near
                self.rounded.update(near)
        if gained := self.rounded - wanted:
            self._index(gained, hints=set())
        self.keys.update(*{passage.label for passage in self.passages})
        topics = {one.topic for one in {p.document for p in self.passages} if not one.failed}
        self.keys.update(*(read_name(topic).keys for topic in topics))

    def _index(self, wanted: set[str], hints: set[str]) -> None:
        asked, postings = wanted | hints, self.postings
        for passage in self.passages:
            keys = asked & passage.values
            if not (keys or passage.flag):
                continue
            self.keys |= keys
            if passage.flag:  # "has parking" names only the field
                keys |= passage.name.head or passage.label
            for key in keys & wanted:
                postings[key].append(passage)
        for holders in postings.values():
            del holders[MAX_HOLDERS:]

    @lazy
    def is_mostly_prose(self) -> bool:
        """Whether the text within fields, such as reviews, is a fair part of what they hold."""
        fields = [passage for passage in self.passages if passage.label]
        return 4 * sum(p.end - p.start for p in fields if not p.record) > sum(
            p.end - p.start for p in fields
        )

    @lazy
    def figures(self) -> list[Figure]:
        return [figure for passage in self.passages for figure in passage.figures]

    @lazy
    def _numbers(self) -> list[tuple[float, str]]:
        return sorted({(abs(f.value), f.needs[0]) for f in self.figures if f.sort == "number"})

    def holding(self, term: Term) -> list[Passage]:
        """Return the first passages that match a term."""
        return [passage for key in term.needs for passage in self.postings.get(key, ())]

    def _rounding_to(self, figure: Figure) -> tuple[str, ...]:
        """Return the keys of the numbers that give this one when they are rounded or cut."""
        first = bisect_left(self._numbers, (abs(figure.value) - figure.step * 0.4999, ""))
        last = bisect_left(self._numbers, (abs(figure.value) + figure.step * 0.999, ""))
        return tuple(key for _, key in self._numbers[first:last][:10])


def _is_evidence(passage: Passage) -> bool:
    """Say whether an argument, which is the model's own words, may be a source.

    It counts only if it tells what its result is about: an id, a date or a short name.
    """
    if not passage.record or passage.flag or passage.label & FREE_TEXT:
        return False
    if any(figure.sort == "number" for figure in passage.figures):
        return passage.name.last in IDENTIFYING
    return passage.text.count(" ") <= 3


@dataclass(slots=True)
class Match:
    """A claim laid against the corpus. Each integer is a set of terms: see `Term.bits`."""

    claim: Claim
    subject: frozenset[str]  # the ids and names in the lines that it stands under
    anchors: frozenset[str] = frozenset()  # the keys that may say which record it is about
    hits: dict[Passage, int] = field(default_factory=dict)
    holders: dict[Term, list[Passage]] = field(default_factory=dict)  # of a figure, best first
    chosen: list[Passage] = field(default_factory=list)  # best first
    covered: int = 0  # by the chosen passages
    missing: list[Term] = field(default_factory=list)  # in no source

    def work_out(self, figure: Term) -> None:
        """Count a calculated figure as matched, with the few words that name it."""
        coincidences = self.holders.pop(figure, [])
        self.chosen = [one for one in self.chosen if one not in coincidences]
        clause = self.claim.clauses[figure.clause]
        words = self.claim.among(clause) if clause.bit_count() <= 10 * WORD else []
        self.excuse(figure.bits | sum(term.bits for term in words if not term.figure))

    def excuse(self, bits: int) -> None:
        self.covered |= bits
        self.missing = [term for term in self.missing if not term.bits & bits]


@dataclass
class Thread:
    """What the answer has spoken of so far. It decides only between equal passages."""

    ids: frozenset[str] = frozenset()  # the last mentioned
    documents: set[Document] = field(default_factory=set)

    def follow(self, match: Match) -> None:
        if match.claim.figures:
            self.ids = match.claim.ids or self.ids
            self.documents.update(passage.document for passage in match.chosen[:1])


def find_match(claim: Claim, corpus: Corpus, subject: frozenset[str], thread: Thread) -> Match:
    """Match a claim, and add what it is about to the thread."""
    match = Match(claim, subject, hits=_hits(claim, corpus))
    if corpus.fields:
        match.anchors = subject.union(*[term.needs for term in claim.terms if term.may_identify])
    ranks = _ranks(match, thread)
    _hold_figures(match, corpus, ranks)
    _cover(match, ranks)
    match.chosen.sort(key=ranks.__getitem__, reverse=True)
    thread.follow(match)
    match.missing = claim.terms
    if match.chosen:
        match.missing = [t for t in claim.terms if corpus.keys.isdisjoint(t.needs)]
        match.excuse(match.covered if corpus.fields else 0)
        if corpus.fields:
            _excuse_names(match)
        elif len(match.chosen) > 1 and not claim.is_chinese:
            _put_first(match, corpus, ranks)
    return match


def _put_first(match: Match, corpus: Corpus, ranks: dict[Passage, float]) -> None:
    """Lead with the sentence that has the most rare terms. A name that all have says little."""
    rarity = [
        (term.bits, min(term.bits.bit_count(), WORD) / sqrt(len(corpus.holding(term)) or 1))
        for term in match.claim.terms
    ]

    def worth(passage: Passage) -> float:
        hits = match.hits[passage]
        leaning = ranks[passage] / hits.bit_count()
        return leaning * sum(weight for bits, weight in rarity if bits & hits)

    best = max(match.chosen + nlargest(3, ranks, key=ranks.__getitem__), key=worth)
    match.chosen = list(dict.fromkeys([best, *match.chosen]))


def _hits(claim: Claim, corpus: Corpus) -> dict[Passage, int]:
    """Return the passages that have to do with a claim, each with the terms that it has."""
    found: defaultdict[Passage, int] = defaultdict(int)
    needs: Iterable[tuple[str, int]] = claim.bits_of.items()
    if corpus.rounded:
        needs = ((key, term.bits) for term in claim.terms for key in term.needs)
    for key, bits in needs:
        for passage in corpus.postings.get(key, ()):
            found[passage] |= bits

    hits = {}
    most = max(map(int.bit_count, found.values()), default=0)
    least = WORD if most > WORD and not claim.is_short else 0  # one shared word is a poor source
    for passage, bits in found.items():
        if not passage.record and not passage.label and bits.bit_count() <= least:
            continue
        for key in passage.label & claim.keys:
            bits |= claim.bits_of[key]
        if passage.document.is_users and passage.is_question:
            bits &= claim.names | sum(term.bits for term in claim.figures)  # it states no more
        if (passage.record or bits.bit_count() > least) and _is_relevant(claim, passage, bits):
            hits[passage] = bits
    return hits


def _ranks(match: Match, thread: Thread) -> dict[Passage, float]:
    ids = match.claim.ids | match.subject or thread.ids
    ranks = {}
    for passage, bits in match.hits.items():
        ranks[passage] = bits.bit_count() * _leaning(match, passage, ids)
        if passage.record and passage.document in thread.documents:
            ranks[passage] *= _SPOKEN_OF
    return ranks


def _hold_figures(match: Match, corpus: Corpus, ranks: dict[Passage, float]) -> None:
    """Choose the best passage for each figure."""
    for term in match.claim.figures[:_MAX_FIGURES]:
        holders = [p for p in corpus.holding(term) if p in match.hits and _counts(match, p, term)]
        holders.sort(key=ranks.__getitem__, reverse=True)
        if minus := [one for one in holders if one.record and one.is_negative]:
            words = match.claim.among(match.claim.clauses[term.clause])
            text = match.claim.text.lower()
            if signs := sum(t.bits for t in words if lexicon.NEGATIVE.match(text, t.start)):
                holders.sort(key=minus.__contains__, reverse=True)  # "$490 was refunded" is -490
                match.hits[holders[0]] |= signs
        match.holders[term] = holders[:_MAX_CANDIDATES]
        if holders and holders[0] not in match.chosen:
            match.chosen.append(holders[0])
            match.covered |= match.hits[holders[0]]


def _excuse_names(match: Match) -> None:
    """Count as matched the words that only name a matched value, which no source need have.

    They are a label before a colon, and a short clause around a value that has no name, or has
    one in another language.
    """
    claim, names = match.claim, 0
    for passage in match.chosen:
        if passage.is_bare or (claim.is_chinese and passage.record and passage.text.isascii()):
            terms = (term for term in claim.terms if not passage.values.isdisjoint(term.needs))
            values = sum(term.bits for term in terms if term.sort != "id")
            clauses = (clause for clause in claim.clauses.values() if clause & values)
            names |= sum(clause for clause in clauses if clause.bit_count() <= 10 * WORD)
    if not claim.bits & ~claim.label & ~match.covered:
        names |= claim.label
    if excused := sum(t.bits for t in claim.among(names) if not t.figure and not t.negated):
        match.excuse(excused)
        match.hits[match.chosen[0]] |= excused


def _cover(match: Match, ranks: dict[Passage, float]) -> None:
    """Choose passages in turn, each for the most terms that are not covered yet."""
    candidates = sorted(ranks, key=ranks.__getitem__, reverse=True)[:_MAX_CANDIDATES]
    while len(match.chosen) < _MAX_SOURCES:
        best, most, left = None, 0.0, match.claim.bits & ~match.covered
        if match.chosen and left.bit_count() < WORD:
            return
        records = [passage.record for passage in match.chosen if passage.record]
        for passage in candidates:
            gain = (match.hits[passage] & left).bit_count()
            if gain >= WORD or not match.chosen:
                merit = gain * ranks[passage] / match.hits[passage].bit_count()
                merit *= 1.3 if passage.record in records else 1
                if merit > most:
                    best, most = passage, merit
        if best is None:
            return
        match.chosen.append(best)
        match.covered |= match.hits[best]


def _is_relevant(claim: Claim, passage: Passage, bits: int) -> bool:
    """Rule out a failed call, unless it is the news, and the words that any reply shares."""
    document = passage.document
    if document.failed and not (claim.denies or claim.reports_failure):
        has_number = any(term.sort == "number" for term in claim.among(bits))
        is_action = not read_name(document.topic).keys.isdisjoint(claim.keys)
        return has_number and not document.is_arguments and not is_action
    if document.is_users and all(t.kind not in ("figure", "name") for t in claim.among(bits)):
        return bits.bit_count() >= _ECHOED * claim.bits.bit_count()
    if passage.flag and "#0" in passage.values and not (claim.denies or "#0" in claim.keys):
        return False  # a count of 0 answers "none left", and no other talk of its name
    if passage.flag == "null" and "_" in passage.text:
        # "Price" does not name "exchange_price": null. One key of a name is its words joined.
        return len(passage.name.keys - claim.keys) <= 1 and not claim.is_tentative
    if claim.label and not bits & ~claim.label and not passage.flag:
        return claim.bits == claim.label and claim.denies == passage.denies
    if passage.record and bits.bit_count() <= WORD:  # "one" must count what the field counts
        return not bits & claim.weak
    return True


def _counts(match: Match, passage: Passage, term: Term) -> bool:
    """Say whether a passage's figure has to do with the claim, or is the same by coincidence."""
    if term.sort != "number" or match.claim.bits == term.bits or match.hits[passage] != term.bits:
        return True
    if term.is_money and (lexicon.MONEY in passage.label or lexicon.MONEY in passage.values):
        return True
    if passage.is_count:
        return False
    record = passage.record
    if record and (match.claim.is_chinese or not record.identity.isdisjoint(match.anchors)):
        return True
    return len(term.needs[0]) > 3 or passage.is_bare or passage.document.is_users


def _leaning(match: Match, passage: Passage, ids: frozenset[str]) -> float:
    """Prefer the record that the claim is about, and what it cites."""
    claim, document = match.claim, passage.document
    leaning = document.rank * 0.6 if passage.is_question else document.rank
    if claim.label and document.place.kind == "instructions":
        leaning *= 0.4  # "Baggage: 0" reports a record, and not the rule on baggage
    for mark in claim.marks:
        if mark.number - 1 == document.reference:
            return leaning * 1.2
    if passage.record:
        identity = passage.record.identity
        named = len((match.anchors & identity) - passage.values)
        if passage.flag and passage.denies != claim.denies:
            leaning *= 0.5
        leaning *= 1.5 if claim.label else 1
        leaning *= 1 + 0.15 * min(named, 6) + (not ids.isdisjoint(identity))
    return leaning
