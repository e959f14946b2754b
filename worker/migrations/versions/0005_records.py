"""Sealed records (notes, holds and accesses), notes that wait, and retention's clock."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

BigId = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
Time = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.create_table(
        "ledger_record",
        sa.Column("id", BigId, primary_key=True, autoincrement=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("log_id", sa.BigInteger),
        sa.Column("value", sa.Text, nullable=False),
        sa.Column("created_at", Time, nullable=False),
        sa.Column("key", sa.Text),
        sa.Column("salt", sa.Text, nullable=False),
        sa.Column("content", sa.Text, nullable=False),
    )
    op.create_index("ix_ledger_record_key", "ledger_record", ["key"], unique=True)
    op.create_index("ix_ledger_record_kind", "ledger_record", ["kind", "created_at"])
    op.create_index("ix_ledger_record_log_id", "ledger_record", ["log_id", "kind", "created_at"])
    op.create_table(
        "waiting_note",
        sa.Column("note_id", sa.Text, primary_key=True),
        sa.Column("event_key", sa.Text, nullable=False),
        sa.Column("received_at", Time, nullable=False),
        sa.Column("payload", sa.Text, nullable=False),
    )
    op.create_index("ix_waiting_note_event_key", "waiting_note", ["event_key"])
    op.create_table("retention_clock", sa.Column("seen_at", Time, primary_key=True))
