"""Copying a whole database: into another kind, or as a backup. Ids and hashes do not change."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.errors import AuditError, SetupError
from agentaudit.shared.runs.run import Run
from agentaudit.shared.store import open_runs as staging
from agentaudit.shared.store.backlog import progress
from agentaudit.shared.store.database import (
    cause_of,
    describe,
    revision_of,
    snapshot,
    translate_db_errors,
    write_transaction,
)
from agentaudit.shared.store.rows import as_text, columns_named
from agentaudit.shared.store.tables import installation, logs, records, schema, shared_texts
from agentaudit.shared.system.disk import sync_folder
from agentaudit.worker import derived
from agentaudit.worker.fence import removal_allowed
from agentaudit.worker.migrations import migrate
from agentaudit.worker.texts import insert_logs

ROWS_AT_ONCE = 1000
LOGS_AT_ONCE = 32  # few, since a log may have 16 MiB


def copy_database(source: sa.Engine, target: sa.Engine, on_logs: Callable[[int], None]) -> None:
    """Copy one snapshot of the source in one transaction of the target: all of it or nothing."""
    with translate_db_errors(target):
        migrate(target)
    with translate_db_errors(source), snapshot(source) as old:
        version = revision_of(old)
        with translate_db_errors(target), write_transaction(target) as new:
            if version != revision_of(new):
                raise SetupError("The database is of another version. Run `agentaudit migrate`.")
            for table in (progress, installation):  # the migrations' rows give way to the source's
                new.execute(table.delete())
            if any(new.scalar(sa.select(sa.exists().select_from(t))) for t in schema.sorted_tables):
                raise AuditError(f"The database at {describe(target)} is not empty. Use a new one.")
            with removal_allowed(new):  # for the tombstones and entries of earlier removals
                for rows in _read(old, logs):
                    insert_logs(new, rows)
                    _derive(new, rows)
                    on_logs(len(rows))
                for table in (t for t in schema.sorted_tables if t not in (logs, shared_texts)):
                    for rows in _read(old, table):
                        new.execute(table.insert(), rows)
            noted = sa.select(records.c.log_id).where(records.c.log_id.is_not(None))
            derived.index_comments(new, new.scalars(noted).all())
            if target.name == "postgresql":
                _settle_postgres(new)


def back_up(engine: sa.Engine, path: Path) -> None:
    """Write SQLite's state of one moment to a new file. Workers need not stop or wait."""
    if path.exists():
        raise AuditError(f"{path} exists already. Name a new file.")
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            with engine.connect() as connection:
                connection.exec_driver_sql("VACUUM INTO ?", (str(draft.absolute()),))
            os.fsync(file.fileno())
        draft.rename(path)
        sync_folder(path.parent)
    except (OSError, sa.exc.DBAPIError) as error:
        cause = error.strerror if isinstance(error, OSError) else cause_of(error)
        raise AuditError(f"The backup {path} could not be written ({cause}).") from None
    finally:
        if draft.exists():
            draft.unlink()


def _read(connection: sa.Connection, table: sa.Table) -> Iterator[Sequence[dict[str, Any]]]:
    columns = columns_named(logs.c.keys()) if table is logs else map(as_text, table.c)
    at_once = LOGS_AT_ONCE if table in (logs, staging.spans) else ROWS_AT_ONCE
    query = sa.select(*columns).order_by(*table.primary_key).execution_options(yield_per=at_once)
    try:
        with connection.execute(query) as rows:
            for some in rows.mappings().partitions(at_once):
                yield [dict(row) for row in some]
    except (ValueError, TypeError, sa.exc.DBAPIError):  # its text may quote a log
        raise _unreadable(table) from None


def _derive(connection: sa.Connection, rows: Sequence[dict[str, Any]]) -> None:
    """Store what is derived with each log. Its form depends on the kind of database."""
    computed = {}
    for row in rows:
        run = Run.from_row(row)
        if run.malformed:
            raise _unreadable(logs)
        computed[derived.LogKey(run.id, row["position"])] = derived.compute(run)
    derived.store(connection, computed)


def _unreadable(table: sa.Table) -> AuditError:
    return AuditError(f"{table.name} cannot be read. Nothing was copied. Run `agentaudit verify`.")


def _settle_postgres(connection: sa.Connection) -> None:
    """Rows came with their ids, so the sequences must skip those. The planner needs figures."""
    for table in (logs, staging.spans):
        sequence = sa.func.pg_get_serial_sequence(table.name, "id")
        connection.execute(sa.select(sa.func.setval(sequence, sa.func.max(table.c.id))))
    for name in sa.inspect(connection).get_table_names():
        if name in schema.tables or name.startswith("log_search"):
            connection.exec_driver_sql(f'ANALYZE "{name}"')
