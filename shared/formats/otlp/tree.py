"""A trace's spans as a tree of nodes, each read through the conventions."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from functools import cached_property
from itertools import chain

from agentaudit.shared.formats.messages import (
    Memo,
    Message,
    read_message,
    read_messages,
    stop_status,
)
from agentaudit.shared.formats.otlp import conventions
from agentaudit.shared.formats.otlp.conventions import EVENT_ROLES, PATTERNS, WORDS
from agentaudit.shared.formats.otlp.spans import LOG_RECORD, Span
from agentaudit.shared.runs.usage import COUNTS, Usage, fullest_usage
from agentaudit.shared.values.aliases import as_list, decoded, other_texts
from agentaudit.shared.values.jsontext import Json

WORK = ("model", "tool", "retriever")
CONTAINERS = ("agent", "chain", "unknown")

# What runs inside one of these serves the agent, and is not its talk with the user.
_ASIDES = ("tool", "retriever", "guardrail", "evaluator")
_BILLING = ("cost", "provider", "service_tier", "input_audio_tokens", "output_audio_tokens")
_CHOICE = "gen_ai.choice"
_MAX_DEPTH = 100  # deeper nodes become siblings, so that walking upwards stays cheap
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LATEST_NS = 2**64
_ATTRIBUTE_LIMIT = 128  # past it, OpenTelemetry's SDKs drop attributes


class Node:
    """A span, with its place in the trace and its content as messages."""

    def __init__(self, span: Span, memo: Memo) -> None:
        self.span, self.name = span, span["name"]
        self._memo = memo
        self.start_ns = span["start_ns"] if 0 < span["start_ns"] < _LATEST_NS else 0
        self.end_ns = span["end_ns"] if self.start_ns <= span["end_ns"] < _LATEST_NS else 0
        # Some senders put in an event what others put in the span's attributes.
        self.attributes: dict[str, Json] = span["attributes"]
        self._firsts: dict[str, Json] = {}
        self._decoded: dict[str, Json] = {}
        self._message_events: list[dict[str, Json]] = []
        self.exception = ""
        self.search_results: list[dict[str, Json]] = []
        self.approvals: list[dict[str, Json]] = []
        self.other_events: list[Json] = []  # those that nothing else reads, and exceptions
        for event in span["events"]:
            self._read_event(event["name"], event["attributes"])
        self._paths = conventions.paths_in(self.attributes)
        self.kind = conventions.kind_of(self.attributes)
        if self.search_results:
            self.kind = "retriever"
        elif self.kind == "unknown" and self._message_events:
            self.kind = "model"
        self.model = self.label("request_model") or self.label("response_model")
        self.agent_name = self.label("agent_name")  # as this span gives it
        if not self.agent_name and self.kind == "agent":
            self.agent_name = self.label("name_of_agent_span")
        known = WORDS["convention_prefixes"]
        self.unknown_attributes = {
            name: value for name, value in self.attributes.items() if not name.startswith(known)
        }
        self.parent: Node | None = None
        self.depth = 0
        self.aside = False

    def _read_event(self, name: str, attributes: dict[str, Json]) -> None:
        body = decoded(conventions.member(attributes, "event_body"))
        fields = body if isinstance(body, dict) else attributes
        if name in EVENT_ROLES:
            self._message_events.append(fields | {"event.name": name})
        elif name in WORDS["exception_events"]:
            parts = (attributes.get(f"exception.{part}") for part in ("type", "message"))
            self.exception = ": ".join(str(part) for part in parts if part)
            self.other_events.append(self.exception)
        elif name in WORDS["result_events"]:
            prefix = f"{name}."
            self.search_results.append({k.removeprefix(prefix): v for k, v in attributes.items()})
        elif "approval" in name:
            self.approvals.append(attributes)
        elif name.startswith("gen_ai.") and any(conventions.paths_in(fields | attributes).values()):
            self.attributes = fields | attributes | self.attributes
        else:
            self.other_events.append({"name": name, "attributes": attributes})

    def values(self, field: str) -> Iterator[Json]:
        return conventions.values(self.attributes, self._paths[field], self.decode)

    def first(self, field: str) -> Json:
        if not self._paths[field]:
            return None
        if field not in self._firsts:
            self._firsts[field] = next(self.values(field), None)
        return self._firsts[field]

    def data(self, field: str) -> Json:
        """Return the field's first value or, if that is JSON in a text, what it holds."""
        return self.decode(self.first(field))

    def member(self, field: str, name: str) -> Json:
        content = self.data(field)
        return conventions.member(content, name) if isinstance(content, dict) else None

    def decode(self, value: Json) -> Json:
        """Do as `decoded` does, once for each text. Several fields are read from one attribute."""
        if not isinstance(value, str):
            return value
        if value not in self._decoded:
            self._decoded[value] = decoded(value)
        return self._decoded[value]

    def label(self, field: str) -> str:
        """Return the field's first value that is a text or a whole number, as text."""
        if not self._paths[field]:
            return ""
        for value in map(decoded, self.values(field)):
            if type(value) in (str, int) and value != "":
                return str(value)
        return ""

    def other_attributes(self) -> dict[str, Json]:
        """Return the application's own attributes that hold text, with those in its `metadata`."""
        own = self.unknown_attributes
        if not own:
            return {}
        found = {name: value for name, value in own.items() if not conventions.is_read(name)}
        metadata = self.decode(own.get("metadata"))
        return other_texts(found | metadata if isinstance(metadata, dict) else found)

    @cached_property
    def usage(self) -> Usage | None:
        """The tokens that it reports. An embedding's are not the run's."""
        if self.kind == "embedding":
            return None
        counts = {name: self.first(name) for name in COUNTS if self._paths[name]}
        objects = map(decoded, self.values("usage")) if self.kind == "model" else ()
        usage = fullest_usage([*objects, counts]) if counts or objects else None
        if usage is None:
            return None
        answered = self.label("response_model")
        facts = {name: self.data(name) for name in _BILLING}
        return usage.noting(model=answered != self.model and answered, **facts)

    def ancestors(self) -> Iterator["Node"]:
        node = self.parent
        while node:
            yield node
            node = node.parent

    def within(self, kind: str) -> "Node | None":
        """Return the nearest node of this kind above it."""
        return next((above for above in self.ancestors() if above.kind == kind), None)

    def lineage(self) -> list["Node"]:
        """Return the nodes from the outermost down to this one."""
        return [self, *self.ancestors()][::-1]

    def overlaps(self, other: "Node") -> bool:
        return self.start_ns < other.end_ns and other.start_ns < self.end_ns

    @cached_property
    def inputs(self) -> list[Message]:
        """From the fullest source. A flattened list is whole only if its span had room."""
        is_model = self.kind == "model"
        best: list[Message] = []
        for value in chain(self.values("prompt") if is_model else (), self.values("input")):
            messages = self._messages(value, "user" if is_model else "")
            best = max(best, messages, key=_fullness)
            if is_model and len(self.attributes) < _ATTRIBUTE_LIMIT and _fullness(best)[0]:
                break
        return best or self._transcript[0]

    @cached_property
    def outputs(self) -> list[Message]:
        """From the best source, unless only another has the results of the provider's own tools."""
        role = "assistant" if self.kind == "model" else ""
        found = (self._messages(value, role) for value in self.values("output"))
        messages = max(filter(_say_something, found), key=_has_sources, default=None)
        messages = messages or self._transcript[1]
        if not isinstance(calls := self.data("requested_calls"), list):
            return messages
        # Older releases of Vercel's SDK leave the type off a requested call.
        typed = [call | {"type": "tool-call"} for call in calls if isinstance(call, dict)]
        return messages + read_messages(typed, "assistant")

    def _messages(self, value: Json, role: str) -> list[Message]:
        """Read messages. A model may also be given, or return, bare text or bare JSON."""
        return read_messages(self.decode(value), role, self._memo)

    @cached_property
    def _transcript(self) -> tuple[list[Message], list[Message]]:
        """What went in, and the assistant's closing messages, which came out."""
        events = self._message_events
        if events:  # here the event's name says which is which
            given = [event for event in events if event["event.name"] != _CHOICE]
            chosen = [event for event in events if event["event.name"] == _CHOICE]
            return _read_events(given), _read_events(chosen)
        if not self._paths["transcript"]:
            return [], []
        messages = _read_events(as_list(self.data("transcript")))
        end = len(messages)
        while end and messages[end - 1].role == "assistant":
            end -= 1
        return messages[:end], messages[end:]

    @cached_property
    def question(self) -> str:
        """The latest question in its input messages. An image sent after it does not hide it."""
        media = ""
        for message in reversed(self.inputs):
            if message.question and message.text:
                return message.text
            if media and not message.question:
                break
            media = media or message.question
        return media

    @cached_property
    def text(self) -> str:
        """What the assistant said last. A model's outputs are alternatives; the first is used."""
        texts = [message.text.strip() for message in self._closing if message.text.strip()]
        if not texts:
            return ""
        return texts[0] if self.kind == "model" else texts[-1]

    @cached_property
    def calls_tools(self) -> bool:
        """Whether it ends by asking for tools. A provider's own tools run before its reply."""
        closing = self._closing if self.kind == "model" else self._closing[-1:]
        if len(closing) > 1 and closing[-1].text and closing[0].calls:
            closing = closing[-1:]
        calls = (call for message in closing for call in message.calls)
        answered = {result.call_id for message in closing for result in message.results}
        return any(call.result is None and call.call_id not in answered for call in calls)

    @property
    def reply(self) -> str:
        """Its text, unless that only leads up to a tool call."""
        return "" if self.calls_tools else self.text

    @cached_property
    def _closing(self) -> list[Message]:
        start = len(self.outputs)
        while start and self.outputs[start - 1].role == "assistant":
            start -= 1
        return self.outputs[start:]

    @cached_property
    def instructions(self) -> str:
        texts = [message.text for message in self.inputs if message.role == "system"]
        if not any(texts):
            for value in self.values("instructions"):
                texts = [message.text for message in read_messages(value, "system")]
                if any(texts):
                    break
        return "\n\n".join(dict.fromkeys(filter(None, texts)))

    @cached_property
    def outcome(self) -> str:
        """`failed`, `paused` or `blocked` if it reports so, and else nothing."""
        has_error = self.span["failed"] or self.first("error_type") is not None
        cause = self.error[:200]
        for outcome in ("paused", "blocked"):
            if cause and PATTERNS[outcome].search(cause):
                return outcome
        if self.kind == "guardrail" and self._has_tripped(has_error):
            return "blocked"
        if self.kind == "model" and "blocked" in map(stop_status, self.finish_reasons):
            return "blocked"
        if has_error and not PATTERNS["control"].search(cause):
            return "failed"
        return ""

    @property
    def replies(self) -> list[Message]:
        """A model's outputs, including one that has no text left."""
        return self.outputs or read_messages(self.first("output"))

    @property
    def finish_reasons(self) -> list[Json]:
        reasons = as_list(self.first("finish_reason"))
        return reasons + [message.finish_reason for message in self.replies]

    def _has_tripped(self, has_error: bool) -> bool:
        if has_error:
            return not self.error or bool(PATTERNS["rejected"].search(self.error))
        return (
            self.first("tripped") is True
            or self.member("output", "tripped") is True
            or self.member("output", "passed") is False
        )

    @property
    def failed(self) -> bool:
        return self.outcome == "failed"

    @cached_property
    def error(self) -> str:
        """The cause of its outcome in a line or so, without a stack trace."""
        status = self.span["status_message"] or self.label("status_message")
        brief = status.partition("Traceback (most recent call last)")[0].strip()
        return self.exception or brief or status or self.label("error_type")


