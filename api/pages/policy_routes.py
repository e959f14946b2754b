"""The policy's page, and the names of its rules on every other page."""

from flask import render_template

from agentaudit.api.context import caller, log_reader
from agentaudit.api.pages.addresses import blueprint
from agentaudit.api.pages.preferences import language
from agentaudit.shared.checks.checks import finding_names


@blueprint.get("/audit/policy")
def policy() -> str:
    reader = log_reader()
    with reader.counts() as totals:
        groups = [*totals.groups("finding").items, *totals.groups("rule").items]
        pending, is_exact = totals.pending, totals.complete and not totals.is_rebuilding
    return render_template(
        "policy.html",
        applied=reader.applied_policy,
        rules=reader.rules().values(),
        sees_all=caller().scope.is_everything,
        counts={group.key: group.totals.runs for group in groups if is_exact},
        pending=pending,
        is_exact=is_exact,
    )


def rule_title(name: str) -> str:
    rule = log_reader().applied_policy.policy.rule_named(name)
    return rule.title_in(language()) if rule else name


GLOBALS = {
    "rule_title": rule_title,
    "finding_names": lambda: [*log_reader().rules(), *finding_names()],
    "policy_is_changed": lambda: log_reader().applied_policy.changed,
}
