"""Alerts' states, and their messages that wait for a receiver."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

Time = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.create_table(
        "alert_state",
        sa.Column("alert", sa.Text, primary_key=True),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("changed_at", Time, nullable=False),
    )
    op.create_table(
        "alert_message",
        sa.Column("receiver", sa.Text, primary_key=True),
        sa.Column("created_at", Time, primary_key=True),
        sa.Column("alert", sa.Text, primary_key=True),
        sa.Column("due_at", Time, nullable=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("level", "title", "body")),
    )
