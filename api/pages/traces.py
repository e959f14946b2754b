"""What a page says of a run that came in pieces, as a trace's spans or as live calls."""

from typing import NamedTuple

import sqlalchemy as sa

from agentaudit.shared.formats.sessions import STOPPED
from agentaudit.shared.runs.linked import first_event_id
from agentaudit.shared.store.lookup import linked_ids
from agentaudit.shared.store.tables import AgentAuditLog

MAX_LINKS = 10


class TraceNotices(NamedTuple):
    incomplete: bool
    unread: bool
    was_stopped: bool
    content_setting: str
    is_addition: bool
    earlier_ids: list[int]
    later_ids: list[int]


def trace_notices(log: AgentAuditLog, connection: sa.Connection) -> TraceNotices:
    """Read the notices from the log's metadata, which anyone may have sent."""
    otel = log.metadata.get("otel") if isinstance(log.metadata, dict) else None
    otel = otel if isinstance(otel, dict) else {}
    setting, linked = otel.get("content_missing"), linked_ids(connection, log.id)
    return TraceNotices(
        incomplete=otel.get("incomplete") is True,
        unread=otel.get("unread") is True,
        was_stopped=log.error_message == STOPPED.error,
        content_setting=setting[:500] if isinstance(setting, str) else "",
        is_addition=first_event_id(log.event_id) != log.event_id,
        earlier_ids=[other for other in linked if other < log.id][-MAX_LINKS:],
        later_ids=[other for other in linked if other > log.id][-MAX_LINKS:],
    )
