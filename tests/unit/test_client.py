import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import fakeredis
import pytest

from agentaudit import AgentResult, AuditClient, AuditWriteError, SetupError, redact
from agentaudit.client import blocks
from agentaudit.shared.queue import keys, outbox
from agentaudit.shared.queue import transport as redis_transport
from agentaudit.shared.redaction import Redactor
from agentaudit.shared.system.settings import Settings
from agentaudit.testing import capture
from tests.events import fake_key
from tests.servers import eventually


@pytest.fixture
def server(monkeypatch):
    server = fakeredis.FakeServer()
    monkeypatch.setattr(
        redis_transport, "open_redis", lambda *_: fakeredis.FakeRedis(server=server)
    )
    # fakeredis's Lua has no cjson, so the one script of the client is left to the real Redis.
    monkeypatch.setattr(
        redis_transport,
        "enqueue",
        lambda redis, jobs, _: [redis.ping(), *(redis.rpush(keys.QUEUE, job.call) for job in jobs)],
    )
    return server


def test_the_client_warns_once_spools_and_drains_by_itself(server, caplog):
    audit = AuditClient()
    assert audit.record("s", "S", "first").state == "queued"
    server.connected = False
    receipts = [audit.record("s", "S", "later") for _ in range(3)]
    assert {receipt.state for receipt in receipts} == {"spooled"}
    assert audit.status(receipts[0].event_id).state == "spooled"
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert "agentaudit up" in caplog.text

    server.connected = True
    eventually(lambda: fakeredis.FakeRedis(server=server).llen(keys.QUEUE) == 4)
    eventually(lambda: audit.record("s", "S", "last").state == "queued")


def test_an_event_that_is_nowhere_safe_raises(server):
    server.connected = False
    audit = AuditClient(max_spool_bytes=0)
    with pytest.raises(AuditWriteError, match=r"spool is full.*Redis"):
        audit.record("s", "S", "q")
    server.connected = True
    assert audit.record("s", "S", "q").state == "queued"


def test_the_client_tells_of_its_own_overdue_events_once(server):
    server.connected = False
    audit = AuditClient(overdue_seconds=0.001)
    audit.record("s", "S", "q", event_id="late", conversation_id="c-1")
    [failure] = eventually(lambda: audit.poll_failures("c-1"))
    assert (failure.event_id, failure.scenario_id, failure.will_retry) == ("late", "s", True)
    assert audit.poll_failures("c-1") == audit.poll_failures("c-2") == []


def test_nothing_goes_on_when_redaction_fails(monkeypatch):
    def broken(self, value):
        raise RuntimeError(value)

    monkeypatch.setattr(Redactor, "redact", broken)
    with capture() as events, pytest.raises(AuditWriteError) as caught:
        AuditClient().record("s", "S", fake_key())
    assert events == []
    assert fake_key() not in str(caught.value)
    assert caught.value.__context__ is None


def test_capture_sees_what_an_existing_client_records():
    audit = AuditClient()
    with capture() as events:
        receipt = audit.record("s", "S", f"use {fake_key()}", AgentResult(answer="好"))
        assert audit.wait(receipt.event_id).state == "stored"
        assert audit.status(audit.feedback(receipt.event_id, "up").event_id).state == "stored"
        assert audit.poll_failures() == []
    [event] = events
    assert event["agent_result"]["answer"] == "好"
    assert event["user_input"].startswith("use [REDACTED")


def test_run_times_the_block_unless_the_result_says():
    with capture() as events:
        with AuditClient().run("s", "S", "q", conversation_id="c") as run:
            run.result = {"answer": "a"}
        with AuditClient().run("s", "S", "q") as timed:
            timed.result = AgentResult(latency_ms=12345)
    assert events[0]["event_id"] == run.receipt.event_id
    assert events[0]["conversation_id"] == "c"
    assert events[0]["agent_result"]["status"] == "success"
    assert events[0]["agent_result"]["latency_ms"] is not None
    assert events[1]["agent_result"]["latency_ms"] == 12345


