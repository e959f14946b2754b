"""The analysis of each log, as derived data: its findings, labels, tokens and cost."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import cache
from hashlib import sha256
from itertools import islice
from typing import NamedTuple

import sqlalchemy as sa

from agentaudit.shared import analysis, jsontext
from agentaudit.shared.analysis import Analysis, History, analyze
from agentaudit.shared.formats import ToolCall, Usage, read_steps, read_usage
from agentaudit.shared.jsontext import Json
from agentaudit.shared.prices import Prices
from agentaudit.shared.settings import Settings
from agentaudit.shared.store.facts import (
    IS_FAILED,
    KIND,
    MAX_META_KEY_LENGTH,
    META,
    YES,
    Calls,
    Facts,
    Label,
    label_value,
    read_plain_facts,
)
from agentaudit.shared.store.history import MAX_TURNS, load_history
from agentaudit.shared.store.rows import LOG_COLUMNS, among, log_values
from agentaudit.shared.store.search.documents import MAX_TOOL_NAME_LENGTH
from agentaudit.shared.store.tables import AgentAuditLog, logs
from agentaudit.shared.totals import NANO, Totals
from agentaudit.worker.derived import totals
from agentaudit.worker.derived.kind import DerivedKind, LogKey

VERSION = 1  # raise it when labels or totals would change

MAX_LABELS = 1000  # of documents, and of metadata values, in one log
MAX_CALL_TOKENS = 10**9  # a count above it is a mistake, and would overflow the sums
DIGEST_LENGTH = 12

_INSTRUCTIONS_KEYS = ("instructions", "system_prompt")  # where the first release kept them

# Built once, since building a statement takes longer than running it.
_LOG = sa.select(logs.c.position, IS_FAILED, *LOG_COLUMNS).where(
    logs.c.id == sa.bindparam("log_id")
)
_IN_OTHER_SCENARIOS = sa.select(logs.c.id).where(
    logs.c.id.in_(sa.bindparam("ids", expanding=True)),
    logs.c.scenario_id != sa.bindparam("scenario_id"),
)
_later = logs.alias("later")
_IS_LATER = sa.and_(
    _later.c.conversation_id == logs.c.conversation_id,
    _later.c.position > logs.c.position,
    (logs.c.user_id == "") | _later.c.user_id.concat("").in_([sa.literal(""), logs.c.user_id]),
)
_LATER_TURNS = (
    sa.select(_later.c.id)
    .join_from(logs, _later, _IS_LATER)
    .where(logs.c.id == sa.bindparam("log_id"))
    .order_by(_later.c.position)
    .limit(MAX_TURNS + 1)
)

load_prices = cache(Prices)
"""The price file is read once, so that all results of a process belong to one version."""


class Input(NamedTuple):
    log: AgentAuditLog
    plain: Facts
    history: History
    other_scenarios: set[int]
    """The ids of the earlier turns that belong to another scenario."""
    prices: Prices


class LogAnalysis(DerivedKind[Input, Facts]):
    name = KIND
    in_transaction = False

    def version(self, settings: Settings) -> str:
        return f"{VERSION}-{analysis.VERSION}-{load_prices(settings.prices).version}"

    def read(self, connection: sa.Connection, settings: Settings, log_id: int) -> Input:
        position, failed, *columns = connection.execute(_LOG, {"log_id": log_id}).one()
        log = AgentAuditLog(**log_values(columns))
        history = load_history(connection, log)
        others: set[int] = set()
        if history.turns:
            turns = {"ids": [turn.id for turn in history.turns], "scenario_id": log.scenario_id}
            others.update(connection.scalars(_IN_OTHER_SCENARIOS, turns))
        sums = Totals.of_run(failed=bool(failed), latency_ms=log.latency_ms)
        plain = Facts(position, log.scenario_id, log.model_name, log.status, sums)
        return Input(log, plain, history, others, load_prices(settings.prices))

    def compute(self, given: Input) -> Facts:
        found = analyze(given.log, given.history)
        sums = given.plain.totals.plus(_spending(given.log, given.prices))
        labels = [Label("finding", name) for name in found.finding_names]
        if labels:
            sums = sums._replace(flagged=1)
            labels.append(Label("flagged", YES))
        if sums.unpriced:
            labels.append(Label("unpriced", YES))
        if found.run.instructions:
            labels.append(Label("instructions", digest_of(found.run.instructions)))
        labels += _document_labels(found, given.other_scenarios)
        labels += islice(_metadata_labels(given.log.metadata), MAX_LABELS)
        counted = dict.fromkeys(labels, Calls()) | _tool_labels(found.run.calls)
        return replace(given.plain, totals=sums, labels=counted)

    def fallback(self, connection: sa.Connection, log_id: int) -> Facts:
        """Count the run, and mark it as unread, so that it does not look clean."""
        position = connection.scalars(sa.select(logs.c.position).where(logs.c.id == log_id)).one()
        facts = read_plain_facts(connection, [position])[position]
        facts.totals = facts.totals._replace(flagged=1)
        facts.labels |= dict.fromkeys([Label("finding", "unread"), Label("flagged", YES)], Calls())
        return facts

    def store(self, connection: sa.Connection, results: Mapping[LogKey, Facts]) -> None:
        totals.add_facts(connection, {key.id: facts for key, facts in results.items()})

    def remove(self, connection: sa.Connection, keys: Sequence[LogKey]) -> None:
        totals.remove_facts(connection, [key.id for key in keys])

    def is_damaged(self, connection: sa.Connection) -> bool:
        return totals.is_damaged(connection)

    def clear(self, connection: sa.Connection) -> None:
        totals.clear(connection)

    def dependents(self, connection: sa.Connection, log_ids: Sequence[int]) -> list[int]:
        """Return the other logs that have one of these among their earlier turns."""
        query = sa.select(logs.c.id).where(
            among(connection, logs.c.id, log_ids),
            logs.c.conversation_id.concat("") != "",
            sa.exists().where(_IS_LATER, ~among(connection, _later.c.id, log_ids)),
        )
        found: set[int] = set()
        for log_id in connection.scalars(query).all():
            found.update(connection.scalars(_LATER_TURNS, {"log_id": log_id}))
        return sorted(found.difference(log_ids))


def digest_of(instructions: str) -> str:
    return sha256(instructions.encode()).hexdigest()[:DIGEST_LENGTH]


def _spending(log: AgentAuditLog, prices: Prices) -> Totals:
    """Return a run's tokens and cost, each model call at its own model's price."""
    tokens, cost, priced, unpriced = 0, Decimal(0), False, False
    for model, usage in _model_calls(log):
        if not 0 < usage.total <= MAX_CALL_TOKENS:
            continue
        tokens += usage.total
        call_cost = prices.cost(model, usage, log.created_at)
        if call_cost is None:
            unpriced = True
        else:
            cost, priced = cost + call_cost, True
    nano = round(cost * NANO)
    return Totals(tokens=tokens, cost_nano_usd=nano, priced=int(priced), unpriced=int(unpriced))


def _model_calls(log: AgentAuditLog) -> list[tuple[str, Usage]]:
    """Return the model and tokens of each step that has them, or else of the whole run."""
    steps = [step for step in read_steps(log.steps) if step.kind == "model"]
    calls = [(step.model or log.model_name, step.usage) for step in steps if step.usage]
    whole = read_usage(log.usage)
    if whole is None or (calls and len(calls) == len(steps)):
        return calls
    # Some steps lack their tokens, so the run's own count says how many are left.
    rest = whole
    for _, usage in calls:
        rest = _without(rest, usage)
    return [*calls, (log.model_name, rest)]


def _without(whole: Usage, part: Usage) -> Usage:
    names = ("input", "output", "cache_read", "cache_write", "total")
    return Usage(**{name: max(0, getattr(whole, name) - getattr(part, name)) for name in names})


def _tool_labels(calls: list[ToolCall]) -> dict[Label, Calls]:
    labels: dict[Label, Calls] = {}
    for call in calls:
        if not call.name:
            continue
        name = call.name[:MAX_TOOL_NAME_LENGTH]
        before = labels.get(Label("tool", name), Calls())
        labels[Label("tool", name)] = Calls(before.calls + 1, before.errors + bool(call.error))
        if call.error:
            labels[Label("tool_error", name)] = Calls()
    return labels


def _document_labels(found: Analysis, other_scenarios: set[int]) -> Iterator[Label]:
    """Yield the documents. Another scenario's are left out, since a scope may hide them."""
    for name in found.retrieved[:MAX_LABELS]:
        yield Label("document", label_value(name))
    turns = [turn for turn in found.earlier if turn.id not in other_scenarios]
    relied_on = found.relied_on
    if other_scenarios:
        visible = {c.document for run in (found.run, *turns) for c in run.chunks}
        relied_on = [name for name in relied_on if name in visible]
    for name in relied_on[:MAX_LABELS]:
        yield Label("relied_on", label_value(name))


def _metadata_labels(value: Json, path: str = "") -> Iterator[Label]:
    """Yield each plain value under its keys, which are joined by dots."""
    if len(path) > MAX_META_KEY_LENGTH or path in _INSTRUCTIONS_KEYS:
        return
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _metadata_labels(member, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        for member in value:
            yield from _metadata_labels(member, path)
    elif path and value not in (None, ""):
        text = value if isinstance(value, str) else jsontext.dump(value)
        yield Label(META + path, label_value(text))
