"""The client against a real Redis that hangs, dies or is full."""

import subprocess
import sys

import pytest

from agentaudit import AuditClient
from agentaudit.shared.queue import keys, outbox
from agentaudit.shared.queue.health import read_health
from tests.events import event
from tests.servers import eventually


def python(program):
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_a_hanging_redis_is_waited_for_once_and_nothing_doubles(redis_server, monkeypatch):
    audit = AuditClient()
    audit.record(**event("before"))
    tries = []
    attempt = outbox.Outbox._enqueue
    monkeypatch.setattr(outbox.Outbox, "_enqueue", lambda *a: tries.append(1) or attempt(*a))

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
