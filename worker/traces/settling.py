"""Traces that have waited long enough leave staging, as events."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.event import id_key
from agentaudit.shared.formats.otlp.assembly import assemble, unread, work_in
from agentaudit.shared.formats.otlp.tree import read_tree
from agentaudit.shared.queue.jobs import Job, Sender
from agentaudit.shared.scope import Scope
from agentaudit.shared.settings import Settings
from agentaudit.shared.spans import Span, addition_prefix, out_of_scope
from agentaudit.shared.store.tables import logs
from agentaudit.worker.traces.staging import (
    MAX_WAITING_BYTES,
    Phase,
    Trace,
    digest,
    remove_spans,
    save,
    waiting_spans,
)
from agentaudit.worker.traces.tables import traces

log = logging.getLogger("agentaudit.worker")

MAX_TRACES = 200  # in one transaction
REMEMBERED_FOR = timedelta(days=7)

_DUE = {
    phase: sa.select(traces)
    .where(traces.c.phase == phase.value, traces.c.touched_at <= sa.bindparam("before"))
    .order_by(traces.c.touched_at)
    .limit(sa.bindparam("most", type_=sa.Integer))
    for phase in Phase
}
_FIRST_LOG = sa.select(
    logs.c.scenario_name, logs.c.user_input, logs.c.conversation_id, logs.c.user_id
).where(logs.c.event_id == sa.bindparam("key"), logs.c.scenario_id == sa.bindparam("scenario"))


@dataclass(frozen=True)
class Refusal:
    """A trace outside its sender's scope. `job` holds its spans, and is to be a dead letter."""

    job: Job
    error: str


@dataclass
class Settled:
    events: list[dict[str, Any]] = field(default_factory=list)
    refused: list[Refusal] = field(default_factory=list)
    skipped: int = 0
    more: bool = False


def is_due(connection: sa.Connection, settings: Settings, now: datetime) -> bool:
    """Whether `settle` has anything to do. It needs no lock."""
    return bool(_due(connection, settings, now, most=1))


def settle(connection: sa.Connection, settings: Settings, now: datetime) -> Settled:
    """Take some of the traces that are due.

    A trace is quiet only if its other spans are not still on the queue. So while jobs wait or
    are leased, give as `now` the time at which the oldest of them was enqueued.
    """
    due = _due(connection, settings, now, MAX_TRACES + 1)
    taken = _within_bounds(due)
    settled = Settled(more=len(taken) < len(due))
    live = [trace for trace in taken if trace.phase in (Phase.READY, Phase.OPEN)]
    spans = waiting_spans(connection, [trace.key for trace in live]) if live else {}
    kept = [t for t in live if _settle(connection, t, spans[t.key], settled, now)]
    still_waiting = {trace.key for trace in kept if trace.phase != Phase.DONE}
    remove_spans(connection, [trace.key for trace in taken if trace.key not in still_waiting])
    save(connection, kept, replacing=[trace.key for trace in taken])
    return settled


def forget(connection: sa.Connection, matches: Callable[[dict[str, Any]], bool]) -> int:
    """Remove each waiting trace whose event would match, and drop what still comes of it.

    Late spans whose first log is gone are removed too.
    """
    rows = connection.execute(sa.select(traces).where(traces.c.phase != Phase.DONE.value)).all()
    count = 0
    for trace in map(Trace.of, rows):
        spans = waiting_spans(connection, [trace.key])[trace.key]
        event = _named(connection, trace, spans, _read(spans)[0])
        if event is None or matches(event):
            trace.finish(event["scenario_id"] if event else "", datetime.now(UTC))
            remove_spans(connection, [trace.key])
            save(connection, [trace], replacing=[trace.key])
            count += 1
    return count


