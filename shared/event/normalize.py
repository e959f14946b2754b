"""Turns fields of any accepted shape into an event of strict JSON, not yet redacted."""

import hashlib
import uuid
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from agentaudit.shared.errors import EventTooLargeError, InvalidEventError
from agentaudit.shared.event.coerce import read_latency, read_status
from agentaudit.shared.event.model import (
    EVENT_FIELDS,
    RESULT_FIELDS,
    UNREAD,
    AgentResult,
    Event,
    Result,
    is_unread,
)
from agentaudit.shared.event.serializer import (
    Serializer,
    declared_fields,
    is_orm_row,
    mapping_items,
    public_attributes,
)
from agentaudit.shared.event.text import clean_text, free_name
from agentaudit.shared.formats.messages import read_reply, split_reasoning
from agentaudit.shared.formats.results import ResultReader
from agentaudit.shared.formats.steps import as_step, is_step
from agentaudit.shared.formats.values import as_text, decoded
from agentaudit.shared.jsontext import Json
from agentaudit.shared.settings import Settings
from agentaudit.shared.times import parse_utc_time

MAX_EVENT_ID_LENGTH = 128

_RESULT_NAMES = {name: name for name in Result.__annotations__} | {
    "final_answer": "answer",
    "retrieved_chunks": "references",
    "error_message": "error",
    "system_prompt": "instructions",
}
_TAKEN = EVENT_FIELDS.union(_RESULT_NAMES)
# Frameworks use these names too, for less than the whole run.
_FRAMEWORK_NAMES = ("tool_calls", "usage", "status")
_ENVELOPE_LEVELS = 10
_ADDED_BY_STORAGE = ("id", "stored_at", "redactions", "integrity")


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
        self._max_bytes = settings.max_event_bytes
        self._strict = strict
        self._serializer = Serializer(settings.max_depth, settings.max_event_bytes)
        self._reading_serializer: Serializer | None = None
        self._extras: list[tuple[Any, Any]] = []  # for metadata
        self._question = ""
        self._unread = False

    def event(self, fields: Mapping[Any, Any]) -> Event:
        get = fields.get
        self._question = self._text(get("user_input"), "user_input")
        result = self._result(self._result_fields(fields))
        event: Event = {
            "event_id": self._event_id(get("event_id")),
            "scenario_id": read_id(get("scenario_id")),
            "scenario_name": self._text(get("scenario_name"), "scenario_name"),
            "user_input": self._question,
            "agent_result": result,
            "conversation_id": read_id(get("conversation_id")),
            "user_id": read_id(get("user_id")),
            "metadata": self._dict(get("metadata"), "metadata"),
            "created_at": self._time(get("created_at")),
        }
        metadata = event["metadata"]
        for pair in self._extras:
            for name, value in self._value(dict([pair]), "metadata").items():
                metadata[free_name(name, metadata)] = value
        if result["status"] == "success" and "otel" in metadata and is_unread(event):
            result["status"] = UNREAD
        return event

    def _result_fields(self, fields: Mapping[Any, Any]) -> dict[str, Any]:
        """Return the result's fields, from within `agent_result` or beside it."""
        given = fields.get("agent_result")
        members = _members(given)
        if fields.keys() <= EVENT_FIELDS and self._is_plain(given, members):
            return members
        skipped = EVENT_FIELDS
        if "stored_at" in fields:
            skipped = skipped.union(_ADDED_BY_STORAGE)
            if fields.get("notes") in ([], "[]"):  # any others are kept, as metadata
                skipped |= {"notes"}
        beside = {name: value for name, value in fields.items() if name not in skipped}
        result: dict[str, Any] = {}
        unknown = self._take_own_fields(members, result)
        unknown_beside = self._take_own_fields(beside, result)
        if isinstance(given, BaseException):
            result = self._read_exception(given) | result
        elif given is None and unknown_beside:
            unknown_beside = self._read_foreign(fields, unknown_beside, result)
        elif unknown or (not members and not _is_empty(given)):
            unknown = self._read_foreign(given, unknown, result)
        self._extras += [*unknown.items(), *unknown_beside.items()]
        if not all(map(_is_empty, [*unknown.values(), *unknown_beside.values()])):
            self._unread |= not _has_outcome(result)
        return result

    def _is_plain(self, given: Any, members: dict[Any, Any]) -> bool:
        if not members:
            return given is None
        return (
            members.keys() <= RESULT_FIELDS
            and not isinstance(given, BaseException)
            and type(members.get("instructions", "")) is str
            and self._fits("steps", members.get("steps", []))
        )

    def _take_own_fields(self, members: dict[Any, Any], result: dict[str, Any]) -> dict[Any, Any]:
        """Add the members that have our names to `result`, and return the others."""
        unknown = {}
        for name, value in members.items():
            field = _RESULT_NAMES.get(name)
            if field and _is_empty(result.get(field)) and self._fits(field, value):
                result[field] = value
            elif not (field and _is_empty(value)):
                unknown[name] = value
        return unknown

    def _fits(self, field: str, value: Any) -> bool:
        """Return whether a value suits a field that release 1.0 kept in `metadata`."""
        if field == "instructions":
            return isinstance(value, str) or as_text(self._to_json(value)) is not None
        if field == "steps":
            if type(value) is not list or any(type(step) is not dict for step in value):
                value = self._to_json(value)
            return type(value) is list and all(map(is_step, value))
        return True

    def _read_foreign(
        self, given: Any, unknown: dict[Any, Any], result: dict[str, Any]
    ) -> dict[Any, Any]:
        """Add what a framework's result holds to `result`, and return what belongs in metadata."""
        try:
            found = self._result_reader().read(given)
        except Exception:  # an object's own code may raise anything
            found = None
        has_answer = not _is_empty(result.get("answer"))
        if found:
            question = found.fields.pop("user_input", "")
            self._question = self._question or question
            for name, value in found.fields.items():
                if _is_empty(result.get(name)) or (name in _FRAMEWORK_NAMES and not has_answer):
                    result[name] = value
        if has_answer:
            return unknown
        self._unread = not _has_outcome(result)
        if not found or (self._unread and isinstance(given, Mapping | list | tuple)):
            if not unknown:
                result["raw_output"] = given
            return unknown
        if found.state or not _is_empty(result.get("raw_output")):
            return {
                name: value
                for name, value in found.rest.items()
                if name not in _TAKEN or name in unknown
            }
        result["raw_output"] = found.rest or None
        return {}

    def _read_exception(self, error: BaseException) -> dict[str, Any]:
        try:
            return self._result_reader().read_exception(error)
        except Exception:  # an object's own code may raise anything
            return {}

    def _result_reader(self) -> ResultReader:
        return ResultReader(self._to_json, _public_members, self._question)

    def _to_json(self, value: Any) -> Json:
        """Serialize a value in order to read it. The limits apply later, to what is kept of it."""
        if self._reading_serializer is None:
            self._reading_serializer = Serializer(
                self._max_depth + _ENVELOPE_LEVELS, self._max_bytes
            )
        return self._reading_serializer.value(value)

    def _result(self, fields: dict[str, Any]) -> Result:
        get = fields.get
        structured = self._value(get("structured_output"), "agent_result.structured_output")
        raw = self._value(get("raw_output"), "agent_result.raw_output")
        error = self._text(get("error"), "agent_result.error")
        if error in ("false", "0", "{}", "[]") and type(get("error")) is not str:
            error = ""  # other ways of saying that there was none
        status = read_status(self._text(get("status"), "agent_result.status"), error)
        if self._unread and status == "success":
            status = UNREAD
        answer, reasoning = self._answer(get("answer"))
        steps = [as_step(step) for step in self._list(get("steps"), "agent_result.steps")]
        if reasoning:
            steps = _with_reasoning(steps, reasoning)
        return {
            "answer": answer,
            "references": self._list(get("references"), "agent_result.references"),
            "tool_calls": self._list(get("tool_calls"), "agent_result.tool_calls"),
            "structured_output": {} if structured is None else structured,
            "raw_output": "" if raw is None else raw,
            "model_name": self._text(get("model_name"), "agent_result.model_name"),
            "latency_ms": self._latency(get("latency_ms")),
            "status": status,
            "error": error,
            "usage": self._dict(get("usage"), "agent_result.usage"),
            "instructions": self._instructions(get("instructions")),
            "steps": steps,
        }

    def _answer(self, value: Any) -> tuple[str, str]:
        """Return the answer's text, and the reasoning that came with it."""
        text = self._text(value, "agent_result.answer")
        if type(value) is str or not text.startswith(("[{", "{")):
            return split_reasoning(text)
        message = read_reply(decoded(text))
        if message is None:
            return text, ""
        if message.media or message.calls or message.results or message.chunks or message.unknown:
            self._extras.append(("answer", value))
        return message.text_or_media, message.reasoning

    def _instructions(self, value: Any) -> str:
        if value is not None and not isinstance(value, str):
            value = as_text(self._to_json(value))
        return self._text(value, "agent_result.instructions")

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
    """Return a result's members by name. An object that has none of our names gives none."""
    if type(result) is dict:
        return result.copy()
    if result is None:
        return {}
    with suppress(Exception):  # the serializer will describe it
        if isinstance(result, str | bytes):
            return {"answer": result}
        if isinstance(result, BaseException):
            return {"error": result}
        if isinstance(result, Mapping):
            return mapping_items(result)
        members = declared_fields(result) or public_attributes(result)
        if isinstance(result, AgentResult) and "answer" not in result.model_fields_set:
            del members["answer"]
        elif not is_orm_row(result):
            members |= _properties(result, _RESULT_NAMES.keys() - members.keys())
        if members.keys() & _RESULT_NAMES:
            return members
    return {}


