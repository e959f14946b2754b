"""The analysis of each log, as derived data: its findings, labels, tokens and cost."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

import sqlalchemy as sa

from agentaudit.shared.checks.analysis import Analysis
from agentaudit.shared.checks.checks import (
    ANSWER,
    MAX_FINDINGS,
    Check,
    Finding,
    checks_under,
    is_flagged,
    names_of,
)
from agentaudit.shared.policy.model import NO_POLICY, Policy
from agentaudit.shared.runs.event import INTERRUPTED, is_failure
from agentaudit.shared.runs.run import COLUMNS, Run
from agentaudit.shared.store.actions import CURRENCY, ActionRow
from agentaudit.shared.store.conversations import AnalysisReader, conversations_of
from agentaudit.shared.store.facts import (
    KIND,
    YES,
    Calls,
    Facts,
    Label,
    read_plain_facts,
    read_whole_facts,
)
from agentaudit.shared.store.lookup import linked_to_any
from agentaudit.shared.store.rows import columns_named
from agentaudit.shared.store.search.documents import MAX_TOOL_NAME_LENGTH
from agentaudit.shared.store.tables import logs
from agentaudit.shared.system.settings import Settings
from agentaudit.shared.totals.prices import Prices
from agentaudit.shared.totals.spending import spending
from agentaudit.shared.totals.sums import Totals
from agentaudit.worker.derived import labels, totals
from agentaudit.worker.derived.kind import DerivedKind, LogKey, Task

VERSION = 7  # raise it when labels or totals would change

CHECKS_FAILED = Finding("unread", "The run could not be checked.")

_NO_CHECK = ""  # what a finding is stored under when the checks could not be run
_VERDICTS = ("finding", "flagged", "rule")  # the dimensions that follow from findings
_UNUSED = ("raw_output", "structured_output")
# Built once, since building a statement takes longer than running it.
_LOG = sa.select(
    logs.c.position, *columns_named(name for name in COLUMNS if name not in _UNUSED)
).where(logs.c.id == sa.bindparam("log_id"))

load_prices = cache(Prices)
"""The price file is read once, so that all results of a process belong to one version."""


class LogAnalysis(DerivedKind[Facts]):
    name = KIND
    in_transaction = False
    reads_policy = True

    def version(self, settings: Settings, policy: Policy = NO_POLICY) -> str:
        return " ".join([*_own_words(settings), *policy_words(policy)])

    def for_batch(
        self, connection: sa.Connection, settings: Settings, policy: Policy, tasks: Sequence[Task]
    ) -> Callable[[Task], Facts]:
        return _Batch(connection, settings, policy, tasks).facts_of

    def fallback(self, connection: sa.Connection, log_id: int) -> Facts:
        """Count the run, and mark it as unread, so that it does not look clean."""
        position = connection.scalars(sa.select(logs.c.position).where(logs.c.id == log_id)).one()
        facts = read_plain_facts(connection, [position])[position]
        _set_findings(facts, {_NO_CHECK: [CHECKS_FAILED]})
        return facts

    def replace(self, connection: sa.Connection, results: Mapping[LogKey, Facts]) -> None:
        totals.replace_facts(connection, {key.id: facts for key, facts in results.items()})

    def rows(self, result: Facts) -> int:
        return len(result.labels) + 3 * len(result.actions)  # each has about two keys

    def remove(self, connection: sa.Connection, keys: Sequence[LogKey]) -> None:
        totals.remove_facts(connection, [key.id for key in keys])

    def is_damaged(self, connection: sa.Connection) -> bool:
        return totals.is_damaged(connection)

    def clear(self, connection: sa.Connection) -> None:
        totals.clear(connection)

    def dependents(
        self, connection: sa.Connection, log_ids: Sequence[int], removed: bool = False
    ) -> list[int]:
        changing = set(log_ids)
        conversations = conversations_of(connection, log_ids, far=removed)
        turns = {turn.id for each in conversations for turn in each.affected_by(changing)}
        return sorted(turns | linked_to_any(connection, log_ids) - changing)


class _Batch:
    """Works out the facts of some logs, and keeps what is stored for an unchanged word."""

    def __init__(
        self, connection: sa.Connection, settings: Settings, policy: Policy, tasks: Sequence[Task]
    ) -> None:
        self._connection = connection
        self._reader = AnalysisReader(connection, policy)
        self._prices = load_prices(settings.prices)
        self._checks = {_word(check): check for check in checks_under(policy)}
        # All but the findings rests on these. `relied_on` comes from tracing the answer.
        self._basis = {*_own_words(settings), _tools_word(policy), _word(ANSWER)}
        stored = read_whole_facts(connection, [task.log_id for task in tasks if task.unchanged])
        self._stored = {log_id: facts for log_id, facts in stored.items() if _is_checked(facts)}

    def facts_of(self, task: Task) -> Facts:
        position, run = read_checked(self._connection, task.log_id)
        analysis, stored = self._reader.analysis_of(run), self._stored.get(task.log_id)
        unchanged = set(task.unchanged.split() if stored else ())
        if stored and self._basis <= unchanged:
            facts = _without_findings(stored)
        else:
            facts = _count(position, run, analysis, self._prices)
            _add_relied_on(facts, analysis, stored if _word(ANSWER) in unchanged else None)
        found, before = {}, (stored and stored.findings) or {}
        for word, check in self._checks.items():
            if word in unchanged:
                found[check.name] = before.get(check.name, [])
            else:
                found[check.name] = list(_first_of_each_name(check.find(analysis)))
        _set_findings(facts, found)
        facts.labels |= dict.fromkeys(labels.of_rules(analysis, found), Calls())
        return facts


def read_checked(connection: sa.Connection, log_id: int) -> tuple[int, Run]:
    """Return a log's position, and the part of it that the checks read."""
    row = connection.execute(_LOG, {"log_id": log_id}).mappings().one()
    return row["position"], Run.from_row(row)


