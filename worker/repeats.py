"""A run whose event id is stored: it is a repeat, a conflict, or adds to the logs of that run.

A sealed log cannot change, so an addition is a log of its own, linked by its id.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from operator import attrgetter
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.redaction import Redactor
from agentaudit.shared.runs.event import INTERRUPTED
from agentaudit.shared.runs.linked import addition_id, addition_range, first_event_id, untold
from agentaudit.shared.runs.outcomes import Outcome
from agentaudit.shared.runs.run import Run
from agentaudit.shared.runs.steps import in_order
from agentaudit.shared.runs.usage import Usage, read_usage
from agentaudit.shared.store.rows import columns_named
from agentaudit.shared.store.spellings import identity, keyed
from agentaudit.shared.store.tables import logs
from agentaudit.shared.values.aliases import as_number
from agentaudit.shared.values.jsontext import Json, dump_bytes, load

Row = Mapping[Any, Any]

_IDS = {"scenario_id": "scenario", "conversation_id": "conversation", "user_id": "user"}
_STEP_TIMES = ("offset_ms", "duration_ms")


def _calls(run: Run) -> Json:
    return [[call.name, call.arguments, call.result, call.error] for call in run.calls]


def _chunks(run: Run) -> Json:
    return [[chunk.title, chunk.source, chunk.text] for chunk in run.chunks]


def _steps(run: Run) -> Json:
    steps = in_order(run.steps, dict.get)  # release 1.1 stored them as they were sent
    return [{key: step[key] for key in step if key not in _STEP_TIMES} for step in steps]


# What was said and done, by column, with its name in a message.
# Times, usage, raw output and metadata may differ from one attempt to the next.
_CONTENT = {
    "user_input": "question",
    "final_answer": "answer",
    "status": "status",
    "error_message": "error",
    "model_name": "model",
    "instructions": "set of instructions",
    "structured_output": "structured output",
    "tool_calls": "tool call",
    "retrieved_chunks": "reference",
    "steps": "step",
}
_PART_THAT_COUNTS = {"tool_calls": _calls, "retrieved_chunks": _chunks, "steps": _steps}

_LOGS = sa.select(logs.c.id, logs.c.event_id, *columns_named([*_IDS, *_CONTENT]))
_NAMED = _LOGS.where(logs.c.event_id.in_(sa.bindparam("event_ids", expanding=True)))


class StoredRuns:
    """The logs under some event ids, with those that the transaction has yet to insert."""

    def __init__(self, connection: sa.Connection, redactor: Redactor, ids: Sequence[str]) -> None:
        self._connection, self._redactor = connection, redactor
        found = connection.execute(_NAMED, {"event_ids": ids}).mappings().all()
        self._logs: dict[str, Row] = {self.key(row): row for row in found}
        self._unwritten: defaultdict[str, list[Row]] = defaultdict(list)

    def key(self, row: Row) -> str:
        return identity(self._connection, "event_id", row["event_id"])

    def add(self, row: Row) -> None:
        self._logs[self.key(row)] = row
        if (first := first_event_id(row["event_id"])) != row["event_id"]:
            self._unwritten[first].append(row)

    def news_in(self, sent: Row) -> Row | Outcome:
        """Return the row to store: the one sent, or an addition. Else return why there is none."""
        first = self._logs.get(self.key(sent))
        if first is None:
            return sent
        if load(sent["metadata"]).get("transcript") in ("claude-code", "codex"):
            return _growth(sent, [first, *self._additions(first)])
        outcome = self._compare(first, sent)
        may_add = first["status"] == INTERRUPTED or _may_add(sent)
        if outcome.kind == "repeated" or not may_add or self._other_id(first, sent):
            return outcome
        said = [sent[name] for name in ("status", "user_input", "final_answer", "tool_calls")]
        addition = {**sent, "event_id": _id_for(first, said)}
        copies = (row for row in self._additions(first) if row["event_id"] == addition["event_id"])
        return next((self._compare(copy, sent) for copy in copies), addition)

    def _additions(self, first: Row) -> list[Row]:
        query = _LOGS.where(logs.c.event_id.between(*addition_range(first["event_id"])))
        return [*self._connection.execute(query).mappings(), *self._unwritten[first["event_id"]]]

    def _compare(self, stored: Row, sent: Row) -> Outcome:
        """Return `repeated` if the stored log tells all that was sent, and else the conflict."""
        label = self._other_content(stored, sent)
        if _may_add(sent) and untold(Run.from_row(sent).calls, Run.from_row(stored).calls):
            label = _CONTENT["tool_calls"]
        elif label and _is_start(Run.from_row(sent), Run.from_row(stored)):
            label = None
        if label := label or self._other_id(stored, sent):
            error = f"This event_id is stored already, with another {label}. Use a new id."
            return Outcome("failed", stored["id"], error)
        return Outcome("repeated", stored["id"])

    def _other_content(self, stored: Row, sent: Row) -> str | None:
        for name, label in _CONTENT.items():
            # Leaf format 1 has nulls.
            if stored[name] is None or keyed(self._connection, str(stored[name])) == sent[name]:
                continue
            read = _PART_THAT_COUNTS.get(name, attrgetter(name))
            before, now = (read(Run.from_row({name: row[name]})) for row in (stored, sent))
            # Today's rules may remove more.
            if before != now and self._redactor.redact(before) != now:
                return label
        return None

    def _other_id(self, stored: Row, sent: Row) -> str | None:
        for name, label in _IDS.items():
            # Each as a user's id, since earlier releases stored the number 7 in any of them as 7.0.
            if len({identity(self._connection, "user_id", r[name]) for r in (stored, sent)}) > 1:
                return label
        return None


def _may_add(sent: Row) -> bool:
    """Return whether it never ended, or has live calls, which were made whatever its id says."""
    is_live = any(isinstance(item, dict) and item.get("live") for item in load(sent["tool_calls"]))
    return is_live or sent["status"] == INTERRUPTED


def _is_start(start: Run, whole: Run) -> bool:
    """Return whether an unfinished run says nothing that the whole one does not."""
    said = ["", whole.final_answer, *(step.output for step in whole.timeline)]
    is_same = start.user_input == whole.user_input and start.final_answer in said
    return start.status == INTERRUPTED and is_same and len(start.steps) <= len(whole.steps)


def _id_for(first: Row, content: Json) -> str:
    """Sent again, an addition gets the same id."""
    return addition_id(first["event_id"], sha256(dump_bytes(content)).hexdigest())


def _growth(sent: Row, stored: list[Row]) -> Row | Outcome:
    """Return what a transcript's turn has beyond its logs.

    Steps are compared by their ids, so a fork's copy or a change of redaction adds nothing.
    """
    lines: dict[str, float] = {}
    spent: defaultdict[str, Usage] = defaultdict(Usage)
    for step in (step for row in stored for step in load(row["steps"] or "[]")):
        name, count, usage = _progress(step)
        lines[name] = max(lines.get(name, 0), count)
        spent[name] += usage

    run = Run.from_row(sent)
    steps, calls, total = [], list[Json](), Usage()
    for step in run.steps:
        name, count, usage = _progress(step)
        if count <= lines.get(name, 0) and usage.total <= spent[name].total:
            continue
        steps.append(new := dict(step))
        if spent[name].total:  # a reply that was still being written
            usage -= spent[name]
            new["usage"] = usage.to_json()
        if step.get("tool_call") in range(len(run.tool_calls)):
            new["tool_call"] = len(calls)
            calls.append(run.tool_calls[int(step["tool_call"])])
        total += usage
    is_whole = lines.keys() <= {_progress(step)[0] for step in run.steps}
    has_ended = run.status != INTERRUPTED and all(row["status"] == INTERRUPTED for row in stored)
    if not (steps or (is_whole and has_ended)):
        return Outcome("repeated", stored[0]["id"])
    event_id = _id_for(stored[0], [run.status, [[*_progress(s)[:2]] for s in steps], total.total])
    gained = replace(run, event_id=event_id, steps=steps, tool_calls=calls, usage=total.to_json())
    return {**sent, **gained.to_row()}


def _progress(step: dict[str, Json]) -> tuple[str, float, Usage]:
    """Return a step's id, how many lines have told of it, and its tokens."""
    usage = read_usage(step.get("usage")) or Usage()
    return str(step.get("id")), as_number(step.get("parts")) or 1, usage
