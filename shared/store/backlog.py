"""The tables that say which logs still wait for their derived data."""

from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import sqlalchemy as sa

from agentaudit.shared.store.facts import log_facts
from agentaudit.shared.store.tables import UtcDateTime, logs, position_of, schema

progress = sa.Table(
    "derived_progress",
    schema,
    sa.Column("kind", sa.Text, primary_key=True),
    sa.Column("version", sa.Text, nullable=False),
    # Logs up to this id wait to be rebuilt. It falls to 0, so the newest are rebuilt first.
    sa.Column("rebuild_id", sa.BigInteger, nullable=False),
    # For a kind that follows the commit: logs after this id have not entered the backlog yet.
    sa.Column("newest_id", sa.BigInteger, nullable=False),
    # The words of the version that the rebuild does not change.
    sa.Column("unchanged", sa.Text, nullable=False, server_default=""),
)

backlog = sa.Table(
    "derived_backlog",
    schema,
    sa.Column("kind", sa.Text, primary_key=True),
    sa.Column("log_id", sa.BigInteger, primary_key=True),
    # It changes when the log is queued again, which voids a result that is being computed.
    sa.Column("ticket", sa.BigInteger, nullable=False),
    sa.Column("attempts", sa.Integer, nullable=False),
    sa.Column("leased_until", UtcDateTime),
    sa.Column("unchanged", sa.Text, nullable=False, server_default=""),
    sqlite_with_rowid=False,
)

FEW = 20_000  # logs that are quick to read by their ids

LIVE = timedelta(hours=1)  # a run that is older when it is stored was imported
_NEWEST = 1000  # logs, among which the live ones are looked for
_AHEAD_OF_IMPORT, _AHEAD_OF_BURST = 100, 10  # live logs for each batch of the others


class Waiting(NamedTuple):
    """Some of the logs that wait."""

    condition: sa.ColumnElement[bool]
    many: bool = False
    """Whether they are too many to read by id. The condition then leaves the index to others."""
    is_rebuild: bool = False


def waiting_logs(connection: sa.Connection, kind: str) -> list[Waiting]:
    """Return the logs that wait: new, queued and not yet rebuilt. None is in two of these."""
    last_id = sa.select(sa.func.coalesce(sa.func.max(logs.c.id), 0)).scalar_subquery()
    query = sa.select(progress.c.rebuild_id, progress.c.newest_id, last_id)
    state = connection.execute(query.where(progress.c.kind == kind)).first()
    if state is None:
        return []
    rebuild_id, newest_id, last = state
    queued = sa.select(backlog.c.log_id).where(backlog.c.kind == kind)
    waiting = [Waiting(logs.c.id.in_(queued))]
    for low, high, is_rebuild in ((newest_id + 1, last, False), (1, rebuild_id, True)):
        if low <= high:
            many = high - low >= FEW
            log_id = logs.c.id + 0 if many else logs.c.id
            condition = log_id.between(low, high) & (logs.c.id + 0).not_in(queued)
            waiting.append(Waiting(condition, many, is_rebuild))
    return waiting


def count_pending(connection: sa.Connection, kind: str) -> int:
    counts = (
        sa.select(sa.func.count(logs.c.id)).where(one.condition)
        for one in waiting_logs(connection, kind)
    )
    return sum(connection.scalar(query) or 0 for query in counts)


def oldest_new(connection: sa.Connection, kind: str) -> datetime | None:
    """Return when the first log was stored that no process has taken up yet."""
    reached = sa.select(progress.c.newest_id).where(progress.c.kind == kind).scalar_subquery()
    query = sa.select(logs.c.stored_at).where(logs.c.id > reached).order_by(logs.c.id)
    stored_at: datetime | None = connection.scalar(query.limit(1))
    return stored_at


def live_logs(connection: sa.Connection, kind: str, after: int) -> list[int]:
    """Return the newest runs that should not wait until the logs `after` an id are reached.

    They are analysed again in their turn, so only a few go ahead of other recent runs.
    """
    now = datetime.now(UTC)
    is_live = logs.c.position.between(position_of(now - LIVE, 0), position_of(now + LIVE, 0))
    recent = sa.select(logs.c.id, logs.c.position).where(is_live).order_by(logs.c.position.desc())
    newest = recent.limit(_NEWEST).subquery()
    has_facts = sa.exists().where(log_facts.c.position == newest.c.position)
    is_queued = sa.exists().where(backlog.c.kind == kind, backlog.c.log_id == newest.c.id)
    query = sa.select(newest.c.id).where(newest.c.id > after, ~has_facts, ~is_queued)
    times = sa.select(logs.c.created_at, logs.c.stored_at).where(logs.c.id == after)
    created_at, stored_at = connection.execute(times).one()
    limit = _AHEAD_OF_IMPORT if stored_at - created_at > LIVE else _AHEAD_OF_BURST
    return list(connection.scalars(query.order_by(newest.c.position.desc()).limit(limit)))