def read_tree(spans: Iterable[Span]) -> list[Node]:
    """Return the nodes in order of their start, whatever the order in which the spans came."""
    memo: Memo = {}
    nodes = [Node(span, memo) for span in _with_log_records(spans)]
    nodes.sort(key=lambda node: (node.start_ns, node.span["span_id"]))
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
            if above and above.depth == _MAX_DEPTH:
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
    if not 0 < start_ns <= end_ns:
        return None
    return round((end_ns - start_ns) / 1e6, 3)


def _with_log_records(spans: Iterable[Span]) -> list[Span]:
    """Return the spans with their log records as events. Records stand in for a missing span."""
    by_id: dict[str, Span] = {}
    records: defaultdict[str, list[Span]] = defaultdict(list)
    for span in spans:
        if type(span["attributes"].get(LOG_RECORD)) is int:
            records[span["parent_id"]].append(span)
        else:
            by_id[span["span_id"]] = span
    for span_id, own in records.items():
        own.sort(key=lambda record: (record["start_ns"], record["attributes"][LOG_RECORD]))
        if span_id in by_id:
            span = by_id[span_id].copy()
        else:
            span = own[0].copy()
            span.update({"span_id": span_id, "end_ns": own[-1]["end_ns"], "attributes": {}})
            span["events"] = []
        span["events"] = span["events"] + [event for record in own for event in record["events"]]
        span["user_id"] = span["user_id"] or own[0]["user_id"]
        span["conversation_id"] = span["conversation_id"] or own[0]["conversation_id"]
        by_id[span_id] = span
    return list(by_id.values())


def _read_events(events: list[Json]) -> list[Message]:
    """Read messages whose role may be given only by the name of their event."""
    messages = []
    for event in events:
        if not isinstance(event, dict):
            continue
        inner = decoded(event.get("message"))
        fields = inner if isinstance(inner, dict) else event
        role = EVENT_ROLES.get(str(event.get("event.name")))
        if role and not fields.get("role"):
            messages.append(read_message(fields, role))
        else:
            messages += read_messages(fields)
    return messages


def _fullness(messages: list[Message]) -> tuple[bool, int]:
    return any(message.question for message in messages), len(messages)


def _say_something(messages: list[Message]) -> bool:
    return any(message.text or message.calls or message.results for message in messages)


def _has_sources(messages: list[Message]) -> bool:
    return any(
        message.chunks or message.results or any(call.result for call in message.calls)
        for message in messages
    )
