"""Each release is installed from git and stores things. Today's code must open all of them."""

import json
import os
import signal
import subprocess
from datetime import UTC, datetime, timedelta
from functools import cache

import pytest

from agentaudit import AuditClient
from agentaudit.api.app import create_app
from agentaudit.shared.queue.health import read_health
from agentaudit.shared.queue.jobs import enqueue
from agentaudit.shared.queue.payloads import EvidencePayload, job_for
from agentaudit.shared.store.database import REVISION, open_database, revision_of, write_transaction
from agentaudit.shared.system.settings import Settings
from agentaudit.worker.traces.scheduling import TraceScheduler
from agentaudit.worker.traces.staging import stage
from tests.e2e.releases import AGENT, KILLED_MIGRATION, RELEASES, install_release
from tests.e2e.visits import get, is_serving
from tests.events import days_ago, event
from tests.fixtures.make import RICH, WITH_STEPS
from tests.servers import agentaudit, eventually, free_port, stop
from tests.trails import findings, span

every_release = pytest.mark.parametrize("release", RELEASES)
releases_with_notes = pytest.mark.parametrize("release", [v for v in RELEASES if v != "1.0"])


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    return cache(lambda version: install_release(version, tmp_path_factory.mktemp("release")))


@pytest.fixture
def old_python(install, release):
    """The release's Python. With `-I`, no PYTHONPATH can put today's code in its place."""
    return [install(release), "-I"]


@pytest.fixture
def old(old_python):
    def run(*arguments):
        command = [*old_python, "-m", "agentaudit", *arguments]
        return subprocess.check_output(command, text=True, timeout=300)

    return run


