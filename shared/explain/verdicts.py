"""Checks each claim of an answer, and turns what was found into a verdict."""

from dataclasses import dataclass, field
from itertools import islice, starmap
from typing import Any

from agentaudit.shared.explain import scoring
from agentaudit.shared.explain.arithmetic import Calculator
from agentaudit.shared.explain.conflicts import find_conflicts, flag_differs, is_asked
from agentaudit.shared.explain.failures import Failures
from agentaudit.shared.explain.matching import Corpus, Match
from agentaudit.shared.explain.passages import Document, Passage
from agentaudit.shared.explain.remarks import Remarks
from agentaudit.shared.explain.results import (
    Calculation,
    MatchDegree,
    Reason,
    Sentence,
    Source,
    TextRange,
    Why,
)
from agentaudit.shared.explain.terms import WORD, Term

_MAX_CONFLICTS = 20
_BRIEF_ANSWER = 3  # claims
_BRIEF_CLAIM = 15 * WORD
_SIGNALS = {"null_alone", "flag_differs", "figure_left_out"}
_NEAR = 0.2  # of a claim's wording, for an unsupported claim to list its nearest sources
_REASONS: dict[Why, Reason] = {
    "not_found": "wording",
    "empty_field": "wording",
    "may_differ": "wording",
    "figure_not_found": "figure",
}


@dataclass
class Assessment:
    """All that is known of a claim before the weights are applied."""

    match: Match
    kind: str = ""  # the set of weights; empty if the sentence claims nothing
    features: scoring.Features = field(default_factory=dict)
    words: list[str] = field(default_factory=list)  # the keys of the words in no source
    unsourced: list[Term] = field(default_factory=list)
    calculations: list[Calculation] = field(default_factory=list)
    fault: Why | None = None  # what flags it, whatever its wording
    against: Source | None = None  # the passage in conflict with it
    is_admission: bool = False  # it says that something failed, and a call did
    remarks: Remarks | None = None  # set if its values are sound, so that it may be a remark


def assess(
    matches: list[Match],
    corpus: Corpus,
    failures: Failures,
    calculator: Calculator,
    remarks: Remarks,
) -> list[Assessment]:
    """Check each claim's values, and measure its wording."""
    assessments = [Assessment(match) for match in matches]
    claims = sum(match.claim.stance == "asserts" for match in matches)
    for found in assessments:
        match, claim = found.match, found.match.claim
        _check_values(found, corpus, calculator, remarks)
        if match.missing and (done := failures.carried_out(claim)):
            match.excuse(done)
        found.remarks = None if found.fault else remarks
        if claim.stance == "asserts" and not found.fault and (news := failures.admitted(claim)):
            _rest_on(match, news)
            found.is_admission = True
        elif claims <= _BRIEF_ANSWER and not found.fault and _has_new_clause(match):
            found.fault = "not_found"
        if error := failures.denying(claim):
            found.fault, found.against = "failed_call", error.source(0, len(error.text))
        if claim.stance == "asserts" or error:
            found.kind = scoring.kind_of(match, corpus, is_alone=claims == 1)
            found.features = scoring.measure(match, corpus)
            if found.kind != "alone":  # the words' weights come from long answers
                found.words = [t.needs[0] for t in match.missing if t.hint.endswith("…")]
            if found.fault:
                found.features[found.fault] = 1
            elif claims <= _BRIEF_ANSWER and found.features.pop("null_denied", 0):
                found.features.pop("null_alone", 0)  # "no tracking number yet" is what null says
    scoring.add_context([found.features for found in assessments if found.kind])
    return assessments


def _rest_on(match: Match, error: Document) -> None:
    """Make an error the first source of the news of it, which may use quite other words."""
    passage = Passage(error, 0, len(error.text), set(), [], frozenset())
    if not any(one.document is error for one in match.chosen):
        match.hits[passage] = 0
        match.chosen.insert(0, passage)


