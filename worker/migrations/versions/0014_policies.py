"""An index of the policies in the ledger."""

import sqlalchemy as sa
from alembic import op

revision = "0014"
down_revision = "0013"


def upgrade() -> None:
    is_policy = sa.text("""substr(entry, 1, 16) = '{"kind":"policy"'""")
    op.create_index(
        "ix_ledger_leaf_policy",
        "ledger_leaf",
        ["leaf_index"],
        sqlite_where=is_policy,
        postgresql_where=is_policy,
    )
