"""OpenTelemetry spans wait here until their trace has settled, and leave as one event.

`stage` takes spans that `shared.spans.redact_spans` has checked and redacted. `settle` gives the
events, and the traces that must become dead letters. Both run under the write lock, in the
transaction of whatever goes with them, so a worker that dies leaves all of it or none, and spans
that come again change nothing.
"""

from agentaudit.worker.traces.settling import Refusal, Settled, forget, is_due, settle
from agentaudit.worker.traces.staging import stage

__all__ = ["Refusal", "Settled", "forget", "is_due", "settle", "stage"]
