"""Tokens gain an expiry and a limit to one conversation. Existing tokens have neither."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("access_token", sa.Column("expires_at", sa.DateTime(timezone=True)))
    op.add_column("access_token", sa.Column("conversation_id", sa.Text))