def policy_words(policy: Policy) -> list[str]:
    """Return the words of the version that a policy may change."""
    return [_tools_word(policy), *map(_word, checks_under(policy))]


def _own_words(settings: Settings) -> list[str]:
    return [f"facts={VERSION}", f"prices={load_prices(settings.prices).version}"]


def _tools_word(policy: Policy) -> str:
    return f"tools={policy.digest('effect', 'amount')}"


def _word(check: Check) -> str:
    return f"{check.name}={check.version}"


def _is_checked(facts: Facts) -> bool:
    return facts.findings is not None and _NO_CHECK not in facts.findings


def _count(position: int, run: Run, analysis: Analysis, prices: Prices) -> Facts:
    """Return the facts that need no check."""
    # Of an interrupted run that has gone on, the later log tells how it ended.
    has_gone_on = run.status == INTERRUPTED and any(log.id > run.id for log in analysis.linked)
    failed = is_failure(run.status, run.error_message) and not has_gone_on
    sums = Totals.of_run(failed=failed, latency_ms=run.latency_ms)
    sums = sums.plus(spending(run, prices, analysis.repeated))
    facts = Facts(position, run.scenario_id, run.model_name, run.status, sums)
    facts.labels = dict.fromkeys(labels.of_run(run, analysis, sums), Calls())
    facts.labels |= labels.of_tools(analysis)
    facts.actions = list(_action_rows(analysis, facts))
    summed = (row for row in facts.actions if row.currency and row.totals().amounts)
    for value, calls in Counter(f"{row.currency} {row.tool}" for row in summed).items():
        facts.labels[Label(CURRENCY, value)] = Calls(calls)
    return facts


def _add_relied_on(facts: Facts, analysis: Analysis, stored: Facts | None) -> None:
    if stored:
        relied_on = [label for label in stored.labels if label.dimension == "relied_on"]
    else:
        relied_on = labels.of_documents("relied_on", analysis.relied_on)
    # A follow-up turn may rest on a document that only an earlier turn retrieved.
    used = [Label("document", label.value) for label in relied_on]
    facts.labels |= dict.fromkeys(relied_on + used, Calls())


def _without_findings(facts: Facts) -> Facts:
    kept = {one: calls for one, calls in facts.labels.items() if one.dimension not in _VERDICTS}
    return replace(facts, labels=kept, totals=facts.totals._replace(flagged=0))


def _first_of_each_name(findings: Iterable[Finding]) -> Iterator[Finding]:
    seen: Counter[tuple[str, bool]] = Counter()
    for finding in findings:
        seen[finding.name, finding.checked] += 1
        is_listed = finding.checked and finding.call is not None  # with its action
        if is_listed or seen[finding.name, finding.checked] <= MAX_FINDINGS:
            yield finding


def _set_findings(facts: Facts, by_check: dict[str, list[Finding]]) -> None:
    facts.findings = {check: found for check, found in by_check.items() if found}
    names = names_of(finding for found in by_check.values() for finding in found)
    facts.labels |= {Label("finding", name): Calls() for name in names}
    if is_flagged(names):
        facts.totals = facts.totals._replace(flagged=1)
        facts.labels[Label("flagged", YES)] = Calls()


def _action_rows(analysis: Analysis, facts: Facts) -> Iterator[ActionRow]:
    for place, action in enumerate(analysis.actions):
        tool = action.call.name[:MAX_TOOL_NAME_LENGTH]
        if place in analysis.counted and Label("tool", tool) in facts.labels:
            did = (tool, action.effect, action.call.outcome, action.is_guess)
            amount = None if action.amount is None else f"{action.amount} {action.currency}".strip()
            yield ActionRow(facts.position, place, *did, "\n".join(action.about), amount)
