"""Erasure of the traces that wait. It goes by the ids on their spans, and assembles nothing."""

from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any, get_args

import sqlalchemy as sa

from agentaudit.shared.formats.otlp.tree import instant
from agentaudit.shared.store.holds import Subject
from agentaudit.shared.store.open_runs import Phase, traces
from agentaudit.worker import tombstones
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.removal.rows import remove_all
from agentaudit.worker.removal.selection import Selection
from agentaudit.worker.traces.staging import (
    EarlierLog,
    StagedTrace,
    earlier_log,
    remove_spans,
    save,
    waiting_spans,
)
from agentaudit.worker.writer import Draft


def staged_runs(connection: sa.Connection) -> list[dict[str, Any]]:
    """Return the waiting traces as runs. A trace's key is their event id."""
    return [run for trace, first in _waiting(connection) for run in _runs(connection, trace, first)]


def forget(connection: sa.Connection, keys: Collection[str]) -> int:
    """Remove the open runs with these event ids, and drop what still comes of them.

    Late spans whose first log is gone are removed too. Return how many traces went.
    """
    count, listed = 0, set(keys)
    for trace, first in _waiting(connection):
        is_listed = trace.key in listed or (
            trace.is_block
            and any(run["event_id"] in listed for run in _runs(connection, trace, None))
        )
        if is_listed or (trace.logged_in is not None and first is None):
            trace.finish(datetime.now(UTC))
            remove_spans(connection, [trace.key])
            save(connection, [] if trace.is_block else [trace], replacing=[trace.key])
            count += 1
    return count


def _waiting(connection: sa.Connection) -> list[tuple[StagedTrace, EarlierLog | None]]:
    rows = connection.execute(sa.select(traces).where(traces.c.phase != Phase.DONE.value)).all()
    return [(trace, earlier_log(connection, trace)) for trace in map(StagedTrace.of, rows)]


def follows_erased_log(
    connection: sa.Connection, context: WorkerContext, trace: StagedTrace, drafts: list[Draft]
) -> bool:
    """Return whether the stored part of a trace is erased, so that these later parts must go too.

    If only they show that it belongs to an erased owner, the stored part is removed now.
    """
    earlier = earlier_log(connection, trace)
    if earlier is None:
        return True
    nobody = {"event_id": "", "user_id": "", "conversation_id": ""}
    for kind in get_args(Subject):
        field = f"{kind}_id"
        if getattr(earlier, field):
            continue
        for owner in filter(None, {draft.row[field] for draft in drafts}):
            run = nobody | {field: owner, "created_at": earlier.created_at.isoformat()}
            if tombstones.are_erased(connection, context.signer, [run])[0]:
                selection = Selection.of_owner(connection, kind, owner)
                remove_all(connection, context, selection.trace_parts(connection, [trace.key]))
    return earlier_log(connection, trace) is None


def _runs(
    connection: sa.Connection, trace: StagedTrace, first: EarlierLog | None
) -> list[dict[str, Any]]:
    """Return a run, as tombstones know them, for each user and conversation that it names."""
    if trace.is_block:  # all its pieces name the same
        pieces = [piece for row in waiting_spans(connection, [trace.key]) for piece in row.spans]
        return [dict(piece) for piece in pieces[:1]]
    owners = {(first.user_id, first.conversation_id)} if first else set()
    start_ns = int(trace.waiting_since * 1e9)
    for row in waiting_spans(connection, [trace.key]):
        for span in row.spans:
            owners.add((span["user_id"], span["conversation_id"]))
            if 0 < span["start_ns"] < start_ns:
                start_ns = span["start_ns"]
    run = {"event_id": trace.key, "created_at": instant(start_ns)}
    return [run | {"user_id": user, "conversation_id": chat} for user, chat in owners]
