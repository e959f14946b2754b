"""Each log's facts and labels, and the rollups that add them up. The worker fills them."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

BigId = sa.BigInteger().with_variant(sa.Integer(), "sqlite")

SUMS = (
    "runs failed flagged tokens cost_nano_usd priced unpriced timed latency_us"
    " up down correct wrong follow_up"
)


def upgrade() -> None:
    op.create_table(
        "log_facts",
        sa.Column("position", BigId, primary_key=True, autoincrement=False),
        *_integers(f"log_id {SUMS}"),
        sa.Column("scenario_id", sa.Text, nullable=False),
        sa.Column("model_name", sa.Text, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
    )
    op.create_index("ix_log_facts_log_id", "log_facts", ["log_id"], unique=True)
    op.create_table(
        "log_label",
        sa.Column("position", sa.BigInteger, primary_key=True),
        sa.Column("dimension", sa.Text, primary_key=True),
        sa.Column("value", sa.Text, primary_key=True),
        sa.Column("calls", sa.Integer, nullable=False),
        sa.Column("errors", sa.Integer, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index("ix_log_label_dimension", "log_label", ["dimension", "value", "position"])
    op.create_table(
        "rollup",
        sa.Column("dimension", sa.Text, primary_key=True),
        sa.Column("width", sa.Integer, primary_key=True),
        sa.Column("start", sa.BigInteger, primary_key=True),
        sa.Column("value", sa.Text, primary_key=True),
        sa.Column("scenario_id", sa.Text, primary_key=True),
        *_integers(f"{SUMS} calls errors"),
        sa.Column("histogram", sa.LargeBinary, nullable=False),
        sqlite_with_rowid=False,
    )
    # The logs so far wait to be rebuilt, so the newest come first and new ones need not wait.
    op.execute(
        "INSERT INTO derived_progress (kind, version, rebuild_id, newest_id)"
        " SELECT 'analysis', '', coalesce(max(id), 0), coalesce(max(id), 0) FROM agent_audit_log"
    )


def _integers(names: str) -> list[sa.Column[int]]:
    return [sa.Column(name, sa.BigInteger, nullable=False) for name in names.split()]
