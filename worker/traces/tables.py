"""Where spans wait, redacted, until their trace has settled."""

import sqlalchemy as sa

from agentaudit.shared.store.tables import BigId, UtcDateTime, schema

traces = sa.Table(
    "staged_trace",
    schema,
    # The trace id and, from a token with a scope, a digest of that scope. It is the event id too.
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("phase", sa.Text, nullable=False),
    sa.Column("touched_at", UtcDateTime, nullable=False),
    sa.Column("state", sa.Text, nullable=False),  # JSON
    sa.Index("ix_staged_trace_phase", "phase", "touched_at"),
)

spans = sa.Table(
    "staged_spans",
    schema,
    sa.Column("id", BigId, primary_key=True),
    sa.Column("key", sa.Text, nullable=False, index=True),
    sa.Column("spans", sa.Text, nullable=False),  # JSON: what one job brought of this trace
)
