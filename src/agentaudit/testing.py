"""For your own tests: see what an agent records, with no Redis, worker or database."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from agentaudit.shared import jsontext
from agentaudit.shared.event import Event, id_key
from agentaudit.shared.outcomes import EventStatus, Failure
from agentaudit.shared.queue.jobs import Job
from agentaudit.shared.queue.outbox import Outbox

__all__ = ["capture"]


@contextmanager
def capture() -> Iterator[list[Event]]:
    """Collect what every `AuditClient` of this process records, cleaned and redacted.

    Nothing is sent or spooled. Each event's status is `stored`, and no failure comes.
    """
    events: list[Event] = []

    def send(_: Outbox, jobs: Sequence[Job]) -> str:
        events.extend(jsontext.load(job.call)[2][0]["event"] for job in jobs)
        return "queued"

    def statuses(_: Outbox, event_ids: Sequence[str]) -> list[EventStatus]:
        log_ids = {id_key(event["event_id"]): n for n, event in enumerate(events, start=1)}
        found = ((event_id, log_ids.get(id_key(event_id))) for event_id in event_ids)
        return [EventStatus(event_id, "stored" if n else "unknown", n) for event_id, n in found]

    def failures(_: Outbox, conversation_id: Any, cursor: str) -> tuple[list[Failure], str]:
        return [], cursor

    with patch.multiple(Outbox, send=send, statuses=statuses, failures=failures, drain=lambda _: 0):
        yield events
