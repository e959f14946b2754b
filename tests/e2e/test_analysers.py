"""Real processes that analyse: the worker's own, and those of `agentaudit analyse`."""

import json
import signal
import sys
import time

import psutil
import pytest
import sqlalchemy as sa

from agentaudit import AuditClient, redact
from agentaudit.shared.queue.jobs import NOBODY, Job, enqueue
from agentaudit.shared.store.facts import log_facts
from agentaudit.shared.store.tables import logs
from agentaudit.worker.derived import totals
from tests.events import event, fake_key
from tests.servers import agentaudit, eventually


def count(engine, table):
    with engine.connect() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(table))


def analysers_of(worker):
    family = psutil.Process(worker.pid).children(recursive=True)
    return [one for one in family if not has_ended(one) and "spawn_main" in str(one.cmdline())]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.skipif(sys.platform != "linux", reason="only there does an analyser fork")
def test_a_backlog_is_shared_by_processes_that_end_with_the_worker(redis_server, engine, spawn):
    events = [event(f"e-{n}", answer=fake_key()) for n in range(600)]
    enqueue(redis_server.client, [Job.carrying({"event": each}, NOBODY) for each in events])
    worker = spawn("worker", "--analysers", "2")
    family = eventually(lambda: len(found := analysers_of(worker)) == 2 and found)
    eventually(lambda: count(engine, log_facts) == len(events), seconds=240)
    with engine.connect() as connection:
        rows = connection.execute(sa.select(logs).order_by(logs.c.id)).all()
    assert [row.event_id for row in rows] == [each["event_id"] for each in events]
    assert {row.final_answer for row in rows} == {redact(fake_key())} != {fake_key()}

    worker.kill()
    eventually(lambda: all(map(has_ended, family)))


def test_storing_outlasts_an_analyser_that_hangs_or_dies(redis_server, engine, spawn):
    worker, audit = spawn("worker"), AuditClient()
    [analyser] = eventually(lambda: analysers_of(worker))
    analyser.suspend()  # it is still importing, and so holds no lock
    assert audit.wait(audit.record(**event()).event_id, timeout=60).state == "stored"
    assert count(engine, log_facts) == 0

    analyser.kill()
    eventually(lambda: count(engine, log_facts) == 1)
    [successor] = analysers_of(worker)
    worker.terminate()
    assert worker.wait(60) == 0
    assert has_ended(successor)


def test_ctrl_c_while_the_analyser_starts_is_quiet(redis_server, engine, spawn):
    worker = spawn("worker")
    [analyser] = eventually(lambda: analysers_of(worker))
    eventually(lambda: sum(analyser.cpu_times()[:2]) > 0.1)  # Python has begun its imports
    analyser.send_signal(signal.SIGINT)
    time.sleep(0.5)  # for a traceback to appear
    worker.send_signal(signal.SIGINT)
    assert worker.wait(60) == 0
    assert "Traceback" not in worker.output()


@pytest.mark.usefixtures("both_databases")
def test_analysers_elsewhere_need_only_the_database(
    redis_server, engine, spawn, monkeypatch, tmp_path
):
    events = [event(f"e-{n}", conversation_id=f"c-{n % 7}") for n in range(400)]
    enqueue(redis_server.client, [Job.carrying({"event": each}, NOBODY) for each in events])
    assert agentaudit("worker", "--burst", "--analysers", "0").returncode == 0
    assert (count(engine, logs), count(engine, log_facts)) == (400, 0)
    monkeypatch.setenv("AUDIT_OVERDUE_SECONDS", "0.01")
    status = json.loads(agentaudit("status", "--json").stdout)
    assert status["pending_analysis"] == 400 and "Analysis is behind" in str(status["warnings"])

    monkeypatch.setenv("AUDIT_REDIS_URL", f"unix://{tmp_path}/nothing")
    monkeypatch.setenv("AUDIT_PRIVATE_KEY_DIR", str(tmp_path / "nothing"))
    assert [one.wait(240) for one in [spawn("analyse", "--burst") for _ in range(2)]] == [0, 0]
    assert count(engine, log_facts) == 400
    with engine.connect() as connection:
        assert not totals.is_damaged(connection)

    (tmp_path / "prices.toml").write_text("[models.m]\ninput = 1\noutput = 2\n")
    monkeypatch.setenv("AUDIT_PRICES", str(tmp_path / "prices.toml"))
    refused = agentaudit("analyse", "--burst")
    assert refused.returncode == 1 and "AUDIT_PRICES" in refused.stderr
