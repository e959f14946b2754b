import shutil
import subprocess
import threading
from datetime import UTC, datetime

import pytest
import sqlalchemy as sa

from agentaudit.api.app import create_app
from agentaudit.shared.store.database import open_database, write_transaction
from agentaudit.shared.store.tables import schema
from agentaudit.shared.system.settings import Settings
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.derived.builder import Builder
from agentaudit.worker.traces import staging
from agentaudit.worker.traces.staging import waiting_spans
from agentaudit.worker.writer import Draft, store_logs
from tests.events import event
from tests.servers import postgres_programs
from tests.trails import files_holding, span


@pytest.fixture
def assert_all_is_there(trail, store, add_note, analyse, run, engine, tmp_path):
    """Fills the database. The check that it gives is for the one that the environment names."""
    odd = {"raw_output": [2**70, "\0", -0.0], "latency_ms": 0.1 + 0.2}
    store(event("odd", answer="青花瓷", tool_calls=[{"name": "lookup", "args": {}}], **odd))
    add_note("odd", "feedback", "down", "quokka")
    analyse()
    (tmp_path / "saved").write_text(run("checkpoint").stdout)
    store(event("gone"))
    run("erase", "--id", 22, "--yes")
    token = run("token", "create", "t", "--role", "read").stdout.strip()
    with write_transaction(engine) as connection:
        staging.stage(connection, [span(1, 2, "waiting")], None, datetime.now(UTC))

    def check():
        verified = run("verify", "--checkpoint", tmp_path / "saved")
        assert verified.stdout.startswith(
            "Intact. Logs: 21. Erased or pruned, by signed entries: 1."
        )
        app, engine = create_app(), open_database(Settings.load())
        while Builder(Settings.load(), engine).build_some():
            pass
        engine.dispose()
        for query in ("q=花瓷", "q=quokka", "tool=lookup"):
            reply = app.test_client().get(
                f"/api/v1/logs?{query}", headers={"Authorization": f"Bearer {token}"}
            )
            assert [item["id"] for item in reply.json["items"]] == [21]
        app.extensions["agentaudit"].engine.dispose()

        context = WorkerContext(Settings.load(), open_database(Settings.load()))
        drafts = [
            Draft.of(context.intake.from_outside(event(name))) for name in ("gone", "e-1", "new")
        ]
        assert [outcome.log_id for outcome in store_logs(context, drafts)] == [None, 1, 23]
        with write_transaction(context.engine) as connection:
            staging.stage(connection, [span(1, 1, "root")], None, datetime.now(UTC))
            assert len(list(waiting_spans(connection, [f"{1:032x}"]))) == 2
        context.engine.dispose()
        assert run("verify", "--checkpoint", tmp_path / "saved").exit_code == 0

    return check


@pytest.mark.parametrize("both_databases", ["sqlite"], indirect=True)
def test_a_backup_is_restored_in_a_new_folder(
    both_databases, assert_all_is_there, run, data_dir, tmp_path, monkeypatch
):
    assert run("backup", tmp_path / "it's 备份.db").exit_code == 0
    assert (tmp_path / "it's 备份.db").stat().st_mode & 0o077 == 0
    shutil.copytree(data_dir / "keys", tmp_path / "restored/keys")
    shutil.copy(tmp_path / "it's 备份.db", tmp_path / "restored/audit.db")
    monkeypatch.setenv("AUDIT_DATA_DIR", str(tmp_path / "restored"))
    assert_all_is_there()


def test_a_backup_beside_a_writer_verifies(trail, store, run, tmp_path, monkeypatch):
    writing_on = threading.Thread(target=lambda: [store(event(f"w-{n}")) for n in range(60)])
    writing_on.start()
    for n in range(4):
        assert run("backup", tmp_path / f"{n}.db").exit_code == 0
    writing_on.join()
    for n in range(4):
        monkeypatch.setenv("AUDIT_DATABASE_URL", f"sqlite:///{tmp_path}/{n}.db")
        assert run("verify").exit_code == 0


def test_a_backup_overwrites_nothing(engine, run, tmp_path):
    (tmp_path / "taken").write_text("mine")
    assert "exists already" in run("backup", tmp_path / "taken").stderr
    assert (tmp_path / "taken").read_text() == "mine"
    assert "could not be written" in run("backup", tmp_path / "no/folder").stderr


@pytest.mark.parametrize("both_databases", ["postgresql"], indirect=True)
def test_pg_dump_is_restored(
    both_databases, assert_all_is_there, run, postgres, tmp_path, monkeypatch
):
    assert "pg_dump" in run("backup", tmp_path / "dump").stderr
    programs, restored = postgres_programs(), postgres.new_database()
    dump = ["--format=custom", "--file", tmp_path / "dump", Settings.load().database_url]
    subprocess.run([programs / "pg_dump", *dump], check=True)
    restore = ["--no-owner", "--dbname", restored, tmp_path / "dump"]
    subprocess.run([programs / "pg_restore", *restore], check=True)
    monkeypatch.setenv("AUDIT_DATABASE_URL", restored)
    assert_all_is_there()


def test_a_move_to_the_other_database(
    both_databases, assert_all_is_there, run, postgres, tmp_path, monkeypatch
):
    url = postgres.new_database() if both_databases == "sqlite" else f"sqlite:///{tmp_path}/new.db"
    result = run("copy", url)
    assert result.exit_code == 0, result.output
    assert "is not empty" in run("copy", url).stderr
    monkeypatch.setenv("AUDIT_DATABASE_URL", url)
    assert_all_is_there()


def test_a_copy_knows_every_table(engine):
    names = {name for name in sa.inspect(engine).get_table_names() if "log_search" not in name}
    assert names == {*schema.tables, "agentaudit_version"}


def test_a_failed_copy_leaves_nothing(trail, sql, run, tmp_path, monkeypatch):
    sql("UPDATE agent_audit_log SET tool_calls = 'torn' WHERE id = 19")
    assert "Nothing was copied" in run("copy", f"sqlite:///{tmp_path}/new.db").stderr
    assert "the URL cannot be used" in run("copy", "").stderr
    monkeypatch.setenv("AUDIT_DATABASE_URL", f"sqlite:///{tmp_path}/new.db")
    assert run("verify").stdout.startswith("Intact. Logs: 0.")


def test_a_copy_does_not_hide_an_edit(trail, sql, run, tmp_path, monkeypatch):
    sql("UPDATE agent_audit_log SET stored_at = 'never' WHERE id = 19")
    assert run("copy", f"sqlite:///{tmp_path}/new.db").exit_code == 0
    monkeypatch.setenv("AUDIT_DATABASE_URL", f"sqlite:///{tmp_path}/new.db")
    assert run("verify").stdout == "log 19: changed\n"


@pytest.mark.parametrize("both_databases", ["postgresql"], indirect=True)
def test_the_documented_steps_clear_postgresqls_tables(
    both_databases, store, run, engine, postgres
):
    store(event("a", user_id="u", answer="quokka"), event("b", answer="wombat"))
    assert "VACUUM FULL" in run("erase", "--user", "u", "--yes").stdout
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        oid = connection.scalar(
            sa.text("SELECT oid FROM pg_database WHERE datname = current_database()")
        )
        folder = postgres.folder / f"data/base/{oid}"
        connection.exec_driver_sql("CHECKPOINT")
        assert files_holding(folder, "quokka")
        for statement in ("ANALYZE", "VACUUM FULL", "CHECKPOINT"):
            connection.exec_driver_sql(statement)
    assert files_holding(folder, "wombat") and not files_holding(folder, "quokka")
