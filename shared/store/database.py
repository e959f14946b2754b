"""Engines for SQLite and PostgreSQL, and plain words for what goes wrong with them."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.errors import SetupError
from agentaudit.shared.system.disk import make_private_folder
from agentaudit.shared.system.settings import Settings

LOCK_WAIT_SECONDS = 2  # short, so that chat hears of a locked database within seconds
REVISION = "0017"  # the newest migration
WRITE_LOCK = 0x61756469  # the key of PostgreSQL's advisory lock


def database_url(settings: Settings) -> sa.URL:
    if not settings.database_url:
        return sa.URL.create("sqlite", database=str(settings.sqlite_path))
    try:
        url = sa.make_url(settings.database_url)
    except (sa.exc.ArgumentError, ValueError):
        url = sa.URL.create("unreadable")
    if "@" in (url.host or ""):  # then the password's end would be shown as the host
        raise SetupError("AUDIT_DATABASE_URL cannot be used. Write an @ in its password as %40.")
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        return url.set(drivername="sqlite")
    raise SetupError(
        "AUDIT_DATABASE_URL cannot be used. Write it as sqlite:///path/to/audit.db"
        " or postgresql://USER:PASSWORD@HOST:5432/NAME."
    )


def open_database(
    settings: Settings,
    *,
    readonly: bool = False,
    create: bool = False,
    lock_wait: int = LOCK_WAIT_SECONDS,
) -> sa.Engine:
    """An engine that has not connected yet. Only `create` makes a missing SQLite file."""
    url = database_url(settings)
    if url.drivername == "sqlite":
        return _open_sqlite(url, readonly, create, lock_wait)
    return _open_postgres(url, readonly, lock_wait)


def open_in_memory() -> sa.Engine:
    """An empty database that never touches a disk, and is gone once it is disposed of."""
    connection = sqlite3.connect(":memory:", isolation_level=None)
    connection.execute("PRAGMA temp_store = MEMORY")
    return _engine(sa.URL.create("sqlite"), creator=lambda: connection, poolclass=sa.StaticPool)


@contextmanager
def write_transaction(engine: sa.Engine) -> Iterator[sa.Connection]:
    """A transaction that holds the one write lock, which keeps the ledger's index gapless."""
    with engine.begin() as connection:
        if engine.name == "sqlite":
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({WRITE_LOCK})")
        yield connection


@contextmanager
def snapshot(engine: sa.Engine) -> Iterator[sa.Connection]:
    """A connection whose reads all see the database as of one moment."""
    with engine.connect() as connection:
        if engine.name == "sqlite":
            connection.exec_driver_sql("BEGIN")
        else:
            connection.execution_options(isolation_level="REPEATABLE READ")
        yield connection


def describe(engine: sa.Engine) -> str:
    """Where the database is, without its user or password."""
    url = engine.url
    if engine.name == "sqlite":
        return str(url.database)
    return f"{url.host or url.query.get('host', 'localhost')}:{url.port or 5432}/{url.database}"


def cause_of(error: sa.exc.SQLAlchemyError, brief: bool = False) -> str:
    """The driver's first line: the later ones may quote the statement or the row.

    `brief` is for people who need not know which host and user were tried.
    """
    source = getattr(error, "orig", None) or error
    line = " ".join(str(source).partition("\n")[0].split()) or type(source).__name__
    return "no connection" if brief and "connect" in line else line


def outage_of(engine: sa.Engine, error: sa.exc.SQLAlchemyError) -> str:
    """One line with the cause and the cure."""
    return (
        f"The database at {describe(engine)} cannot be used ({cause_of(error)})."
        " Start or fix it, or check AUDIT_DATABASE_URL."
    )


def check_exists(engine: sa.Engine) -> None:
    """Raise SetupError unless the database answers and has been set up, by any version."""
    missing = SetupError(
        f"No database has been set up at {describe(engine)}."
        " Run `agentaudit migrate`, or check AUDIT_DATA_DIR and AUDIT_DATABASE_URL."
    )
    if engine.name == "sqlite" and not Path(str(engine.url.database)).exists():
        raise missing
    with translate_db_errors(engine), engine.connect() as connection:
        if not sa.inspect(connection).has_table("agent_audit_log"):
            raise missing


def revision_of(connection: sa.Connection) -> str:
    """Return the database's newest migration, or nothing if it has not been set up."""
    if not sa.inspect(connection).has_table("agentaudit_version"):
        return ""
    return str(connection.exec_driver_sql("SELECT version_num FROM agentaudit_version").scalar())


def is_outdated(engine: sa.Engine) -> bool:
    """Return whether a database that exists still needs a migration."""
    with translate_db_errors(engine), engine.connect() as connection:
        return revision_of(connection) < REVISION


def check_ready(engine: sa.Engine) -> None:
    """Raise SetupError unless the database answers and this version can read it."""
    check_exists(engine)
    if is_outdated(engine):
        raise SetupError(
            f"The database at {describe(engine)} was made by an earlier agentaudit."
            " Run `agentaudit migrate`, or start a worker."
        )


