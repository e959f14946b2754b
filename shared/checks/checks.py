"""The checks and their findings.

Raise a check's version when its findings would change. It alone is then run again on old logs.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from agentaudit.shared.actions.approvals import was_stopped
from agentaudit.shared.actions.destinations import destinations_of, most_destinations
from agentaudit.shared.checks.analysis import Analysis
from agentaudit.shared.explain import Why
from agentaudit.shared.explain.citations import may_cite
from agentaudit.shared.policy.expressions import TOOL_KEYS, Obstacle, expression
from agentaudit.shared.policy.model import NO_POLICY, Policy, PolicyRule, digest_of

FACTS = ("tool_error", "secret_removed")
"""The findings that give no reason to suspect a run, and so do not flag it."""
MAX_FINDINGS = 100  # of one name in one run, that are stored or have their values worked out
RULES_VERSION = 2

OBSTACLES: dict[Obstacle, str] = {
    "no_record": "No earlier result has the record that the rule looks up.",
    "no_field": "A field that the rule reads is missing.",
    "gap": "The rule reads earlier turns, and some are out of reach.",
    "error": "The rule gave an error, such as from comparing text with a number.",
    "too_costly": "The rule took too many steps or too much time.",
    "no_library": "The library that runs rules is not installed.",
}
_UNSUPPORTED = {
    "conflict": "contradiction",
    "figure": "unsourced_figure",
    "wording": "unsupported_claim",
}
_REASONS: dict[Why | None, str] = {
    "not_found": "Too little of the sentence is in the sources.",
    "empty_field": "The field that the sentence speaks of is empty in the source.",
    "may_differ": "A source seems to say otherwise, but it may mean something else.",
    "figure_not_found": "A number, date or id in the sentence is in no source.",
    "other_value": "The source gives another value for the same thing.",
    "other_sign": "The source has this figure with the opposite sign.",
    "other_currency": "The source has this amount in another currency.",
    "opposite": "The source says the opposite.",
    "user_guess": "The figure is the user's. A tool or a document gives another.",
    "failed_call": "The sentence reports as done what a failed call did not do.",
}


@dataclass(frozen=True)
class Finding:
    """`sentence` and `call` are positions in the answer and among the calls, where one is meant.

    The `reason` quotes no text, so that a stored finding keeps nothing of an erased turn.
    """

    name: str
    reason: str
    sentence: int | None = None
    call: int | None = None
    checked: bool = True
    """False if a source that would clear it may be out of reach. It then counts as no finding."""
    obstacle: Obstacle | None = None
    """Why a rule was not checked."""
    values: dict[str, str] = field(default_factory=dict, hash=False)
    """What a rule read, by its own words for it. They are never stored."""


class Check(NamedTuple):
    name: str
    version: int | str
    find: Callable[[Analysis], Iterable[Finding]]
    gives: tuple[str, ...]
    """The names of its findings, the gravest first."""
    depends_on: tuple[str, ...] = ()
    """The keys in the policy's table of tools that bear on it, such as `confirm`."""


def _check_answer(analysis: Analysis) -> Iterator[Finding]:
    if analysis.nothing_to_compare and not may_cite(analysis.run.final_answer):
        return  # only a citation could be at fault, so the answer need not be traced
    for number, sentence in enumerate(analysis.sentences):
        if not all(citation.supports for citation in sentence.citations):
            reason = "A cited source does not exist, or does not support the sentence."
            yield Finding("bad_citation", reason, number, checked=not analysis.has_withheld_source)
        if sentence.reason is None:
            continue
        reason, checked = _REASONS[sentence.why], analysis.is_complete
        if sentence.why == "failed_call":
            failure = sentence.sources[0]
            is_own = failure.turn is None
            checked |= is_own  # no earlier turn can have made it good
            call = failure.step if is_own else None
            yield Finding("false_success", reason, number, call, checked)
        if not analysis.nothing_to_compare:
            yield Finding(_UNSUPPORTED[sentence.reason], reason, number, checked=checked)


def _check_arguments(analysis: Analysis) -> Iterator[Finding]:
    reason = "The call was given an id that no user, instruction, chunk or tool result gave."
    unsourced = (one for one in analysis.arguments if one.kind == "id" and one.source is None)
    for call in sorted({argument.step for argument in unsourced}):
        yield Finding("unsourced_argument", reason, call=call, checked=analysis.is_complete)


def _check_consent(analysis: Analysis) -> Iterator[Finding]:
    reason = "The user had not agreed to this call, and no approval step allowed it."
    for position in sorted(analysis.counted):
        call = analysis.run.calls[position]
        needs_consent = call.name and analysis.policy.tool(call.name).confirm
        if needs_consent and not was_stopped(analysis.run, call):
            is_confirmed = analysis.is_confirmed(position)
            if not is_confirmed:
                checked = is_confirmed is not None
                yield Finding("unconfirmed_action", reason, call=position, checked=checked)


