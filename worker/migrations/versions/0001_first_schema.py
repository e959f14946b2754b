"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

BigId = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
Time = sa.DateTime(timezone=True)


def upgrade() -> None:
    _logs()
    _search()
    _ledger()
    _tokens()
    _staging()


def _texts(names: str) -> list[sa.Column[str]]:
    return [sa.Column(name, sa.Text, nullable=False) for name in names.split()]


def _index(table: str, *columns: str, unique: bool = False) -> None:
    op.create_index(f"ix_{table}_{columns[0]}", table, columns, unique=unique)


def _logs() -> None:
    op.create_table(
        "agent_audit_log",
        sa.Column("id", BigId, primary_key=True),
        sa.Column("position", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("created_at", Time, nullable=False),
        sa.Column("stored_at", Time, nullable=False),
        sa.Column("latency_ms", sa.Double),
        *_texts("event_id scenario_id conversation_id user_id status model_name scenario_name"),
        sa.Column("salt", sa.Text, nullable=False, server_default=""),
        *_texts("user_input final_answer error_message usage redactions metadata"),
        *_texts("structured_output tool_calls retrieved_chunks raw_output"),
    )
    _index("agent_audit_log", "position")
    _index("agent_audit_log", "event_id", unique=True)
    for name in ("scenario_id", "conversation_id", "user_id", "status", "model_name"):
        _index("agent_audit_log", name, "position")


def _search() -> None:
    op.create_table(
        "log_search",
        sa.Column("position", BigId, primary_key=True, autoincrement=False),
        *_texts("words"),
    )
    op.create_table(
        "log_search_tool",
        sa.Column("position", sa.BigInteger, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sqlite_with_rowid=False,
    )
    _index("log_search_tool", "name", "position")
    if op.get_bind().dialect.name == "sqlite":
        # Terms come ready made, and only which logs hold them is kept.
        op.execute(
            "CREATE VIRTUAL TABLE log_search_index USING fts5"
            "(terms, content='', detail=none, columnsize=0, tokenize=ascii)"
        )
        # Wider merges rewrite each term less often.
        op.execute(
            "INSERT INTO log_search_index (log_search_index, rank)"
            " VALUES ('automerge', 16), ('crisismerge', 32)"
        )
        return
    op.execute("CREATE TABLE log_search_index (position bigint NOT NULL, terms tsvector NOT NULL)")
    op.execute("CREATE INDEX ix_log_search_index_terms ON log_search_index USING gin (terms)")
    _index("log_search_index", "position")
    for table in ("log_search", "log_search_index"):  # compressing a row costs more than it saves
        op.execute(f"ALTER TABLE {table} SET (toast_tuple_target = 8160)")


def _ledger() -> None:
    op.create_table(
        "ledger_leaf",
        sa.Column("leaf_index", BigId, primary_key=True, autoincrement=False),
        sa.Column("log_id", sa.BigInteger),
        sa.Column("entry", sa.Text),
        sa.Column("erased_by", sa.BigInteger),
        sa.Column("hashes", sa.LargeBinary, nullable=False),
    )
    _index("ledger_leaf", "log_id", unique=True)
    op.create_table(
        "ledger_checkpoint",
        sa.Column("size", BigId, primary_key=True, autoincrement=False),
        sa.Column("start", sa.BigInteger, nullable=False),
        *_texts("root batch signed_at public_key signature"),
    )
    op.create_table(
        "tombstone",
        sa.Column("digest", sa.Text, primary_key=True),
        sa.Column("erased_at", Time, nullable=False),
    )


def _tokens() -> None:
    op.create_table(
        "access_token",
        sa.Column("digest", sa.Text, primary_key=True),
        *_texts("name role scenarios"),
        sa.Column("created_at", Time, nullable=False),
        sa.Column("revoked_at", Time),
    )


def _staging() -> None:
    op.create_table(
        "staged_trace",
        sa.Column("key", sa.Text, primary_key=True),
        *_texts("phase"),
        sa.Column("touched_at", Time, nullable=False),
        *_texts("state"),
    )
    _index("staged_trace", "phase", "touched_at")
    op.create_table("staged_spans", sa.Column("id", BigId, primary_key=True), *_texts("key spans"))
    _index("staged_spans", "key")
