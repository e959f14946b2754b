"""For your own tests: see what an agent records, with no Redis, worker or database."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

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
    transport = _CaptureTransport()
    previous, Outbox.override = Outbox.override, transport
    try:
        yield transport.events
    finally:
        Outbox.override = previous


class _CaptureTransport:
    def __init__(self) -> None:
        self.events: list[Event] = []

    def send(self, jobs: Sequence[Job], timeout: float) -> None:
        for job in jobs:
            payload = jsontext.load(job.call)[2][0]
            if "event" in payload:
                self.events.append(payload["event"])

    def statuses(self, event_ids: Sequence[str], timeout: float) -> list[EventStatus]:
        log_ids = {id_key(event["event_id"]): n for n, event in enumerate(self.events, start=1)}
        statuses = []
        for event_id in event_ids:
            log_id = log_ids.get(id_key(event_id))
            statuses.append(EventStatus(event_id, "stored" if log_id else "unknown", log_id))
        return statuses

    def failures(
        self, conversation_id: object, cursor: str, timeout: float
    ) -> tuple[list[Failure], str]:
        return [], cursor

    def health(self, timeout: float) -> None:
        return None
