"""The tables that say which logs still wait for their derived data."""

import sqlalchemy as sa

from agentaudit.shared.store.tables import UtcDateTime, logs, schema

progress = sa.Table(
    "derived_progress",
    schema,
    sa.Column("kind", sa.Text, primary_key=True),
    sa.Column("version", sa.Text, nullable=False),
    # Logs up to this id wait to be rebuilt. It falls to 0, so the newest are rebuilt first.
    sa.Column("rebuild_id", sa.BigInteger, nullable=False),
    # For a kind that follows the commit: logs after this id have not entered the backlog yet.
    sa.Column("newest_id", sa.BigInteger, nullable=False),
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
    sqlite_with_rowid=False,
)


def waiting_logs(connection: sa.Connection, kind: str) -> list[sa.ColumnElement[bool]]:
    """Return tests of `logs` for those that wait, newest first. No log meets two of them."""
    query = sa.select(progress.c.rebuild_id, progress.c.newest_id).where(progress.c.kind == kind)
    rebuild_id, newest_id = connection.execute(query).first() or (0, 0)
    queued = sa.select(backlog.c.log_id).where(
        backlog.c.kind == kind, backlog.c.log_id.between(rebuild_id + 1, newest_id)
    )
    tests = [logs.c.id > newest_id, logs.c.id.in_(queued)]
    if rebuild_id:
        tests.append(logs.c.id <= rebuild_id)
    return tests
