"""A settled trace's job: its spans become logs, and leave staging in the same transaction."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import chain
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.errors import AuditError
from agentaudit.shared.formats.otlp.assembly import assemble, unread, work_in
from agentaudit.shared.formats.otlp.tree import read_tree
from agentaudit.shared.outcomes import Outcome
from agentaudit.shared.queue.payloads import TracePayload
from agentaudit.shared.scope import Scope
from agentaudit.shared.spans import Span, addition_prefix, out_of_scope
from agentaudit.shared.store.database import snapshot
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.traces.erasure import follows_erased_log
from agentaudit.worker.traces.staging import (
    Phase,
    StagedTrace,
    digest,
    earlier_log,
    read_traces,
    remove_spans,
    remove_spans_through,
    save,
    waiting_spans,
)
from agentaudit.worker.writer import Draft, write_logs

log = logging.getLogger("agentaudit.worker")


@dataclass
class Settlement:
    """What is to become of a trace, as it was when its spans were read."""

    trace: StagedTrace
    last_row_id: int
    """Rows of spans after this one came too late for it."""
    phase: Phase
    drafts: list[Draft] = field(default_factory=list)


def prepare_settlement(context: WorkerContext, payload: TracePayload) -> Settlement | None:
    """Assemble and redact a queued trace, with no lock. Return None if it is no longer queued.

    Raises AuditError for a trace outside its sender's scope.
    """
    with snapshot(context.engine) as connection:
        trace = read_traces(connection, [payload.trace]).get(payload.trace)
        if trace is None or not trace.job_id:
            return None
        rows = dict(waiting_spans(connection, trace.key))
        first = earlier_log(connection, trace)

    spans = list(chain.from_iterable(rows.values()))
    event, kinds = _read(spans)
    if not event.get("created_at"):
        event["created_at"] = datetime.fromtimestamp(trace.waiting_since, UTC).isoformat()
    if trace.logged_in is not None:
        if first is None:  # it was erased, and the rest of its trace goes with it
            return Settlement(trace, max(rows), Phase.DONE)
        event = _addition(trace, spans, event, first)
    elif not kinds:
        return Settlement(trace, max(rows), Phase.SKIPPED)
    elif not trace.timed_out and _awaits_agent(spans, kinds):
        return Settlement(trace, max(rows), Phase.OPEN)
    else:
        event["event_id"] = trace.key
    if not Scope.of(trace.scenarios).allows(event["scenario_id"]):
        raise AuditError(out_of_scope(event["scenario_id"]))
    return Settlement(trace, max(rows), Phase.DONE, [Draft.of(context.intake.from_agent(event))])


def write_settlements(
    connection: sa.Connection, context: WorkerContext, settlements: Sequence[Settlement | None]
) -> list[Outcome]:
    """Store the logs and update their traces, inside a transaction of `write_transaction`.

    Raises AuditError if a log is refused, so that nothing is committed and its spans stay.
    """
    now = datetime.now(UTC)
    current = read_traces(connection, [each.trace.key for each in settlements if each])
    outcomes: list[Outcome] = []
    drafts: list[Draft] = []
    kept, changed, emptied = [], [], []
    for settlement in settlements:
        trace = current.pop(settlement.trace.key, None) if settlement else None
        # Another worker may have stored it meanwhile, or an erasure may have removed it.
        if settlement is None or trace is None or trace.job_id != settlement.trace.job_id:
            outcomes.append(Outcome("settled"))
            continue
        if trace.logged_in is not None and follows_erased_log(
            connection, context, trace, settlement.drafts
        ):
            settlement.drafts = []
        drafts += settlement.drafts
        is_skipped = settlement.phase != Phase.OPEN and not (settlement.drafts or trace.counted)
        outcomes.append(Outcome("settled", counts={"skipped_traces": int(is_skipped)}))
        changed.append(trace.key)
        if _advance(connection, trace, settlement, now):
            emptied.append(trace.key)
        if not (trace.phase == Phase.SKIPPED and trace.timed_out):
            kept.append(trace)
    remove_spans(connection, emptied)
    save(connection, kept, replacing=changed)

    written = write_logs(connection, context, drafts)
    for outcome in written:
        if outcome.kind == "failed":
            raise AuditError(outcome.error)
    counts = Counter[str](outcome.kind for outcome in written)
    counts.update(outcomes[0].counts)
    return [Outcome("settled", counts=counts), *outcomes[1:]]


def _advance(
    connection: sa.Connection, trace: StagedTrace, settlement: Settlement, now: datetime
) -> bool:
    """Move the trace to its next phase. Return whether all its waiting spans are to be removed."""
    before = settlement.trace
    late_spans = trace.waiting_spans - before.waiting_spans  # they came while it was assembled
    if settlement.phase == Phase.DONE:
        late_bytes = trace.waiting_bytes - before.waiting_bytes
        scenario_id = settlement.drafts[0].event["scenario_id"] if settlement.drafts else ""
        trace.finish(scenario_id, now)
        if late_spans:
            remove_spans_through(connection, trace.key, settlement.last_row_id)
            trace.waiting_spans, trace.waiting_bytes = late_spans, late_bytes
            trace.waiting_since = now.timestamp()
    else:
        trace.phase, trace.job_id = settlement.phase, ""
        trace.counted |= settlement.phase == Phase.SKIPPED
    if late_spans:
        trace.phase = Phase.READY
        return False
    return trace.phase == Phase.DONE or (trace.phase == Phase.SKIPPED and trace.timed_out)


def _awaits_agent(spans: list[Span], kinds: set[str]) -> bool:
    """A tool's server reports its part long before the agent that called it."""
    return kinds <= {"tool", "retriever"} and all(span["parent_id"] for span in spans)


def _read(spans: list[Span]) -> tuple[dict[str, Any], set[str]]:
    """Return the spans' event, and the kinds of work in them."""
    try:
        nodes = read_tree(spans)
        return assemble(nodes), {node.kind for node in work_in(nodes)}
    except MemoryError:
        raise
    except Exception as error:  # its text may quote a span
        log.error("A trace could not be read (%s), and is stored raw.", type(error).__name__)
        return unread(spans), {"unknown"}


def _addition(
    trace: StagedTrace, spans: list[Span], event: dict[str, Any], first: sa.Row[Any]
) -> dict[str, Any]:
    """Return the event of late spans, linked to their trace's first log."""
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
        "conversation_id": event["conversation_id"] or first.conversation_id,
        "user_id": event["user_id"] or first.user_id,
        "metadata": {"otel": otel},
    }
