"""What became of an event, as its sender reads it: its status, and the failure queue."""

from collections.abc import Sequence
from typing import Any

from redis import Redis

from agentaudit.shared import jsontext
from agentaudit.shared.event import id_key
from agentaudit.shared.outcomes import EventStatus, Failure
from agentaudit.shared.queue import keys

ERASED = "This run was erased on request, so it is not stored again."
FAILURES_KEPT = 1000  # for each conversation
FIRST_CURSOR = "0-0"


def read_statuses(redis: Redis, event_ids: Sequence[str]) -> list[EventStatus]:
    notes: Any = redis.mget([keys.STATUS + id_key(event_id) for event_id in event_ids])
    return [
        _status(event_id, jsontext.load(note) if note else {})
        for event_id, note in zip(event_ids, notes, strict=True)
    ]


def _status(event_id: str, note: dict[str, Any]) -> EventStatus:
    known = {name: note.get(name) for name in ("log_id", "error", "scenario_id")}
    return EventStatus(event_id, note.get("state", "unknown"), **known)


def read_failures(
    redis: Redis, conversation_id: object, cursor: str = FIRST_CURSOR
) -> tuple[list[Failure], str]:
    """The conversation's failures after `cursor`, and the next cursor. Reading removes nothing."""
    stream = keys.FAILURES + id_key(conversation_id)
    entries: Any = redis.xrange(stream, min=f"({cursor}")
    failures = [
        Failure(
            event_id=fields[b"event_id"].decode(errors="replace"),
            scenario_id=fields[b"scenario_id"].decode(errors="replace"),
            error=fields[b"error"].decode(),
            will_retry=fields[b"will_retry"] == b"1",
        )
        for _, fields in entries
    ]
    return failures, entries[-1][0].decode() if entries else cursor
