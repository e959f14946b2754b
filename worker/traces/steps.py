"""A trace's spans as a tree of steps, each read through the conventions."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from functools import cached_property

from agentaudit.shared.jsontext import Json
from agentaudit.shared.shapes.values import as_number, decoded
from agentaudit.shared.spans import Span
from agentaudit.worker.traces import conventions
from agentaudit.worker.traces.messages import Message, read_messages

WORK = ("model", "tool", "retriever")

# What runs inside one of these serves the agent, and is not its talk with the user.
_ASIDES = ("tool", "retriever", "check")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LATEST_NS = 2**64


class Step:
    def __init__(self, span: Span) -> None:
        self.span = span
        self.start_ns = span["start_ns"] if 0 < span["start_ns"] < _LATEST_NS else 0
        self.end_ns = span["end_ns"] if self.start_ns <= span["end_ns"] < _LATEST_NS else 0
        # Some senders put in an event what others put in the span's attributes.
        self.attributes: dict[str, Json] = span["attributes"]
        self._message_events: list[dict[str, Json]] = []
        self._exception: dict[str, Json] = {}
        for event in span["events"]:
            name, attributes = event["name"], event["attributes"]
            if name in conventions.EVENT_ROLES:
                self._message_events.append(attributes | {"event.name": name})
            elif name == "exception":
                self._exception = attributes
            elif name.startswith("gen_ai."):
                self.attributes = attributes | self.attributes
        self.kind = conventions.kind_of(self.attributes)
        self.parent: Step | None = None
        self.depth = 0
        self.aside = False

    def values(self, field: str) -> Iterator[Json]:
        return conventions.values(self.attributes, field)

    def first(self, field: str) -> Json:
        return next(self.values(field), None)

    def label(self, field: str) -> str:
        return next((str(v) for v in self.values(field) if type(v) in (str, int) and v != ""), "")

    def count(self, field: str) -> int | None:
        numbers = map(as_number, self.values(field))
        return next((int(n) for n in numbers if n is not None and 0 <= n < 2**53), None)

    def ancestors(self) -> Iterator["Step"]:
        step = self.parent
        while step:
            yield step
            step = step.parent

    def lineage(self) -> list["Step"]:
        """From the outermost step down to this one."""
        return [self, *self.ancestors()][::-1]

    def overlaps(self, other: "Step") -> bool:
        return self.start_ns < other.end_ns and other.start_ns < self.end_ns

    @cached_property
    def inputs(self) -> list[Message]:
        """From the first source that has the question: a long flattened list loses its start."""
        role = "user" if self.kind == "model" else ""
        fallback: list[Message] = []
        for value in self.values("input"):
            messages = read_messages(value, role)
            if any(message.question for message in messages):
                return messages
            fallback = fallback or messages
        return fallback or self._transcript[0]

    @cached_property
    def outputs(self) -> list[Message]:
        role = "assistant" if self.kind == "model" else ""
        found = (read_messages(value, role) for value in self.values("output"))
        messages = next(filter(_say_something, found), None) or self._transcript[1]
        return messages + read_messages(_typed_calls(self.first("requested_calls")), "assistant")

    @cached_property
    def _transcript(self) -> tuple[list[Message], list[Message]]:
        """What went in, and the assistant's closing messages, which came out."""
        events = self._message_events
        if events:  # here the event's name says which is which
            chosen = [event for event in events if event["event.name"] == "gen_ai.choice"]
            return read_messages([e for e in events if e not in chosen]), read_messages(chosen)
        messages = read_messages(self.first("transcript"))
        end = len(messages)
        while end and messages[end - 1].role == "assistant":
            end -= 1
        return messages[:end], messages[end:]

    @property
    def failed(self) -> bool:
        return self.span["failed"] or self.first("error_type") is not None

    @property
    def exception(self) -> str:
        parts = (self._exception.get(f"exception.{name}") for name in ("type", "message"))
        return ": ".join(str(part) for part in parts if part)

    @property
    def error(self) -> str:
        """The cause of a failure in a line or so, without its stack trace."""
        status = self.span["status_message"]
        brief = status.partition("Traceback (most recent call last)")[0].strip()
        return self.exception or brief or status or self.label("error_type")


def read_steps(spans: Iterable[Span]) -> list[Step]:
    """In order of their start, whatever the order in which the spans came."""
    steps = sorted(map(Step, spans), key=lambda step: (step.start_ns, step.span["span_id"]))
    by_id = {step.span["span_id"]: step for step in steps}
    placed: set[Step] = set()
    for step in steps:
        # Upwards to a step that has its place, then down. A cycle is cut where it closes.
        path: list[Step] = []
        above: Step | None = step
        while above and above not in placed:
            placed.add(above)
            path.append(above)
            above = by_id.get(above.span["parent_id"])
        if above in path:
            above = None
        for child in reversed(path):
            if above:
                child.parent, child.depth = above, above.depth + 1
                child.aside = above.aside or above.kind in _ASIDES
            above = child
    return sorted(steps, key=lambda step: (step.start_ns, step.depth))


def instant(nanoseconds: int) -> str | None:
    if not nanoseconds:
        return None
    return (_EPOCH + timedelta(microseconds=nanoseconds // 1000)).isoformat()


def milliseconds(start_ns: int, end_ns: int) -> float | None:
    return round((end_ns - start_ns) / 1e6, 3) if 0 < start_ns <= end_ns else None


def _say_something(messages: list[Message]) -> bool:
    return any(message.text or message.calls or message.results for message in messages)


def _typed_calls(value: Json) -> Json:
    """Older releases of Vercel's SDK leave the type off a requested call."""
    calls = decoded(value)
    if not isinstance(calls, list):
        return None
    return [call | {"type": "tool-call"} for call in calls if isinstance(call, dict)]
