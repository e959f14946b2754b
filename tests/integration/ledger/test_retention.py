import time
from datetime import UTC, datetime, timedelta

import pytest

from agentaudit.shared.queue.jobs import enqueue
from agentaudit.shared.queue.payloads import EventPayload, job_for
from agentaudit.shared.system.settings import Settings
from agentaudit.worker import writer
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.removal import clock, rows, selection
from agentaudit.worker.removal.retention import Retention
from tests.events import days_ago, event
from tests.trails import files_holding, findings


@pytest.fixture
def set_clock(monkeypatch, redis_server):
    """Put the worker's clock so many days ahead and, unless told otherwise, Redis's too."""

    def set_clock(days, of_redis=True):
        class Shifted(datetime):
            @classmethod
            def now(cls, tz=UTC):
                return datetime.now(tz) + timedelta(days=days)

        for module in (clock, selection, writer):
            monkeypatch.setattr(module, "datetime", Shifted)
        ahead = days * 86_400 * of_redis
        monkeypatch.setattr("redis.Redis.time", lambda _: (time.time() + ahead, 0))

    return set_clock


@pytest.fixture
def retain(engine, redis_server, monkeypatch):
    """Start a worker's retention of 30 days, and let it finish."""

    def retain():
        monkeypatch.setenv("AUDIT_RETENTION_DAYS", "30")
        retention = Retention(WorkerContext(Settings.load(), engine), redis_server.client)
        return sum(iter(retention.apply, False))

    return retain


def test_the_worker_prunes_a_few_at_a_time_and_leaves_no_text(
    both_databases, work, kept, engine, context, redis_server, data_dir, set_clock, monkeypatch
):
    said = {"answer": "quokka", "instructions": "Mind the quokka. " * 20}
    runs = [event(f"old-{n}", created_at=days_ago(31), **said) for n in range(5)]
    runs.append(event("new", created_at=days_ago(27), answer="wombat"))
    enqueue(
        redis_server.client, [job_for(EventPayload(context.intake.from_outside(e))) for e in runs]
    )
    work()
    set_clock(2)
    monkeypatch.setenv("AUDIT_RETENTION_DAYS", "30")
    monkeypatch.setattr(rows, "MAX_LOGS", 2)
    assert Retention(WorkerContext(Settings.load(), engine), redis_server.client).apply()
    assert len(kept()) == 4
    work()
    assert (kept(), findings(engine)) == (["new"], [])
    assert not files_holding(data_dir, "quokka") | files_holding(redis_server.folder, "quokka")


def test_a_run_with_a_wrong_date_stays_for_a_day(store, retain, kept, set_clock):
    store(event(created_at="1970-01-02T00:00:00Z"))
    assert (retain(), kept()) == (0, ["e-1"])
    set_clock(1.1)
    assert (retain(), kept()) == (1, [])


@pytest.mark.parametrize("ran_before", [True, False])
def test_a_jump_of_the_clock_pauses_it_over_restarts_until_prune(
    store, retain, kept, set_clock, run, caplog, ran_before, monkeypatch
):
    store(event("a"))
    if ran_before:
        retain()
    set_clock(365)
    retain()
    store(event("stored by the wrong clock"))
    assert (retain(), len(kept())) == (0, 2)
    assert "Retention is paused, because the clock has jumped" in caplog.text
    monkeypatch.setattr("agentaudit.cli.removal.datetime", clock.datetime)
    run("prune", "--older-than", 9999, "--yes")
    retain()
    assert kept() == ["stored by the wrong clock"]


def test_it_goes_on_once_the_clock_is_right_again(store, retain, kept, set_clock):
    store(event("old", created_at=days_ago(31)), event("new"))
    set_clock(365)
    retain()
    set_clock(2)
    assert (retain(), kept()) == (1, ["new"])


def test_a_clock_ahead_of_rediss_pauses_it(store, retain, kept, set_clock, caplog):
    store(event(created_at=days_ago(29)))
    set_clock(2, of_redis=False)
    assert (retain(), kept()) == (0, ["e-1"])
    assert "ahead of Redis's" in caplog.text


def test_a_log_whose_key_is_missing_is_not_marked_as_altered(
    store, retain, kept, set_clock, engine, data_dir
):
    store(event(created_at=days_ago(31)))
    old_key = (data_dir / "keys/signing.pub").read_bytes()
    for name in ("signing.pub", "signing.key"):
        (data_dir / "keys" / name).unlink()
    set_clock(2)
    assert (retain(), kept()) == (1, [])
    with (data_dir / "keys/signing.pub").open("ab") as file:
        file.write(old_key)
    assert findings(engine) == []


def test_erase_warns_before_it_takes_an_edited_log(store, run, sql, kept):
    store(event())
    sql("UPDATE agent_audit_log SET final_answer = 'edited'")
    result = run("erase", "--id", 1, input="n\n")
    assert "were changed after they were stored" in result.stderr
    assert kept() == ["e-1"]
