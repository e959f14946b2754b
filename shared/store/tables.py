"""The tables that the worker writes and the web app reads."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

import sqlalchemy as sa
from sqlalchemy.orm import column_property, registry

from agentaudit.shared.runs.run import NO_TIME, Run
from agentaudit.shared.values import jsontext
from agentaudit.shared.values.jsontext import Json

schema = sa.MetaData(naming_convention={"ix": "ix_%(table_name)s_%(column_0_name)s"})

# On SQLite only a primary key spelled INTEGER is the row id.
BigId = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


class UtcDateTime(sa.TypeDecorator[datetime]):
    """One instant, whatever the zone of the database or the process."""

    impl = sa.DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))

    def result_processor(self, dialect: sa.Dialect, coltype: Any) -> Callable[[Any], Any]:
        """SQLite lets an edit leave anything here. That reads as year 1, so pages still open."""
        read: Any = super().result_processor(dialect, coltype)

        def read_any(value: Any) -> Any:
            try:
                return read(value)
            except (ValueError, TypeError, OverflowError):
                return NO_TIME

        return read_any


class JsonText(sa.TypeDecorator[Json]):
    """JSON kept as text, so both databases hold the very bytes that the ledger hashed.

    It is written as text and read as a value. Text that is not JSON, which only an edit behind
    our back leaves, is read as that text, so that the page can still open and say so.
    """

    impl = sa.Text
    cache_ok = True

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> Json:
        return jsontext.load_or_text(value)


def _partial_index(name: str, column: str, only: sa.TextClause) -> sa.Index:
    return sa.Index(name, column, sqlite_where=only, postgresql_where=only)


IS_TURN = sa.text("conversation_id != ''")

# Short columns come first: SQLite reads a row from its start.
logs = sa.Table(
    "agent_audit_log",
    schema,
    sa.Column("id", BigId, primary_key=True),
    sa.Column("position", sa.BigInteger, nullable=False, server_default="0", index=True),
    sa.Column("created_at", UtcDateTime, nullable=False),
    sa.Column("stored_at", UtcDateTime, nullable=False),
    sa.Column("latency_ms", sa.Double),
    sa.Column("event_id", sa.Text, nullable=False, unique=True, index=True),
    sa.Column("scenario_id", sa.Text, nullable=False),
    sa.Column("conversation_id", sa.Text, nullable=False),
    sa.Column("user_id", sa.Text, nullable=False),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("model_name", sa.Text, nullable=False),
    sa.Column("scenario_name", sa.Text, nullable=False),
    sa.Column("salt", sa.Text, nullable=False, server_default=""),
    sa.Column("user_input", sa.Text, nullable=False),
    sa.Column("final_answer", sa.Text, nullable=False),
    sa.Column("error_message", sa.Text, nullable=False),
    sa.Column("usage", JsonText, nullable=False),
    sa.Column("redactions", JsonText, nullable=False),
    sa.Column("metadata", JsonText, nullable=False),
    sa.Column("structured_output", JsonText, nullable=False),
    sa.Column("tool_calls", JsonText, nullable=False),
    sa.Column("retrieved_chunks", JsonText, nullable=False),
    sa.Column("raw_output", JsonText, nullable=False),
    # Null in the logs of leaf format 1.
    sa.Column("instructions", sa.Text),  # and where they are shared: read `INSTRUCTIONS`
    sa.Column("steps", JsonText),
    sa.Column("instructions_hash", sa.BigInteger),
    *(
        sa.Index(f"ix_agent_audit_log_{name}", name, "position")
        for name in ("scenario_id", "conversation_id", "user_id", "status", "model_name")
    ),
    _partial_index("ix_agent_audit_log_turns", "position", IS_TURN),
    _partial_index(
        "ix_agent_audit_log_instructions",
        "instructions_hash",
        sa.text("instructions_hash IS NOT NULL"),
    ),
)

# The instructions that several logs have. See worker/texts.py.
shared_texts = sa.Table(
    "shared_text",
    schema,
    sa.Column("hash", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("text", sa.Text, nullable=False),
)

INSTRUCTIONS = sa.func.coalesce(
    logs.c.instructions,
    sa.select(shared_texts.c.text)
    .where(shared_texts.c.hash == logs.c.instructions_hash)
    .correlate_except(shared_texts)
    .scalar_subquery(),
)
"""A log's instructions, wherever they are stored."""

