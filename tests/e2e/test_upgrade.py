"""Each release is installed from git and stores things. Today's code must open all of them."""

import json
import os
import subprocess
import sys

import pytest

from tests.e2e.checkouts import ROOT
from tests.e2e.visits import get
from tests.events import event
from tests.fixtures.make import RICH
from tests.servers import agentaudit, eventually, free_port, stop

pytestmark = pytest.mark.slow

RELEASES = {"1.0": "c4b2c75"}

# For each line on its input, it records the event or waits for it, and prints the state.
AGENT = """
import json, sys, agentaudit
audit = agentaudit.AuditClient()
for line in sys.stdin:
    given = json.loads(line)
    reply = audit.record(**given) if isinstance(given, dict) else audit.wait(given, timeout=60)
    print(reply.state, flush=True)
"""


@pytest.fixture(scope="module", params=RELEASES)
def old_python(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    python = folder / "bin/python"
    packages = [f"git+{ROOT.as_uri()}@{RELEASES[request.param]}", "psycopg[binary]"]
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "-q", *packages], check=True
    )
    return python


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


def is_serving():
    try:
        return request("/healthz")
    except OSError:
        return False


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
