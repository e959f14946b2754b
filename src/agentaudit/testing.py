"""For your own tests: see what an agent records, with no Redis, worker or database."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from agentaudit.shared.errors import InvalidEventError
from agentaudit.shared.formats.otlp.documents import events_of
from agentaudit.shared.formats.otlp.spans import UNENDED, Span
from agentaudit.shared.intake.intake import Intake
from agentaudit.shared.queue.jobs import Job
from agentaudit.shared.queue.outbox import Outbox
from agentaudit.shared.queue.transport import Transport
from agentaudit.shared.redaction import Redactor
from agentaudit.shared.runs.event import Event
from agentaudit.shared.runs.ids import id_key
from agentaudit.shared.runs.outcomes import EventStatus, State
from agentaudit.shared.system.settings import Settings
from agentaudit.shared.values import jsontext
from agentaudit.shared.values.jsontext import Json

__all__ = ["capture"]


@contextmanager
def capture() -> Iterator[list[Event]]:
    """Collect what every `AuditClient` of this process records, cleaned and redacted.

    Nothing is sent or spooled. Each event's status is `stored`, and no failure comes.
    A run's scores are in its event's `notes`, as in an export.
    """
    transport = _CaptureTransport()
    previous, Outbox.override = Outbox.override, transport
    try:
        yield transport.events
    finally:
        Outbox.override = previous


class _CaptureTransport(Transport):
    def __init__(self) -> None:
        self.events: list[Event] = []
        self._log_ids: dict[str, int | None] = {}  # by the `id_key` of an event or a note
        self._traces: dict[str, list[Span]] = {}
        self._scores: defaultdict[str, list[Json]] = defaultdict(list)

    def send(self, jobs: Sequence[Job], timeout: float) -> None:
        for job in jobs:
            payload = jsontext.load(job.call)[2][0]
            if "event" in payload:
                self._store(payload["event"])
            elif "pieces" in payload:  # a block's calls come again in its event
                self._stage([piece for piece in payload["pieces"] if "span_id" in piece])
            else:
                self._log_ids[id_key(job.sender.event_id)] = None
            if (note := payload.get("note")) and note["kind"] == "score":
                score = {name: note[name] for name in ("kind", "name", "value", "at")}
                self._scores[id_key(note["event_id"])].append(score | {"comment": note["text"]})
                self._hand_over_scores(id_key(note["event_id"]))

    def _hand_over_scores(self, key: str) -> None:
        """A score that comes before its run waits for it."""
        if key in self._scores and (number := self._log_ids.get(key)):
            event: Json = self.events[number - 1]
            event.setdefault("notes", []).extend(self._scores.pop(key))

    def _store(self, event: Event) -> None:
        self.events.append(event)
        self._log_ids.setdefault(id_key(event["event_id"]), len(self.events))
        self._hand_over_scores(id_key(event["event_id"]))

    def _stage(self, spans: list[Span]) -> None:
        """A trace gives its events when its outermost span ends."""
        for span in spans:
            self._traces.setdefault(span["trace_id"], []).append(span)
            if UNENDED not in span["attributes"] and (span["entry"] or not span["parent_id"]):
                settings = Settings.load_for_client()
                with suppress(InvalidEventError):  # no agent ran in it
                    for event in events_of(self._traces.pop(span["trace_id"])):
                        self._store(Intake(settings, Redactor(settings)).from_agent(event))

    def statuses(self, event_ids: Sequence[str], timeout: float) -> list[EventStatus]:
        statuses = []
        for event_id in event_ids:
            key = id_key(event_id)
            state: State = "stored" if key in self._log_ids else "unknown"
            statuses.append(EventStatus(event_id, state, self._log_ids.get(key)))
        return statuses
