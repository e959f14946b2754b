import json
import random
import sqlite3
import threading
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from agentaudit.shared.queue import keys
from agentaudit.shared.queue.dead_letters import dead_letters
from agentaudit.shared.queue.jobs import Job, enqueue
from agentaudit.shared.queue.payloads import EventPayload, SpansPayload, job_for
from agentaudit.shared.queue.spool import Spool
from agentaudit.shared.queue.status import read_failures, read_statuses
from agentaudit.shared.runs.ids import id_key
from agentaudit.shared.store.database import write_transaction
from agentaudit.shared.store.integrity.checker import erasure_of
from agentaudit.shared.system.settings import Settings
from agentaudit.stack import purge
from agentaudit.worker.removal import rows
from agentaudit.worker.traces import staging
from tests.events import days_ago, event, fake_key
from tests.servers import RedisServer
from tests.trails import files_holding, findings, settle_traces, span

both = pytest.mark.usefixtures("both_databases")


@pytest.fixture
def job(context):
    return lambda *a, **fields: job_for(
        EventPayload(context.intake.from_outside(event(*a, **fields)))
    )


@pytest.fixture
def settle(context, redis_server):
    """Stage spans, and store every trace that waits."""

    def settle(*spans):
        now = datetime.now(UTC)
        with write_transaction(context.engine) as connection:
            staging.stage(connection, spans, None, now)
        settle_traces(context, redis_server.client, now + timedelta(hours=1))

    return settle


@both
@pytest.mark.parametrize(
    ("choice", "left"),
    [(("--user", "李雷"), "cd"), (("--conversation", "chat-2"), "ad"), (("--id", 1), "bcd")],
)
def test_erase_removes_just_those_logs(store, run, kept, engine, sql, choice, left):
    store(
        event("a", user_id="李雷", conversation_id="chat-1"),
        event("b", user_id="李雷", conversation_id="chat-2"),
        event("c", user_id="李雷雷", conversation_id="chat-2"),
        event("d"),
    )
    before = datetime.now(UTC)
    result = run("erase", *choice, "--yes")
    assert result.exit_code == 0, result.output
    assert result.stdout.startswith(f"Logs to remove for good: {4 - len(left)}.")
    assert kept() == list(left)
    assert sql("SELECT count(*) FROM log_search") == [(len(left),)]
    assert findings(engine) == []
    [(entry,)] = sql("SELECT entry FROM ledger_leaf WHERE entry IS NOT NULL")
    assert json.loads(entry).keys() == {"removed_at", "kind", "logs"}
    with engine.connect() as connection:
        times = [erasure_of(connection, Settings.load(), n) for n in range(1, 5)]
    assert [time is None for time in times] == [name in left for name in "abcd"]
    assert all(before <= time <= datetime.now(UTC) for time in times if time)


def test_it_asks_first_and_refuses_what_makes_no_sense(store, run, kept):
    store(event("a", user_id="u"), event("b"))
    assert run("erase", "--user", "u", input="n\n").exit_code == 1
    assert run("prune", "--older-than", 0, input="").exit_code == 1
    for wrong, cause in [
        (("erase",), "Give one of"),
        (("erase", "--user", "u", "--id", 1), "Give one of"),
        (("erase", "--user", ""), "is empty"),
        (("erase", "--conversation", ""), "is empty"),
        (("erase", "--id", 10**30), "no log"),
        (("prune", "--older-than", "nan"), "0 or more"),
        (("prune", "--older-than", -1), "0 or more"),
    ]:
        result = run(*wrong, "--yes")
        assert result.exit_code and cause in result.stderr
    assert run("prune", "--older-than", 1e30, "--yes").exit_code == 0
    assert kept() == ["a", "b"]
    assert run("erase", "--user", "u", input="y\n").exit_code == 0
    assert kept() == ["b"]


def test_an_id_that_was_redacted_is_still_found(store, run, kept):
    store(event("a", user_id=fake_key()), event("b", user_id=fake_key(1)))
    assert fake_key() not in run("erase", "--user", fake_key(), "--yes").output
    assert kept() == ["b"]


@both
def test_earlier_runs_do_not_come_back_but_later_ones_are_stored(store, run, kept):
    store(event("erased", user_id="u"), event("pruned", created_at=days_ago(9)))
    run("erase", "--user", "u", "--yes")
    run("prune", "--older-than", 5, "--yes")
    stored = store(
        event("erased", user_id="u"),
        event("pruned"),
        event("on its way", user_id="u", created_at=days_ago(1)),
        event("later", user_id="u"),
        event("nobody's", created_at=days_ago(1)),
    )
    assert stored == [None, None, None, 3, 4]