@pytest.fixture
def old_agent(old_python, both_databases, redis_server):
    """Start a client of the release. It gives a function that makes the client act."""
    processes = []

    def start(**variables):
        process = subprocess.Popen(
            [*old_python, "-c", AGENT],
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


def assert_kept(old_items, new_items):
    """Each item still has all that it had. It may have gained fields."""
    for old_item, new_item in zip(old_items, new_items, strict=True):
        assert old_item.items() <= new_item.items()


def kill_pending_migration():
    engine = open_database(Settings.load())
    with engine.connect() as connection:
        revision = revision_of(connection)
    engine.dispose()
    if revision != REVISION:
        assert subprocess.run(KILLED_MIGRATION).returncode == -signal.SIGKILL


@every_release
def test_all_that_a_release_stored_opens_while_its_client_sends(
    old, old_python, old_agent, spawn, tmp_path, monkeypatch
):
    old("migrate")
    old_server = spawn("serve", command=[*old_python, "-m", "agentaudit"])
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

    kill_pending_migration()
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


@releases_with_notes
def test_a_releases_notes_holds_accesses_and_evidence_open_whole(
    old, old_python, old_agent, spawn, tmp_path
):
    old("migrate")
    old_server = spawn("serve", command=[*old_python, "-m", "agentaudit"])
    eventually(is_serving)
    agent = old_agent()
    for name in ("held", "released"):
        fields = WITH_STEPS | {"user_id": f"u-{name}", "conversation_id": f"c-{name}"}
        assert agent(event(name, **fields)) == "queued"
    assert agent(["held", "down", "不对"]) == "queued"
    assert agent(["late", "up", "This waits for its run."]) == "queued"
    old("worker", "--burst")
    token = old("token", "create", "ann", "--role", "review").strip()
    request("/api/v1/logs/1/reviews", {"verdict": "wrong", "note": "It is 14 days."}, token)
    request("/api/v1/logs/1", token=token)
    old("worker", "--burst")
    old("hold", "add", "--user", "u-held", "--reason", "Complaint 77")
    released = old("hold", "add", "--conversation", "c-released", "--reason", "A mistake")
    old("hold", "release", released.strip())
    old("evidence", "--conversation", "c-held", "--output", tmp_path / "old.zip")
    logs = by_event_id(old("export"))
    notes = request("/api/v1/logs/1/notes", token=token)["items"]
    stop(old_server)
    old("worker", "--burst")
    holds = old("hold", "list")
    accesses = json.loads(old("access", "--id", "1", "--json"))
    (tmp_path / "checkpoint.json").write_text(old("checkpoint"))
    assert [note["kind"] for note in notes] == ["feedback", "review"]
    assert {"view", "export", "evidence"} <= {access["action"] for access in accesses}
    assert "Complaint 77" in holds and "A mistake" not in holds

    kill_pending_migration()
    assert old("hold", "list") == holds

    assert agentaudit("migrate").returncode == 0
    assert agentaudit("hold", "list").stdout == holds
    assert_kept(accesses, json.loads(agentaudit("access", "--id", 1, "--json").stdout))
    spawn("up")
    eventually(is_serving)
    assert_kept(logs.values(), by_event_id(agentaudit("export").stdout).values())
    assert_kept(notes, request("/api/v1/logs/1/notes", token=token)["items"])
    assert "Record intact" in request("/audit/1/", token=token)

    assert agent(event("late")) == "queued"
    assert agent("late") == "stored"
    [waited] = eventually(lambda: request("/api/v1/logs/3/notes", token=token)["items"])
    assert (waited["rating"], waited["comment"]) == ("up", "This waits for its run.")

    agentaudit("erase", "--user", "u-held", "--yes")
    assert agentaudit("erase", "--user", "u-released", "--yes").returncode == 0
    assert set(by_event_id(agentaudit("export").stdout)) == {"held", "late"}
    assert_kept(notes, request("/api/v1/logs/1/notes", token=token)["items"])

    assert agentaudit("verify", "--checkpoint", tmp_path / "checkpoint.json").returncode == 0
    assert agentaudit("check-proof", tmp_path / "old.zip").returncode == 0
    agentaudit("evidence", "--conversation", "c-held", "--output", tmp_path / "new.zip")
    assert agentaudit("check-proof", tmp_path / "new.zip").returncode == 0


@pytest.fixture
def old_worker(old_python, both_databases, redis_server, spawn):
    """A release's worker, which has stored the run "before"."""
    worker = spawn("worker", command=[*old_python, "-m", "agentaudit"])
    audit = AuditClient()
    audit.record(**event("before"))
    assert audit.wait("before", timeout=60).state == "stored"
    return worker


@releases_with_notes
def test_a_releases_worker_that_still_runs_stores_runs_and_notes(old_worker, request):
    audit = AuditClient()
    context, work = request.getfixturevalue("context"), request.getfixturevalue("work")  # migrates

    audit.record(**event("during", **WITH_STEPS))
    feedback = audit.feedback("during", "down", "不对")
    assert audit.wait(feedback.event_id, timeout=60).state == "stored"
    stop(old_worker)

    work()
    web = create_app().test_client()
    assert web.get("/api/v1/logs/2").json["instructions"] == WITH_STEPS["instructions"]
    assert [note["comment"] for note in web.get("/api/v1/logs/2/notes").json["items"]] == ["不对"]
    assert web.get("/api/v1/stats").json["total"]["runs"] == 2
    assert findings(context.engine) == []


@pytest.mark.parametrize("release", ["1.0"])
def test_a_releases_worker_that_still_runs_loses_no_new_job(old_worker, redis_server, request):
    audit = AuditClient()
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


@every_release
def test_a_release_removes_nothing_from_a_migrated_database_and_goes_on_storing(
    release, old_python, both_databases, redis_server, spawn, request
):
    command = [*old_python, "-m", "agentaudit"]
    old_worker = spawn("worker", command=command, env=os.environ | {"AUDIT_RETENTION_DAYS": "1e-6"})
    audit = AuditClient()
    audit.record(**event("before"))
    assert audit.wait("before", timeout=60).state == "stored"
    engine = request.getfixturevalue("engine")  # migrates
    for name in ("held", "free"):
        audit.record(**event(name, user_id=name, created_at=days_ago(9)))
        assert audit.wait(name, timeout=60).state == "stored"
    number = agentaudit("hold", "add", "--user", "held", "--reason", "why").stdout.strip()
    with write_transaction(engine) as connection:
        stage(connection, [span(1, 2, "waits", "held")], None, datetime.now(UTC))

    def contents():
        tables = ("agent_audit_log", "ledger_record", "tombstone", "staged_spans")
        with engine.connect() as connection:
            return [connection.exec_driver_sql(f"SELECT * FROM {one}").all() for one in tables]

    before = contents()
    removals = [("erase", "--user", name, "--yes") for name in ("held", "free")]
    removals.append(("prune", "--older-than", "1", "--yes"))
    if release != "1.0":
        removals.append(("hold", "release", number))
    for arguments in removals:
        done = subprocess.run([*command, *arguments], capture_output=True, text=True)
        assert done.returncode == 1 and "newer agentaudit" in done.stderr, done.stderr
    eventually(lambda: "apply failed" in old_worker.output())  # its retention
    assert contents() == before

    audit.record(**event("after"))
    assert audit.wait("after", timeout=60).state == "stored"
    assert findings(engine) == []
