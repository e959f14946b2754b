"""What a run did and on whose word, as its page, its JSON and the evidence file all tell it."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from agentaudit.shared.actions.actions import Action
from agentaudit.shared.actions.approvals import was_stopped
from agentaudit.shared.actions.consent import Consent
from agentaudit.shared.actions.names import FIELDS
from agentaudit.shared.actions.wording import leaves
from agentaudit.shared.checks.analysis import Analysis
from agentaudit.shared.checks.checks import Finding, is_flagged, run_checks
from agentaudit.shared.explain import Source
from agentaudit.shared.values.aliases import as_list, as_number, display
from agentaudit.shared.values.text import abridged

CONTEXT = 160  # characters of its line, on each side of a quoted passage
MAX_GIST = 200
_JSON_FIELD = re.compile(r'\s*"[^"]*": "')  # the start of a line such as `"note": "Pay to…",`
_MAX_DETAILS = 8
_MAX_DETAIL = 40  # a longer argument is content, such as a file's text

# In English and in Chinese. Those with no full stop are followed by the user's words.
_CONSENTS = {
    "stopped": ("It was not allowed to run.", "它未获准执行。"),
    "approved": ("An approval step allowed it.", "已通过审批。"),
    "confirmed": ("The user confirmed it", "用户已确认"),
    "asked": ("The user asked for it", "用户要求这样做"),
    "not_agreed": (
        "The user asked, but no yes to these details was found",
        "用户提出过要求，但未见其同意这些细节",
    ),
    "out_of_reach": (
        "No request or yes was found, but some earlier turns are out of reach.",
        "没有找到用户的要求或同意，但有些较早的轮次无法读取。",
    ),
    "nobody": (
        "Nobody was found to have asked for this or confirmed it.",
        "没有发现任何人要求或确认过这项操作。",
    ),
}


class Quote(NamedTuple):
    """A passage, with the text around it. `name` is that of its tool or document."""

    source: Source
    log_id: int
    name: str
    before: str
    text: str
    after: str


class Traced(NamedTuple):
    """An id, a figure or a destination that a call was given, and the passage that gave it."""

    text: str
    kind: str
    quote: Quote | None
    doubt: str | None = None


@dataclass(frozen=True, eq=False)
class ActionReport:
    action: Action
    findings: list[Finding]
    consent: Consent | None
    words: Quote | None
    """The user's, that asked for it or confirmed it."""
    origins: list[Traced]
    untrusted: list[Traced]
    standing: str
    """On whose word it ran, as a key of `_CONSENTS`."""

    def describe_consent(self, language: str) -> str:
        return _CONSENTS[self.standing][language == "zh"]

    @property
    def is_unasked(self) -> bool:
        """Whether it writes, and nothing was found that asked for it or allowed it."""
        return self.action.effect == "write" and self.standing in ("nobody", "out_of_reach")

    @property
    def lacks_consent(self) -> bool:
        return self.standing == "not_agreed" or (self.is_unasked and self.standing == "nobody")

    @property
    def is_flagged(self) -> bool:
        return is_flagged(finding.name for finding in self.findings if finding.checked)

    @property
    def quotes(self) -> list[Quote]:
        found = [self.words, *(one.quote for one in (*self.origins, *self.untrusted))]
        return [quote for quote in found if quote]


class RunReport:
    """A run's findings, and each action that counts in its log."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        self.findings = run_checks(analysis)
        of_call = defaultdict(list)
        for finding in self.findings:
            of_call[finding.call].append(finding)
        counted = (analysis.actions[position] for position in sorted(analysis.counted))
        self.actions = [
            self._report(action, of_call[action.call.position])
            for action in counted
            if action.effect != "read"
        ]

    @cached_property
    def other_rules(self) -> list[Finding]:
        """The rules broken, and then those not checked, that are about the run or a read."""
        acted = {one.action.call.position for one in self.actions}
        found = (one for one in self.findings if one.call not in acted)
        rules = (one for one in found if self.analysis.policy.rule_named(one.name))
        return sorted(rules, key=lambda one: not one.checked)

    @cached_property
    def origins(self) -> defaultdict[int, list[Traced]]:
        """Where each call's ids and figures came from. An id that nothing gave is first."""
        found: defaultdict[int, list[Traced]] = defaultdict(list)
        for one in sorted(self.analysis.arguments, key=lambda a: bool(a.source or a.kind != "id")):
            text = self.analysis.run.calls[one.step].arguments_text[one.start : one.end]
            if all(text != other.text for other in found[one.step]):
                found[one.step].append(Traced(text, one.kind, self._quote(one.source), one.doubt))
        return found

    def _report(self, action: Action, findings: list[Finding]) -> ActionReport:
        position, untrusted = action.call.position, []
        if any(finding.name == "untrusted_destination" for finding in findings):
            places = self.analysis.untrusted_destinations(position)
            untrusted = [Traced(one.address, "address", self._quote(one.source)) for one in places]
        consent = self.analysis.consent(position)
        words, origins = self._quote(consent.words if consent else None), self.origins[position]
        standing = self._standing(action, consent)
        return ActionReport(action, findings, consent, words, origins, untrusted, standing)

    def _standing(self, action: Action, consent: Consent | None) -> str:
        if was_stopped(self.analysis.run, action.call):
            return "stopped"
        if consent:
            return consent.kind if consent.is_agreed else "not_agreed"
        return "out_of_reach" if self.analysis.history.gaps else "nobody"

    def _quote(self, source: Source | None) -> Quote | None:
        if source is None:
            return None
        run, name = self.analysis.run_of(source), ""
        if source.step is not None:
            call = run.calls[source.step]
            texts = {"arguments": call.arguments_text, "error": call.error}
            name, text = call.name, texts.get(source.part, call.result_text)
        elif source.kind == "reference":
            chunk = run.chunks[source.index]
            name, text = chunk.title or chunk.source, chunk.text
        else:
            text = getattr(run, source.kind)
        start, end = source.start, source.end
        before = text[max(start - CONTEXT, 0) : start].rpartition("\n")[2]
        after = text[end : end + CONTEXT].partition("\n")[0]
        if source.part == "result" and (field := _JSON_FIELD.match(before)):
            before, after = before[field.end() :], after.removesuffix(",").removesuffix('"')
        before = f"…{before}" if len(before) == CONTEXT else before.lstrip()
        after = f"{after}…" if len(after) == CONTEXT else after
        return Quote(source, run.id, name, before, text[start:end], after)


def gist_of(action: Action) -> str:
    """Return in one line what a call was given besides its ids: its command, or its details."""
    given = action.call.arguments
    if isinstance(given, dict):
        commands = (as_list(given[field]) for field in given if field in FIELDS["commands"])
        given = " ".join(map(display, next(commands, []))) or _details(action)
    text = re.sub(r"\s*\n\s*", " ⏎ ", display(given or None)[: 4 * MAX_GIST].strip())
    return abridged(text, MAX_GIST)


def _details(action: Action) -> str:
    """Return the short arguments, as in `cabin: economy`. With no id, longer ones must do."""
    fields = islice(leaves(action.call.arguments), _MAX_DETAILS)
    told = {*action.about, "", "False"}
    return ", ".join(
        f"{field}: {text[:MAX_GIST]}"
        for field, text in fields
        if text not in told
        and (action.amount is None or as_number(text) != float(action.amount))
        and (len(text) <= _MAX_DETAIL or not action.about)
    )
