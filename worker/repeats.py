"""Telling a run that was sent again from another run with the same event id."""

from collections.abc import Mapping
from hashlib import sha256
from operator import attrgetter
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.redaction import Redactor
from agentaudit.shared.runs.event import INTERRUPTED
from agentaudit.shared.runs.linked import addition_prefix, untold
from agentaudit.shared.runs.outcomes import Outcome
from agentaudit.shared.runs.run import Run
from agentaudit.shared.runs.steps import in_order
from agentaudit.shared.store.rows import columns_named
from agentaudit.shared.store.spellings import identity, keyed
from agentaudit.shared.values.jsontext import Json, dump_bytes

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

COLUMNS = columns_named([*_IDS, *_CONTENT])
"""What `compare` needs of the stored log."""


def compare(
    connection: sa.Connection,
    redactor: Redactor,
    stored: Mapping[Any, Any],
    sent: Mapping[str, Any],
) -> Outcome:
    """Return `repeated` if the rows hold the same run, and else the conflict."""
    label = _other_content(connection, redactor, stored, sent)
    if sent["status"] == INTERRUPTED and (label or _untold(stored, sent)):
        label = None if _is_start_of(stored, sent) else label or _CONTENT["tool_calls"]
    label = label or _other_id(connection, stored, sent)
    if label is None:
        return Outcome("repeated", stored["id"])
    error = f"This event_id is stored already, with another {label}. Use a new id."
    return Outcome("failed", stored["id"], error)


def is_late(connection: sa.Connection, stored: Mapping[Any, Any], sent: Mapping[str, Any]) -> bool:
    """Return whether another run under a stored id is kept beside it: one of them never ended."""
    is_unfinished = INTERRUPTED in (stored["status"], sent["status"])
    return is_unfinished and not _other_id(connection, stored, sent)


def late_id(stored: Mapping[Any, Any], sent: Mapping[str, Any]) -> str:
    """Return the event id under which it is kept. Sent again, it gets the same."""
    said = [sent[name] for name in ("status", "user_input", "final_answer", "tool_calls")]
    return addition_prefix(stored["event_id"]) + sha256(dump_bytes(said)).hexdigest()[:16]


def _untold(stored: Mapping[Any, Any], sent: Mapping[str, Any]) -> bool:
    return bool(untold(Run.from_row(sent).calls, Run.from_row(stored).calls))


def _is_start_of(stored: Mapping[Any, Any], sent: Mapping[str, Any]) -> bool:
    """Return whether an unfinished run adds nothing, as that of a transcript's old copy does."""
    whole, start = Run.from_row(stored), Run.from_row(sent)
    said = ["", whole.final_answer, *(step.output for step in whole.timeline)]
    is_same = start.user_input == whole.user_input and start.final_answer in said
    return is_same and len(start.steps) <= len(whole.steps) and not _untold(stored, sent)


def _other_content(
    connection: sa.Connection,
    redactor: Redactor,
    stored: Mapping[Any, Any],
    sent: Mapping[str, Any],
) -> str | None:
    for name, label in _CONTENT.items():
        # Leaf format 1 has nulls.
        if stored[name] is None or keyed(connection, str(stored[name])) == sent[name]:
            continue
        read = _PART_THAT_COUNTS.get(name, attrgetter(name))
        before, now = (read(Run.from_row({name: row[name]})) for row in (stored, sent))
        if before != now and redactor.redact(before) != now:  # today's rules may remove more
            return label
    return None


def _other_id(
    connection: sa.Connection, stored: Mapping[Any, Any], sent: Mapping[str, Any]
) -> str | None:
    for name, label in _IDS.items():
        # Each as a user's id, since earlier releases stored the number 7 in any of them as 7.0.
        if identity(connection, "user_id", stored[name]) != identity(
            connection, "user_id", sent[name]
        ):
            return label
    return None
