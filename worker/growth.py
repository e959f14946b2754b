"""A transcript's turn that is sent again. What it has gained is a log of its own, linked by id."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from hashlib import sha256
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.runs.event import INTERRUPTED
from agentaudit.shared.runs.linked import addition_prefix
from agentaudit.shared.runs.run import Run
from agentaudit.shared.runs.usage import Usage, read_usage
from agentaudit.shared.store.rows import columns_named
from agentaudit.shared.store.tables import logs
from agentaudit.shared.values.aliases import as_number
from agentaudit.shared.values.jsontext import Json, dump_bytes, load

Row = Mapping[Any, Any]


def is_transcript(row: Row) -> bool:
    return load(row["metadata"]).get("transcript") in ("claude-code", "codex")


def gained(
    connection: sa.Connection, sent: Row, first: Row, unwritten: Iterable[Row]
) -> Run | None:
    """Return what a turn has beyond its `first` log and those added to it, if anything.

    Steps are compared by their ids, so a fork's copy or a change of redaction adds nothing.
    """
    prefix = addition_prefix(first["event_id"])
    query = sa.select(*columns_named(["steps", "status"]))
    query = query.where(logs.c.event_id.between(prefix + "0" * 16, prefix + "f" * 16))
    stored = [first, *connection.execute(query).mappings()]
    stored += [row for row in unwritten if row["event_id"].startswith(prefix)]
    parts: dict[str, float] = {}
    spent: dict[str, Usage] = {}
    for step in (step for row in stored for step in load(row["steps"] or "[]")):
        name, count, usage = _read(step)
        parts[name] = max(parts.get(name, 0), count)
        spent[name] = spent.get(name, Usage()) + usage

    run = Run.from_row(sent)
    steps, calls, total = [], list[Json](), Usage()
    for step in run.steps:
        name, count, usage = _read(step)
        before = spent.get(name, Usage())
        if count <= parts.get(name, 0) and usage.total <= before.total:
            continue
        steps.append(new := dict(step))
        if before.total:  # a reply that was still being written
            usage -= before
            new["usage"] = usage.to_json()
        if step.get("tool_call") in range(len(run.tool_calls)):
            new["tool_call"] = len(calls)
            calls.append(run.tool_calls[int(step["tool_call"])])
        total += usage
    is_whole = parts.keys() <= {_read(step)[0] for step in run.steps}
    has_ended = run.status != INTERRUPTED and all(row["status"] == INTERRUPTED for row in stored)
    if not (steps or (is_whole and has_ended)):
        return None
    digest = sha256(dump_bytes([run.status, [[*_read(step)[:2]] for step in steps], total.total]))
    event_id = prefix + digest.hexdigest()[:16]
    return replace(run, event_id=event_id, steps=steps, tool_calls=calls, usage=total.to_json())


def _read(step: dict[str, Json]) -> tuple[str, float, Usage]:
    usage = read_usage(step.get("usage")) or Usage()
    return str(step.get("id")), as_number(step.get("parts")) or 1, usage
