"""Turns fields of any accepted shape into an event of strict JSON, not yet redacted."""

import hashlib
import uuid
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from agentaudit.shared.errors import EventTooLargeError, InvalidEventError
from agentaudit.shared.event.coerce import read_latency, read_status
from agentaudit.shared.event.model import EVENT_FIELDS, RESULT_FIELDS, Event, Result
from agentaudit.shared.event.serializer import (
    Serializer,
    declared_fields,
    mapping_items,
    public_attributes,
)
from agentaudit.shared.event.text import clean_text, free_name
from agentaudit.shared.jsontext import Json
from agentaudit.shared.settings import Settings
from agentaudit.shared.times import parse_utc_time

MAX_EVENT_ID_LENGTH = 128

_LOG_NAMES = {"final_answer": "answer", "retrieved_chunks": "references", "error_message": "error"}
_RESULT_NAMES = {name: name for name in Result.__annotations__} | _LOG_NAMES
_ADDED_BY_STORAGE = ("id", "stored_at", "redactions")


def read_id(value: object) -> str:
    """Return an id as clean text. If cleaning changes it, a digest keeps it distinct."""
    if type(value) is not str:
        if not issubclass(type(value), str):
            return Serializer().text(value)
        value = str.__str__(value)
    cleaned = clean_text(value)
    if cleaned is value:
        return cleaned
    return f"{cleaned}~{hashlib.sha256(value.encode('utf-8', 'surrogatepass')).hexdigest()[:16]}"


class Normalizer:
    """Normalizes one event. If `strict`, it refuses what it would cut or move to `metadata`."""

    def __init__(self, settings: Settings, *, strict: bool) -> None:
        self._max_depth = settings.max_depth
        self._strict = strict
        self._serializer = Serializer(settings.max_depth, settings.max_event_bytes)
        self._extras: list[tuple[Any, Any]] = []

    def event(self, fields: Mapping[Any, Any]) -> Event:
        get = fields.get
        event: Event = {
            "event_id": self._event_id(get("event_id")),
            "scenario_id": read_id(get("scenario_id")),
            "scenario_name": self._text(get("scenario_name"), "scenario_name"),
            "user_input": self._text(get("user_input"), "user_input"),
            "agent_result": self._result(self._result_fields(fields)),
            "conversation_id": read_id(get("conversation_id")),
            "user_id": read_id(get("user_id")),
            "metadata": self._dict(get("metadata"), "metadata"),
            "created_at": self._time(get("created_at")),
        }
        metadata = event["metadata"]
        for pair in self._extras:
            for name, value in self._value(dict([pair]), "metadata").items():
                metadata[free_name(name, metadata)] = value
        return event

    def _result_fields(self, fields: Mapping[Any, Any]) -> dict[str, Any]:
        """Return the result's fields, from within `agent_result` or beside it."""
        given = _members(fields.get("agent_result"))
        if fields.keys() <= EVENT_FIELDS and given.keys() <= RESULT_FIELDS:
            return given
        skipped = EVENT_FIELDS
        if "stored_at" in fields:
            skipped = skipped.union(_ADDED_BY_STORAGE)
        beside = [(name, value) for name, value in fields.items() if name not in skipped]
        result: dict[str, Any] = {}
        for name, value in [*given.items(), *beside]:
            field = _RESULT_NAMES.get(name)
            if field and _is_empty(result.get(field)):
                result[field] = value
            elif not (field and _is_empty(value)):
                self._extras.append((name, value))
        return result

    def _result(self, fields: dict[str, Any]) -> Result:
        get = fields.get
        structured = self._value(get("structured_output"), "agent_result.structured_output")
        raw = self._value(get("raw_output"), "agent_result.raw_output")
        error = self._text(get("error"), "agent_result.error")
        if error in ("false", "0", "{}", "[]") and type(get("error")) is not str:
            error = ""  # other ways of saying that there was none
        return {
            "answer": self._text(get("answer"), "agent_result.answer"),
            "references": self._list(get("references"), "agent_result.references"),
            "tool_calls": self._list(get("tool_calls"), "agent_result.tool_calls"),
            "structured_output": {} if structured is None else structured,
            "raw_output": "" if raw is None else raw,
            "model_name": self._text(get("model_name"), "agent_result.model_name"),
            "latency_ms": self._latency(get("latency_ms")),
            "status": read_status(self._text(get("status"), "agent_result.status"), error),
            "error": error,
            "usage": self._dict(get("usage"), "agent_result.usage"),
        }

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
        if type(value) is not dict and type(value) is not str:
            cleaned = self._value(value, place)
            if type(cleaned) is list:
                return cleaned
        if _is_empty(value):
            return []
        return list(self._value([value], place))

    def _dict(self, value: Any, place: str) -> dict[str, Json]:
        if type(value) is not list and type(value) is not str:
            cleaned = self._value(value, place)
            if type(cleaned) is dict:
                return cleaned
        if _is_empty(value):
            return {}
        return dict(self._value({"value": value}, place))

    def _text(self, value: Any, place: str) -> str:
        text = self._serializer.text(value)
        if self._serializer.too_deep:
            self._refuse_depth(place)
        return text

    def _value(self, value: Any, place: str) -> Json:
        cleaned = self._serializer.value(value)
        if self._serializer.too_deep:
            self._refuse_depth(place)
        return cleaned

    def _refuse_depth(self, place: str) -> None:
        if self._strict:
            cause = f"nested deeper than the limit of {self._max_depth} levels (AUDIT_MAX_DEPTH)"
            raise EventTooLargeError(cause, place)


def _members(result: Any) -> dict[Any, Any]:
    """Return whatever was given as `agent_result`, by field name."""
    if type(result) is dict:
        return result.copy()
    if result is None:
        return {}
    try:
        if isinstance(result, str | bytes):
            return {"answer": result}
        if isinstance(result, BaseException):
            return {"error": result}
        if isinstance(result, Mapping):
            return mapping_items(result)
        members = declared_fields(result) or public_attributes(result)
        for name in _RESULT_NAMES.keys() - members.keys():  # properties and class attributes
            with suppress(Exception):
                value = getattr(result, name)
                if value is not None and not callable(value):
                    members[name] = value
        if members.keys() & _RESULT_NAMES:
            return members
    except Exception:
        pass  # the serializer will describe it
    return {"raw_output": result}


def _is_empty(value: Any) -> bool:
    kind = type(value)
    return value is None or ((kind is str or kind is list or kind is dict) and not value)


def _is_blank(value: Json) -> bool:
    return value is None or (type(value) is str and not value.strip())
