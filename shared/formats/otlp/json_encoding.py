"""OTLP's JSON encoding: protobuf's mapping, but with ids in hex. Unknown fields are ignored."""

import base64
import re
from collections.abc import Iterator
from decimal import Decimal
from functools import cache
from typing import Any

from agentaudit.shared.errors import EventTooLargeError, InvalidEventError
from agentaudit.shared.formats.otlp.decoding import (
    MAX_SPANS,
    MAX_VALUES,
    STATUS_ERROR,
    Emitter,
    Export,
    RecordFields,
    Signal,
    SpanFields,
)
from agentaudit.shared.values.jsontext import Json
from agentaudit.shared.values.parsing import parse_json
from agentaudit.shared.values.serializer import clean
from agentaudit.shared.values.text import clean_text

MAX_LEVELS = 32  # about where protobuf's parser stops

# The lists of resources and of scopes. Tempo still exports under OTLP's older names.
_LISTS: dict[Signal, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "traces": (("resourceSpans", "batches"), ("scopeSpans", "instrumentationLibrarySpans")),
    "logs": (("resourceLogs",), ("scopeLogs",)),
}
_HEX = re.compile("[0-9a-fA-F]*")
_BASE64_ID = re.compile("[A-Za-z0-9+/]{22}==|[A-Za-z0-9+/]{11}=")
_WHOLE_NUMBER = re.compile(r"-?\d{1,30}(\.\d{0,30})?([eE]\+?\d\d?)?", re.ASCII)
_CAPITAL = re.compile("[A-Z]")
_TYPE_NAMES = {dict: "an object", list: "an array", str: "a string", bool: "true or false"}
# The specification asks for numbers, but stock protobuf libraries write these names.
_ENUMS = {"SPAN_KIND_SERVER": 2, "SPAN_KIND_CONSUMER": 5, "STATUS_CODE_ERROR": STATUS_ERROR}


class _JsonMessage:
    """A JSON object that knows its place in the request, so that an error can name it."""

    def __init__(self, fields: Json, place: str, takes_base64: bool) -> None:
        if not isinstance(fields, dict):
            raise InvalidEventError("must be an object", place or "the body")
        self.place = place
        self.fields = fields
        self.takes_base64 = takes_base64

    def raw(self, name: str) -> Json:
        value = self.fields.get(name)
        return self.fields.get(_snake_case(name)) if value is None else value

    def typed(self, name: str, kind: type) -> Any:
        value = self.raw(name)
        if value is not None and type(value) is not kind:
            raise self.error(name, f"must be {_TYPE_NAMES[kind]}")
        return value or kind()

    def text(self, name: str) -> str:
        return clean_text(self.typed(name, str))

    def hex(self, name: str) -> str:
        value: str = self.typed(name, str)
        if self.takes_base64 and _BASE64_ID.fullmatch(value):
            return base64.b64decode(value).hex()
        if not _HEX.fullmatch(value):
            raise self.error(name, "must be hex, not base64")
        return value.lower()

    def integer(self, name: str) -> int:
        digits = str(self.raw(name) or 0)
        if not _WHOLE_NUMBER.fullmatch(digits):
            raise self.error(name, "must be an integer")
        return int(Decimal(digits))

    def enum(self, name: str) -> int:
        value = self.raw(name)
        if isinstance(value, str) and not value.isdigit():
            return _ENUMS.get(value, 0)
        return self.integer(name)

    def child(self, name: str) -> "_JsonMessage":
        return _JsonMessage(self.typed(name, dict), self._inside(name), self.takes_base64)

    def children(self, *names: str) -> Iterator["_JsonMessage"]:
        for name in names:
            items = self.typed(name, list)
            if name != "values" and len(items) > MAX_SPANS:
                raise EventTooLargeError(f"has over {MAX_SPANS} items", self._inside(name))
            for index, item in enumerate(items):
                yield _JsonMessage(item, f"{self._inside(name)}[{index}]", self.takes_base64)

    def error(self, name: str, cause: str) -> InvalidEventError:
        return InvalidEventError(cause, self._inside(name))

    def _inside(self, name: str) -> str:
        return f"{self.place}.{name}" if self.place else name