def _properties(result: Any, names: set[str]) -> dict[str, Any]:
    found = {}
    for name in sorted(names):
        with suppress(Exception):
            value = getattr(result, name)
            if value is not None and not callable(value):
                found[name] = value
    return found


def _public_members(result: Any) -> dict[str, Any]:
    if isinstance(result, Mapping):
        return mapping_items(result)
    members = declared_fields(result) or public_attributes(result)
    return {name: value for name, value in members.items() if not name.startswith("_")}


def _has_outcome(result: dict[str, Any]) -> bool:
    """Return whether a result says how its run ended. An answer given as empty text does."""
    if result.get("answer") is not None:
        return True
    return not all(
        _is_empty(result.get(name)) for name in ("tool_calls", "structured_output", "error")
    )


def _with_reasoning(steps: list[Json], reasoning: str) -> list[Json]:
    """Return the steps with the answer's reasoning in the model call that gave the answer."""
    if steps and steps[-1]["kind"] == "model" and "reasoning" not in steps[-1]:
        return [*steps[:-1], steps[-1] | {"reasoning": reasoning}]
    return [*steps, {"kind": "model", "reasoning": reasoning}]


def _is_empty(value: Any) -> bool:
    kind = type(value)
    return value is None or ((kind is str or kind is list or kind is dict) and not value)


def _is_blank(value: Json) -> bool:
    return value is None or (type(value) is str and not value.strip())
