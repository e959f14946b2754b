"""What became of an event, as its sender reads it: its status, and the failure queue."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from redis import Redis

from agentaudit.shared import jsontext
from agentaudit.shared.event import id_key
from agentaudit.shared.queue import keys

State = Literal["spooled", "queued", "stored", "failed", "unknown"]

ERASED = "This run was erased on request, so it is not stored again."
FAILURES_KEPT = 1000  # for each conversation
FIRST_CURSOR = "0-0"


@dataclass(frozen=True)
class EventStatus:
    """Where an event is. `log_id` is set once it is stored, and `error` if it failed."""

    event_id: str
    state: State
    log_id: int | None = None
    error: str | None = None
    scenario_id: str | None = None


@dataclass(frozen=True)
class Failure:
    """An event that is not stored. With `will_retry` it waits; without, it needs an operator."""

    event_id: str
    scenario_id: str
    error: str
    will_retry: bool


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
