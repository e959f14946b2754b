"""Retention's check of the clock. A clock that is wrongly ahead would have it delete every log."""

from datetime import UTC, datetime, timedelta

import sqlalchemy as sa
from redis import Redis, ResponseError

from agentaudit.shared.store.database import write_transaction
from agentaudit.shared.store.tables import logs, retention_clock

MAX_JUMP = timedelta(days=7)  # a stack may be off for a long weekend
MAX_SKEW = timedelta(hours=1)
NOTE_EVERY = timedelta(hours=1)


class ClockCheck:
    def __init__(self, engine: sa.Engine, redis: Redis) -> None:
        self._engine = engine
        self._redis = redis
        self._started_at = datetime.now(UTC)

    def doubt(self) -> str:
        """Return why the clock cannot be trusted, or nothing if it can."""
        now = datetime.now(UTC)
        if now - self._redis_time(default=now) > MAX_SKEW:
            return "this machine's clock is ahead of Redis's. Set both right."
        with self._engine.connect() as connection:
            noted = connection.scalar(sa.select(sa.func.max(retention_clock.c.seen_at)))
            last = noted or self._last_stored_before_start(connection) or now
        has_jumped = now - last > MAX_JUMP
        believed = last if has_jumped else now
        if noted is None or abs(believed - noted) > NOTE_EVERY:
            with write_transaction(self._engine) as connection:
                note_time(connection, believed)
        if has_jumped:
            return (
                f"the clock has jumped from {last:%Y-%m-%d} to {now:%Y-%m-%d}. Set it right or,"
                " if it is right, run `agentaudit prune` once."
            )
        return ""

    def _redis_time(self, default: datetime) -> datetime:
        try:
            seconds, _ = self._redis.time()
        except ResponseError:  # not every Redis allows the command
            return default
        return datetime.fromtimestamp(seconds, UTC)

    def _last_stored_before_start(self, connection: sa.Connection) -> datetime | None:
        query = sa.select(logs.c.stored_at).where(logs.c.stored_at < self._started_at)
        newest: datetime | None = connection.scalar(query.order_by(logs.c.id.desc()).limit(1))
        return newest


def note_time(connection: sa.Connection, moment: datetime) -> None:
    """Keep the time that the next check compares with."""
    connection.execute(retention_clock.delete())
    connection.execute(retention_clock.insert().values(seen_at=moment))