@cache
def _snake_case(name: str) -> str:
    return _CAPITAL.sub(r"_\g<0>", name).lower()


def decode(body: bytes, signal: Signal = "traces") -> Export:
    """Return the spans or the log records of a request's body. Raises InvalidEventError."""
    return read_document(parse_json(body, MAX_VALUES), signal)


def read_document(document: Json, signal: Signal, takes_base64: bool = False) -> Export:
    """Return the spans or the log records of a parsed request. Raises InvalidEventError.

    The protocol forbids ids in base64, but files that protobuf's own writer made have them.
    """
    resource_names, scope_names = _LISTS[signal]
    request = _JsonMessage(document, "", takes_base64)
    if document and signal_of(document) != signal:
        raise InvalidEventError(f"no {resource_names[0]} was found: this is not OTLP for {signal}")
    export = Export()
    for resource in request.children(*resource_names):
        attributes = _attributes(resource.child("resource"))
        for scope in resource.children(*scope_names):
            library = scope.child("scope").text("name")
            emitter = Emitter(
                attributes, library or scope.child("instrumentationLibrary").text("name")
            )
            if signal == "traces":
                for span in scope.children("spans"):
                    export.add(_fields(span), emitter, span.place)
            else:
                for record in scope.children("logRecords"):
                    export.add_record(_record_fields(record), emitter, record.place)
    return export


def signal_of(document: Json) -> Signal | None:
    """Return what a parsed JSON document holds, or None if it is not OTLP."""
    if not isinstance(document, dict):
        return None
    for signal, (names, _) in _LISTS.items():
        if any(name in document or _snake_case(name) in document for name in names):
            return signal
    return None


def _record_fields(record: _JsonMessage) -> RecordFields:
    return RecordFields(
        trace_id=record.hex("traceId"),
        span_id=record.hex("spanId"),
        event_name=record.text("eventName"),
        time_ns=record.integer("timeUnixNano") or record.integer("observedTimeUnixNano"),
        body=_value(record.child("body"), 0),
        attributes=_attributes(record),
    )


def _fields(span: _JsonMessage) -> SpanFields:
    status = span.child("status")
    return SpanFields(
        trace_id=span.hex("traceId"),
        span_id=span.hex("spanId"),
        parent_span_id=span.hex("parentSpanId"),
        name=span.text("name"),
        kind=span.enum("kind"),
        flags=span.integer("flags"),
        start_ns=span.integer("startTimeUnixNano"),
        end_ns=span.integer("endTimeUnixNano"),
        status_code=status.enum("code"),
        status_message=status.text("message"),
        attributes=_attributes(span),
        events=[
            {"name": event.text("name"), "attributes": _attributes(event)}
            for event in span.children("events")
        ],
    )


def _attributes(holder: _JsonMessage, name: str = "attributes", level: int = 0) -> dict[str, Json]:
    return {pair.text("key"): _value(pair.child("value"), level) for pair in holder.children(name)}


def _value(value: _JsonMessage, level: int) -> Json:
    if level > MAX_LEVELS:
        raise EventTooLargeError(f"an attribute is nested deeper than {MAX_LEVELS} levels")
    if value.raw("stringValue") is not None:
        return value.text("stringValue")
    if value.raw("intValue") is not None:
        return value.integer("intValue")
    if value.raw("boolValue") is not None:
        return value.typed("boolValue", bool)
    if value.raw("arrayValue") is not None:
        return [_value(item, level + 1) for item in value.child("arrayValue").children("values")]
    if value.raw("kvlistValue") is not None:
        return _attributes(value.child("kvlistValue"), "values", level + 1)
    if (number := value.raw("doubleValue")) is not None:
        try:
            return clean(float(number))
        except (ValueError, TypeError, OverflowError):
            raise value.error("doubleValue", "must be a number") from None
    if value.raw("bytesValue") is not None:
        try:
            return clean(base64.urlsafe_b64decode(value.text("bytesValue") + "=="))
        except ValueError:
            raise value.error("bytesValue", "must be base64") from None
    return None
