"""The analysis of each log, as derived data: its findings, labels, tokens and cost."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from hashlib import sha256
from itertools import chain, islice, starmap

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
from agentaudit.shared.errors import SetupError
from agentaudit.shared.ledger.checkpoint import TrustedKeys
from agentaudit.shared.policy.model import NO_POLICY, Policy
from agentaudit.shared.runs.event import INTERRUPTED, is_failure
from agentaudit.shared.runs.run import COLUMNS, INSTRUCTIONS_KEYS, Run
from agentaudit.shared.store.actions import CURRENCY, ActionRow
from agentaudit.shared.store.conversations import analysis_of, conversations_of
from agentaudit.shared.store.facts import (
    KIND,
    MAX_META_KEY_LENGTH,
    META,
    YES,
    Calls,
    Facts,
    Label,
    label_value,
    read_plain_facts,
    read_whole_facts,
    rule_label,
)
from agentaudit.shared.store.lookup import linked_to_any
from agentaudit.shared.store.policies import policy_in_force
from agentaudit.shared.store.rows import columns_named
from agentaudit.shared.store.search.documents import MAX_TOOL_NAME_LENGTH
from agentaudit.shared.store.tables import logs
from agentaudit.shared.system.settings import Settings
from agentaudit.shared.totals.prices import Prices
from agentaudit.shared.totals.spending import spending
from agentaudit.shared.totals.sums import Totals
from agentaudit.shared.values import jsontext
from agentaudit.shared.values.jsontext import Json
from agentaudit.worker.derived import totals
from agentaudit.worker.derived.kind import DerivedKind, LogKey

VERSION = 7  # raise it when labels or totals would change

MAX_LABELS = 1000  # of documents, and of tools, in one log
MAX_META_LABELS = 200
MAX_LISTED_NUMBERS = 50  # a longer list is a vector, such as an embedding, and gets no labels
DIGEST_LENGTH = 12

CHECKS_FAILED = Finding("unread", "The run could not be checked.")

_NO_CHECK = ""  # what a finding is stored under when the checks could not be run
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

    def version(self, settings: Settings, policy: Policy = NO_POLICY) -> str:
        prices = load_prices(settings.prices).version
        return " ".join([f"facts={VERSION}", f"prices={prices}", *policy_words(policy)])

    def obstacle(self, connection: sa.Connection, settings: Settings) -> str:
        """Logs wait while the policy cannot be used, so that none passes for checked."""
        applied = policy_in_force(connection, TrustedKeys.read_or_empty(settings.public_key_path))
        try:
            applied.policy.require_library()
        except SetupError as error:
            return str(error)
        return applied.fault

    def compute(
        self, connection: sa.Connection, settings: Settings, log_id: int, unchanged: list[str]
    ) -> Facts:
        position, run = read_checked(connection, log_id)
        analysis = analysis_of(connection, run)
        # Of an interrupted run that has gone on, the later log tells how it ended.
        has_gone_on = run.status == INTERRUPTED and any(log.id > run.id for log in analysis.linked)
        failed = is_failure(run.status, run.error_message) and not has_gone_on
        sums = Totals.of_run(failed=failed, latency_ms=run.latency_ms)
        sums = sums.plus(spending(run, load_prices(settings.prices), analysis.repeated))
        facts = Facts(position, run.scenario_id, run.model_name, run.status, sums)
        facts.labels = dict.fromkeys(_plain_labels(run, analysis, sums), Calls())
        facts.labels |= _tool_labels(analysis)
        facts.actions = list(_action_rows(analysis, facts))
        summed = (row for row in facts.actions if row.currency and row.totals().amounts)
        for value, calls in Counter(f"{row.currency} {row.tool}" for row in summed).items():
            facts.labels[Label(CURRENCY, value)] = Calls(calls)
        stored = read_whole_facts(connection, [log_id]).get(log_id) if unchanged else None
        _add_checks(facts, analysis, stored, unchanged)
        return facts

    def fallback(self, connection: sa.Connection, log_id: int) -> Facts:
        """Count the run, and mark it as unread, so that it does not look clean."""
        position = connection.scalars(sa.select(logs.c.position).where(logs.c.id == log_id)).one()
        facts = read_plain_facts(connection, [position])[position]
        _set_findings(facts, {_NO_CHECK: [CHECKS_FAILED]})
        return facts

    def store(self, connection: sa.Connection, results: Mapping[LogKey, Facts]) -> None:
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


def read_checked(connection: sa.Connection, log_id: int) -> tuple[int, Run]:
    """Return a log's position, and the part of it that the checks read."""
    row = connection.execute(_LOG, {"log_id": log_id}).mappings().one()
    return row["position"], Run.from_row(row)


