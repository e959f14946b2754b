import subprocess

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from click.testing import CliRunner

import agentaudit.shared.store.open_runs
from agentaudit import SetupError
from agentaudit.cli.queue import status
from agentaudit.shared.store.database import REVISION
from agentaudit.shared.store.search import index
from agentaudit.shared.store.tables import schema
from agentaudit.worker.migrations import migrate
from tests.events import event
from tests.servers import AGENTAUDIT, agentaudit


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore:.*expression-based index")
def test_the_migrations_build_the_models_schema(both_databases, engine):
    options = {
        "version_table": "agentaudit_version",
        # The search index differs by database, so it has no model. Nor has one on an expression.
        "include_name": lambda name, *_: (
            not str(name).startswith(("log_search", "ix_ledger_leaf_note"))
        ),
    }
    with engine.connect() as connection:
        assert (
            MigrationContext.configure(connection, opts=options).get_current_revision() == REVISION
        )
        assert compare_metadata(MigrationContext.configure(connection, opts=options), schema) == []


@pytest.mark.slow
def test_processes_may_migrate_at_once(both_databases):
    processes = [subprocess.Popen([*AGENTAUDIT, "migrate"]) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]


def test_a_worker_starts_without_alembic_on_a_current_database(engine, redis_server, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    done = agentaudit("worker", "--burst")
    assert done.returncode == 0 and "sqlalchemy" in done.stderr
    assert "alembic" not in done.stderr


def test_a_new_database_indexes_its_first_logs_once(both_databases, store, analyse, monkeypatch):
    store(event("first"))
    indexed_again = []
    monkeypatch.setattr(index, "add", lambda _, entries: indexed_again.extend(entries))
    analyse()
    assert indexed_again == []


def test_status_says_that_a_database_needs_migrating(engine, redis_server):
    with engine.begin() as connection:
        connection.exec_driver_sql("UPDATE agentaudit_version SET version_num = '0001'")
    result = CliRunner().invoke(status)
    assert result.exit_code == 1 and "Run `agentaudit migrate`" in result.stderr


def test_a_database_from_a_later_version_is_refused(engine):
    with engine.begin() as connection:
        connection.exec_driver_sql("UPDATE agentaudit_version SET version_num = '9999'")
    with pytest.raises(SetupError, match="newer agentaudit"):
        migrate(engine)
