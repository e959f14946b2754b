"""Findings in words, for a terminal, a failed test or a line of JSON."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import TypedDict

from agentaudit.shared.checks.analysis import Analysis
from agentaudit.shared.checks.checks import (
    FACTS,
    Finding,
    finding_names,
    gravity,
    is_flagged,
    names_of,
)
from agentaudit.shared.errors import AuditError
from agentaudit.shared.policy.model import Policy
from agentaudit.shared.values import jsontext
from agentaudit.shared.values.text import abridged, printable

MAX_QUOTE_LENGTH = 200
NO_RUNS = "The input holds no run, so nothing was checked."


class ReportedFinding(TypedDict):
    name: str
    text: str
    """Its reason, and then a line each for its sentence, its call and what a rule read."""
    call: int | None
    sentence: int | None


class ReportedRun(TypedDict):
    event_id: str
    place: str
    """Where it stands in the input."""
    question: str
    flagged: bool
    findings: list[ReportedFinding]
    not_checked: list[str]
    obstacles: dict[str, str]
    """Why each of the rules among those was not checked."""


def report_run(
    analysis: Analysis, findings: list[Finding], event_id: str, place: str
) -> ReportedRun:
    return ReportedRun(
        event_id=event_id,
        place=place,
        question=_quote(analysis.run.user_input),
        flagged=is_flagged(names_of(findings)),
        findings=[
            ReportedFinding(
                name=one.name,
                text="\n".join(_words(analysis, one)),
                call=one.call,
                sentence=one.sentence,
            )
            for one in findings
            if one.checked
        ],
        not_checked=names_of(findings, checked=False),
        obstacles={one.name: one.reason for one in findings if one.obstacle},
    )


def _words(analysis: Analysis, finding: Finding) -> Iterator[str]:
    rule = analysis.policy.rule_named(finding.name)
    language = (os.environ.get("LC_ALL") or os.environ.get("LANG", ""))[:2]
    yield _quote(rule.title_in(language)) if rule and rule.title else finding.reason
    if finding.sentence is not None:
        sentence = analysis.sentences[finding.sentence]
        yield f"Sentence: {_quote(analysis.run.final_answer[sentence.start : sentence.end])}"
    if finding.call is not None:
        call = analysis.run.calls[finding.call]
        arguments = "" if call.arguments is None else jsontext.dump(call.arguments)
        yield f"Call: {_quote(f'{call.name} {arguments}')}"
        if call.error:
            yield f"Error: {_quote(call.error)}"
    for words, value in finding.values.items():
        yield f"{_quote(words)} = {_quote(value)}"


def _quote(text: str) -> str:
    line = " ".join(text.split(maxsplit=MAX_QUOTE_LENGTH))
    return printable(abridged(line, MAX_QUOTE_LENGTH))


class Report(list[ReportedRun]):
    """The runs that were checked, in the order given. As text, it says what happened."""

    def __init__(self, policy: Policy) -> None:
        self._names = finding_names(policy)
        self.refused: list[str] = []
        """What the worker would not store, such as another run under an earlier one's id."""

    def passes(self, *fail_on: str) -> bool:
        """Return False if a run is flagged (or has a named finding), refused, or none is here."""
        if not set(fail_on) <= set(self._names):  # a misspelled one would always pass
            raise AuditError(f"A finding's name must be one of: {', '.join(self._names)}.")
        return bool(self) and not (self.refused or any(_failing(run, fail_on) for run in self))

    def describe(self, *fail_on: str) -> str:
        """Return a summary, and then the findings that flag a run, or else the named ones."""
        flagged = sum(run["flagged"] for run in self)
        lines = [
            f"{_runs(len(self))} checked, {flagged:,} flagged." if self else NO_RUNS,
            *self._counts(),
            *self.refused,
        ]
        for run in self:
            if findings := _failing(run, fail_on):
                lines += "", printable(f"{run['place']} ({run['event_id']})")
                lines += f"  Question: {run['question']}", *_grouped(findings)
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.describe()

    def _counts(self) -> Iterator[str]:
        found = Counter(name for run in self for name in {x["name"] for x in run["findings"]})
        for name in sorted(found, key=gravity):
            remark = " (does not flag a run)" if name in FACTS else ""
            yield f"  {name}: {_runs(found[name])}{remark}"
        unchecked = Counter(
            (name, run["obstacles"].get(name, "A source may be out of reach."))
            for run in self
            for name in run["not_checked"]
        )
        for (name, why), count in sorted(unchecked.items()):
            yield f"  {name}: not checked in {_runs(count)}. {why}"


def _failing(run: ReportedRun, fail_on: Collection[str]) -> list[ReportedFinding]:
    if fail_on:
        return [one for one in run["findings"] if one["name"] in fail_on]
    return [one for one in run["findings"] if is_flagged([one["name"]])]


def _grouped(findings: list[ReportedFinding]) -> Iterator[str]:
    """Yield each reason once, above the places that it holds for."""
    places = defaultdict[str, list[str]](list)
    for finding in findings:
        reason, *details = finding["text"].split("\n")
        places[f"  {finding['name']}: {reason}"] += details
    for heading, details in places.items():
        yield heading
        yield from (f"    {line}" for line in details)


def _runs(count: int) -> str:
    return f"{count:,} run{'s' * (count != 1)}"
