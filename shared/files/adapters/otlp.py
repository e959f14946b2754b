"""OTLP JSON, from a Collector's file exporter or from Tempo. A trace may span records."""

from agentaudit.shared.errors import InvalidEventError
from agentaudit.shared.files.adapters import Adapter, Fit, RawRuns
from agentaudit.shared.files.records import FileOptions, Record, Refusal
from agentaudit.shared.formats.otlp.documents import events_of, read_spans
from agentaudit.shared.formats.otlp.json_encoding import signal_of
from agentaudit.shared.formats.otlp.spans import Span


class Otlp(Adapter):
    name = "OTLP"
    is_trace = True

    def __init__(self, options: FileOptions) -> None:
        super().__init__(options)
        self._spans: list[Span] = []
        self._first_line = 0

    def fit(self, record: Record) -> Fit:
        return Fit.EXACT if signal_of(record.value) else Fit.NONE

    def add(self, record: Record) -> list[RawRuns]:
        self._spans += read_spans(record.value)
        self._first_line = self._first_line or record.line
        return []

    def finish(self) -> list[RawRuns | Refusal]:
        try:
            return [RawRuns(self._first_line, [run]) for run in events_of(self._spans)]
        except InvalidEventError as error:
            return [Refusal(self._first_line, str(error))] if self._first_line else []
