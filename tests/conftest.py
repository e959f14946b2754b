import os
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

from agentaudit.api.app import create_app
from agentaudit.shared.intake.notes import make_note
from agentaudit.shared.queue import outbox
from agentaudit.shared.queue.connection import open_redis
from agentaudit.shared.queue.payloads import NotePayload
from agentaudit.shared.store.database import open_database, write_transaction
from agentaudit.shared.system.settings import Settings
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.derived.builder import Builder
from agentaudit.worker.migrations import migrate
from agentaudit.worker.records import write_notes
from agentaudit.worker.worker import BatchWorker
from agentaudit.worker.writer import Draft, store_logs
from tests import speedups
from tests.servers import (
    AGENTAUDIT,
    PostgresServer,
    RedisServer,
    eventually,
    free_port,
    postgres_programs,
    stop,
)

E2E = Path(__file__).with_name("e2e")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """End-to-end tests and tests on PostgreSQL are slow, unless they are marked `quick`."""
    for item in items:
        is_costly = item.path.is_relative_to(E2E) or needs_postgres(item)
        if is_costly and not item.get_closest_marker("quick"):
            item.add_marker(pytest.mark.slow)


def needs_postgres(item):
    if hasattr(item, "callspec") and item.callspec.params.get("both_databases") == "postgresql":
        return True
    return "postgres" in item.fixturenames


@pytest.fixture(autouse=True)
def data_dir(tmp_path_factory, monkeypatch):
    """No test sees the user's settings or data. Fixtures set the environment, as a user would."""
    for name in [name for name in os.environ if name.startswith("AUDIT_")]:
        monkeypatch.delenv(name)
    folder = tmp_path_factory.mktemp("data")
    monkeypatch.setenv("AUDIT_DATA_DIR", str(folder))
    monkeypatch.setenv("AUDIT_PORT", str(free_port()))
    return folder


@pytest.fixture(autouse=True)
def clients_end_with_the_test(monkeypatch):
    """One that is not yet collected would send its spool to a later test's server."""
    ended, drain = threading.Event(), outbox._keep_draining
    monkeypatch.setattr(
        outbox, "_keep_draining", lambda owner: drain(lambda: None if ended.is_set() else owner())
    )
    yield
    ended.set()


@pytest.fixture(scope="session", autouse=True)
def quicker():
    with pytest.MonkeyPatch.context() as patch:
        speedups.apply(patch)
        yield


@pytest.fixture
def redis_server(tmp_path, monkeypatch):
    server = RedisServer(tmp_path / "redis").start()
    monkeypatch.setenv("AUDIT_REDIS_URL", server.url)
    monkeypatch.setenv("AUDIT_REDIS_TIMEOUT_SECONDS", "2")  # a busy machine is no outage
    yield server
    server.kill()


@pytest.fixture(scope="session")
def postgres():
    if not postgres_programs():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("PostgreSQL is not installed")
    server = PostgresServer("fsync=off").start()
    yield server
    server.remove()


def migrated(settings):
    engine = open_database(settings, create=True)
    migrate(engine)
    engine.dispose()
    return settings


@pytest.fixture(scope="session")
def sqlite_template(tmp_path_factory):
    """The path of a migrated database. Copying it is much quicker than migrating."""
    return migrated(Settings(data_dir=tmp_path_factory.mktemp("template"))).sqlite_path


@pytest.fixture(scope="session")
def postgres_template(postgres):
    """The URL of a migrated database."""
    return migrated(Settings(database_url=postgres.new_database())).database_url


@pytest.fixture(params=["sqlite", "postgresql"])
def both_databases(request, monkeypatch):
    """Each kind of database in turn. It is empty, unless the test uses `engine`."""
    if request.param == "sqlite":
        yield request.param
        return
    postgres = request.getfixturevalue("postgres")
    if "engine" in request.fixturenames:
        url = postgres.new_database(like=request.getfixturevalue("postgres_template"))
    else:
        url = postgres.new_database()
    monkeypatch.setenv("AUDIT_DATABASE_URL", url)
    yield request.param
    postgres.drop_database(url)


@pytest.fixture
def engine(request, sqlite_template):
    """A migrated database: SQLite or, in a test that uses `both_databases`, each in turn."""
    if "both_databases" in request.fixturenames:
        request.getfixturevalue("both_databases")
    settings = Settings.load()
    if not settings.database_url and not settings.sqlite_path.exists():
        shutil.copy(sqlite_template, settings.sqlite_path)
    engine = open_database(settings, create=True)
    migrate(engine)
    yield engine
    engine.dispose()


@pytest.fixture
def context(engine):
    return WorkerContext(Settings.load(), engine)


@pytest.fixture
def store(context):
    """Store events through the write path, with no queue. Gives their log ids."""

    def store(*events):
        drafts = [Draft.of(context.intake.from_outside(event)) for event in events]
        return [outcome.log_id for outcome in store_logs(context, drafts)]

    return store


@pytest.fixture
def add_note(context):
    """Store feedback or a review through the write path, with no queue."""

    def add_note(event_id, kind, value, text=""):
        payload = NotePayload(make_note(context.redactor, kind, event_id, value, text))
        with write_transaction(context.engine) as connection:
            write_notes(connection, context, [payload])

    return add_note


@pytest.fixture
def analyse(engine):
    """Do all the work that follows the commit, with no queue."""

    def analyse():
        builder = Builder(Settings.load(), engine)
        while builder.build_some():
            pass
        return builder

    return analyse


@pytest.fixture
def explained(engine):
    """Ask the `explain` route about a log."""
    web = create_app().test_client()

    def explained(log_id):
        reply = web.get(f"/api/v1/logs/{log_id}/explain")
        assert reply.status_code == 200, reply.text
        return reply.json | {"names": [finding["name"] for finding in reply.json["findings"]]}

    return explained


@pytest.fixture
def work(engine, redis_server, analyse):
    """Run a burst of the real worker, in this process."""

    def work():
        settings = Settings.load()
        BatchWorker(WorkerContext(settings, engine), open_redis(settings)).work(burst=True)
        analyse()

    return work


@pytest.fixture
def spawn(tmp_path):
    """Start `agentaudit …` as a process. Its `output()` is what it has printed so far."""
    processes = []

    def spawn(*arguments, command=AGENTAUDIT, **options):
        log = tmp_path / f"process-{len(processes)}.log"
        with log.open("wb") as file:
            process = subprocess.Popen(
                [*command, *arguments], stdout=file, stderr=subprocess.STDOUT, **options
            )
        process.output = log.read_text
        processes.append(process)
        return process

    yield spawn
    for process in reversed(processes):
        stop(process)


@pytest.fixture
def stack(request, spawn):
    """A running `agentaudit up`. Its `url` has no slash at the end."""
    if "both_databases" in request.fixturenames:
        request.getfixturevalue("both_databases")
    settings = Settings.load()
    process = spawn("up")
    eventually(lambda: "Ready." in process.output() or process.poll() is not None)
    assert process.poll() is None, process.output()
    process.url = f"http://127.0.0.1:{settings.port}"
    return process