def test_run_records_an_exception_without_its_secret_and_raises_it():
    partial = AgentResult(tool_calls=[{"name": "lookup"}], status="ok")
    with capture() as events, pytest.raises(KeyError), AuditClient().run("s", "S", "q") as run:
        run.result = partial
        raise KeyError(fake_key())
    result = events[0]["agent_result"]
    assert (result["status"], result["tool_calls"]) == ("failed", [{"name": "lookup"}])
    assert result["error"].startswith("KeyError: '[REDACTED")
    assert partial.status in ("ok", "success")


def test_an_audit_failure_does_not_hide_the_agents_exception(server):
    server.connected = False
    with pytest.raises(KeyError), AuditClient(max_spool_bytes=0).run("s", "S", "q"):
        raise KeyError("mine")


def test_arecord_leaves_the_loop_free(monkeypatch):
    loop_ran = threading.Event()
    monkeypatch.setattr(outbox.Outbox, "send", lambda *_: loop_ran.wait(30) and "queued")

    async def main():
        asyncio.get_running_loop().call_later(0.01, loop_ran.set)
        return await AuditClient().arecord("s", "S", "q", None, event_id="e")

    assert asyncio.run(main()).state == "queued"


def test_a_cancelled_async_run_is_recorded():
    async def agent():
        async with AuditClient().run("s", "S", "q"):
            await asyncio.sleep(60)

    with capture() as events, pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(agent(), 0.05))
    assert "CancelledError" in events[0]["agent_result"]["error"]


def test_an_async_run_does_not_wait_for_the_loops_busy_executor():
    release = threading.Event()

    async def agent():
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(1))
        busy = loop.run_in_executor(None, release.wait, 30)
        async with AuditClient().run("s", "S", "q"):
            pass
        was_still_busy = not busy.done()
        release.set()
        return was_still_busy

    with capture() as events:
        assert asyncio.run(agent())
    assert len(events) == 1


def test_an_async_run_is_timed_before_it_waits_for_a_thread(monkeypatch):
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)

    async def late(function, *arguments):
        clock.now += 3
        function(*arguments)

    async def agent():
        async with AuditClient().run("s", "S", "q"):
            clock.now += 0.01

    monkeypatch.setattr(blocks, "time", clock)
    monkeypatch.setattr(blocks, "off_the_loop", late)
    with capture() as events:
        asyncio.run(agent())
    assert events[0]["agent_result"]["latency_ms"] == 10


def test_capture_leaves_the_spool_alone(server):
    server.connected = False
    audit = AuditClient()
    audit.record("s", "S", "before", event_id="before")
    with capture() as events:
        assert audit.record("s", "S", "inside").state == "queued"
        audit._outbox.drain()
    assert [event["user_input"] for event in events] == ["inside"]
    assert audit.status("before").state == "spooled"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AUDIT_PORT", "tcp://10.0.0.1:80"),
        ("AUDIT_PORT", "http"),
        ("AUDIT_RETENTION_DAYS", "for ever"),
        ("AUDIT_DATABASE_URL_FILE", "/only/on/servers"),
        ("AUDIT_TOKEN_FILE", "/only/for/curl"),
        ("AUDIT_PRIVATE_KEY_DIR", "~nobody-at-all/keys"),
    ],
)
def test_a_client_checks_only_the_settings_that_it_uses(server, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert AuditClient().record("s", "S", "q").state == "queued"
    assert redact("plain") == "plain"


def test_a_client_still_refuses_a_wrong_redaction_setting(monkeypatch):
    monkeypatch.setenv("AUDIT_REDACT_PII", "perhaps")
    with pytest.raises(SetupError, match="AUDIT_REDACT_PII"):
        AuditClient()


def test_a_user_with_no_home_has_a_data_folder(monkeypatch):
    def unlisted(uid):
        raise KeyError(uid)

    for name in ("HOME", "XDG_DATA_HOME", "AUDIT_DATA_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", unlisted)
    assert Settings.load_for_client().data_dir == Path("/var/lib/agentaudit")
    with pytest.raises(SetupError, match=r"AUDIT_DATA_DIR.*no home"):
        Settings.load_for_client(data_dir="~/audit")
