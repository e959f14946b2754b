"""Our own events and exported logs."""

import uuid

from agentaudit.shared.files.adapters import Adapter, Fit, RawRuns
from agentaudit.shared.files.names import is_event
from agentaudit.shared.files.records import Record
from agentaudit.shared.runs.event import EVENT_FIELDS, RESULT_FIELDS

_OUR_NAMES = EVENT_FIELDS | RESULT_FIELDS


class Events(Adapter):
    name = "events"
    is_run_per_record = True

    def fit(self, record: Record) -> Fit:
        if is_event(record.value):
            return Fit.OURS
        return Fit.NAMES if record.value.keys() <= _OUR_NAMES else Fit.NONE

    def add(self, record: Record) -> list[RawRuns]:
        fields = record.fields
        has_no_id = fields.get("event_id") in (None, "")
        if self.options.is_stream and has_no_id and not fields.get("created_at"):
            fields = fields | {"event_id": str(uuid.uuid4())}  # it is new, as it is over HTTP
        return [RawRuns(record.line, [fields], record.sources)]
