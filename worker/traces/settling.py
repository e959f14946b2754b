"""A settled trace's job: its spans become logs, and leave staging in the same transaction."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.access.scope import Scope
from agentaudit.shared.errors import AuditError
from agentaudit.shared.formats.otlp.assembly import AssembledTrace, assemble_trace, in_order
from agentaudit.shared.formats.otlp.conventions import capture_setting
from agentaudit.shared.formats.otlp.side_calls import quotes
from agentaudit.shared.formats.otlp.spans import Span, latest_forms, out_of_scope
from agentaudit.shared.queue.payloads import TracePayload
from agentaudit.shared.runs.linked import addition_id
from agentaudit.shared.runs.outcomes import Outcome
from agentaudit.shared.store.database import snapshot
from agentaudit.shared.store.open_runs import Phase
from agentaudit.shared.store.tables import logs
from agentaudit.shared.values import jsontext
from agentaudit.shared.values.jsontext import Json
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.records import score_payloads, write_notes
from agentaudit.worker.traces.erasure import follows_erased_log
from agentaudit.worker.traces.live import event_of
from agentaudit.worker.traces.staging import (
    MAX_REMEMBERED_SPANS,
    EarlierLog,
    SpansRow,
    StagedTrace,
    digest,
    earlier_log,
    read_traces,
    remove_spans,
    remove_spans_through,
    save,
    waiting_spans,
    within_bounds,
)
from agentaudit.worker.writer import Draft, write_logs

_BY_LOG_RECORDS = {capture_setting(""), capture_setting("claude_code")}


@dataclass
class Settlement:
    """What is to become of a trace, as it was when its spans were read."""

    trace: StagedTrace
    last_row_id: int
    """Rows of spans after this one came too late for it."""
    phase: Phase
    drafts: list[Draft] = field(default_factory=list)
    scores: dict[str, list[Json]] = field(default_factory=dict)


def prepare_settlements(
    context: WorkerContext, payloads: Sequence[TracePayload]
) -> list[Settlement | None]:
    """Assemble and redact queued traces, with no lock. One that is no longer queued gives None.

    Raises AuditError for a trace outside its sender's scope.
    """
    settlements: dict[str, Settlement] = {}
    redact = partial(context.intake.from_agent, copies=False)
    keys = [payload.trace for payload in payloads]
    while keys:
        with snapshot(context.engine) as connection:
            queued = [trace for trace in read_traces(connection, keys).values() if trace.job_id]
            traces = within_bounds(queued)
            rows: dict[str, list[SpansRow]] = {trace.key: [] for trace in traces}
            for row in waiting_spans(connection, list(rows)):
                rows[row.key].append(row)
            earlier = {trace.key: earlier_log(connection, trace) for trace in traces}
        keys = [trace.key for trace in queued[len(traces) :]]

        # One step for all traces, then the next, keeps each step's code in the CPU's cache.
        some = [_assemble(trace, rows[trace.key], earlier[trace.key]) for trace in traces]
        redacted = [list(map(redact, events)) for _, events in some]
        for (settlement, _), events in zip(some, redacted, strict=True):
            settlement.drafts = list(map(Draft.of, events))
            settlements[settlement.trace.key] = settlement
    return [settlements.get(payload.trace) for payload in payloads]


def _assemble(
    trace: StagedTrace, rows: list[SpansRow], earlier: EarlierLog | None
) -> tuple[Settlement, list[dict[str, Any]]]:
    """Return what is to become of a trace, and its events, which are not yet redacted again."""
    spans = [span for row in rows for span in row.spans]
    last_row_id = max(row.id for row in rows)
    if trace.is_block:
        return Settlement(trace, last_row_id, Phase.DONE), [event_of(spans)]
    is_silent = trace.timed_out and not trace.is_cut and bool(trace.at_work or not trace.rooted)
    assembled = assemble_trace(spans, trace.key, is_silent)
    phase = _next_phase(trace, spans, assembled)
    settlement = Settlement(trace, last_row_id, phase)
    is_orphan = trace.logged_in is not None and earlier is None  # its first part was erased
    if (phase == Phase.DONE or trace.timed_out) and not is_orphan:  # the spans now leave staging
        settlement.scores = assembled.scores
    if phase != Phase.DONE or is_orphan or not assembled.events:
        return settlement, []

    events = assembled.events
    if earlier is None:
        events[0]["event_id"] = trace.key
    elif not (assembled.is_new_turn or _is_new_turn(trace, assembled, earlier)):
        events[0] = _addition(trace, spans, assembled, earlier)
    for event in events:
        if not event.get("created_at"):
            event["created_at"] = datetime.fromtimestamp(trace.waiting_since, UTC).isoformat()
        if earlier:
            event["conversation_id"] = event["conversation_id"] or earlier.conversation_id
            event["user_id"] = event["user_id"] or earlier.user_id
        if not Scope.of(trace.scenarios).allows(event["scenario_id"]):
            raise AuditError(out_of_scope(event["scenario_id"]))
    trace.turns = _later_turns(trace, assembled)
    return settlement, events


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
    kept, changed, emptied, scored = [], [], [], []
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
        trace.turns = settlement.trace.turns
        scored += [settlement] if settlement.scores else []
        is_skipped = settlement.phase in (Phase.SKIPPED, Phase.DONE) and not (
            settlement.drafts or settlement.scores or trace.counted
        )
        outcomes.append(Outcome("settled", counts={"skipped_traces": int(is_skipped)}))
        changed.append(trace.key)
        if _advance(connection, trace, settlement, now):
            emptied.append(trace.key)
        is_over = trace.is_block and trace.phase == Phase.DONE  # its log tells what has come
        if not (is_over or (trace.phase == Phase.SKIPPED and trace.timed_out)):
            kept.append(trace)
    remove_spans(connection, emptied)
    save(connection, kept, replacing=changed)

    written = write_logs(connection, context, drafts)
    for outcome in written:
        if outcome.kind == "failed":
            raise AuditError(outcome.error)
    for settlement in scored:
        _write_scores(connection, context, settlement.trace, settlement.scores)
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
        for row in (draft.row for draft in settlement.drafts):
            if not jsontext.load(row["metadata"]).get("otel", {}).get("addition_to"):
                trace.logged_in, trace.last_turn = row["scenario_id"], row["event_id"]
        trace.finish(now)
        if late_spans:
            remove_spans_through(connection, trace.key, settlement.last_row_id)
            trace.waiting_spans, trace.waiting_bytes = late_spans, late_bytes
            trace.waiting_since = now.timestamp()
    else:
        trace.phase, trace.job_id = settlement.phase, ""
        trace.counted |= settlement.phase == Phase.SKIPPED
        trace.awaited_content |= settlement.phase == Phase.CONTENT
    if late_spans:
        trace.phase = Phase.READY
        return False
    return trace.phase == Phase.DONE or (trace.phase == Phase.SKIPPED and trace.timed_out)


def _next_phase(trace: StagedTrace, spans: list[Span], assembled: AssembledTrace) -> Phase:
    is_first_part = trace.logged_in is None
    if is_first_part and not assembled.kinds:
        return Phase.SKIPPED
    if trace.timed_out:
        return Phase.DONE
    # A tool's server reports its part long before the agent that called it.
    is_rootless = all(span["parent_id"] for span in spans)
    if is_first_part and is_rootless and assembled.kinds <= {"tool", "retriever"}:
        return Phase.OPEN
    # Content that is sent as log records comes from another exporter, on its own schedule.
    settings = (event["metadata"]["otel"].get("content_missing") for event in assembled.events)
    may_come = not _BY_LOG_RECORDS.isdisjoint(settings)
    if "model" in assembled.kinds and not trace.awaited_content and may_come:
        return Phase.CONTENT
    return Phase.DONE


def _is_new_turn(trace: StagedTrace, assembled: AssembledTrace, earlier: EarlierLog) -> bool:
    """Return whether late spans begin a turn of their own, rather than add to the latest log."""
    question = assembled.events[0]["user_input"]
    if not (question and earlier.user_input) or assembled.is_side_call:
        return False
    if not assembled.kinds & {"model", "agent", "chain"}:
        return False
    has_own_root = not assembled.events[-1]["metadata"]["otel"]["incomplete"]
    if trace.rooted and not has_own_root:  # work that went on after its run had ended
        return False
    if question == earlier.user_input:  # asked again, if both were answered from start to end
        return has_own_root and "model" in assembled.kinds and bool(earlier.final_answer)
    return not (quotes(question, earlier.final_answer) or quotes(question, earlier.user_input))


def _addition(
    trace: StagedTrace, spans: list[Span], assembled: AssembledTrace, earlier: EarlierLog
) -> dict[str, Any]:
    """Return the event of late spans, linked to the log that they add to."""
    event, original = assembled.events[0], trace.last_turn or trace.key
    otel = event["metadata"]["otel"] | {"incomplete": False, "addition_to": original}
    if earlier.user_input:  # so content is being captured, whatever these few spans hold
        otel.pop("content_missing", None)
    result = event["agent_result"]
    if len(assembled.events) == 1:  # late spans may hold nothing that a log has a field for
        result["raw_output"] = {"spans": in_order(latest_forms(spans))}
    # A title or a grade must not stand as the answer to the user's question.
    if not (result["answer"] and event["user_input"]):
        event["user_input"] = earlier.user_input or event["user_input"]
    return event | {
        "event_id": addition_id(original, digest(span["span_id"] for span in spans)),
        "scenario_id": trace.logged_in,
        "scenario_name": earlier.scenario_name,
        "metadata": {"otel": otel},
    }


def _later_turns(trace: StagedTrace, assembled: AssembledTrace) -> dict[str, str]:
    """Return `trace.turns` with these spans added. One in an addition counts for its original."""
    ids = [e["metadata"]["otel"].get("addition_to", e["event_id"]) for e in assembled.events]
    new = {span_id: ids[at] for span_id, at in assembled.turn_of.items() if ids[at] != trace.key}
    return dict(list((trace.turns | new).items())[-MAX_REMEMBERED_SPANS:])


def _write_scores(
    connection: sa.Connection,
    context: WorkerContext,
    trace: StagedTrace,
    scores: dict[str, list[Json]],
) -> None:
    """Store a trace's evaluations as scores, of the turn whose span each judges."""
    first, payloads = _first_turn(connection, trace), []
    for span_id, some in scores.items():
        # With an id, a score that equals an earlier one is not taken for its copy.
        some = [one | {"id": [trace.waiting_since, span_id]} for one in some]
        payloads += score_payloads(context, trace.turns.get(span_id, first), some, trace.scenarios)
    write_notes(connection, context, payloads)


def _first_turn(connection: sa.Connection, trace: StagedTrace) -> str:
    """A judge's token may have another scope than the agent's, and so another key for the trace."""
    trace_id = trace.key.partition("-")[0]
    scoped = logs.c.event_id.between(f"{trace_id}-{'0' * 16}", f"{trace_id}-{'f' * 16}")
    query = sa.select(logs.c.event_id).where(scoped | (logs.c.event_id == trace_id))
    found = connection.scalars(query.order_by(logs.c.id)).all()
    return found[0] if found and trace.key not in found else trace.key