def _has_new_clause(match: Match) -> bool:
    """Say whether a short statement has a clause, or says something of an id, that is all new.

    The weights know only long answers, in which a few new words seldom matter.
    """
    claim = match.claim
    if not match.missing or claim.bits.bit_count() > _BRIEF_CLAIM:
        return False
    for clause in claim.clauses.values():
        terms = [term for term in claim.among(clause) if term.kind != "light"]
        subject = [term for term in terms if term.sort == "id"]
        if len(claim.terms) == 2:  # "Refunds are instant"
            subject = claim.terms
        said = [term for term in terms if not subject or term.start > subject[0].start]
        is_foreign = claim.is_chinese and all(passage.text.isascii() for passage in match.chosen)
        is_enough = sum(term.bits for term in said).bit_count() >= (WORD if subject else 3 * WORD)
        if is_enough and not is_foreign and all(term in match.missing for term in said):
            return not any(term.figure for term in said)
    return False


def _check_values(
    found: Assessment, corpus: Corpus, calculator: Calculator, remarks: Remarks
) -> None:
    match, claim = found.match, found.match.claim
    asserts = claim.stance == "asserts"
    conflicts = list(islice(find_conflicts(match, corpus), _MAX_CONFLICTS)) if asserts else []
    if remarks.is_coding and not claim.reports_outcome:  # code and logs are full of "not" and "-"
        conflicts = [one for one in conflicts if one.figure or one.passage.record]
    for term in claim.figures:
        is_absent = corpus.keys.isdisjoint(term.needs)
        is_stray = match.holders.get(term) == []
        is_elsewhere = any(one.figure is term and one.why != "other_sign" for one in conflicts)
        if not (is_absent or is_stray or is_elsewhere):
            continue
        if calculation := calculator.calculate(match, term):
            found.calculations.append(calculation)
            conflicts = [one for one in conflicts if one.figure is not term]
        elif remarks.has_figure(claim, term):
            conflicts = [one for one in conflicts if one.figure is not term]
        elif is_absent and (asserts or term.end - term.start > 1):  # not the 2 of "1 or 2?"
            found.unsourced.append(term)
        elif is_stray and term.is_money:
            found.fault = "not_found"  # the amount is there, but as something else
    if conflicts:
        conflict = min(conflicts, key=lambda one: one.why == "may_differ")
        found.fault, found.against = conflict.why, conflict.passage.source
    for term in found.unsourced:
        # A year is often understood, so it decides only where the sources name other years.
        if term.sort != "year" or any(figure.sort == "year" for figure in corpus.figures):
            found.fault, found.against = "figure_not_found", None


def decide(found: Assessment, model: dict[str, Any]) -> Sentence:
    """Give a sentence its verdict, by the weights and thresholds of a model."""
    match, claim = found.match, found.match.claim
    start, end = claim.start, claim.start + len(claim.text)
    unsourced = _ranges(found.unsourced, start, gap=0)
    facts = [passage for passage in match.chosen if not passage.document.is_arguments]
    risk = _risk(found, bool(facts or found.calculations), model) if found.kind else 0
    remarks = None if found.against or risk < model["flag"] else found.remarks
    if remarks and remarks.has_claim(claim):
        return Sentence(start, end, "no_claim")
    if not found.kind or (risk < model["flag"] and not facts and not found.calculations):
        return Sentence(start, end, "no_claim", unsourced=unsourced, risk=round(risk, 3))

    sources = list({one.source: None for c in found.calculations for one in c.operands})
    shown = [passage for passage in facts if _is_telling(match, passage)]
    if facts and not (shown or sources):
        shown = facts[:1]
        if facts[0].document.place.kind == "instructions":  # they share words with every reply
            risk = max(risk, model["loose"][found.kind])
    shown += [passage for passage in match.chosen if passage not in facts]
    sources += [source for source in _sources(shown) if source not in sources]
    is_loose = risk >= model["loose"][found.kind]
    doubted = [term for term in match.missing if is_loose and term.kind not in ("light", "figure")]
    degree: MatchDegree | None = "loose" if is_loose else "close"
    why: Why
    if risk >= model["flag"]:
        degree, (why, sources) = None, _flag(found, sources)
    elif found.calculations:
        degree, why = "calculated", "arithmetic"
    elif all(passage.document.is_users for passage in facts):
        why = "user_said"
    elif is_loose:
        why = "partly_found" if doubted else "reworded"
    else:
        why = "same_values" if facts[0].record else "same_wording"
    return Sentence(
        start,
        end,
        verdict="supported" if degree else "unsupported",
        sources=tuple(sources),
        unsourced=unsourced,
        reason=None if degree else _REASONS.get(why, "conflict"),
        match=degree,
        risk=round(risk, 3),
        why=why,
        missing=_ranges(doubted, start, gap=1),
        calculations=tuple(found.calculations),
    )


