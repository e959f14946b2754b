"""Versions and a backlog for derived data."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "derived_progress",
        sa.Column("kind", sa.Text, primary_key=True),
        sa.Column("version", sa.Text, nullable=False),
        sa.Column("rebuild_id", sa.BigInteger, nullable=False),
        sa.Column("newest_id", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "derived_backlog",
        sa.Column("kind", sa.Text, primary_key=True),
        sa.Column("log_id", sa.BigInteger, primary_key=True),
        sa.Column("ticket", sa.BigInteger, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("leased_until", sa.DateTime(timezone=True)),
        sqlite_with_rowid=False,
    )
    op.execute("INSERT INTO derived_progress VALUES ('search', '1', 0, 0)")