@both
def test_prune_goes_by_the_time_of_the_run_in_bounded_steps(
    store, run, kept, sql, engine, monkeypatch
):
    monkeypatch.setattr(rows, "MAX_LOGS", 2)
    store(
        *(
            event(str(age), created_at=days_ago(age))
            for age in (40000, 90, 29.99, 30.01, 31, 45, -5)
        )
    )
    assert "Logs removed: 5." in run("prune", "--older-than", 30, "--yes").stdout
    assert kept() == ["29.99", "-5"]
    assert sql("SELECT count(entry) FROM ledger_leaf") == [(3,)]
    assert findings(engine) == []


@both
def test_large_logs_go_a_few_at_a_time(store, run, sql, engine, monkeypatch):
    monkeypatch.setattr(rows, "MAX_CHARACTERS", 15_000)
    store(*(event(str(n), user_id="u", answer="long " * 2000) for n in range(20)))
    assert "Logs removed: 20." in run("erase", "--user", "u", "--yes").stdout
    assert sql("SELECT count(entry) FROM ledger_leaf") == [(10,)]
    assert findings(engine) == []


@pytest.mark.slow
def test_no_copy_stays_in_pages_that_sqlite_has_rearranged(store, run, data_dir):
    """With `secure_delete` but no VACUUM, this finds text."""
    chance = random.Random(1)
    owners = [chance.randrange(12) for _ in range(1200)]
    store(
        *(
            event(
                f"e{n}",
                user_id=f"person{u:02}",
                answer=f"quokka{u:02} " + "." * chance.randrange(900),
            )
            for n, u in enumerate(owners)
        )
    )
    for owner in range(11):
        assert run("erase", "--user", f"person{owner:02}", "--yes").exit_code == 0
        assert not files_holding(data_dir, f"quokka{owner:02}")
        assert not files_holding(data_dir, f"person{owner:02}")
    assert files_holding(data_dir, "quokka11") == {"audit.db"}


