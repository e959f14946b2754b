"""A block's live calls. Each piece is an interrupted run with one call, as that then stood."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from itertools import filterfalse
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.queue.health import GAP_SECONDS
from agentaudit.shared.queue.payloads import LivePayload, is_span
from agentaudit.shared.runs.calls import ToolCall, read_tool_calls
from agentaudit.shared.runs.event import INTERRUPTED
from agentaudit.shared.runs.ids import OPEN_RUN, id_key, open_run_key
from agentaudit.shared.runs.linked import untold
from agentaudit.shared.runs.outcomes import Outcome
from agentaudit.shared.runs.run import Run
from agentaudit.shared.store import open_runs as tables
from agentaudit.shared.store.lookup import find_stored, linked_ids
from agentaudit.shared.store.open_runs import Phase
from agentaudit.shared.store.tables import logs
from agentaudit.shared.values import jsontext
from agentaudit.worker import tombstones
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.traces.staging import (
    StagedTrace,
    checked_scope,
    key_suffix,
    read_traces,
    remove_spans,
    save,
    stage,
    waiting_spans,
)

MISSED_BEATS = 3


def stage_live(
    connection: sa.Connection, context: WorkerContext, payloads: Sequence[LivePayload]
) -> list[Outcome]:
    """Keep the pieces, and note that each run which the payloads name is alive."""
    now = datetime.now(UTC)
    heard: list[tuple[str, LivePayload]] = []
    events: defaultdict[str, list[Any]] = defaultdict(list)
    for payload in payloads:
        spans = list(filter(is_span, payload.pieces))
        stage(connection, spans, payload.scenarios, now)
        keys = [*payload.alive, *(span["trace_id"] for span in spans)]
        for piece in filterfalse(is_span, payload.pieces):
            keys.append(open_run_key(piece))
            events[keys[-1]].append(piece)
        suffix = key_suffix(payload.scenarios)
        heard += [(key if key.startswith(OPEN_RUN) else key + suffix, payload) for key in keys]

    senders = dict(heard)
    runs = read_traces(connection, list(senders))
    stored_keys = list(runs)
    erased = tombstones.are_erased(connection, context.signer, [p[0] for p in events.values()])
    for (key, pieces), is_erased in zip(events.items(), erased, strict=True):
        if not is_erased and (key in runs or _are_new(connection, pieces)):
            scope, text = checked_scope(senders[key].scenarios), jsontext.dump(pieces)
            run = runs.setdefault(key, StagedTrace(key, Phase.OPEN, now, scope))
            run.conversation_key = id_key(pieces[0]["conversation_id"])
            run.scenario_key = id_key(pieces[0]["scenario_id"])
            run.count(len(pieces), len(text), now)
            connection.execute(tables.spans.insert(), {"key": key, "spans": text})
    for key, payload in heard:
        # A bare key proves nothing of its sender, so it counts only within the run's own scope.
        scope = checked_scope(payload.scenarios)
        if key in runs and (key in events or runs[key].scenarios == scope):
            patience = MISSED_BEATS * payload.beat_seconds + GAP_SECONDS
            extra = max(0, patience - context.settings.trace_timeout_seconds)
            runs[key].hear(Phase.RELAYED if payload.relayed else Phase.ALIVE, now, extra)
    save(connection, list(runs.values()), replacing=stored_keys)
    return [Outcome("stored")] * len(payloads)


def close_runs(connection: sa.Connection, rows: Sequence[Mapping[str, Any]]) -> None:
    """Clear what was staged of the runs that these logs end. A call that a log lacks stays."""
    ends = {open_run_key(row): row for row in rows if '"started_at"' in row["tool_calls"]}
    runs = read_traces(connection, list(ends)) if ends else {}
    cleared = []
    for key in runs:
        pieces = [piece for row in waiting_spans(connection, [key]) for piece in row.spans]
        if not untold(_calls(pieces), Run.from_row(ends[key]).calls):
            cleared.append(key)
    remove_spans(connection, cleared)
    save(connection, [], replacing=cleared)


def event_of(pieces: list[Any]) -> dict[str, Any]:
    """Return the interrupted run that its pieces tell of."""
    header = max(pieces, key=lambda piece: bool(piece["user_input"] or piece["metadata"]))
    return dict(header, agent_result={"status": INTERRUPTED, "tool_calls": _items(pieces)})


def _are_new(connection: sa.Connection, pieces: list[Any]) -> bool:
    """Return whether they tell more than the run's logs. Its end may have overtaken them."""
    calls, first = _calls(pieces), find_stored(connection, pieces[0]["event_id"])
    if first and first.log_id:
        ids = [first.log_id, *linked_ids(connection, first.log_id)]
        for listed in connection.scalars(sa.select(logs.c.tool_calls).where(logs.c.id.in_(ids))):
            calls = untold(calls, read_tool_calls(listed))
    return bool(calls)


def _items(pieces: list[Any]) -> list[Any]:
    """Return each call as it last stood. Its start names it, and only its end has a duration."""
    items = [item for piece in pieces for item in piece["agent_result"]["tool_calls"]]
    items = [item if isinstance(item, dict) else {"result": item} for item in items]
    items.sort(key=lambda item: (str(item.get("started_at")), "duration_ms" in item))
    return list({str(item.get("started_at", item)): item for item in items}.values())


def _calls(pieces: list[Any]) -> list[ToolCall]:
    return read_tool_calls(_items(pieces))
