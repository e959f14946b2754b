"""A trace's spans as a tree of nodes, each read through the conventions."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from functools import cached_property
from itertools import chain

from agentaudit.shared.formats.otlp import conventions
from agentaudit.shared.formats.otlp.messages import Message, read_messages
from agentaudit.shared.formats.values import as_number, decoded
from agentaudit.shared.jsontext import Json
from agentaudit.shared.spans import Span

WORK = ("model", "tool", "retriever")
TOKENS = ("input_tokens", "output_tokens", "total_tokens")

# What runs inside one of these serves the agent, and is not its talk with the user.
_ASIDES = ("tool", "retriever", "check")
_CHOICE = "gen_ai.choice"
_DEEPEST = 100  # deeper nodes become siblings, so that walking upwards stays cheap
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LATEST_NS = 2**64
_ATTRIBUTE_LIMIT = 128  # past it, OpenTelemetry's SDKs drop attributes


class Node:
    def __init__(self, span: Span) -> None:
        self.span = span
        self.start_ns = span["start_ns"] if 0 < span["start_ns"] < _LATEST_NS else 0
        self.end_ns = span["end_ns"] if self.start_ns <= span["end_ns"] < _LATEST_NS else 0
        # Some senders put in an event what others put in the span's attributes.
        self.attributes: dict[str, Json] = span["attributes"]
        self._message_events: list[dict[str, Json]] = []
        self._exception: dict[str, Json] = {}
        self.found: list[dict[str, Json]] = []  # a vector store's results
        for event in span["events"]:
            name, attributes = event["name"], event["attributes"]
            if name in conventions.EVENT_ROLES:
                body = decoded(conventions.member(attributes, "event_body"))
                fields = body if isinstance(body, dict) else attributes
                self._message_events.append(fields | {"event.name": name})
            elif name == "exception":
                self._exception = attributes
            elif name in conventions.WORDS["result_events"]:
                self.found.append({k.removeprefix(f"{name}."): v for k, v in attributes.items()})
            elif name.startswith("gen_ai."):
                self.attributes = attributes | self.attributes
        self.kind = "retriever" if self.found else conventions.kind_of(self.attributes)
        self.parent: Node | None = None
        self.depth = 0
        self.aside = False

    def values(self, field: str) -> Iterator[Json]:
        return conventions.values(self.attributes, field)

    def first(self, field: str) -> Json:
        return next(self.values(field), None)

    def label(self, field: str) -> str:
        return next((str(v) for v in self.values(field) if type(v) in (str, int) and v != ""), "")

    @cached_property
    def tokens(self) -> tuple[int, ...] | None:
        """The counts under TOKENS, if it reports any. An embedding's are not the run's."""
        if self.kind == "embedding":
            return None
        counts = [_count(self.first(name)) for name in TOKENS]
        if (
            not any(counts)
            and self.kind == "model"
            and isinstance(raw := self.first("usage"), dict)
        ):
            counts = [_count(conventions.member(raw, name)) for name in TOKENS]
        used, made, total = counts
        return (used, made, total or used + made) if any(counts) else None

    def ancestors(self) -> Iterator["Node"]:
        node = self.parent
        while node:
            yield node
            node = node.parent

    def lineage(self) -> list["Node"]:
        """From the outermost node down to this one."""
        return [self, *self.ancestors()][::-1]

    def overlaps(self, other: "Node") -> bool:
        return self.start_ns < other.end_ns and other.start_ns < self.end_ns

    @cached_property
    def inputs(self) -> list[Message]:
        """From the fullest source. A flattened list is whole only if its span had room."""
        is_model = self.kind == "model"
        best: list[Message] = []
        for value in chain(self.values("prompt") if is_model else (), self.values("input")):
            messages = read_messages(value, "user" if is_model else "")
            best = max(best, messages, key=_fullness)
            if is_model and len(self.attributes) < _ATTRIBUTE_LIMIT and _fullness(best)[0]:
                break
        return best or self._transcript[0]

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
            given = [event for event in events if event["event.name"] != _CHOICE]
            chosen = [event for event in events if event["event.name"] == _CHOICE]
            return read_messages(given), read_messages(chosen)
        messages = read_messages(self.first("transcript"))
        end = len(messages)
        while end and messages[end - 1].role == "assistant":
            end -= 1
        return messages[:end], messages[end:]

    @cached_property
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


def read_tree(spans: Iterable[Span]) -> list[Node]:
    """In order of their start, whatever the order in which the spans came."""
    nodes = sorted(map(Node, spans), key=lambda node: (node.start_ns, node.span["span_id"]))
    by_id = {node.span["span_id"]: node for node in nodes}
    placed: set[Node] = set()
    for node in nodes:
        # Upwards to a node that has its place, then down. A cycle is cut where it closes.
        path: list[Node] = []
        above: Node | None = node
        while above and above not in placed:
            placed.add(above)
            path.append(above)
            above = by_id.get(above.span["parent_id"])
        if above in path:
            above = None
        for child in reversed(path):
            if above and above.depth == _DEEPEST:
                above = above.parent
            if above:
                child.parent, child.depth = above, above.depth + 1
                child.aside = above.aside or above.kind in _ASIDES
            above = child
    return sorted(nodes, key=lambda node: (node.start_ns, node.depth))


def instant(nanoseconds: int) -> str | None:
    if not nanoseconds:
        return None
    return (_EPOCH + timedelta(microseconds=nanoseconds // 1000)).isoformat()


def milliseconds(start_ns: int, end_ns: int) -> float | None:
    return round((end_ns - start_ns) / 1e6, 3) if 0 < start_ns <= end_ns else None


def _count(value: Json) -> int:
    number = as_number(value)
    return int(number) if number and 0 < number < 2**53 else 0


def _fullness(messages: list[Message]) -> tuple[bool, int]:
    return any(message.question for message in messages), len(messages)


def _say_something(messages: list[Message]) -> bool:
    return any(message.text or message.calls or message.results for message in messages)


def _typed_calls(value: Json) -> Json:
    """Older releases of Vercel's SDK leave the type off a requested call."""
    calls = decoded(value)
    if not isinstance(calls, list):
        return None
    return [call | {"type": "tool-call"} for call in calls if isinstance(call, dict)]
