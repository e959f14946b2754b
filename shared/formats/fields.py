"""Translates an event's result: our own fields, the `result` wrapper, or else by an adapter."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from agentaudit.shared.formats.adapters import Translation, adapters
from agentaudit.shared.formats.adapters.streams import read_pieces
from agentaudit.shared.formats.items import Ending, Item, RunSummary, Unknown, has_outcome
from agentaudit.shared.formats.messages import Message, read_reply
from agentaudit.shared.runs.call_errors import reported_error
from agentaudit.shared.runs.event import EVENT_FIELDS, RESULT_FIELDS, AgentResult
from agentaudit.shared.runs.steps import is_step
from agentaudit.shared.system.settings import Settings
from agentaudit.shared.values.aliases import as_text, decoded, is_empty
from agentaudit.shared.values.jsontext import Json
from agentaudit.shared.values.serializer import (
    Serializer,
    declared_fields,
    is_orm_row,
    mapping_items,
    public_attributes,
)

Members = dict[Any, Any]

_OWN_NAMES = {name: name for name in RESULT_FIELDS} | {
    "final_answer": "answer",
    "retrieved_chunks": "references",
    "error_message": "error",
    "system_prompt": "instructions",
}
_ADDED_BY_STORAGE = (
    "id",
    "stored_at",
    "redactions",
    "integrity",
    "findings",
    "cost_usd",
    "created_at_local",
)
_ERROR_REPLY = {"error", "type", "request_id"}
_NO_ERRORS = ("false", "0", "{}", "[]")
_MAX_ENVELOPES = 4
_ENVELOPE_LEVELS = 10


class ResultReader:
    """Reads the result of one event. It is also the `Reader` that adapters are given."""

    def __init__(self, question: str, settings: Settings, text: Callable[[Any, str], str]) -> None:
        self.question = question
        self._settings = settings
        self.text = text
        self._envelopes = 0

    def read_event(self, event: Mapping[Any, Any]) -> list[Item]:
        """Return the items of an event's `agent_result`, and of the fields that stand beside it."""
        result = event.get("agent_result")
        beside = {} if event.keys() <= EVENT_FIELDS else _beside_result(event)
        if result is None:
            return self._with_streams_read(self._read(event if beside else None, beside, {}))
        if type(result) is str and result.startswith("{") and self._is_reply(decoded(result)):
            result = decoded(result)
        return self._with_streams_read(self._read(result, _members(result), beside))

    def read_inner(self, value: Any, is_wrapped: bool = False) -> Translation | None:
        if self._envelopes == _MAX_ENVELOPES:
            return None
        self._envelopes += 1
        try:
            if is_wrapped or _is_ours(value):
                return Translation(self._read(value, _members(value), {}), is_state=True)
            return self._adapt(value)
        finally:
            self._envelopes -= 1

    def to_json(self, value: Any) -> Json:
        """Serialize a value in order to read it. The limits apply later, to what is kept of it."""
        return self._serializer.value(value)

    @cached_property
    def _serializer(self) -> Serializer:
        max_depth = self._settings.max_depth + _ENVELOPE_LEVELS
        return Serializer(max_depth, self._settings.max_event_bytes)

    def _read(self, result: Any, members: Members, beside: Members) -> list[Item]:
        """`members` are the result's, and `beside` are the further fields of its event."""
        if members and not beside and self._is_plain(result, members):
            return self._own_items(members)
        own: Members = {}
        unknown = self._take_own(members, own)
        found = None
        if unknown or isinstance(result, BaseException) or not (members or is_empty(result)):
            found = self._unwrap(unknown) or self._adapt(result) or Translation([])
            for name in (found.claimed & members.keys()) - unknown.keys():
                unknown[name] = own.pop(_OWN_NAMES[name], None)
        unknown_beside = self._take_own(beside, own)
        if found and "references" in own:  # so that they can be compared with the format's
            own["references"] = self.to_json(own["references"])
        items = self._foreign_items(result, found, own, unknown) if found else []
        items += self._own_items(own)
        if unknown_beside:
            items.append(Unknown(unknown_beside))
        return items + _failure(members or beside, own, items)

    def _is_plain(self, result: Any, members: Members) -> bool:
        """Return whether a result has only our fields, as nearly all do. It saves time."""
        if isinstance(result, BaseException) or not members.keys() <= RESULT_FIELDS:
            return False
        steps, instructions = members.get("steps", []), members.get("instructions", "")
        return type(instructions) is str and self._fits("steps", steps)

    def _take_own(self, members: Members, own: Members) -> Members:
        """Move the members that are our fields to `own`, and return the others."""
        unknown = {}
        for name, value in members.items():
            field = _OWN_NAMES.get(name)
            if field and is_empty(value):
                own.setdefault(field, value)
            elif field and is_empty(own.get(field)) and self._fits(field, value):
                own[field] = value
            else:
                unknown[name] = value
        return unknown

    def _fits(self, field: str, value: Any) -> bool:
        """Applications and frameworks use these two names for other things as well."""
        if field == "instructions":
            return isinstance(value, str) or as_text(self.to_json(value)) is not None
        if field == "steps":
            steps = self._steps(value)
            return type(steps) is list and all(map(is_step, steps))
        return True

    def _steps(self, value: Any) -> Json:
        if type(value) is list and (not value or all(type(step) is dict for step in value)):
            return value
        return self.to_json(value)

    def _unwrap(self, unknown: Members) -> Translation | None:
        """Read `{"result": …}` with our own fields beside it, as if the result stood alone."""
        if unknown.keys() != {"result"}:
            return None
        found = self.read_inner(unknown["result"], is_wrapped=True)
        if not (found and has_outcome(found.items)):
            return None
        del unknown["result"]
        return found

    def _adapt(self, result: Any) -> Translation | None:
        for adapter in adapters():
            with suppress(Exception):  # an object's own code may raise anything
                if found := adapter.read(result, self):
                    return found
        return None

    def _foreign_items(
        self, result: Any, found: Translation, own: Members, unknown: Members
    ) -> list[Item]:
        """Return a format's items, and put what it leaves in `raw_output` or in `metadata`."""
        if not is_empty(own.get("answer")) or isinstance(result, BaseException):
            return [*found.items, Unknown(unknown)]
        is_data = isinstance(result, Mapping | list | tuple)
        if not found.items or (is_data and not has_outcome(found.items)):
            whole = Unknown(unknown) if unknown else RunSummary(raw_output=result)
            return [*found.items, whole, Unknown()]
        rest = found.rest
        if unknown:  # the other members are our own fields
            rest = {name: rest[name] for name in rest if name in unknown}
        if "usage" in own and any(getattr(item, "usage", None) for item in found.items):
            usage = own.pop("usage")  # the format's counts are better, but lack its details
            rest |= {} if found.is_state else {"usage": usage}
        if found.is_state or not is_empty(own.get("raw_output")):
            return [*found.items, Unknown(rest)]
        return [*found.items, RunSummary(raw_output=rest or None), Unknown()]

    def _own_items(self, own: Members) -> list[Item]:
        get = own.get
        instructions = get("instructions")
        if not isinstance(instructions, str | None):
            instructions = as_text(self.to_json(instructions))
        summary = RunSummary(
            instructions=self.text(instructions, "agent_result.instructions"),
            model_name=self.text(get("model_name"), "agent_result.model_name"),
            references=get("references"),
            tool_calls=get("tool_calls"),
            steps=None if is_empty(get("steps")) else self._steps(own["steps"]),
            structured_output=get("structured_output"),
            raw_output=get("raw_output"),
            usage=get("usage"),
            latency_ms=get("latency_ms"),
        )
        error = self.text(get("error"), "agent_result.error")
        if error in _NO_ERRORS and type(get("error")) is not str:
            error = ""
        ending = Ending(self.text(get("status"), "agent_result.status"), error)
        if get("answer") is None:
            return [summary, ending]
        return [*self._answer(own["answer"], summary, ending), summary, ending]

    def _answer(self, value: Any, summary: RunSummary, ending: Ending) -> list[Item]:
        """Read an answer that is text, a message or content blocks. Return any further items."""
        summary.answer = self.text(value, "agent_result.answer")
        if type(value) is str or not summary.answer.startswith(("[{", "{")):
            return []
        reply = read_reply(decoded(summary.answer))
        if reply is None:
            return []
        summary.answer, summary.reasoning = reply.text_or_media, reply.reasoning
        ending.finish_reason = reply.finish_reason
        more = (reply.media, reply.calls, reply.results, reply.chunks, reply.unknown, reply.extra)
        return [Unknown({"answer": value})] if any(more) else []

    def _with_streams_read(self, items: list[Item]) -> list[Item]:
        """Replace each answer that is a stream's raw text by what the stream says."""
        opened: list[Item] = []
        for item in items:
            if isinstance(item, RunSummary) and read_pieces(item.answer) is not None:
                opened += [*self._stream(item.answer), replace(item, answer=None)]
            elif isinstance(item, Message) and read_pieces(item.text) is not None:
                opened += [replace(item, text=""), *self._stream(item.text)]
            else:
                opened.append(item)
        return opened

    def _stream(self, text: str | None) -> list[Item]:
        found = self._adapt(text)
        if found and has_outcome(found.items):
            return found.items
        return [RunSummary(raw_output=text), Unknown(may_hold_answer=True)]

    def _is_reply(self, value: Json) -> bool:
        """Return whether JSON in a text is a provider's reply. Other JSON is simply an answer."""
        if isinstance(value, dict) and value.keys() <= _ERROR_REPLY and reported_error(value):
            return True
        found = self._adapt(value) if isinstance(value, dict) else None
        if not found or found.is_state:
            return False
        return any(
            getattr(item, "usage", None) or (isinstance(item, Message) and item.text)
            for item in found.items
        )


