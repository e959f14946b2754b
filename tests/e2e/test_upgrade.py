"""Each release is installed from git and stores things. Today's code must open all of them."""

import json
import os
import signal
import subprocess
from datetime import UTC, datetime, timedelta

import pytest

from agentaudit import AuditClient
from agentaudit.api.app import create_app
from agentaudit.shared.queue.health import read_health
from agentaudit.shared.queue.jobs import enqueue
from agentaudit.shared.queue.payloads import EvidencePayload, job_for
from agentaudit.shared.store.database import write_transaction
from agentaudit.worker.traces import TraceScheduler, stage
from tests.e2e.releases import AGENT, KILLED_MIGRATION, RELEASES, install_release
from tests.e2e.visits import get, is_serving
from tests.events import event
from tests.fixtures.make import RICH
from tests.servers import agentaudit, eventually, free_port, stop
from tests.trails import findings, span


@pytest.fixture(scope="module", params=RELEASES)
def old_python(request, tmp_path_factory):
    return install_release(request.param, tmp_path_factory.mktemp("release"))


@pytest.fixture
def old(old_python):
    def run(*arguments):
        command = [old_python, "-m", "agentaudit", *arguments]
        return subprocess.check_output(command, text=True, timeout=300)

    return run


@pytest.fixture
def old_agent(old_python, both_databases, redis_server):
    """Start a client of the release. It gives a function that makes the client act."""
    processes = []

    def start(**variables):
        process = subprocess.Popen(
            [old_python, "-c", AGENT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | variables,
        )
        processes.append(process)

        def ask(given):
            print(json.dumps(given), file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        return ask

    yield start
    for process in processes:
        stop(process)


def request(path, body=None, token=None):
    return get(f"http://127.0.0.1:{os.environ['AUDIT_PORT']}{path}", token, body)


def post_span(trace_id, parent=""):
    attributes = {"openinference.span.kind": "LLM", "input.value": f"question {trace_id[0]}"}
    span = {"traceId": trace_id, "spanId": "cd" * 8, "parentSpanId": parent}
    span["attributes"] = [{"key": k, "value": {"stringValue": v}} for k, v in attributes.items()]
    request("/v1/traces", {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]})


def by_event_id(export):
    return {log["event_id"]: log for log in map(json.loads, export.splitlines())}


def test_all_that_a_release_stored_opens_while_its_client_sends(
    old, old_python, old_agent, spawn, tmp_path, monkeypatch
):
    old("migrate")
    old_server = spawn("serve", command=[old_python, "-m", "agentaudit"])
    eventually(is_serving)
    agent = old_agent()
    assert agent(event("stored", **RICH)) == "queued"
    assert agent(event("erased", user_id="u-gone")) == "queued"
    assert agent(event("stored", answer="A dead letter, since its id is taken.")) == "queued"
    post_span("a" * 32, parent="ef" * 8)  # with no root, it stays in staging
    old("worker", "--burst")
    old("erase", "--user", "u-gone", "--yes")
    before = by_event_id(old("export"))
    (tmp_path / "checkpoint.json").write_text(old("checkpoint"))
    (tmp_path / "proof.json").write_text(json.dumps(request("/api/v1/logs/1/proof")))
    assert agent(event("queued", **RICH)) == "queued"
    post_span("b" * 32)
    token = old("token", "create", "reader", "--role", "read", "--scenario", "refunds").strip()
    stop(old_server)
    cut_off = old_agent(AUDIT_REDIS_URL=f"redis://127.0.0.1:{free_port()}/0")
    assert cut_off(event("spooled", **RICH)) == "spooled"

    assert subprocess.run(KILLED_MIGRATION).returncode == -signal.SIGKILL
    assert by_event_id(old("export")) == before

    monkeypatch.setenv("AUDIT_TRACE_TIMEOUT_SECONDS", "0.001")
    spawn("up")
    assert agent(event("during", **RICH)) == "queued"
    eventually(is_serving)
    assert agent(event("after", **RICH)) == "queued"
    assert agent(event("erased", user_id="u-gone")) == "queued"
    sent = ("queued", "spooled", "during", "after")
    assert [agent(name) for name in (*sent, "erased")] == [*["stored"] * 4, "failed"]

    wanted = {"stored", *sent, "a" * 32, "b" * 32}
    eventually(lambda: set(by_event_id(agentaudit("export").stdout)) == wanted)
    logs = by_event_id(agentaudit("export").stdout)
    assert before["stored"].items() <= logs["stored"].items()
    for name in sent:
        differing = {key for key, value in before["stored"].items() if value != logs[name][key]}
        assert differing == {"id", "event_id", "stored_at"}
    found = agentaudit("export", "--search", "政策 refund", "--tool", "lookup_order").stdout
    assert set(by_event_id(found)) == {"stored", *sent}
    assert "its id is taken" not in found
    assert "stored already" in agentaudit("failures", "list").stdout
    assert "Record intact" in request("/audit/1/", token=token)

    assert agentaudit("verify", "--checkpoint", tmp_path / "checkpoint.json").returncode == 0
    assert agentaudit("check-proof", tmp_path / "proof.json").returncode == 0
    proof = request("/api/v1/logs/1/proof", token=token)
    (tmp_path / "new-proof.json").write_text(json.dumps(proof))
    assert old("check-proof", tmp_path / "new-proof.json"), "an old log's proof keeps its format"


def test_a_releases_worker_that_still_runs_loses_no_new_job(
    old_python, both_databases, redis_server, spawn, request
):
    old_worker = spawn("worker", command=[old_python, "-m", "agentaudit"])
    audit = AuditClient()
    audit.record(**event("before"))
    assert audit.wait("before", timeout=60).state == "stored"
    context, work = request.getfixturevalue("context"), request.getfixturevalue("work")  # migrates
    web = create_app().test_client()

    steps = [{"kind": "model", "output": "Let me look."}]
    audit.record(**event("during", instructions="Be brief.", steps=steps))
    assert audit.wait("during", timeout=60).state == "stored"
    audit.feedback("before", "down", "不对")
    web.get("/api/v1/logs/1")
    enqueue(redis_server.client, [job_for(EvidencePayload("ab" * 32))])
    eventually(lambda: read_health(redis_server.client).dead_letters == 3)

    old_worker.send_signal(signal.SIGSTOP)  # or it would store the trace itself
    with write_transaction(context.engine) as connection:
        stage(connection, [span(1, 1, "traced")], None, datetime.now(UTC))
    scheduler = TraceScheduler(context, redis_server.client)
    scheduler.schedule_at(datetime.now(UTC) + timedelta(hours=1))
    old_worker.send_signal(signal.SIGCONT)
    eventually(lambda: read_health(redis_server.client).dead_letters == 4)
    scheduler.schedule_traces()
    stop(old_worker)

    assert agentaudit("failures", "list").stdout.count("holds neither an event nor spans") == 4
    agentaudit("failures", "replay")
    work()
    assert read_health(redis_server.client).dead_letters == 0
    [access] = json.loads(agentaudit("access", "--id", 1, "--json").stdout)
    assert access["action"] == "view"
    [note] = web.get("/api/v1/logs/1/notes").json["items"]
    assert note["comment"] == "不对"
    logs = by_event_id(web.get("/api/v1/export").text)
    assert set(logs) == {"before", "during", f"{1:032x}"}
    assert logs["during"]["metadata"] == {"instructions": "Be brief.", "steps": steps}
    assert web.get("/api/v1/stats").json["total"]["runs"] == 3
    assert findings(context.engine) == []
