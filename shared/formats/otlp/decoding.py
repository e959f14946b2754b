"""What both encodings share: decoded spans and log records become the spans that are queued."""

import hashlib
import json
from copy import copy
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from agentaudit.shared.errors import EventTooLargeError
from agentaudit.shared.formats.otlp import conventions
from agentaudit.shared.formats.otlp.coding_agents import is_progress, place_event
from agentaudit.shared.formats.otlp.spans import ID_FIELDS, LOG_RECORD, Span
from agentaudit.shared.runs.ids import read_id
from agentaudit.shared.values.aliases import decoded
from agentaudit.shared.values.jsontext import Json

Signal = Literal["traces", "logs"]

# In one request.
MAX_SPANS = 100_000
MAX_VALUES = 6_000_000  # fields, of which an attribute takes four

_MAX_SHARED_TEXT_LENGTH = 1024  # a resource's text is copied to each of its spans
_SERVER, _CONSUMER = 2, 5
KNOWS_IF_REMOTE, REMOTE = 0x100, 0x200
STATUS_ERROR = 2


class SpanFields(NamedTuple):
    """A span's fields as OTLP names them, with ids in hex and all text clean."""

    trace_id: str
    span_id: str
    parent_span_id: str
    name: str
    start_ns: int
    end_ns: int
    attributes: dict[str, Json]
    events: list[dict[str, Json]]
    kind: int = 0
    flags: int = 0
    status_code: int = 0
    status_message: str = ""


class RecordFields(NamedTuple):
    """A log record's fields as OTLP names them, with ids in hex and all text clean."""

    trace_id: str
    span_id: str
    event_name: str
    time_ns: int
    body: Json
    attributes: dict[str, Json]


class Emitter:
    """What the spans of one resource and one instrumentation have in common."""

    def __init__(self, resource: dict[str, Json], library: str) -> None:
        self.library = _short(library)
        self.service = _short(resource.get("service.name"))
        self.service_version = _short(resource.get("service.version"))
        self.ids = {name: _short(value) for name, value in _ids(resource).items()}

    def with_ids(self, attributes: dict[str, Json]) -> Self:
        emitter = copy(self)
        emitter.ids = self.ids | _ids(attributes)
        return emitter


@dataclass
class Export:
    """The spans of one request, and why any were rejected."""

    spans: list[Span] = field(default_factory=list)
    rejected: int = 0
    cause: str = ""

    def add(self, fields: SpanFields, emitter: Emitter, place: str) -> None:
        check_counts(spans=len(self.spans) + self.rejected + 1)
        parent_id = fields.parent_span_id if fields.parent_span_id.strip("0") else ""
        if len(fields.trace_id) != 32 or not fields.trace_id.strip("0"):
            self.reject(1, f"{place}: the trace id must be 16 bytes, not all zero")
        elif len(fields.span_id) != 16 or not fields.span_id.strip("0"):
            self.reject(1, f"{place}: the span id must be 8 bytes, not all zero")
        elif len(parent_id) not in (0, 16):
            self.reject(1, f"{place}: the parent span id must be 8 bytes, or empty")
        else:
            self.spans.append(_span(fields, parent_id, emitter))

    def add_record(self, record: RecordFields, emitter: Emitter, place: str) -> None:
        """Add a GenAI log record, as a child of the span that it belongs to."""
        check_counts(spans=len(self.spans) + self.rejected + 1)
        name = record.event_name or _short(record.attributes.get("event.name"))
        content = record.attributes
        if record.body is not None:
            content = content | {"body": record.body}
        coding_event, trace_id = place_event(content, record.trace_id)
        if coding_event:
            if is_progress(content):
                return
            # It has a parent that never comes, since it does not say whether its turn is over.
            name, record = coding_event, record._replace(trace_id=trace_id, span_id=trace_id[:16])
        elif not name.startswith("gen_ai."):
            self.reject(1, f"{place}: only GenAI events (gen_ai.*) and coding agents' are kept")
            return
        if not (record.trace_id.strip("0") and record.span_id.strip("0")):
            self.reject(1, f"{place}: it belongs to no span; turn tracing on in the agent")
            return
        # A record has no id. This one is the same in whatever batch or order it is sent again.
        own_id = hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()[:16]
        fields = SpanFields(
            trace_id=record.trace_id,
            span_id=own_id,
            parent_span_id=record.span_id,
            name=name,
            start_ns=record.time_ns,
            end_ns=record.time_ns,
            attributes={LOG_RECORD: len(self.spans)},
            events=[{"name": name, "attributes": content}],
        )
        self.add(fields, emitter.with_ids(content), place)

    def reject(self, count: int, cause: str) -> None:
        self.rejected += count
        self.cause = self.cause or cause


def check_counts(spans: int = 0, values: int = 0) -> None:
    """Raise EventTooLargeError for a request that holds too much."""
    if spans > MAX_SPANS:
        raise EventTooLargeError(f"a request may hold at most {MAX_SPANS} spans or log records")
    if values > MAX_VALUES:
        raise EventTooLargeError(f"a request may hold at most {MAX_VALUES} values")


def _span(fields: SpanFields, parent_id: str, emitter: Emitter) -> Span:
    ids = emitter.ids | _ids(fields.attributes)
    if fields.flags & KNOWS_IF_REMOTE:
        remote = bool(fields.flags & REMOTE)
    else:
        remote = fields.kind in (_SERVER, _CONSUMER)
    return {
        "trace_id": fields.trace_id,
        "span_id": fields.span_id,
        "parent_id": parent_id,
        "entry": remote and bool(parent_id),
        "start_ns": fields.start_ns,
        "end_ns": fields.end_ns,
        "failed": fields.status_code == STATUS_ERROR,
        "scenario_id": ids.get("scenario_id", ""),
        "conversation_id": ids.get("conversation_id", ""),
        "user_id": ids.get("user_id", ""),
        "name": fields.name,
        "library": emitter.library,
        "service": emitter.service,
        "service_version": emitter.service_version,
        "status_message": fields.status_message,
        "attributes": fields.attributes,
        "events": fields.events,
    }


def _ids(attributes: dict[str, Json]) -> dict[str, str]:
    """Return the ids. They are read before redaction, which could give two the same marker."""
    ids = {}
    paths = conventions.paths_in(attributes)
    for name in filter(paths.get, ID_FIELDS):
        for value in conventions.values(attributes, paths[name]):
            if isinstance(value, str) and value.startswith('"'):  # MLflow sends all values as JSON
                value = decoded(value)
            if type(value) in (str, int) and value != "":
                ids[name] = read_id(value)
                break
    return ids


def _short(value: Json) -> str:
    return value if isinstance(value, str) and len(value) <= _MAX_SHARED_TEXT_LENGTH else ""
