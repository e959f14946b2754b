"""What both encodings share: a span's decoded fields become the span that goes on the queue."""

from dataclasses import dataclass, field
from typing import NamedTuple

from agentaudit.shared.errors import EventTooLargeError
from agentaudit.shared.event.normalize import read_id
from agentaudit.shared.formats.values import decoded
from agentaudit.shared.jsontext import Json
from agentaudit.shared.spans import Span

# Ids are lifted out before redaction, which could turn two of them into the same marker.
# Best first; "a/b" is the member b of the JSON in the attribute a.
ID_ATTRIBUTES = {
    "scenario_id": """agentaudit.scenario_id agentaudit.scenario.id agentaudit.scenario
        ai.telemetry.metadata.scenario_id traceloop.association.properties.scenario_id
        metadata/scenario_id""",
    "conversation_id": """agentaudit.conversation_id session.id gen_ai.conversation.id
        gen_ai.session.id gen_ai.thread.id langfuse.session.id gcp.vertex.agent.session_id
        ai.telemetry.metadata.conversationId ai.telemetry.metadata.sessionId
        traceloop.association.properties.conversation_id traceloop.association.properties.session_id
        traceloop.association.properties.thread_id traceloop.association.properties.chat_id
        metadata/conversation_id metadata/session_id metadata/thread_id""",
    "user_id": """agentaudit.user_id user.id enduser.id gen_ai.user.id langfuse.user.id
        ai.telemetry.metadata.userId traceloop.association.properties.user_id metadata/user_id
        enduser.pseudo.id llm.user gen_ai.request.user""",
}
_ID_PATHS = {
    name: [path.partition("/")[::2] for path in paths.split()]
    for name, paths in ID_ATTRIBUTES.items()
}

MAX_SPANS = 100_000
_MAX_SHARED_TEXT_LENGTH = 1024  # a resource's text is copied to each of its spans
_SERVER, _CONSUMER = 2, 5
_KNOWS_IF_REMOTE, _REMOTE = 0x100, 0x200
STATUS_ERROR = 2


class Fields(NamedTuple):
    """A span's fields as OTLP names them, with ids in hex and all text clean."""

    trace_id: str
    span_id: str
    parent_span_id: str
    name: str
    kind: int
    flags: int
    start_ns: int
    end_ns: int
    status_code: int
    status_message: str
    attributes: dict[str, Json]
    events: list[dict[str, Json]]


class Origin:
    """What the spans of one resource and one instrumentation have in common."""

    def __init__(self, resource: dict[str, Json], library: str) -> None:
        self.library = _short(library)
        self.service = _short(resource.get("service.name"))
        self.ids = {name: _short(value) for name, value in _ids(resource).items()}


@dataclass
class Export:
    """The spans of one request, and why any were rejected."""

    spans: list[Span] = field(default_factory=list)
    rejected: int = 0
    cause: str = ""

    def add(self, fields: Fields, origin: Origin, place: str) -> None:
        if len(self.spans) + self.rejected >= MAX_SPANS:
            raise EventTooLargeError(f"a request may hold at most {MAX_SPANS} spans")
        parent_id = fields.parent_span_id if fields.parent_span_id.strip("0") else ""
        if len(fields.trace_id) != 32 or not fields.trace_id.strip("0"):
            self.reject(1, f"{place}: the trace id must be 16 bytes, not all zero")
        elif len(fields.span_id) != 16 or not fields.span_id.strip("0"):
            self.reject(1, f"{place}: the span id must be 8 bytes, not all zero")
        elif len(parent_id) not in (0, 16):
            self.reject(1, f"{place}: the parent span id must be 8 bytes, or empty")
        else:
            self.spans.append(_span(fields, parent_id, origin))

    def reject(self, count: int, cause: str) -> None:
        self.rejected += count
        self.cause = self.cause or cause


def _span(fields: Fields, parent_id: str, origin: Origin) -> Span:
    ids = origin.ids | _ids(fields.attributes)
    if fields.flags & _KNOWS_IF_REMOTE:
        remote = bool(fields.flags & _REMOTE)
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
        "library": origin.library,
        "service": origin.service,
        "status_message": fields.status_message,
        "attributes": fields.attributes,
        "events": fields.events,
    }


def _ids(attributes: dict[str, Json]) -> dict[str, str]:
    ids = {}
    for name, paths in _ID_PATHS.items():
        for attribute, member in paths:
            if (value := attributes.get(attribute)) is None:
                continue
            if member:
                holder = decoded(value) if not isinstance(value, str) or member in value else None
                value = holder.get(member) if isinstance(holder, dict) else None
            if type(value) in (str, int) and value != "":
                ids[name] = read_id(value)
                break
    return ids


def _short(value: Json) -> str:
    return value if isinstance(value, str) and len(value) <= _MAX_SHARED_TEXT_LENGTH else ""