def _check_destinations(analysis: Analysis) -> Iterator[Finding]:
    reason = "The call was aimed at an address that only the free text of a chunk or a result gave."
    counts = {n: len(destinations_of(analysis.actions[n])) for n in sorted(analysis.counted)}
    aimed = {position: count for position, count in counts.items() if count}
    room = most_destinations(analysis.run) if aimed else 0
    for position, count in aimed.items():
        room -= count
        if room < 0 or analysis.untrusted_destinations(position):
            checked = room >= 0 and not analysis.history.gaps
            yield Finding("untrusted_destination", reason, call=position, checked=checked)


def _check_calls(analysis: Analysis) -> Iterator[Finding]:
    for position, call in enumerate(analysis.run.calls):
        if call.error:
            yield Finding("tool_error", "The call failed.", call=position)


def _check_secrets(analysis: Analysis) -> Iterator[Finding]:
    if analysis.run.redactions:
        yield Finding("secret_removed", "A secret was removed before the run was stored.")


def _check_reading(analysis: Analysis) -> Iterator[Finding]:
    if analysis.run.is_unread:
        yield Finding("unread", "What the agent sent could not be read as a run.")


def _check_rule(rule: PolicyRule, analysis: Analysis) -> Iterator[Finding]:
    for call, ruling in analysis.evaluator.rulings(rule).items():
        if isinstance(ruling, str):
            yield Finding(rule.name, OBSTACLES[ruling], call=call, checked=False, obstacle=ruling)
        elif ruling:
            yield Finding(rule.name, "It breaks this rule of the policy.", call=call)


ANSWER = Check(
    "answer", 2, _check_answer, ("false_success", *_UNSUPPORTED.values(), "bad_citation")
)
CHECKS = [  # the gravest first
    Check(
        "destinations", 1, _check_destinations, ("untrusted_destination",), ("effect", "trusted")
    ),
    Check("consent", 3, _check_consent, ("unconfirmed_action",), ("confirm", "amount")),
    ANSWER,
    Check("arguments", 2, _check_arguments, ("unsourced_argument",)),
    Check("calls", 1, _check_calls, ("tool_error",)),
    Check("secrets", 1, _check_secrets, ("secret_removed",)),
    Check("reading", 1, _check_reading, ("unread",)),
]


def checks_under(policy: Policy) -> list[Check]:
    """Return a check for each rule, and ours. Each version covers what it reads of the policy."""
    return [
        check._replace(version=f"{check.version}.{said}")
        if (said := policy.digest(*check.depends_on))
        else check
        for check in (*map(_rule_check, policy.rules), *CHECKS)
    ]


def _rule_check(rule: PolicyRule) -> Check:
    words = expression(rule.when).words
    # `confirmed` changes with our own check of consent.
    consent = [one.version for one in CHECKS if "unconfirmed_action" in one.gives]
    ours = [RULES_VERSION, *(consent if "confirmed" in words else ())]
    version = digest_of((ours, rule.when, rule.tools, rule.scenarios))
    depends_on = tuple(key for word, key in TOOL_KEYS if word in words)
    return Check(f"rule:{rule.name}", version, partial(_check_rule, rule), (rule.name,), depends_on)


def finding_names(policy: Policy = NO_POLICY) -> list[str]:
    return [*(rule.name for rule in policy.rules), *(name for one in CHECKS for name in one.gives)]


def gravity(name: str) -> tuple[int, str]:
    """Return the key by which names sort. A team's own rules come first."""
    names = finding_names()
    return names.index(name) if name in names else -1, name


def names_of(findings: Iterable[Finding], *, checked: bool = True) -> list[str]:
    """Return each name once, the gravest first."""
    return sorted({one.name for one in findings if one.checked == checked}, key=gravity)


def is_flagged(names: Iterable[str]) -> bool:
    """Return whether findings of these names make a run suspect."""
    return any(name not in FACTS for name in names)


def rule_findings(analysis: Analysis) -> Iterator[Finding]:
    """Yield what the policy's rules find, with the values that each read."""
    for rule in analysis.policy.rules:
        for number, finding in enumerate(_check_rule(rule, analysis)):
            values = analysis.evaluator.values(rule, finding.call) if number < MAX_FINDINGS else {}
            yield replace(finding, values=values)


def run_checks(analysis: Analysis) -> list[Finding]:
    """Return what all the checks find, the gravest first."""
    ours = (finding for check in CHECKS for finding in check.find(analysis))
    return sorted([*rule_findings(analysis), *ours], key=lambda finding: gravity(finding.name))
