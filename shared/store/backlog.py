"""The tables that say which logs still wait for their derived data."""

import sqlalchemy as sa

from agentaudit.shared.store.tables import UtcDateTime, schema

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
