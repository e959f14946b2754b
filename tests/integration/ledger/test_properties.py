"""Every edit is found, and nothing honest is taken for one. On both databases."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone

import pytest
import sqlalchemy as sa
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st

from agentaudit.shared.access.record import Access
from agentaudit.shared.intake.notes import make_note
from agentaudit.shared.ledger.checkpoint import TrustedKeys
from agentaudit.shared.queue.payloads import AccessPayload, NotePayload
from agentaudit.shared.store.database import open_database, write_transaction
from agentaudit.shared.store.integrity.checker import IntegrityChecker, check_log
from agentaudit.shared.store.integrity.stored import any_text, last_checkpoint
from agentaudit.shared.store.tables import checkpoints, leaves, logs, records
from agentaudit.shared.system.settings import Settings
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.holds import place_hold, release_hold
from agentaudit.worker.records import write_accesses, write_notes
from agentaudit.worker.removal.rows import remove_some
from agentaudit.worker.removal.selection import Selection
from agentaudit.worker.writer import Draft, store_logs
from tests.events import LONG_INSTRUCTIONS, event
from tests.trails import findings, findings_on

pytestmark = pytest.mark.usefixtures("both_databases")

TABLES = (logs, leaves, checkpoints, records)
ERASED = {2, 7, 12, 17}
KEPT = set(range(1, 23)) - ERASED


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


@pytest.fixture
def history(trail, store, context, engine):
    """Four batches, an erasure, a batch after it, and records. Gives the last checkpoint."""
    with write_transaction(engine) as connection:
        remove_some(connection, context, Selection.of_owner(connection, "user", "u-2"))
    shared = {"instructions": LONG_INSTRUCTIONS}
    store(event("e-21", **shared), event("e-22", latency_ms=0, **shared))
    notes = [("feedback", "e-10", "down", "不对"), ("review", "e-10", "wrong", "No.", "mei")]
    with write_transaction(engine) as connection:  # leaves 23 to 25
        write_notes(
            connection, context, [NotePayload(make_note(context.redactor, *n)) for n in notes]
        )
        write_accesses(connection, context, [AccessPayload(Access.now("mei", "web", "view", [10]))])
    place_hold(context, "user", "u-0", "A complaint", "ops")  # leaf 26
    release_hold(context, place_hold(context, "user", "u-1", "Another", "ops"))  # 27 and 28
    assert findings(engine) == []
    with engine.connect() as connection:
        return last_checkpoint(connection)


def key_of(table):
    return table.primary_key.columns[0].name


def values_for(column, database):
    """SQL for what an editor might write. SQLite takes any type in any column."""
    name = f'"{column.name}"'
    numbers = ["0", "-1", "3", "20", "9223372036854775807", f"{name} + 1", f"{name} - 1"]
    texts = ["''", "'x'", "'{}'", f"{name} || ' '", f"upper({name})", f"substr({name}, 2)"]
    others = [f"(SELECT {name} FROM {column.table.name} ORDER BY 1 DESC LIMIT 1)", "NULL"]
    if database == "sqlite":
        odd = ["CAST(x'ff80' AS TEXT)", f"CAST({name} AS BLOB)", f"{name} || char(0)", "1.5"]
        odd += ["9e999", "'2026-13-45 99:00:00'", f"{name} || '+00:00'", "zeroblob(32)"]
        return numbers + texts + odd + others
    kind = str(column.type.compile(sa.dialects.postgresql.dialect()))
    by_kind = {
        "BIGINT": numbers,
        "TEXT": texts,
        "DOUBLE PRECISION": [*numbers, "'NaN'", "'Infinity'", "'-0'", f"{name} * (1 + 3e-16)"],
        "BYTEA": ["''", f"{name} || 'x'", f"substr({name}, 1, 32)", f"set_bit({name}, 9, 1)"],
        "TIMESTAMP WITH TIME ZONE": [
            *("'infinity'", "'-infinity'", "'12000-01-01'", f"{name} + interval '1 microsecond'"),
            f"(to_char({name}, 'YYYY-MM-DD HH24:MI:SS.US') || ' BC')::timestamptz",
        ],
    }
    return by_kind[kind] + others


def contents(connection):
    """Everything, to tell an edit from a statement that changed nothing."""
    row = "*" if connection.dialect.name == "sqlite" else "t::text"
    with any_text(connection):
        queries = (f"SELECT {row} FROM {t.name} t ORDER BY {key_of(t)}" for t in TABLES)
        return repr([connection.exec_driver_sql(query).all() for query in queries])


@contextmanager
def edited(engine, statements):
    """A connection that sees the edits, or None if they changed nothing. They are then undone."""
    with write_transaction(engine) as connection:
        before = contents(connection)
        try:
            for statement in statements:
                connection.exec_driver_sql(statement)
        except sa.exc.DBAPIError:  # the database itself refused
            yield None
        else:
            yield connection if contents(connection) != before else None
        connection.rollback()


def states(connection):
    return {n: check_log(connection, Settings.load(), n).state for n in KEPT}


def assert_list_agrees_with_page(connection, ids=(9, 10)):
    settings = Settings.load()
    checker = IntegrityChecker(connection, TrustedKeys.read(settings.public_key_path))
    positions = connection.scalars(sa.select(logs.c.position).where(logs.c.id.in_(ids))).all()
    assert checker.check_logs(positions) == {
        n: check_log(connection, settings, n).state for n in ids
    }


@pytest.mark.slow
def test_each_value_in_each_column_of_a_log_blames_that_log_alone(history, engine):
    for column in logs.c:
        made = 0
        for value in values_for(column, engine.name):
            statement = f'UPDATE agent_audit_log SET "{column.name}" = {value} WHERE id = 10'
            with edited(engine, [statement]) as connection:
                if connection:
                    made += 1
                    named = {found.log_id for found in findings_on(connection)}
                    assert named & (KEPT | ERASED) == {10}, statement
                    page = [check_log(connection, Settings.load(), n).state for n in (9, 10)]
                    assert page == ["intact", "changed"], statement
        assert made >= 3, column.name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("table", "row"),
    [
        (leaves, 9),
        (leaves, 11),
        (leaves, 20),
        (checkpoints, 12),
        (checkpoints, 29),
        (leaves, 24),
        (leaves, 27),
    ],
    ids=["leaf", "erased leaf", "entry", "checkpoint", "last checkpoint", "note", "released hold"],
)
def test_each_value_in_each_column_of_the_ledger_is_found(history, engine, table, row):
    for column in table.c:
        made = 0
        for value in values_for(column, engine.name):
            statement = (
                f"UPDATE {table.name} SET {column.name} = {value} WHERE {key_of(table)} = {row}"
            )
            with edited(engine, [statement]) as connection:
                if connection:
                    made += 1
                    assert findings_on(connection), statement
                    assert_list_agrees_with_page(connection)
        assert made, column.name


@pytest.mark.slow
def test_each_value_in_each_column_of_a_note_names_that_note(history, engine):
    for column in records.c:
        made = 0
        for value in values_for(column, engine.name):
            statement = f'UPDATE ledger_record SET "{column.name}" = {value} WHERE id = 24'
            with edited(engine, [statement]) as connection:
                if connection:
                    made += 1
                    named = "record 24 (a note: a review of log 10): "
                    assert named in str(findings_on(connection)[0]), statement
        assert made >= 3, column.name


@st.composite
def edits(draw, database):
    """A statement, and its table."""
    table = draw(st.sampled_from(TABLES))
    key = key_of(table)
    sizes = [8, 12, 13, 20, 21, 23, 25, 26, 27, 28, 29]
    rows = {logs: sorted(KEPT), leaves: range(29), checkpoints: sizes, records: range(23, 27)}[
        table
    ]
    where = f"WHERE {key} = {draw(st.sampled_from(rows))}"
    column = draw(st.sampled_from(list(table.c)))
    kind = draw(st.sampled_from(["update", "update", "update", "delete", "insert"]))
    if kind == "delete":
        return f"DELETE FROM {table.name} {where}", table
    if kind == "update":
        value = draw(st.sampled_from(values_for(column, database)))
        return f'UPDATE {table.name} SET "{column.name}" = {value} {where}', table
    fresh = {key: str(draw(st.integers(-2, 36))), "event_id": "'forged'"}
    fresh["key" if table is records else "log_id"] = "NULL"
    copied = ", ".join(fresh.get(c.name, f'"{c.name}"') for c in table.c)
    return f"INSERT INTO {table.name} SELECT {copied} FROM {table.name} {where}", table


def check_random_edits(engine, saved, examples):
    @seeded(examples)
    @given(st.lists(edits(engine.name), min_size=1, max_size=4))
    def check(drawn):
        with edited(engine, [statement for statement, _ in drawn]) as connection:
            assume(connection)
            found = findings_on(connection, saved)
            assert found
            assert all(map(str, found))
            on_pages = states(connection)
            if all(table is logs for _, table in drawn):
                named = {each.log_id for each in found} & KEPT
                assert named == {n for n in KEPT if on_pages[n] != "intact"}
                assert named <= {int(statement.rpartition(" ")[2]) for statement, _ in drawn}

    check()


def test_random_edits_are_found(history, engine):
    check_random_edits(engine, history, 40)


@pytest.mark.slow
def test_many_random_edits_are_found(history, engine):
    check_random_edits(engine, history, 1000)


TEXT = st.text(st.characters(exclude_categories=()), max_size=12) | st.sampled_from(
    ["\0", "a\0b", "\ud83d", "007", "1e5", " 你好 ", "\r\n", "\\x00", "null"]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)
ZONES = st.sampled_from([timezone(timedelta(hours=hours)) for hours in (8, 0, -12)])


def test_odd_but_honest_values_raise_no_alarm(context, engine):
    @seeded(80)
    @given(TEXT, JSON, st.none() | st.floats() | st.integers(), st.datetimes(timezones=ZONES))
    @example("", -0.0, -0.0, datetime.fromisoformat("1900-01-02T00:00:00+08:05:43"))
    @example("", 2**70, 0.1 + 0.2, datetime.fromisoformat("1988-06-01T00:00:00+09:00"))
    @example("", 1e22, 1e18, datetime.fromisoformat("9998-12-31T23:59:59.999999Z"))
    @example("", 5e-324, 5e-324, datetime.fromisoformat("0001-01-01T00:00:00Z"))
    def check(text, value, latency, time):
        fields = dict.fromkeys(("user_input", "user_id", "answer", "status", "model_name"), text)
        sent = event(None, **fields, raw_output=value, latency_ms=latency, created_at=time)
        [outcome] = store_logs(context, [Draft.of(context.intake.from_agent(sent))])
        with engine.connect() as connection:
            assert check_log(connection, context.settings, outcome.log_id).state == "intact"

    check()
    assert findings(engine) == []


@pytest.mark.parametrize("time", ["0001-01-01T00:00:00Z", "9999-12-31T23:59:59.999999Z"])
def test_the_first_and_last_years_raise_no_alarm(context, engine, time):
    """Intake takes neither, and the ledger must not depend on that."""
    store_logs(context, [Draft.of(context.intake.from_outside(event()) | {"created_at": time})])
    assert findings(engine) == []


def test_a_server_that_rounds_floats_raises_no_alarm(store, engine, sql):
    if engine.name == "postgresql":
        sql(f"ALTER DATABASE {engine.url.database} SET extra_float_digits = 0")
        engine.dispose()
    store(event(latency_ms=0.1 + 0.2))
    assert findings(engine) == []


def test_no_alarm_while_others_write_and_erase(engine, context):
    shared = open_database(Settings.load(), lock_wait=60)
    done = threading.Event()

    def write(name):
        own = WorkerContext(Settings.load(), shared)
        for batch in range(15):
            sent = [event(f"{name}-{batch}-{n}", user_id=f"u-{n}") for n in range(batch % 4 + 1)]
            store_logs(own, [Draft.of(own.intake.from_outside(each)) for each in sent])
            with write_transaction(shared) as connection:
                remove_some(connection, own, Selection.of_owner(connection, "user", "u-2"))

    def verify():
        found = findings(engine)
        while not done.is_set():
            found += findings(engine)
        return found + findings(engine)

    with ThreadPoolExecutor(4) as pool:
        verifier = pool.submit(verify)
        try:
            list(pool.map(write, "abc"))
        finally:
            done.set()
    shared.dispose()
    assert verifier.result() == []
    with engine.connect() as connection:
        assert connection.scalar(sa.select(sa.func.max(leaves.c.log_id))) == 3 * 36