def _failure(members: Members, own: Members, items: list[Item]) -> list[Item]:
    """Return a failure that has no field of ours, such as `success: false` or `code: 500`."""
    is_stated = any(isinstance(item, Ending) and (item.status or item.error) for item in items)
    if is_stated or not is_empty(own.get("error")):
        return []
    simple = {name: value for name, value in members.items() if type(value) in (str, int, bool)}
    # Beside an answer, `outcome: denied` is the application's data.
    has_answer = own.get("answer") is not None or has_outcome(items)
    return [Ending(error=reported_error(simple | {"answer": has_answer}))]


def _is_ours(value: Any) -> bool:
    """Return whether a result within another has our fields. An `answer` alone is anyone's."""
    if not isinstance(value, Mapping):
        return isinstance(value, AgentResult)
    fields = {_OWN_NAMES.get(name) for name in value} - {None}
    return len(fields) > 1 and not fields.isdisjoint(("answer", "tool_calls", "structured_output"))


def _beside_result(event: Mapping[Any, Any]) -> Members:
    """Return an event's further members, less those that storing added to an exported log."""
    skipped = EVENT_FIELDS
    if "stored_at" in event:
        skipped = skipped.union(_ADDED_BY_STORAGE)
        if event.get("notes") in ([], "[]"):  # any others are kept, as metadata
            skipped |= {"notes"}
    return {name: value for name, value in event.items() if name not in skipped}


def _members(result: Any) -> Members:
    """Return a result's members by name. An object that has none of our names gives none."""
    if type(result) is dict:
        return result.copy()
    if type(result) is AgentResult:
        members = vars(result) | (result.model_extra or {})
        if "answer" not in result.model_fields_set:
            members.pop("answer", None)
        return members
    with suppress(Exception):  # the serializer will describe it
        if isinstance(result, str | bytes):
            return {"answer": result}
        if isinstance(result, BaseException):
            return {"error": result}
        if isinstance(result, Mapping):
            return mapping_items(result)
        members = declared_fields(result) or public_attributes(result)
        if not is_orm_row(result):
            members |= _properties(result, _OWN_NAMES.keys() - members.keys())
        if members.keys() & _OWN_NAMES:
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
