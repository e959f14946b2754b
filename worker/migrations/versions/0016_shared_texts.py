"""Instructions that several logs have, stored once.

Older logs keep their own copy. Moving it would rewrite every row while storing waits.
"""

import sqlalchemy as sa
from alembic import op

revision = "0016"
down_revision = "0015"


def upgrade() -> None:
    op.create_table(
        "shared_text",
        sa.Column("hash", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("text", sa.Text, nullable=False),
    )
    if op.get_bind().dialect.name == "postgresql":  # or its statistics could quote erased text
        op.execute("ALTER TABLE shared_text ALTER COLUMN text SET STATISTICS 0")
    op.add_column("agent_audit_log", sa.Column("instructions_hash", sa.BigInteger))
    op.execute(
        "CREATE INDEX ix_agent_audit_log_instructions ON agent_audit_log (instructions_hash)"
        " WHERE instructions_hash IS NOT NULL"
    )
