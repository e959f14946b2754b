"""Turns fields of any accepted shape into an event of strict JSON, not yet redacted."""

import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from agentaudit.shared.errors import EventTooLargeError, InvalidEventError
from agentaudit.shared.formats.builder import build
from agentaudit.shared.formats.fields import ResultReader
from agentaudit.shared.runs.event import UNREAD, Event, Result, is_unread
from agentaudit.shared.runs.ids import MAX_EVENT_ID_LENGTH, read_id
from agentaudit.shared.runs.steps import as_step
from agentaudit.shared.system.settings import Settings
from agentaudit.shared.values.aliases import is_empty
from agentaudit.shared.values.jsontext import Json
from agentaudit.shared.values.serializer import Serializer, is_clean
from agentaudit.shared.values.text import clean_text, free_name
from agentaudit.shared.values.times import parse_utc_time, read_latency


class Normalizer:
    """Normalizes one event. If `strict`, it refuses what it would cut or move to `metadata`."""

    def __init__(self, settings: Settings, *, strict: bool, copies: bool = False) -> None:
        self._settings = settings
        self._strict = strict
        self._copies = copies
        self._serializer = Serializer(settings.max_depth, settings.max_event_bytes)
        self._extras: list[tuple[Any, Any]] = []  # for metadata

    def event(self, fields: Mapping[Any, Any]) -> Event:
        get = fields.get
        question = self._text(get("user_input"), "user_input")
        items = ResultReader(question, self._settings, self._text).read_event(fields)
        question, result, self._extras = build(items, question)
        self._serialize(result)
        event: Event = {
            "event_id": self._event_id(get("event_id")),
            "scenario_id": read_id(get("scenario_id")),
            "scenario_name": self._text(get("scenario_name"), "scenario_name"),
            "user_input": question,
            "agent_result": result,
            "conversation_id": read_id(get("conversation_id")),
            "user_id": read_id(get("user_id")),
            "metadata": self._dict(get("metadata"), "metadata"),
            "created_at": self._time(get("created_at")),
        }
        metadata = event["metadata"] = event["metadata"].copy()
        for pair in self._extras:
            for name, value in self._value(dict([pair]), "metadata").items():
                metadata[free_name(name, metadata)] = value
        if result["status"] == "success" and is_unread(event):
            result["status"] = UNREAD
        return event

    def _serialize(self, result: Result) -> None:
        """Make JSON, within the limits, of the fields that may still hold any value."""
        structured = self._value(result["structured_output"], "agent_result.structured_output")
        raw = self._value(result["raw_output"], "agent_result.raw_output")
        result["structured_output"] = {} if structured is None else structured
        result["raw_output"] = "" if raw is None else raw
        result["references"] = self._list(result["references"], "agent_result.references")
        result["tool_calls"] = self._list(result["tool_calls"], "agent_result.tool_calls")
        result["steps"] = list(map(as_step, self._list(result["steps"], "agent_result.steps")))
        result["usage"] = self._dict(result["usage"], "agent_result.usage")
        result["latency_ms"] = self._latency(result["latency_ms"])

    def _event_id(self, value: Any) -> str:
        event_id = read_id(value)
        if self._strict and len(value if type(value) is str else event_id) > MAX_EVENT_ID_LENGTH:
            raise InvalidEventError(f"longer than {MAX_EVENT_ID_LENGTH} characters", "event_id")
        return event_id or str(uuid.uuid4())

    def _time(self, value: Any) -> str:
        given = self._value(value, "created_at")
        if not _is_blank(given):
            try:
                return parse_utc_time(given, UTC if self._strict else None).isoformat()
            except ValueError as error:
                if self._strict:
                    raise InvalidEventError(str(error), "created_at") from None
                self._extras.append(("created_at", value))
        return datetime.now(UTC).isoformat()

    def _latency(self, value: Any) -> int | float | None:
        given = self._value(value, "agent_result.latency_ms")
        latency = read_latency(given)
        if latency is None and not _is_blank(given):
            self._extras.append(("latency_ms", value))
        return latency

    def _list(self, value: Any, place: str) -> list[Json]:
        if is_empty(value):
            return []
        if type(value) is not dict and type(value) is not str:
            cleaned = self._value(value, place)
            if type(cleaned) is list:
                return cleaned
        return list(self._value([value], place))

    def _dict(self, value: Any, place: str) -> dict[str, Json]:
        if is_empty(value):
            return {}
        if type(value) is not list and type(value) is not str:
            cleaned = self._value(value, place)
            if type(cleaned) is dict:
                return cleaned
        return dict(self._value({"value": value}, place))

    def _text(self, value: Any, place: str) -> str:
        if type(value) is str:
            return clean_text(value)
        if value is None:
            return ""
        text = self._serializer.text(value)
        if self._serializer.too_deep:
            self._refuse_depth(place)
        return text

    def _value(self, value: Any, place: str) -> Json:
        if value is None or (not self._copies and is_clean(value, self._settings.max_depth)):
            return value
        cleaned = self._serializer.value(value)
        if self._serializer.too_deep:
            self._refuse_depth(place)
        return cleaned

    def _refuse_depth(self, place: str) -> None:
        if self._strict:
            limit = self._settings.max_depth
            cause = f"nested deeper than the limit of {limit} levels (AUDIT_MAX_DEPTH)"
            raise EventTooLargeError(cause, place)


def _is_blank(value: Json) -> bool:
    return value is None or (type(value) is str and not value.strip())
