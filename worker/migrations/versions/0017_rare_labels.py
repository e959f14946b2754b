"""Labels that are too rare for rollups. Those that are stored already keep theirs."""

import sqlalchemy as sa
from alembic import op

revision = "0017"
down_revision = "0016"


def upgrade() -> None:
    op.add_column(
        "log_label", sa.Column("is_rare", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.create_table(
        "log_rare_dimension",
        sa.Column("dimension", sa.Text, primary_key=True),
        sa.Column("position", sa.BigInteger, primary_key=True),
        sqlite_with_rowid=False,
    )
