"""An OpenTelemetry span processor. It reads the SDK's spans, and imports nothing of the SDK."""

import inspect
import itertools
import sys
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from agentaudit.client.heartbeat import Reporter, harmless
from agentaudit.shared.formats.otlp import conventions
from agentaudit.shared.formats.otlp.decoding import (
    KNOWS_IF_REMOTE,
    REMOTE,
    STATUS_ERROR,
    Emitter,
    Export,
    SpanFields,
)
from agentaudit.shared.formats.otlp.spans import UNENDED, redact_spans
from agentaudit.shared.redaction import Redactor
from agentaudit.shared.system.host import shielded
from agentaudit.shared.values.serializer import clean

_CALL = ("tool_name", "tool_arguments")
_SETTERS = ("set_attribute", "set_attributes")
_MAX_LEVELS = 32
_LANGCHAIN = "openinference.instrumentation.langchain"


class _OpenTrace:
    """Only its open spans hold it, so its heartbeat stops when they have ended or are dropped."""

    def __init__(self) -> None:
        self.unsent: dict[int, _OpenSpan] = {}  # those that have changed, by id


class _OpenSpan:
    def __init__(self, span: Any, trace: _OpenTrace) -> None:
        self.span, self.trace = span, trace
        library = getattr(span.instrumentation_scope, "name", "")
        self.emitter = Emitter(clean(dict(span.resource.attributes)), library)
        self.withheld = _langchains_kind() if library == _LANGCHAIN else {}
        self.handled = id(sys.exception())  # a span may begin and end within an `except`
        self._kind = "unknown"
        self._call: object = None

    def has_news(self) -> bool:
        """Return whether it must be sent at once: it may be a tool's, or says more of the call."""
        if self._kind not in ("tool", "unknown"):
            return False
        attributes = self.withheld | dict(self.span.attributes)
        self._kind, before = conventions.kind_of(attributes), self._call
        if self._kind == "tool":
            paths = conventions.paths_in(attributes)
            self._call = [next(conventions.values(attributes, paths[f]), None) for f in _CALL]
        elif self._kind == "unknown" and self.span.kind.name == "INTERNAL":
            self._call = []  # no query or request, so it may turn out to be a tool's
        return self._call != before

    def ending(self, fields: SpanFields) -> SpanFields:
        """The SDK ends a cancelled span like one that went well. Its exception is still raised."""
        error = sys.exception()
        if isinstance(error, Exception | None) or id(error) == self.handled:
            return fields
        if self._kind == "tool":  # with no end, its outcome is unknown
            return fields._replace(end_ns=0)
        if fields.status_code or isinstance(error, GeneratorExit | SystemExit):
            return fields
        return fields._replace(status_code=STATUS_ERROR, status_message=type(error).__name__)


class AuditSpanProcessor:
    """Puts each span on a disk when it ends, and a tool's before it runs, with those around it."""

    def __init__(self, reporter: Reporter, redactor: Redactor) -> None:
        self._reporter = reporter
        self._redactor = redactor
        self._traces: WeakValueDictionary[int, _OpenTrace] = WeakValueDictionary()
        self._open: WeakValueDictionary[int, _OpenSpan] = WeakValueDictionary()
        self._versions = itertools.count()

    def on_start(self, span: Any, parent_context: object = None) -> None:
        with harmless("A span"):
            trace = self._traces.setdefault(span.context.trace_id, _OpenTrace())
            self._reporter.keep_alive(f"{span.context.trace_id:032x}", trace)
            opened = self._open[span.context.span_id] = _OpenSpan(span, trace)
            # The SDK has no hook for an attribute, and a tool's arguments may come as one.
            for name in _SETTERS:
                setattr(span, name, partial(self._change, opened, getattr(span, name)))
            self._change(opened, lambda: None)

    def on_end(self, span: Any) -> None:
        with harmless("A span"):
            opened = self._open.pop(span.context.span_id, None) or _OpenSpan(span, _OpenTrace())
            for name in _SETTERS:  # another client's processor may have removed them
                vars(opened.span).pop(name, None)
            self._send(opened, opened.ending(_fields(span, {})))

    def _on_ending(self, span: Any) -> None:
        """The SDK calls this on every processor."""

    def shutdown(self) -> None:
        """Nothing that has ended waits in memory."""

    def force_flush(self, timeout_millis: int = 0) -> bool:
        return True

    def _change(self, opened: _OpenSpan, setter: Any, /, *args: Any, **kwargs: Any) -> None:
        setter(*args, **kwargs)
        with harmless("A span"):
            opened.trace.unsent[opened.span.context.span_id] = opened
            if opened.has_news():
                self._send(opened, self._unended(opened))

    def _unended(self, opened: _OpenSpan) -> SpanFields:
        return _fields(opened.span, opened.withheld | {UNENDED: next(self._versions)})

    def _send(self, opened: _OpenSpan, fields: SpanFields) -> None:
        """Send a span, after the others of its trace that have changed."""
        unsent, export = opened.trace.unsent, Export()
        unsent.pop(opened.span.context.span_id, None)
        for other in filter(None, [unsent.pop(span_id, None) for span_id in list(unsent)]):
            export.add(self._unended(other), other.emitter, "span")
        export.add(fields, opened.emitter, "span")
        self._reporter.send(shielded(lambda: redact_spans(export.spans, self._redactor)))


def _langchains_kind() -> dict[str, str]:
    """LangChain's instrumentation says what a span is only at its end. Its caller knows now."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "_start_trace":
        frame = frame.f_back
    kind = getattr(frame.f_locals.get("run"), "run_type", "") if frame else ""
    return {"openinference.span.kind": kind} if kind else {}


def _fields(span: Any, unended: dict[str, Any]) -> SpanFields:
    parent = span.parent
    events = [{"name": one.name, "attributes": dict(one.attributes or {})} for one in span.events]
    return SpanFields(
        trace_id=f"{span.context.trace_id:032x}",
        span_id=f"{span.context.span_id:016x}",
        parent_span_id=f"{parent.span_id:016x}" if parent else "",
        name=clean(str(span.name)),
        flags=KNOWS_IF_REMOTE | (REMOTE if parent and parent.is_remote else 0),
        start_ns=int(span.start_time or 0),
        end_ns=0 if unended else int(span.end_time or 0),
        status_code=span.status.status_code.value,
        status_message=clean(span.status.description or ""),
        attributes=clean(unended | dict(span.attributes), _MAX_LEVELS),
        events=clean(events, _MAX_LEVELS),
    )