ID_BITS = 30


def position_of(created_at: datetime, log_id: int) -> int:
    """One integer that orders logs by the second of the run, then by arrival.

    The list, every filter and the search index share it, so each gives "newest first" straight
    from an index, and a range of dates is a range of positions.
    """
    second = min(max(int(created_at.timestamp()), 0), (1 << 63 - ID_BITS) - 1)
    return second << ID_BITS | log_id % (1 << ID_BITS)


IntegrityState = Literal["intact", "changed", "unverifiable", "unchecked"]


@dataclass
class AgentAuditLog(Run):
    """One stored run. It is mapped to `agent_audit_log`, for reading with a SQLAlchemy session."""

    integrity: IntegrityState = "unchecked"
    """Whether it is what the ledger sealed. This is no column: a reader works it out."""
    notes: list[dict[str, Any]] = field(default_factory=list)
    """Its feedback, reviews and scores, where a reader adds them. They are sealed apart."""
    findings: list[str] | None = None
    """Their names, where a reader adds them. None while the log waits for analysis."""
    cost_usd: float | None = None
    """None unless each model call has a known price."""
    history_gap = ""  # no field: only an export sets it, if that lacks an earlier turn

    def __post_init__(self) -> None:
        vars(self).setdefault("notes", [])  # a session does not call `__init__`
        super().__post_init__()


registry(metadata=schema).map_imperatively(
    AgentAuditLog,
    logs,
    properties={"instructions": column_property(INSTRUCTIONS)},
    exclude_properties=[logs.c.instructions, "instructions_hash", "position", "salt"],
)
sa.event.listen(AgentAuditLog, "load", lambda log, _: log.__post_init__())
sa.event.listen(AgentAuditLog, "refresh", lambda log, *_: log.__post_init__())

IS_HOLD_ENTRY = sa.text("""substr(entry, 1, 14) = '{"kind":"hold"'""")
IS_POLICY_ENTRY = sa.text("""substr(entry, 1, 16) = '{"kind":"policy"'""")

leaves = sa.Table(
    "ledger_leaf",
    schema,
    sa.Column("leaf_index", BigId, primary_key=True, autoincrement=False),
    # A leaf stands for a log or, with `entry` set, for an entry.
    sa.Column("log_id", sa.BigInteger, unique=True, index=True),
    sa.Column("entry", sa.Text),
    sa.Column("erased_by", sa.BigInteger),  # the index of the removal's leaf
    # The leaf's hash, then that of each larger complete subtree which ends at this leaf.
    sa.Column("hashes", sa.LargeBinary, nullable=False),
    _partial_index("ix_ledger_leaf_hold", "leaf_index", IS_HOLD_ENTRY),
    _partial_index("ix_ledger_leaf_policy", "leaf_index", IS_POLICY_ENTRY),
)

checkpoints = sa.Table(
    "ledger_checkpoint",
    schema,
    sa.Column("size", BigId, primary_key=True, autoincrement=False),
    sa.Column("start", sa.BigInteger, nullable=False),
    sa.Column("root", sa.Text, nullable=False),
    sa.Column("batch", sa.Text, nullable=False),
    sa.Column("signed_at", sa.Text, nullable=False),
    sa.Column("public_key", sa.Text, nullable=False),
    sa.Column("signature", sa.Text, nullable=False),
)