def _due(connection: sa.Connection, settings: Settings, now: datetime, most: int) -> list[Trace]:
    timeout = timedelta(seconds=settings.trace_timeout_seconds)
    waits = {
        Phase.OPEN: timeout,
        Phase.READY: timedelta(seconds=settings.trace_quiet_seconds),
        Phase.SKIPPED: timeout,
        Phase.DONE: REMEMBERED_FOR,
    }
    due: list[Trace] = []
    for phase, wait in waits.items():
        if len(due) < most:
            rows = connection.execute(_DUE[phase], {"before": now - wait, "most": most - len(due)})
            due += map(Trace.of, rows)
    return due


def _within_bounds(due: list[Trace]) -> list[Trace]:
    size = 0
    for count, trace in enumerate(due):
        size += trace.waiting_bytes
        if count == MAX_TRACES or (count and size > MAX_WAITING_BYTES // 4):
            return due[:count]
    return due


def _settle(
    connection: sa.Connection, trace: Trace, spans: list[Span], settled: Settled, now: datetime
) -> bool:
    """Move the trace to its next phase. Returns whether it is still to be remembered."""
    assembled, kinds = _read(spans)
    timed_out = trace.phase == Phase.OPEN
    if trace.logged_in is None:
        if not kinds:
            settled.skipped += not trace.counted
            trace.phase, trace.counted = Phase.SKIPPED, True
            return not timed_out
        # A tool's server reports its part long before the agent that called it.
        if not timed_out and kinds <= {"tool", "retriever"} and all(s["parent_id"] for s in spans):
            trace.phase = Phase.OPEN
            return True

    event = _named(connection, trace, spans, assembled)
    if event is None:
        settled.skipped += 1
    elif Scope.of(trace.scenarios).allows(event["scenario_id"]):
        settled.events.append(event)
    else:
        settled.refused.append(_refusal(trace, spans, event))
        return False
    trace.finish(assembled["scenario_id"], now)
    return True


def _read(spans: list[Span]) -> tuple[dict[str, Any], set[str]]:
    """The spans' event, and the kinds of work in them."""
    try:
        steps = read_tree(spans)
        return assemble(steps), {step.kind for step in work_in(steps)}
    except Exception as error:  # its text may quote a span
        log.error("A trace could not be read (%s), and is stored raw.", type(error).__name__)
        return unread(spans), {"unknown"}


def _named(
    connection: sa.Connection, trace: Trace, spans: list[Span], event: dict[str, Any]
) -> dict[str, Any] | None:
    """The event as the trace's first log or as an addition. None if the first was removed."""
    if not event.get("created_at"):
        event = event | {"created_at": datetime.fromtimestamp(trace.waiting_since, UTC).isoformat()}
    if trace.logged_in is None:
        return event | {"event_id": trace.key}
    first = connection.execute(_FIRST_LOG, {"key": trace.key, "scenario": trace.logged_in}).first()
    if first is None:
        return None
    otel = event["metadata"]["otel"] | {"incomplete": False, "addition_to": trace.key}
    if first.user_input:  # so content is being captured, whatever these few spans hold
        otel.pop("content_missing", None)
    # Whole, since late spans may hold nothing that a log has a field for.
    raw = {"spans": sorted(spans, key=lambda span: (span["start_ns"], span["span_id"]))}
    return event | {
        "event_id": addition_prefix(trace.key) + digest(span["span_id"] for span in spans),
        "scenario_id": trace.logged_in,
        "scenario_name": first.scenario_name,
        "user_input": first.user_input or event["user_input"],
        "agent_result": event["agent_result"] | {"raw_output": raw},
        "conversation_id": first.conversation_id or event["conversation_id"],
        "user_id": first.user_id or event["user_id"],
        "metadata": {"otel": otel},
    }


def _refusal(trace: Trace, spans: list[Span], event: dict[str, Any]) -> Refusal:
    error = out_of_scope(event["scenario_id"])
    log.warning("The trace %s was refused. %s", trace.key, error)
    # Told within the sender's own scope, never in the one that it asked for.
    own_scenario = next(iter(trace.scenarios or ()), "")
    sender = Sender(trace.key, own_scenario, id_key(event["conversation_id"]))
    return Refusal(Job(Job.for_spans(spans, trace.scenarios).call, sender), error)
