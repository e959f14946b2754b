"""Each alert's last state, and the messages that wait for a receiver.

Both change in one transaction, so a change of state is told once, whichever worker sees it. A
message is deleted after it was sent. If a worker dies between the two, it is sent again.
"""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.store.database import write_transaction
from agentaudit.shared.store.tables import alert_messages as messages
from agentaudit.shared.store.tables import alert_states as states
from agentaudit.worker.alerts.checks import QUIET, Reading

SENDING_TIME = timedelta(minutes=2)
KEPT_FOR = timedelta(days=7)


def record(engine: sa.Engine, reading: Reading, at: datetime, receivers: Sequence[str]) -> None:
    """If the state is new, keep it and queue its message for each receiver."""
    with engine.connect() as connection:
        if not _is_change(connection, reading, at):
            return
    with write_transaction(engine) as connection:
        if not _is_change(connection, reading, at):
            return
        connection.execute(states.delete().where(states.c.alert == reading.alert))
        connection.execute(
            states.insert().values(alert=reading.alert, state=reading.state, changed_at=at)
        )
        connection.execute(messages.delete().where(messages.c.created_at < at - KEPT_FOR))
        message = {name: getattr(reading, name) for name in ("alert", "level", "title", "body")}
        rows = [message | {"receiver": r, "created_at": at, "due_at": at} for r in receivers]
        connection.execute(messages.insert(), rows)


def claim(engine: sa.Engine, receiver: str) -> sa.Row[Any] | None:
    """Take the receiver's oldest message, unless it is being sent."""
    with engine.connect() as connection:
        if _next_due(connection, receiver) is None:
            return None
    with write_transaction(engine) as connection:
        message = _next_due(connection, receiver)
        if message is not None:
            _postpone(connection, message, SENDING_TIME)
    return message


def finish(engine: sa.Engine, message: sa.Row[Any], is_sent: bool) -> None:
    """Delete a message that was sent, or else give it back for the next round."""
    with write_transaction(engine) as connection:
        if is_sent:
            connection.execute(messages.delete().where(*_key_of(message)))
        else:
            _postpone(connection, message, timedelta(0))


def _is_change(connection: sa.Connection, reading: Reading, at: datetime) -> bool:
    last = connection.execute(sa.select(states).where(states.c.alert == reading.alert)).first()
    if last is None:
        return reading.state != QUIET
    # Another worker may have counted later than this one. A time far ahead is a wrong clock's.
    is_stale = at <= last.changed_at < datetime.now(UTC) + SENDING_TIME
    return bool(reading.state != last.state and not is_stale)


def _next_due(connection: sa.Connection, receiver: str) -> sa.Row[Any] | None:
    query = sa.select(messages).where(messages.c.receiver == receiver)
    oldest = connection.execute(query.order_by(*messages.primary_key).limit(1)).first()
    if oldest is None or oldest.due_at > datetime.now(UTC):
        return None
    return oldest


def _postpone(connection: sa.Connection, message: sa.Row[Any], wait: timedelta) -> None:
    due_at = datetime.now(UTC) + wait
    connection.execute(messages.update().where(*_key_of(message)).values(due_at=due_at))


def _key_of(message: sa.Row[Any]) -> list[sa.ColumnElement[bool]]:
    return [column == getattr(message, column.name) for column in messages.primary_key]
