"""OTLP's binary encoding. Importing this needs the `otlp` extra."""

from collections.abc import Iterable

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span as ProtobufSpan

from agentaudit.shared.errors import InvalidEventError
from agentaudit.shared.event import clean
from agentaudit.shared.event.text import clean_text
from agentaudit.shared.formats.otlp.decoding import Export, Fields, Origin
from agentaudit.shared.jsontext import Json


def decode(body: bytes) -> Export:
    """Raises InvalidEventError. The parser's own limit on nesting bounds the recursion here."""
    try:
        request = ExportTraceServiceRequest.FromString(body)
    except (DecodeError, UnicodeError):
        raise InvalidEventError(
            "the body is not an ExportTraceServiceRequest in protobuf:"
            " it is cut short, damaged, nested too deeply or in another encoding"
        ) from None
    export = Export()
    for r, resource_spans in enumerate(request.resource_spans):
        resource = _attributes(resource_spans.resource.attributes)
        for s, scope_spans in enumerate(resource_spans.scope_spans):
            origin = Origin(resource, clean_text(scope_spans.scope.name))
            for n, span in enumerate(scope_spans.spans):
                place = f"resource_spans[{r}].scope_spans[{s}].spans[{n}]"
                export.add(_fields(span), origin, place)
    return export


def _fields(span: ProtobufSpan) -> Fields:
    return Fields(
        trace_id=span.trace_id.hex(),
        span_id=span.span_id.hex(),
        parent_span_id=span.parent_span_id.hex(),
        name=clean_text(span.name),
        kind=span.kind,
        flags=span.flags,
        start_ns=span.start_time_unix_nano,
        end_ns=span.end_time_unix_nano,
        status_code=span.status.code,
        status_message=clean_text(span.status.message),
        attributes=_attributes(span.attributes),
        events=[
            {"name": clean_text(event.name), "attributes": _attributes(event.attributes)}
            for event in span.events
        ],
    )


def _attributes(pairs: Iterable[KeyValue]) -> dict[str, Json]:
    return {clean_text(pair.key): _value(pair.value) for pair in pairs}


def _value(value: AnyValue) -> Json:
    if text := value.string_value:
        return clean_text(text)
    match value.WhichOneof("value"):
        case None:
            return None
        case "int_value":
            return value.int_value
        case "array_value":
            return [_value(item) for item in value.array_value.values]
        case "kvlist_value":
            return _attributes(value.kvlist_value.values)
        case kind:
            return clean(getattr(value, kind))
