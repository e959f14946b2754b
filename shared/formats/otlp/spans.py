"""An OpenTelemetry span as it travels on the queue, and how it is redacted."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, TypedDict, cast

from agentaudit.shared.errors import InvalidEventError
from agentaudit.shared.formats.otlp.conventions import kind_of
from agentaudit.shared.redaction import Redactor
from agentaudit.shared.values.jsontext import Json


class Span(TypedDict):
    trace_id: str
    span_id: str
    parent_id: str  # empty for the root
    entry: bool  # its parent is in another process, which may never report to us
    start_ns: int
    end_ns: int
    failed: bool

    scenario_id: str
    conversation_id: str
    user_id: str

    name: str
    library: str
    service: str
    service_version: str
    status_message: str
    attributes: dict[str, Json]
    events: list[dict[str, Json]]  # each has "name" and "attributes"


ID_FIELDS = ("scenario_id", "conversation_id", "user_id")
MAX_SPAN_LEVELS = 110  # in a list of spans; the decoders allow fewer

LOG_RECORD = "agentaudit.log_record"
"""The attribute that marks a log record in a span's form. Its value orders those of one time."""

UNENDED = "agentaudit.unended"
"""The attribute that marks a span which has only begun. Its value orders the forms of one."""

TRACE_KEY = re.compile("[0-9a-f]{32}(-[0-9a-f]{16})?")
"""A trace's id and, from a token with a scope, a digest of that scope."""

_PART_ID = re.compile(f"({TRACE_KEY.pattern})(-(turn|late)-[0-9a-f]{{16}})*")
_FORMS = {
    "trace_id": re.compile("[0-9a-f]{32}"),
    "span_id": re.compile("[0-9a-f]{16}"),
    "parent_id": re.compile("([0-9a-f]{16})?"),
}
_TEXTS = ("name", "library", "service", "service_version", "status_message")
_CONTENT = ("attributes", "events")
_AT_WORK = ("tool", "agent", "chain")
_SPANS_IN_A_SCAN = 100
_TYPES = {name: getattr(kind, "__origin__", kind) for name, kind in Span.__annotations__.items()}


def redact_spans(spans: Sequence[Json], redactor: Redactor) -> list[Span]:
    """Return the spans without their secrets. Ids stay ids, so two people never become one.

    Raises InvalidEventError for what is not a span, since anyone may enqueue.
    """
    checked = check_spans(spans)
    text = cache(redactor.text)  # names repeat from span to span
    for start in range(0, len(checked), _SPANS_IN_A_SCAN):
        some = cast(list[dict[str, Any]], checked[start : start + _SPANS_IN_A_SCAN])
        _redact_fields(some, ID_FIELDS, redactor.identifiers)
        _redact_fields(some, _TEXTS, lambda texts: map(text, texts))
        _redact_fields(some, _CONTENT, lambda values: _redact_each(values, redactor))
    return checked


def check_spans(spans: Sequence[Json]) -> list[Span]:
    """Return copies of the spans, without any field that a span does not have."""
    return [cast(Span, _checked(span, index)) for index, span in enumerate(spans)]


def latest_forms(spans: Iterable[Span]) -> list[Span]:
    """Return the spans that have ended, and each of the others as it last stood."""
    ended: list[Span] = []
    unended: list[Span] = []
    for span in spans:
        (unended if type(span["attributes"].get(UNENDED)) is int else ended).append(span)
    unended.sort(key=lambda span: span["attributes"][UNENDED])
    latest = {(span["trace_id"], span["span_id"]): span for span in unended}
    for span in ended if latest else ():
        latest.pop((span["trace_id"], span["span_id"]), None)
    return ended + list(latest.values())


def is_at_work(span: Span) -> bool:
    """Return whether its run goes on. A model's span may stay open, if a stream is dropped."""
    attributes = span["attributes"]
    is_outermost = span["entry"] or not span["parent_id"]
    return UNENDED in attributes and (is_outermost or kind_of(attributes) in _AT_WORK)


def turn_id(trace_key: str, span_id: str) -> str:
    """Return the event id of a trace's later turn. The first turn has the trace's key."""
    return f"{trace_key}-turn-{span_id}"


def trace_key_of(event_id: object) -> str | None:
    """Return the key of the trace that an event id names a part of, if it has that form."""
    found = _PART_ID.fullmatch(event_id) if isinstance(event_id, str) else None
    return found[1] if found else None


def out_of_scope(scenario_id: str) -> str:
    """Return the message for a trace outside the scope. The id must be redacted already."""
    return (
        f"The trace's scenario {scenario_id[:100]!r} is outside this token's scenarios."
        " Set the attribute agentaudit.scenario_id to one of them, or use another token."
    )


def _redact_fields(
    spans: list[dict[str, Any]], names: Sequence[str], redact: Callable[[list[Any]], Iterable[Json]]
) -> None:
    places = [(span, name) for span in spans for name in names if span[name]]
    if places:
        redacted = redact([span[name] for span, name in places])
        for (span, name), value in zip(places, redacted, strict=True):
            span[name] = value


def _redact_each(values: list[Json], redactor: Redactor) -> list[Json]:
    """Redact the values in one scan. Each is in a list of its own, so that it has no neighbours."""
    return [value for [value] in redactor.redact([[value] for value in values])]


def _checked(span: Json, index: int) -> dict[str, Any]:
    if not isinstance(span, dict):
        raise InvalidEventError("must be an object", f"spans[{index}]")
    fields: dict[str, Any] = {"service_version": ""} | span  # which release 1.0 did not send
    wrong = [name for name, kind in _TYPES.items() if type(fields.get(name)) is not kind]
    wrong = wrong or [name for name, form in _FORMS.items() if not form.fullmatch(fields[name])]
    if wrong:
        raise InvalidEventError("missing or malformed", f"spans[{index}].{wrong[0]}")
    if len(fields) > len(_TYPES):
        return {name: fields[name] for name in _TYPES}
    return fields
