"""Real worker processes that die, are stopped, or see their servers restart."""

import os
import signal
import sys
from datetime import UTC, datetime

import pytest
import sqlalchemy as sa

from agentaudit import AuditClient
from agentaudit.shared.queue.health import read_health
from agentaudit.shared.store.database import write_transaction
from agentaudit.shared.store.open_runs import traces
from agentaudit.shared.store.tables import logs
from agentaudit.worker.policies import apply_policy
from agentaudit.worker.traces.scheduling import FLOOD
from agentaudit.worker.traces.staging import stage
from tests.events import event
from tests.policies import ABOVE_PRICE
from tests.servers import PostgresServer, agentaudit, eventually
from tests.trails import span

# A worker that sends itself a signal on entering a function, when its arguments hold some text.
SABOTAGED = """
import os, pkgutil, sys
from agentaudit.cli import main
owner, name, text, number = sys.argv[1:]
owner = pkgutil.resolve_name(owner)
original = getattr(owner, name)
def sabotaged(*arguments):
    if text in repr(arguments):
        os.kill(os.getpid(), int(number))
    return original(*arguments)
setattr(owner, name, sabotaged)
main(["worker"])
"""
STEPS = {
    "after the claim": ("agentaudit.worker.batch:BatchHandler", "prepare", "Claim"),
    "before the commit": ("agentaudit.worker.ledger:Ledger", "seal", ""),
    "before the acknowledgement": ("agentaudit.shared.queue.leases:Leases", "acknowledge", ""),
}


@pytest.fixture
def sabotaged(spawn):
    def start(step, number=signal.SIGKILL):
        return spawn(*step, str(int(number)), command=[sys.executable, "-c", SABOTAGED])

    return start


def stored(engine):
    with engine.connect() as connection:
        return sorted(connection.scalars(sa.select(logs.c.event_id)))


def record(*event_ids):
    audit = AuditClient()
    for event_id in event_ids:
        audit.record(**event(event_id, conversation_id="c"))
    eventually(lambda: audit.status(event_ids[-1]).state != "spooled")
    return audit


@pytest.mark.parametrize("step", STEPS)
def test_a_killed_workers_jobs_are_stored_once(redis_server, engine, sabotaged, work, step):
    audit = record("a", "b", "c")
    assert sabotaged(STEPS[step]).wait(60) == -signal.SIGKILL
    work()
    assert stored(engine) == ["a", "b", "c"]
    assert audit.status("b").state == "stored"


@pytest.mark.quick
def test_sigterm_finishes_the_batch(redis_server, engine, sabotaged):
    record("a", "b", "c")
    assert sabotaged(STEPS["after the claim"], signal.SIGTERM).wait(60) == 0
    assert stored(engine) == ["a", "b", "c"]
    assert read_health(redis_server.client).depth == 0


@pytest.mark.parametrize(
    "step",
    [
        ("agentaudit.worker.ledger:Ledger", "add_log", "deadly"),
        ("agentaudit.shared.redaction:Redactor", "redact", "deadly"),
    ],
    ids=["in the write", "in redaction"],
)
def test_an_event_that_kills_workers_becomes_a_dead_letter(redis_server, engine, sabotaged, step):
    audit = record("a")
    audit.record(**event("deadly", answer="deadly", conversation_id="c"))
    record("b")
    workers = [sabotaged(step)]

    def buried():
        if workers[-1].poll() is not None:
            workers.append(sabotaged(step))
        return audit.status("deadly").state == "failed"

    eventually(buried, seconds=180)
    assert stored(engine) == ["a", "b"]
    [failure] = [failure for failure in audit.poll_failures("c") if not failure.will_retry]
    assert failure.event_id == "deadly" and "died" in failure.error

    workers[-1].terminate()
    workers[-1].wait()
    assert agentaudit("failures", "replay", "deadly").returncode == 0
    assert agentaudit("worker", "--burst").returncode == 0
    assert stored(engine) == ["a", "b", "deadly"]


def test_a_worker_rides_out_restarts_of_both_servers(
    redis_server, postgres, spawn, monkeypatch, request
):
    database = PostgresServer("fsync=off").start()
    request.addfinalizer(database.remove)
    monkeypatch.setenv("AUDIT_DATABASE_URL", database.new_database())
    worker = spawn("worker")
    assert record("a").wait("a", timeout=60).state == "stored"

    redis_server.kill()
    redis_server.start()
    database.stop()
    audit = AuditClient(overdue_seconds=600)
    audit.record(**event("b", conversation_id="c"))
    [failure] = eventually(lambda: audit.poll_failures("c"))
    assert failure.will_retry and "database" in failure.error

    database.start()
    assert audit.wait("b", timeout=60).state == "stored"
    assert audit.poll_failures("c") == []
    assert worker.poll() is None
    assert "A1001" not in worker.output()


def test_with_a_policy_and_no_library_the_stack_refuses_to_start(context, spawn, tmp_path):
    apply_policy(context, ABOVE_PRICE, "Ada")
    (tmp_path / "cel_expr_python.py").write_text("raise ImportError")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    process = spawn("up", env=os.environ | {"PYTHONPATH": path})
    assert process.wait(60) == 1
    assert "agentaudit[policy]" in process.output() and "Ready." not in process.output()


@pytest.mark.skipif(os.cpu_count() == 1, reason="one core gains nothing from it")
def test_a_flood_of_traces_gets_a_spare_worker_that_ends_with_the_first(
    redis_server, engine, spawn, monkeypatch
):
    monkeypatch.setenv("AUDIT_TRACE_QUIET_SECONDS", "3600")
    spans = [span(number, 1, f"question {number}") for number in range(1, FLOOD + 2)]
    with write_transaction(engine) as connection:
        stage(connection, spans, None, datetime.now(UTC))
    worker = spawn("worker", "--analysers", "0")
    eventually(lambda: read_health(redis_server.client).workers == 2)

    with write_transaction(engine) as connection:
        connection.execute(traces.update().values(touched_at=datetime(2026, 1, 1, tzinfo=UTC)))
    eventually(lambda: stored(engine) == sorted(one["trace_id"] for one in spans), seconds=240)
    worker.kill()
    eventually(lambda: read_health(redis_server.client).workers == 0)
