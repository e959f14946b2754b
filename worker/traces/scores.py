"""A trace's evaluations become scores, of the turn whose span each judges."""

import sqlalchemy as sa

from agentaudit.shared.formats.otlp.assembly import AssembledTrace
from agentaudit.shared.store.tables import logs
from agentaudit.shared.values.jsontext import Json
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.records import score_payloads, write_notes
from agentaudit.worker.traces.staging import StagedTrace

MAX_REMEMBERED_SPANS = 50_000


def later_turns(trace: StagedTrace, assembled: AssembledTrace) -> dict[str, str]:
    """Return `trace.turns` with these spans added. One in an addition counts for its original."""
    ids = [e["metadata"]["otel"].get("addition_to", e["event_id"]) for e in assembled.events]
    new = {span_id: ids[at] for span_id, at in assembled.turn_of.items() if ids[at] != trace.key}
    return dict(list((trace.turns | new).items())[-MAX_REMEMBERED_SPANS:])


def write_scores(
    connection: sa.Connection,
    context: WorkerContext,
    trace: StagedTrace,
    scores: dict[str, list[Json]],
) -> None:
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