def _risk(found: Assessment, has_source: bool, model: dict[str, Any]) -> float:
    """Return the model's risk, within the bounds that the rules set."""
    risk = scoring.risk(found.kind, found.features, found.words, model)
    match, flag = found.match, float(model["flag"])
    if found.fault:
        return max(risk, flag if found.fault in _REASONS else float(model["conflict"]))
    loose = float(model["loose"][found.kind])
    # What no passage supports cannot be a loose match, so any doubt about it is a flag.
    if not (has_source or match.claim.is_tentative) and risk >= loose:
        return max(risk, flag)
    # A question is no evidence, and nor are the same words without their "not".
    is_denied = found.kind == "chinese" and found.features["lone_denial"] and has_source
    if is_denied or any(starmap(is_asked, match.holders.items())):
        risk = max(risk, loose)
    elif _is_quoted(match):
        return min(risk, loose - 0.001)  # whatever the sentences around it are
    is_found = found.kind == "fields" and has_source and len(match.missing) < 2
    if found.is_admission or (is_found and not _SIGNALS & found.features.keys()):
        return min(risk, flag - 0.01)  # a flag would have nothing to point at
    return risk


def _is_quoted(match: Match) -> bool:
    """Say whether one sentence of a source has all of a claim's terms, in the same sense."""
    claim = match.claim
    whole = (one for one in match.chosen if match.hits[one] == claim.bits and not one.record)
    return any(one.denies == claim.denies and not one.is_question for one in whole)


def _is_telling(match: Match, passage: Passage) -> bool:
    """Say whether a passage is worth a link: a value, or a fair part of one clause's words."""
    claim, bits = match.claim, match.hits[passage]
    if passage.record:
        return not (passage.flag and claim.label) or passage.denies == claim.denies
    if any(passage in holders[:1] for holders in match.holders.values()):
        return True
    if passage.document.failed:
        return True
    if passage.is_question:
        return False
    least = 0.6 if passage.document.place.kind == "instructions" else 0.4
    return bits.bit_count() >= max(5 * WORD, claim.bits.bit_count() / 4) or any(
        (bits & clause).bit_count()
        >= max(least * clause.bit_count(), min(2.5 * WORD, claim.bits.bit_count()))
        for clause in claim.clauses.values()
    )


def _flag(found: Assessment, sources: list[Source]) -> tuple[Why, list[Source]]:
    """Return why a claim is flagged, and the passages that show it."""
    match = found.match
    if found.fault and found.against:
        return found.fault, [found.against]
    if not found.fault and found.features.get("null_alone"):
        return "empty_field", [one.source for one in match.hits if one.flag == "null"][:3]
    if not found.fault and found.features.get("flag_differs"):
        return "may_differ", [p.source for p in match.hits if p.flag and flag_differs(match, p)][:3]
    if not found.fault and found.features.get("figure_left_out"):
        return "may_differ", sources[:3]
    is_near = match.covered.bit_count() >= _NEAR * match.claim.bits.bit_count()
    return found.fault or "not_found", sources[:3] if is_near else []


def _ranges(terms: list[Term], offset: int, gap: int) -> tuple[TextRange, ...]:
    """Return the terms' ranges in the answer. Those at most `gap` apart become one."""
    spans: list[list[int]] = []
    for term in terms:
        if spans and term.start - spans[-1][1] <= gap:
            spans[-1][1] = term.end
        else:
            spans.append([term.start, term.end])
    return tuple([TextRange(offset + start, offset + end) for start, end in spans])


def _sources(passages: list[Passage]) -> list[Source]:
    """Return the passages as sources. Fields that follow one another become one."""
    merged: list[tuple[Passage, int, int]] = []
    for passage in passages:
        for place, (first, start, end) in enumerate(merged if passage.record else ()):
            between = slice(min(end, passage.end), max(start, passage.start))
            if first.record is passage.record and not first.document.text[between].strip(", \n"):
                merged[place] = first, min(start, passage.start), max(end, passage.end)
                break
        else:
            merged.append((passage, passage.start, passage.end))
    return [passage.document.source(start, end) for passage, start, end in merged]
