"""The client against a real Redis that hangs, dies, is full or is slow."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentaudit import AuditClient, AuditWriteError
from agentaudit.shared.queue import keys, outbox
from agentaudit.shared.queue.health import read_health
from tests.events import event
from tests.servers import Link, eventually


def python(program):
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_a_hanging_redis_is_waited_for_once_and_nothing_doubles(redis_server, monkeypatch):
    audit = AuditClient()
    audit.record(**event("before"))
    tries = []
    attempt = outbox.Outbox._try_to_send
    monkeypatch.setattr(outbox.Outbox, "_try_to_send", lambda *a: tries.append(1) or attempt(*a))

    redis_server.pause()
    assert {audit.record(**event(f"e-{number}")).state for number in range(5)} == {"spooled"}
    assert audit.poll_failures() == []
    assert len(tries) == 1

    redis_server.resume()  # it now runs the command whose answer the client gave up on
    eventually(lambda: audit.status("e-4").state == "queued")
    assert redis_server.client.llen(keys.QUEUE) == 6


def test_a_full_redis_spools(redis_server):
    audit = AuditClient()
    redis_server.client.config_set("maxmemory", 1)
    assert audit.record(**event("e")).state == "spooled"
    redis_server.client.config_set("maxmemory", 0)
    eventually(lambda: audit.status("e").state == "queued")


def test_a_queued_event_survives_a_kill_of_redis(redis_server, work):
    audit = AuditClient()
    eventually(lambda: audit.record(**event("e")).state == "queued")
    redis_server.kill()
    redis_server.start()
    work()
    assert audit.wait("e", timeout=30).state == "stored"


@pytest.mark.slow
@pytest.mark.parametrize("drainer", ["client", "worker"])
def test_the_spool_of_a_dead_writer_is_drained(redis_server, spawn, drainer):
    redis_server.kill()
    python("import agentaudit, os; agentaudit.AuditClient().record('s', 'S', 'q'); os._exit(0)")
    redis_server.start()
    alive = AuditClient() if drainer == "client" else spawn("worker")

    def arrived():
        health = read_health(redis_server.client)
        return health.depth + health.counters["stored"] == 1

    assert eventually(arrived) and alive


@pytest.mark.parametrize("redis_is_up", [True, False])
def test_a_client_made_before_fork_works_in_each_child(redis_server, work, redis_is_up):
    if not redis_is_up:
        redis_server.kill()
    python("""
import agentaudit, os
audit = agentaudit.AuditClient()
audit.record("s", "S", "parent")
for child in range(4):
    if os.fork() == 0:
        for _ in range(10):
            audit.record("s", "S", "child")
        os._exit(0)
assert [os.wait()[1] for _ in range(4)] == [0] * 4
""")
    if not redis_is_up:
        redis_server.start()
    audit = AuditClient()
    eventually(lambda: redis_server.client.llen(keys.QUEUE) == 41 and audit)
    work()
    assert read_health(redis_server.client).counters["stored"] == 41


@pytest.fixture
def link(redis_server, monkeypatch):
    link = Link(redis_server.port)
    monkeypatch.setenv("AUDIT_REDIS_URL", f"redis://127.0.0.1:{link.port}")
    yield link
    link.close()


@pytest.fixture
def no_spool(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AUDIT_DATA_DIR", str(tmp_path / "file" / "data"))


def queued_ids(redis):
    jobs = redis.lrange(keys.QUEUE, 0, -1)
    return [redis.hget(keys.JOB.encode() + job, "audit_event").decode() for job in jobs]


@pytest.mark.slow
def test_a_large_run_crosses_a_slow_link_and_holds_up_no_other(redis_server, link, monkeypatch):
    monkeypatch.setattr(outbox, "LONG_TIMEOUT_SECONDS", 1)
    link.bytes_a_second = 1e6
    audit = AuditClient(redis_timeout_seconds=0.1)
    assert audit.record(**event("large", answer="word " * 800_000)).state == "spooled"
    audit.record(**event("small"))
    eventually(lambda: len(queued_ids(redis_server.client)) == 2)
    assert queued_ids(redis_server.client) == ["small", "large"]


@pytest.mark.slow
def test_a_run_that_redis_will_not_take_holds_up_no_other(redis_server):
    redis = redis_server.client
    redis.config_set("proto-max-bulk-len", "1mb")
    redis.config_set("maxmemory", 1)
    audit = AuditClient()
    audit.record(**event("large", answer="word " * 300_000))
    audit.record(**event("small"))
    redis.config_set("maxmemory", 0)
    eventually(lambda: queued_ids(redis) == ["small"] and audit._outbox._deferred)
    assert audit.status("large").state == "spooled"
    redis.config_set("proto-max-bulk-len", "512mb")
    eventually(lambda: queued_ids(redis) == ["small", "large"])


def test_a_slow_redis_is_waited_for_once_and_still_tells_a_status(link, monkeypatch):
    audit = AuditClient(redis_timeout_seconds=0.05)
    tries = []
    attempt = outbox.Outbox._try_to_send
    monkeypatch.setattr(outbox.Outbox, "_try_to_send", lambda *a: tries.append(1) or attempt(*a))
    link.reply_delay = 0.1
    for name in "abc":
        assert audit.record(**event(name)).state == "spooled"
        eventually(lambda name=name: audit.status(name).state == "queued")
    assert len(tries) == 1

    link.reply_delay = 0
    eventually(lambda: audit.record(**event()).state == "queued")


def test_with_no_spool_the_client_sits_out_a_pause(redis_server, no_spool):
    audit = AuditClient(redis_timeout_seconds=0.05)
    redis_server.pause()
    threading.Timer(0.5, redis_server.resume).start()
    assert audit.record(**event("e")).state == "queued"
    assert queued_ids(redis_server.client) == ["e"]


def test_an_unsure_send_is_not_called_unrecorded(redis_server, no_spool, monkeypatch):
    monkeypatch.setattr(outbox, "LONG_TIMEOUT_SECONDS", 0.2)
    audit = AuditClient(redis_timeout_seconds=0.1)
    eventually(lambda: audit.status("e") and audit._outbox.is_available)
    redis_server.pause()
    with pytest.raises(AuditWriteError, match=r"may have been recorded.*'e'") as caught:
        audit.record(**event("e"))
    assert "not recorded" not in str(caught.value)

    redis_server.kill()
    with pytest.raises(AuditWriteError, match="was not recorded"):
        AuditClient().record(**event("e"))


def test_150_threads_need_no_spool(redis_server, no_spool):
    audit = AuditClient()
    redis_server.pause()  # so that all hold a connection at once
    threading.Timer(1, redis_server.resume).start()
    with ThreadPoolExecutor(150) as threads:
        receipts = list(threads.map(lambda n: audit.record(**event(f"e-{n}")), range(150)))
    assert sorted(queued_ids(redis_server.client)) == sorted(r.event_id for r in receipts)
