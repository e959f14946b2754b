"""Gives a claim its risk: a logistic model over measures of its match. See `weights.toml`."""

import re
import tomllib
from functools import lru_cache, partial, reduce
from importlib.resources import files
from itertools import repeat
from math import exp, log1p
from operator import mul, or_
from typing import Any

from agentaudit.shared.explain.conflicts import flag_differs
from agentaudit.shared.explain.matching import Corpus, Match
from agentaudit.shared.explain.terms import WORD

Features = dict[str, float]

MODEL: dict[str, Any] = tomllib.loads(
    files(__package__).joinpath("weights.toml").read_text(encoding="utf-8")
)
_ENDING = 8 * WORD  # where a sentence makes its point
_COPIED = 8  # characters
_letters = lru_cache(maxsize=64)(partial(re.compile(r"\W+").sub, ""))


def risk(kind: str, features: Features, words: list[str], model: dict[str, Any]) -> float:
    """Return the chance that a person would mark a claim. `words` are those in no source."""
    score: float = sum(map(mul, features.values(), map(model[kind].get, features, repeat(0))))
    score += sum(map(model["words"].get, words, repeat(0)))
    return 1 / (1 + exp(-max(min(score, 30), -30)))


def kind_of(match: Match, corpus: Corpus, is_alone: bool) -> str:
    """Say which weights apply: those for prose, fields, a mix of both, or Chinese prose.

    A long sentence that is the whole answer is "alone": no neighbour tells anything about it.
    """
    has_fields = any(passage.record for passage in match.chosen)
    if match.claim.is_chinese:
        return "fields" if has_fields else "chinese"
    if not corpus.fields or (match.chosen and not any(p.label for p in match.chosen)):
        return "alone" if is_alone and not match.claim.is_short else "prose"
    return "mixed" if corpus.is_mostly_prose else "fields"


def measure(match: Match, corpus: Corpus) -> Features:
    """Return the measures of one claim. Each is greater where there is more reason for doubt."""
    claim = match.claim
    whole, left = claim.bits.bit_count() or 1, claim.bits & ~match.covered
    lost = sum([term.bits for term in match.missing])
    unknown = sum([term.bits for term in match.missing if term.hint not in corpus.keys])
    gone = (lost.bit_count() + unknown.bit_count()) / 2  # a word's beginning counts for half
    rows = [match.hits[passage] for passage in match.chosen] or [0]
    apart = worst = lost_clause = 0.0
    for clause in claim.clauses.values():
        size = min([(clause & ~row).bit_count() for row in rows])
        apart, worst = apart + size, max(worst, size)
        lost_clause = max(lost_clause, (clause & lost).bit_count() / (clause.bit_count() + WORD))
    features = {
        "bias": 1,
        "length": log1p(whole / WORD),
        "missing": log1p(gone / WORD),
        "missing_share": gone / whole,
        "missing_run": log1p(max(map(len, f"{lost:b}".split("0"))) / WORD),
        "missing_clause": lost_clause,
        "missing_count": any(term.figure and not term.sort for term in match.missing),
        "uncovered_names": log1p((left & claim.names).bit_count() / WORD),
        "uncovered_ending": log1p((left >> max(whole - _ENDING, 0)).bit_count() / WORD),
        "apart_share": apart / whole,  # what each clause's one best passage lacks
        "apart_clause": log1p(worst / WORD),
        "figures": log1p(len(match.holders)),
        "stray_figure": [] in match.holders.values(),
        "lone_denial": claim.denies and not any(passage.denies for passage in match.chosen),
    }
    if claim.is_chinese:
        features["reworded"] = log1p(_longest_reworded(match))
    if corpus.fields:
        features |= _measure_fields(match)
    return features


def _measure_fields(match: Match) -> Features:
    flags = [(passage, bits) for passage, bits in match.hits.items() if passage.flag]
    features: Features = {"figure_left_out": 1} if _leaves_out_a_figure(match) else {}
    for passage, bits in flags:
        is_denied = any(term.denied for term in match.claim.among(bits))
        if passage.flag == "null":
            elsewhere = reduce(or_, (row for one, row in match.hits.items() if not one.flag), 0)
            features["null_denied" if is_denied else "null_stated"] = 1
            features |= {"null_alone": 1} if bits & ~elsewhere else {}
        elif flag_differs(match, passage):
            features["flag_differs"] = 1
        elif is_denied == (passage.flag == "yes"):
            features["flag_may_differ"] = 1
    return features


def add_context(answer: list[Features]) -> None:
    """Add what the rest of the answer shows, since invention comes in runs."""
    shares = [features["missing_share"] for features in answer]
    mean = sum(shares) / max(len(shares), 1)
    for place, features in enumerate(answer):
        beside = shares[max(place - 1, 0) : place] + shares[place + 1 : place + 2] or [mean]
        features["beside_missing"] = sum(beside) / len(beside)
        features["answer_missing"] = mean


def _leaves_out_a_figure(match: Match) -> bool:
    """Say whether a claim names a field like one of its own, and gives none of that one's value."""
    keys = match.claim.keys
    owns = {found[0] for term, found in match.holders.items() if found and term.sort != "id"}
    used = frozenset[str]().union(*(own.label for own in owns))
    for own in owns:
        for field in own.record.fields[:30] if own.record else ():
            if field.name.keys <= keys and not field.name.keys <= used:
                figures = field.figures if field.shape == own.shape else []
                if any(figure.sort != "id" and not figure.is_among(keys) for figure in figures):
                    return True
    return False


def _longest_reworded(match: Match) -> int:
    """Return the length of the longest run of a claim that is not copied letter for letter."""
    around = (p.document.text[max(p.start - 80, 0) : p.end + 80] for p in match.chosen)
    source, text = "".join(map(_letters, around)), _letters(match.claim.text)
    longest = copied_to = 0
    for start in range(max(len(text) - _COPIED, 0) + 1):
        if text[start : start + _COPIED] in source:
            longest, copied_to = max(longest, start - copied_to), start + _COPIED
    return max(longest, len(text) - copied_to)
