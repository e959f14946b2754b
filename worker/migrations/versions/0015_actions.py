"""What each call did, the sums of actions, and an index of the logs that are in a conversation."""

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    op.create_table(
        "log_action",
        sa.Column("position", sa.BigInteger, primary_key=True),
        sa.Column("call", sa.Integer, primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("tool", "effect", "outcome")),
        sa.Column("is_guess", sa.Boolean, nullable=False),
        sa.Column("ids", sa.Text, nullable=False),
        sa.Column("amount", sa.Text),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "log_action_key",
        sa.Column("key", sa.BigInteger, primary_key=True),
        sa.Column("position", sa.BigInteger, primary_key=True),
        sqlite_with_rowid=False,
    )
    for name in ("actions", "failed_actions", "amounts", "amount_units", "amount_units_high"):
        op.add_column("rollup", sa.Column(name, sa.BigInteger, nullable=False, server_default="0"))
    op.execute(
        "CREATE INDEX ix_agent_audit_log_turns ON agent_audit_log (position)"
        " WHERE conversation_id != ''"
    )
