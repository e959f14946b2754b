"""OTLP JSON documents become events at once, with no server and no waiting."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from agentaudit.shared.errors import InvalidEventError
from agentaudit.shared.formats.otlp.assembly import assemble_trace
from agentaudit.shared.formats.otlp.json_encoding import read_document, signal_of
from agentaudit.shared.formats.otlp.spans import Span, latest_forms
from agentaudit.shared.values.jsontext import Json


def read_spans(document: Json) -> list[Span]:
    """Return the spans of one document. Raises InvalidEventError."""
    signal = signal_of(document) or "traces"
    export = read_document(document, signal, takes_base64=True)
    if export.rejected and signal == "traces":  # most log records are rightly left out
        raise InvalidEventError(export.cause)
    return export.spans


def events_of(all_spans: Iterable[Span]) -> list[dict[str, Any]]:
    """Return the spans' agent runs, not yet redacted. Raises InvalidEventError if none."""
    traces: defaultdict[str, dict[str, Span]] = defaultdict(dict)
    for span in latest_forms(all_spans):
        traces[span["trace_id"]].setdefault(span["span_id"], span)
    events = []
    for trace_id, spans in traces.items():
        trace = assemble_trace(list(spans.values()), trace_id)
        if trace.kinds:
            trace.events[0]["event_id"] = trace_id
            for span_id, scores in trace.scores.items():
                trace.events[trace.turn_of.get(span_id, 0)].setdefault("notes", []).extend(scores)
            events += trace.events
    if not events:
        raise InvalidEventError("no span of a model, tool or retriever was found in this OTLP")
    return events
