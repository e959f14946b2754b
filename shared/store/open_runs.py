"""Where the pieces of open runs wait, redacted: a trace's spans, or a block's live calls."""

from enum import StrEnum

import sqlalchemy as sa

from agentaudit.shared.access.scope import EVERYTHING, Scope
from agentaudit.shared.store.tables import BigId, UtcDateTime, schema
from agentaudit.shared.values import jsontext


class Phase(StrEnum):
    OPEN = "open"  # waits for its end, until the timeout
    ALIVE = "alive"  # the same, and its sender has a heartbeat, which comes through Redis
    RELAYED = "relayed"  # the same, through the web app
    READY = "ready"  # waits only to be quiet
    CONTENT = "content"  # waits a little longer, for log records with its messages
    SKIPPED = "skipped"  # no agent's run so far; its spans stay until the timeout
    QUEUED = "queued"  # a job is to store it
    FAILED = "failed"  # that job is a dead letter, and the spans stay for its replay
    DONE = "done"  # remembered, without content, to tell a repeated span from a late one


UNENDED_PHASES = (Phase.OPEN, Phase.ALIVE, Phase.RELAYED)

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


def count_open_runs(connection: sa.Connection, scope: Scope = EVERYTHING) -> int:
    """Within a scope, count only those whose pieces name a scenario or a conversation of it."""
    is_open = traces.c.phase.in_([phase.value for phase in UNENDED_PHASES])
    if scope.is_everything:
        return connection.execute(sa.select(sa.func.count()).where(is_open)).scalar_one()
    runs = map(jsontext.load, connection.scalars(sa.select(traces.c.state).where(is_open)))
    return sum(scope.allows(run.get("scenario_key"), run["conversation_key"]) for run in runs)