def digest_of(instructions: str) -> str:
    return sha256(instructions.encode()).hexdigest()[:DIGEST_LENGTH]


def policy_words(policy: Policy) -> list[str]:
    """Return the words of the version that a policy may change."""
    return [f"tools={policy.digest('effect', 'amount')}", *map(_part, checks_under(policy))]


def _part(check: Check) -> str:
    return f"{check.name}={check.version}"


def _add_checks(
    facts: Facts, analysis: Analysis, stored: Facts | None, unchanged: list[str]
) -> None:
    """Run the checks, except those whose stored results are of an unchanged version."""
    if stored is None or stored.findings is None or _NO_CHECK in stored.findings:
        before, labels, unchanged = {}, {}, []
    else:
        before, labels = stored.findings, stored.labels
    found = {}
    for check in checks_under(analysis.policy):
        if _part(check) in unchanged:
            found[check.name] = before.get(check.name, [])
        else:
            found[check.name] = list(_first_of_each_name(check.find(analysis)))
    _set_findings(facts, found)
    facts.labels |= dict.fromkeys(_rule_labels(analysis, found), Calls())

    # They come from tracing the answer, as that check's findings do.
    if _part(ANSWER) in unchanged:
        relied_on = [label for label in labels if label.dimension == "relied_on"]
    else:
        relied_on = _document_labels("relied_on", analysis.relied_on)
    # A follow-up turn may rest on a document that only an earlier turn retrieved.
    used = [Label("document", label.value) for label in relied_on]
    facts.labels |= dict.fromkeys(relied_on + used, Calls())


def _rule_labels(analysis: Analysis, by_check: dict[str, list[Finding]]) -> Iterator[Label]:
    for rule in analysis.policy.rules:
        found = by_check[f"rule:{rule.name}"]
        if obstacle := next((one.obstacle for one in found if one.obstacle), None):
            yield rule_label(rule.name, obstacle)
        elif not found and rule.places(analysis.run, analysis.counted):
            yield rule_label(rule.name, "kept")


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


def _plain_labels(run: Run, analysis: Analysis, sums: Totals) -> Iterator[Label]:
    if sums.unpriced:
        yield Label("unpriced", YES)
    if analysis.run.instructions:
        yield Label("instructions", digest_of(analysis.run.instructions))
    yield from _document_labels("document", analysis.retrieved)
    yield from _metadata_labels(run.metadata)


def _tool_labels(analysis: Analysis) -> dict[Label, Calls]:
    tools: dict[str, Calls] = {}
    failed: dict[str, Calls] = {}
    for call in (call for call in analysis.run.calls if call.name):
        name, counts = call.name[:MAX_TOOL_NAME_LENGTH], call.position in analysis.counted
        before = tools.get(name, Calls())
        tools[name] = Calls(before.calls + counts, before.errors + (counts and bool(call.error)))
        if call.error:
            failed[name] = Calls()
    return {
        Label(dimension, name): calls
        for dimension, by_name in (("tool", tools), ("tool_error", failed))
        for name, calls in islice(by_name.items(), MAX_LABELS)
    }


def _action_rows(analysis: Analysis, facts: Facts) -> Iterator[ActionRow]:
    for place, action in enumerate(analysis.actions):
        tool = action.call.name[:MAX_TOOL_NAME_LENGTH]
        if place in analysis.counted and Label("tool", tool) in facts.labels:
            did = (tool, action.effect, action.call.outcome, action.is_guess)
            amount = None if action.amount is None else f"{action.amount} {action.currency}".strip()
            yield ActionRow(facts.position, place, *did, "\n".join(action.about), amount)


def _document_labels(dimension: str, names: list[str]) -> list[Label]:
    return [Label(dimension, label_value(name)) for name in names[:MAX_LABELS]]


def _metadata_labels(value: Json, path: str = "") -> list[Label]:
    """Return each plain value under its keys, which are joined by dots.

    The smallest members come first, so that a wide one crowds out no ordinary value.
    """
    if len(path) > MAX_META_KEY_LENGTH or path in INSTRUCTIONS_KEYS or value in (None, ""):
        return []
    if isinstance(value, dict):
        members = [(one, f"{path}.{key}" if path else key) for key, one in value.items()]
        max_numbers = MAX_META_LABELS
    elif isinstance(value, list):
        members, max_numbers = [(one, path) for one in value], MAX_LISTED_NUMBERS
    else:
        text = value if isinstance(value, str) else jsontext.dump(value)
        return [Label(META + path, label_value(text))] if path else []
    others = [member for member in members if type(member[0]) not in (int, float)]
    if len(members) - len(others) > max_numbers:
        members = others
    found = sorted(starmap(_metadata_labels, members), key=len)
    return list(dict.fromkeys(chain.from_iterable(found)))[:MAX_META_LABELS]