def test_a_long_reader_is_waited_for_or_told_of(store, run, data_dir, monkeypatch):
    store(event("a", user_id="u", answer="quokkaquokka"))
    with closing(sqlite3.connect(data_dir / "audit.db", check_same_thread=False)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM agent_audit_log").fetchall()
        with monkeypatch.context() as patch:
            patch.setattr(purge, "READER_TIMEOUT_SECONDS", 0)
            result = run("erase", "--user", "u", "--yes")
        assert (result.exit_code, "keeps reading" in result.stderr) == (1, True)
        assert files_holding(data_dir, "quokkaquokka")
        threading.Timer(1, reader.rollback).start()
        assert run("erase", "--user", "u", "--yes").exit_code == 0
        assert not files_holding(data_dir, "quokkaquokka")


@both
def test_waiting_runs_of_the_person_go_and_others_stay(
    store, run, job, work, kept, redis_server, data_dir
):
    redis, spool = redis_server.client, Spool(Settings.load())
    hers, his = {"user_id": "alice", "answer": "quokka"}, {"user_id": "bob", "answer": "wombat"}
    store(event("alice-dead"), event("bob-dead"))
    enqueue(
        redis,
        [
            job("alice-dead", **hers, conversation_id="c"),
            job("bob-dead", **his, conversation_id="c"),
        ],
    )
    enqueue(redis, [Job(job("alice-torn", **hers).call[:-9] + b',"user_id":"alice"'), Job(b"\xff")])
    work()
    assert len(list(dead_letters(redis))) == 4
    enqueue(redis, [job("alice-queued", **hers, created_at=days_ago(-1)), job("bob-queued", **his)])
    spool.add([job("alice-spooled", **hers), job("bob-spooled", **his)])

    result = run("erase", "--user", "alice", "--yes")
    assert result.exit_code == 0, result.output
    assert "dead letters: 4." in result.stdout and "were left: 1." in result.stdout
    for text in ("quokka", "alice"):
        assert not files_holding(redis_server.folder, text) | files_holding(spool.folder, text)
    assert files_holding(redis_server.folder, "wombat") and files_holding(spool.folder, "wombat")
    assert {letter.sender.event_id for letter in dead_letters(redis)} == {"bob-dead", ""}
    assert [failure.event_id for failure in read_failures(redis, "c")[0]] == ["bob-dead"]
    assert redis.ttl(keys.FAILURES + id_key("c")) > 0
    assert "erased" in read_statuses(redis, ["alice-queued"])[0].error
    enqueue(redis, [job for _, job in spool.jobs()])
    work()
    assert kept()[2:] == ["bob-queued", "bob-spooled"]


def test_another_removal_spares_the_persons_later_jobs(store, run, work, kept, redis_server):
    store(event("a", user_id="alice"), event("b"))
    run("erase", "--user", "alice", "--yes")
    enqueue(
        redis_server.client,
        [Job(job_for(EventPayload(event("later", user_id="alice", conversation_id=""))).call)],
    )
    run("erase", "--id", 2, "--yes")
    work()
    assert kept() == ["later"]


@both
def test_a_trace_goes_whole_wherever_its_spans_wait(
    run, context, sql, redis_server, work, settle, kept
):
    """Only the root names the person. Traces 1 and 2 are hers, and each is half staged."""
    with write_transaction(context.engine) as connection:
        staged = [span(1, 1, "quokka", user_id="alice"), span(2, 2, "quokka"), span(3, 2, "wombat")]
        staging.stage(connection, staged, None, datetime.now(UTC))
    queued = [span(1, 2, "quokka"), span(2, 1, "quokka", user_id="alice"), span(3, 1, "wombat")]
    enqueue(redis_server.client, [job_for(SpansPayload(queued, None))])
    assert run("erase", "--user", "alice", "--yes").exit_code == 0
    assert not files_holding(redis_server.folder, "quokka")
    assert ["quokka" in text for (text,) in sql("SELECT spans FROM staged_spans")] == [False]
    work()
    settle(span(1, 3, "quokka"), span(2, 3, "quokka"))
    assert kept() == [f"{3:032x}"]


@both
def test_a_traces_additions_go_with_it(run, settle, kept):
    settle(span(1, 1, "first"), span(2, 1, "other"))
    settle(span(1, 2, "late"), span(2, 2, "late"))
    assert len(kept()) == 4
    result = run("erase", "--id", kept().index(f"{1:032x}") + 1, "--yes")
    assert "Logs removed: 2." in result.stdout
    settle(span(1, 3, "later still"))
    assert [key[:32] for key in kept()] == [f"{2:032x}"] * 2


def test_with_redis_down_the_rest_is_done_and_a_second_run_finishes(
    store, run, job, kept, redis_server
):
    enqueue(redis_server.client, [job("a", answer="quokka")])
    store(event("a", answer="quokka"))
    redis_server.kill()
    result = run("erase", "--id", 1, "--yes")
    assert (result.exit_code, kept()) == (1, [])
    assert "still be in Redis" in result.stderr and "again" in result.stderr
    assert files_holding(redis_server.start().folder, "quokka")
    assert run("erase", "--id", 1, "--yes").exit_code == 0
    assert not files_holding(redis_server.folder, "quokka")


def test_a_redis_that_refuses_to_rewrite_is_told_of(store, run, kept, tmp_path, monkeypatch):
    server = RedisServer(tmp_path / "redis", "--rename-command", "BGREWRITEAOF", "").start()
    monkeypatch.setenv("AUDIT_REDIS_URL", server.url)
    store(event("a"))
    try:
        result = run("erase", "--id", 1, "--yes")
    finally:
        server.kill()
    assert (result.exit_code, kept(), "must allow BGREWRITEAOF" in result.stderr) == (1, [], True)


def test_a_redis_snapshot_is_rewritten_too(engine, run, job, redis_server):
    redis_server.client.config_set("save", "3600 1")
    enqueue(redis_server.client, [job("a", user_id="u", answer="quokka")])
    redis_server.client.save()
    assert "dump.rdb" in files_holding(redis_server.folder, "quokka")
    assert run("erase", "--user", "u", "--yes").exit_code == 0
    assert not files_holding(redis_server.folder, "quokka")


def test_feedback_does_not_outlive_a_run_that_was_erased_on_arrival(store, run, add_note, sql):
    run("erase", "--user", "gone", "--yes")
    assert store(event("late", user_id="gone", created_at=days_ago(1))) == [None]
    add_note("late", "feedback", "down")
    assert sql("SELECT * FROM waiting_note") == []
