"""Logs gain instructions and steps. Both stay null in the logs of leaf format 1."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    for name in ("instructions", "steps"):
        op.add_column("agent_audit_log", sa.Column(name, sa.Text))