# Notes, holds, policies and accesses. A row's digest is in the entry whose leaf index is its id.
records = sa.Table(
    "ledger_record",
    schema,
    sa.Column("id", BigId, primary_key=True, autoincrement=False),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("log_id", sa.BigInteger),  # of a note
    sa.Column("value", sa.Text, nullable=False),  # a rating, verdict, score's name or subject
    sa.Column("created_at", UtcDateTime, nullable=False),
    sa.Column("key", sa.Text, unique=True, index=True),  # a note's own id
    sa.Column("salt", sa.Text, nullable=False),
    sa.Column("content", JsonText, nullable=False),
    sa.Index("ix_ledger_record_kind", "kind", "created_at"),
    sa.Index("ix_ledger_record_log_id", "log_id", "kind", "created_at"),
)

COUNTS = (records.c.kind != "review") | sa.type_coerce(records.c.content, sa.Text).not_like(
    '{"claimed_by"%'
)
"""The condition that a note may be its log's rating or verdict, as `StoredNote.counts` has it."""

# Notes whose run has not arrived yet.
waiting_notes = sa.Table(
    "waiting_note",
    schema,
    sa.Column("note_id", sa.Text, primary_key=True),
    sa.Column("event_key", sa.Text, nullable=False, index=True),
    sa.Column("received_at", UtcDateTime, nullable=False),
    sa.Column("payload", JsonText, nullable=False),
)

installation = sa.Table(
    "installation",
    schema,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("value", sa.Text, nullable=False),
)

# One row: the last time of day that retention believed.
retention_clock = sa.Table(
    "retention_clock", schema, sa.Column("seen_at", UtcDateTime, primary_key=True)
)

# The logs next to a removed turn of their conversation, which lay "before" or "after" them.
# With "shared", the conversation had another user.
history_gaps = sa.Table(
    "history_gap",
    schema,
    sa.Column("log_id", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("side", sa.Text, primary_key=True),
)

# Whose each log was. `field` is "c" for a conversation and "u" for a user. See omissions.py.
log_owners = sa.Table(
    "log_owner",
    schema,
    sa.Column("field", sa.Text, primary_key=True),
    sa.Column("owner_id", sa.Text, primary_key=True),
    sa.Column("log_id", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("position", sa.BigInteger, nullable=False),
    sqlite_with_rowid=False,
)

tombstones = sa.Table(
    "tombstone",
    schema,
    sa.Column("digest", sa.Text, primary_key=True),
    sa.Column("erased_at", UtcDateTime, nullable=False),
)

tokens = sa.Table(
    "access_token",
    schema,
    sa.Column("digest", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("role", sa.Text, nullable=False),
    sa.Column("scenarios", JsonText, nullable=False),  # a list, or null for all
    sa.Column("created_at", UtcDateTime, nullable=False),
    sa.Column("revoked_at", UtcDateTime),
    sa.Column("expires_at", UtcDateTime),
    sa.Column("conversation_id", sa.Text),  # null for all
)

alert_states = sa.Table(
    "alert_state",
    schema,
    sa.Column("alert", sa.Text, primary_key=True),
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("changed_at", UtcDateTime, nullable=False),
)

alert_messages = sa.Table(
    "alert_message",
    schema,
    sa.Column("receiver", sa.Text, primary_key=True),  # a keyed hash of its address
    sa.Column("created_at", UtcDateTime, primary_key=True),
    sa.Column("alert", sa.Text, primary_key=True),
    sa.Column("due_at", UtcDateTime, nullable=False),
    sa.Column("level", sa.Text, nullable=False),
    sa.Column("title", sa.Text, nullable=False),
    sa.Column("body", sa.Text, nullable=False),
    sa.Column("tries", sa.Integer, nullable=False, server_default="0"),
    # Keyed hashes of the recipients that have it, of an address with several.
    sa.Column("delivered", sa.Text, nullable=False, server_default=""),
    sa.Column("leased_until", UtcDateTime),
)
