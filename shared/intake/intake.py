"""Takes in every event: normalizes it, redacts it, then truncates it to the limits."""

from collections.abc import Mapping
from typing import Any, cast

from agentaudit.shared.errors import AuditWriteError, EventTooLargeError, InvalidEventError
from agentaudit.shared.intake.normalize import Normalizer
from agentaudit.shared.redaction import Redactor, pseudonym
from agentaudit.shared.runs.event import EVENT_FIELDS, Event
from agentaudit.shared.runs.ids import MAX_EVENT_ID_LENGTH
from agentaudit.shared.runs.steps import as_step
from agentaudit.shared.system.settings import Settings
from agentaudit.shared.values.jsontext import Json
from agentaudit.shared.values.serializer import Serializer
from agentaudit.shared.values.text import free_name
from agentaudit.shared.values.truncate import MARKER_ROOM, cut, cut_text, fair_share, size_of

MAX_LABEL_LENGTH = 256

_MAX_ATTEMPTS = 12  # by then nothing but markers is left
IDS = ("event_id", "scenario_id", "conversation_id", "user_id")
_CONTENT = ("scenario_name", "user_input", "agent_result", "metadata")
_RUN_FIELDS = frozenset({"event_id", "scenario_id", "user_input", "agent_result"})
_LABELS = ("model_name", "status")  # these are indexed
_JSON_NAMES = {list: "an array", str: "a string", bool: "true or false", type(None): "null"}


class Intake:
    """Makes canonical events: `from_outside(event) == event` for each one that it returns."""

    def __init__(self, settings: Settings, redactor: Redactor) -> None:
        self._settings = settings
        self._redactor = redactor

    def from_agent(self, fields: Mapping[str, Any], copies: bool = True) -> Event:
        """Take whatever an agent hands over. Only a failure of redaction itself is raised.

        It `copies` the values, which an agent may change after they are redacted.
        """
        event = Normalizer(self._settings, strict=False, copies=copies).event(fields)
        return self._finish(cast(dict[str, Any], event), None)

    def with_call(self, event: Event, call: Mapping[str, Any]) -> Event:
        """Return an event that was taken already, with this call alone. Only that is read."""
        limit = self._settings.max_event_bytes
        calls = self._redactor.redact(Serializer(self._settings.max_depth, limit).value([call]))
        changed: Event = {**event, "agent_result": {**event["agent_result"], "tool_calls": calls}}
        return changed if size_of(changed) <= limit else self.from_agent(changed)

    def from_outside(self, value: Json) -> Event:
        """Take JSON from a file, a request or the queue. Raises InvalidEventError."""
        if not isinstance(value, dict):
            given = _JSON_NAMES.get(type(value), "a number")
            raise InvalidEventError(f"an event must be a JSON object, not {given}")
        if _is_wrapper(value):
            raise InvalidEventError("this object wraps a list of events; send the list itself")
        event = cast(dict[str, Any], Normalizer(self._settings, strict=True).event(value))
        size, limit = size_of(event), self._settings.max_event_bytes
        if size > limit:
            raise EventTooLargeError(
                f"the event is {size} bytes, over the limit of {limit} (AUDIT_MAX_EVENT_BYTES)",
                _largest_field(event),
            )
        return self._finish(event, size)

    def _finish(self, event: dict[str, Any], size: int | None) -> Event:
        if self._redact_ids(event) | self._redact_content(event):
            size = None
        # A cut may leave text that redaction would change, and a marker may be longer than the
        # secret. So the two alternate until both agree, with less kept each time.
        limit = self._settings.max_event_bytes
        for attempt in range(_MAX_ATTEMPTS):
            shortened = _shorten_labels(event, MAX_LABEL_LENGTH >> attempt)
            if (size or size_of(event)) > limit:
                _cut_content(event, limit - (limit >> 8 << attempt))
            elif not shortened:
                return cast(Event, event)
            self._redact_content(event)
            size = None
        raise AuditWriteError("A redaction rule keeps growing the event. Check the added rules.")

    def _redact_ids(self, event: dict[str, Any]) -> bool:
        given = [event[name] for name in IDS]
        if len(event["event_id"]) > MAX_EVENT_ID_LENGTH:
            event["event_id"] = pseudonym(event["event_id"])
        stored = self._redactor.identifiers([event[name] for name in IDS])
        event.update(zip(IDS, stored, strict=True))
        return stored != given

    def _redact_content(self, event: dict[str, Any]) -> bool:
        content = {name: event[name] for name in _CONTENT}
        redacted = self._redactor.redact(content)
        if redacted is content:
            return False
        # By position, since a user's rule may match one of our own field names.
        names = list(event["agent_result"])
        event.update(zip(_CONTENT, redacted.values(), strict=True))
        event["agent_result"] = dict(zip(names, event["agent_result"].values(), strict=True))
        _restore_types(event)
        return True


def _is_wrapper(value: dict[str, Json]) -> bool:
    """Return whether this wraps a list of events, as {"events": [...]} does."""
    return EVENT_FIELDS.isdisjoint(value) and any(
        isinstance(member, list)
        and any(isinstance(item, dict) and not _RUN_FIELDS.isdisjoint(item) for item in member)
        for member in value.values()
    )


def _restore_types(event: dict[str, Any]) -> None:
    """Restore the type of each field that redaction replaced whole with a marker."""
    result = event["agent_result"]
    for holder, name in ((event, "metadata"), (result, "usage")):
        if not isinstance(holder[name], dict):
            holder[name] = {"value": holder[name]}
    for name in ("references", "tool_calls", "steps"):
        if not isinstance(result[name], list):
            result[name] = [result[name]]
    result["steps"] = list(map(as_step, result["steps"]))
    if isinstance(result["latency_ms"], str):
        _add_to_metadata(event, "latency_ms", result["latency_ms"])
        result["latency_ms"] = None


def _shorten_labels(event: dict[str, Any], length: int) -> bool:
    result = event["agent_result"]
    too_long = [name for name in _LABELS if len(result[name]) > MAX_LABEL_LENGTH]
    for name in too_long:
        _add_to_metadata(event, name, result[name])
        result[name] = cut_text(result[name], max(0, length - MARKER_ROOM))
    return bool(too_long)


def _add_to_metadata(event: dict[str, Any], name: str, value: Json) -> None:
    event["metadata"] = event["metadata"] | {free_name(name, event["metadata"]): value}


def _cut_content(event: dict[str, Any], size: int) -> None:
    for name in IDS:
        if size_of(event[name]) > max(size // 8, MAX_LABEL_LENGTH):  # only under a very low limit
            event[name] = pseudonym(event[name])
    places = _content_fields(event)
    sizes = [size_of(holder[name]) for holder, name in places]
    share = max(MARKER_ROOM, fair_share(sizes, size - (size_of(event) - sum(sizes))))
    for holder, name in places:
        holder[name] = cut(holder[name], share)
    event["agent_result"]["steps"] = list(map(as_step, event["agent_result"]["steps"]))


def _content_fields(event: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    result = event["agent_result"]
    return [(event, n) for n in _CONTENT if n != "agent_result"] + [(result, n) for n in result]


def _largest_field(event: dict[str, Any]) -> str:
    places = _content_fields(event) + [(event, name) for name in IDS]
    holder, name = max(places, key=lambda place: size_of(place[0][place[1]]))
    return name if holder is event else f"agent_result.{name}"