def check_server(engine: sa.Engine) -> None:
    """Raise SetupError if PostgreSQL is set up in a way that we cannot work with."""
    if engine.name != "postgresql":
        return
    with engine.connect() as connection:
        encoding = connection.exec_driver_sql("SHOW server_encoding").scalar_one()
    if encoding != "UTF8":
        raise SetupError(
            f"The database at {describe(engine)} has the encoding {encoding}, which cannot hold"
            " all text safely. Create one with ENCODING 'UTF8', and move any logs there with"
            " `agentaudit copy`."
        )


@contextmanager
def translate_db_errors(engine: sa.Engine) -> Iterator[None]:
    try:
        yield
    except sa.exc.DBAPIError as error:
        raise SetupError(outage_of(engine, error)) from None


def _open_sqlite(url: sa.URL, readonly: bool, create: bool, lock_wait: int) -> sa.Engine:
    if sqlite3.sqlite_version_info < (3, 30):
        raise SetupError(
            f"This Python has SQLite {sqlite3.sqlite_version}, and 3.30 or later is needed."
            " Use a newer Python build, or set AUDIT_DATABASE_URL to a PostgreSQL database."
        )
    path = Path(str(url.database)).expanduser().absolute()
    if create and not path.exists():
        make_private_folder(path.parent)
        os.close(os.open(path, os.O_CREAT, 0o600))

    def connect() -> sqlite3.Connection:
        connection = sqlite3.connect(
            f"{path.as_uri()}?mode={'ro' if readonly else 'rw'}",
            uri=True,
            timeout=lock_wait,
            isolation_level=None,  # `write_transaction` and `snapshot` begin the transactions
            check_same_thread=False,
        )
        if readonly:  # an edit may leave text that is not UTF-8, and its page must open to say so
            connection.text_factory = partial(str, encoding="utf-8", errors="replace")
        else:
            connection.executescript(
                """
                PRAGMA journal_mode = WAL;
                PRAGMA synchronous = FULL;  -- a commit is on the disk before it is acknowledged
                PRAGMA fullfsync = ON;  -- on macOS, a plain sync stops at the drive's cache
                PRAGMA secure_delete = ON;  -- erased text must not stay in free pages
                PRAGMA cache_size = -8000;  -- KiB: a whole batch and the indexes' upper pages
                PRAGMA wal_autocheckpoint = 8000;  -- pages: an index page is copied back less often
                """
            )
        return connection

    return _engine(url.set(database=str(path)), creator=connect)


def _open_postgres(url: sa.URL, readonly: bool, lock_wait: int) -> sa.Engine:
    # A host that vanishes must become an error, not a wait without end.
    defaults = {"connect_timeout": "3", "tcp_user_timeout": "10000", "keepalives_idle": "5"}
    try:
        engine = _engine(
            url.set(query={**defaults, **url.query, "client_encoding": "utf8"}),
            pool_pre_ping=True,
            isolation_level="READ COMMITTED",  # a writer must see what committed while it waited
        )
    except ImportError:
        raise SetupError(
            "PostgreSQL needs its driver. Install agentaudit with the `postgres` extra."
        ) from None

    @sa.event.listens_for(engine, "connect")
    def detect_pooler(connection: Any, _: object) -> None:
        # A pooler makes up its process ids, and would lose our prepared statements.
        (server_pid,) = connection.execute("SELECT pg_backend_pid()").fetchone()
        if server_pid != connection.info.backend_pid:
            connection.prepare_threshold = None
        connection.rollback()

    @sa.event.listens_for(engine, "begin")
    def apply_settings(connection: sa.Connection) -> None:
        version = engine.dialect.server_version_info or ()
        connection.exec_driver_sql(_transaction_settings(readonly, lock_wait, version))

    return engine


def _transaction_settings(readonly: bool, lock_wait: int, version: tuple[Any, ...]) -> str:
    """Return the statement that sets what we need, whatever the server's defaults are.

    The settings last one transaction, since behind a pooler the session is other programs' too.
    """
    settings = {
        "TimeZone": "UTC",
        "DateStyle": "ISO",
        "extra_float_digits": "3",  # every digit, as the ledger hashed it
        "lock_timeout": f"{lock_wait}s",
        "statement_timeout": "0",
        "idle_in_transaction_session_timeout": "0",
        # Or a worker whose host vanished would hold the write lock for hours.
        "tcp_keepalives_idle": "5",
        "tcp_keepalives_interval": "1",
    }
    if version >= (17,):
        settings["transaction_timeout"] = "0"
    if readonly:
        # A search's best plan depends on its words, and no query runs long enough for JIT.
        settings |= {"transaction_read_only": "on", "plan_cache_mode": "force_custom_plan"}
        settings["jit"] = "off"
    calls = [f"set_config('{name}', '{value}', true)" for name, value in settings.items()]
    # A commit is on the disk before it is acknowledged. A stricter choice stays.
    durable = "replace(current_setting('synchronous_commit'), 'off', 'on')"
    calls.append(f"set_config('synchronous_commit', {durable}, true)")
    return f"SELECT {', '.join(calls)}"


def _engine(url: sa.URL, **options: Any) -> sa.Engine:
    # Parameters are users' text, and SQLAlchemy would quote them in its errors.
    return sa.create_engine(url, hide_parameters=True, **options)
