"""Checks whether a cited reference supports the words that lead up to its mark."""

from collections import defaultdict
from itertools import islice

from agentaudit.shared.explain.claims import Claim
from agentaudit.shared.explain.evidence import Evidence
from agentaudit.shared.explain.marks import Mark, counts_from_zero, find_marks
from agentaudit.shared.explain.matching import Context
from agentaudit.shared.explain.passages import Passage
from agentaudit.shared.explain.verdicts import Judgment, judge

_MAX_MARKS = 30  # of one sentence
_MAX_TERMS = 8_000  # that are judged again, against one reference alone
_MIN_SHARE = 1 / 3  # that one of several sources must bring


class CitationChecker:
    def __init__(self, answer: str, evidence: Evidence, references: int) -> None:
        self._from_zero = counts_from_zero(answer)
        self._references = references
        self._passages: defaultdict[int | None, list[Passage]] = defaultdict(list)
        for passage in evidence.passages:
            self._passages[passage.reference].append(passage)
        self._alone: dict[int, Evidence] = {}
        self._room = _MAX_TERMS

    def marks(self, sentence: str) -> list[Mark]:
        return list(islice(find_marks(sentence, self._references, self._from_zero), _MAX_MARKS))

    def supports(self, mark: Mark, marks: list[Mark], judgment: Judgment | None) -> bool:
        """Where nothing is claimed, any mark that leads to a reference is right."""
        if mark.index is None or judgment is None:
            return mark.index is not None
        match, claim = judgment.match, judgment.match.claim
        places = _cited_terms(claim, mark, marks)
        if not places and claim.stance == "labels":
            return True
        places = places or list(range(len(claim.terms)))
        rows = [row for passage, row in match.chosen.items() if passage.reference == mark.index]
        share = max((match.weigh(places, row) for row in rows), default=0) / match.weigh(places)
        if not judgment.reason and share >= _MIN_SHARE:
            return True
        terms = [claim.terms[place] for place in places]
        self._room -= len(terms)
        if self._room < 0:
            return False
        if mark.index not in self._alone:
            self._alone[mark.index] = Evidence(self._passages[mark.index])
        part = Claim(claim.text[terms[0].start : terms[-1].end], terms, "asserts")
        return judge(part, self._alone[mark.index], Context()).reason is None


def _cited_terms(claim: Claim, mark: Mark, marks: list[Mark]) -> list[int]:
    """The terms since the last mark. Marks that stand together share them."""
    before = [place for place, term in enumerate(claim.terms) if term.start < mark.start]
    last = claim.terms[before[-1]].start if before else 0
    since = max((other.start for other in marks if other.start < last), default=0)
    return [place for place in before if claim.terms[place].start >= since]
