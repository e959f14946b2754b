"""What each release stored still opens. Never fix a failure here by changing the fixtures."""

import base64
import json
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest
import sqlalchemy as sa
from click.testing import CliRunner

from agentaudit.api.app import create_app
from agentaudit.cli import main
from agentaudit.shared.queue.spool import redis_spool
from agentaudit.shared.runs.ids import id_key
from agentaudit.shared.store import open_runs
from agentaudit.shared.store.database import open_database
from agentaudit.shared.store.tables import leaves
from agentaudit.shared.system.settings import Settings
from tests.fixtures.make import POLICY, QUEUED_DIGEST, SHARED
from tests.servers import agentaudit

RELEASES = sorted(path.parent for path in Path(__file__).parents[1].glob("fixtures/*/audit.db"))
SINCE_1_1, SINCE_1_2 = RELEASES[1:], RELEASES[2:]
OPEN_RUNS = {"open", "queued-call", "spooled-call"}


def run(*arguments, exit_code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == exit_code, result.output
    return result.stdout


def exported(*filters):
    return {log["event_id"]: log for log in map(json.loads, run("export", *filters).splitlines())}


@pytest.fixture
def release(request, data_dir, redis_server, monkeypatch):
    """A release's folder. Its database is in use, and its jobs and spool have been stored."""
    shutil.copytree(request.param, data_dir, dirs_exist_ok=True)
    for folder in filter(Path.is_dir, list((data_dir / "spool").iterdir())):
        port = folder.name.split("-")[1]  # of the Redis that it was made with
        theirs = Settings.load(redis_url=f"redis://127.0.0.1:{port}/0")
        redis_spool(theirs).folder.rename(redis_spool(Settings.load()).folder)
    for job_id, fields in json.loads((request.param / "jobs.json").read_text()).items():
        fields["data"] = base64.b64decode(fields["data"])
        redis_server.client.hset(f"rq:job:{job_id}", mapping=fields)
        redis_server.client.rpush("rq:queue:agentaudit", job_id)
    monkeypatch.setenv("AUDIT_TRACE_TIMEOUT_SECONDS", "0.001")
    monkeypatch.setenv("AUDIT_TRACE_QUIET_SECONDS", "0")
    assert agentaudit("worker", "--burst").returncode == 0
    if request.param in SINCE_1_2:  # the senders of its open runs fall silent
        engine = open_database(Settings.load())
        with engine.begin() as connection:
            silent = open_runs.traces.update().where(open_runs.traces.c.phase == "alive")
            connection.execute(silent.values(touched_at=datetime(2026, 1, 1, tzinfo=UTC)))
        engine.dispose()
        assert agentaudit("worker", "--burst").returncode == 0
    assert run("failures", "list") == ""
    return request.param


def test_each_release_is_there():
    assert [release.name for release in RELEASES[:3]] == ["1.0", "1.1", "1.2"]


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name, indirect=True)
def test_its_database_jobs_and_spool_open_whole(release):
    logs = exported()
    traces = {"a" * 32, "b" * 32}
    if release in SINCE_1_1:
        traces.add("c" * 32)
    open_ones = OPEN_RUNS if release in SINCE_1_2 else ()
    assert set(logs) == {*open_ones, "stored", "failed", "queued", "spooled", *traces}
    for before in map(json.loads, (release / "logs.jsonl").read_bytes().splitlines()):
        now, notes = logs[before["event_id"]], before.pop("notes", [])
        assert all(now[name] == before[name] for name in before.keys() - {"findings", "cost_usd"})
        assert now["notes"][: len(notes)] == notes  # the jobs add more
    for name in ("queued", "spooled"):
        differing = {field for field, value in logs[name].items() if value != logs["stored"][field]}
        assert differing - {"notes", "findings"} == {"id", "event_id", "stored_at"}
    assert "stored" in exported("--search", "政策 refund", "--tool", "lookup_order")
    assert "reader" in run("token", "list")

    run("verify", "--checkpoint", release / "checkpoint.json")
    run("check-proof", release / "proof.json")


@pytest.mark.parametrize("release", SINCE_1_1, ids=lambda path: path.name, indirect=True)
def test_its_notes_holds_accesses_findings_and_evidence_open_whole(release, engine):
    def accesses(log_id):
        found = json.loads(run("access", "--id", log_id, "--json"))
        return [(access["via"], access["action"]) for access in found]

    assert accesses(1) == [
        ("web", "view"),  # stored
        ("web", "view"),  # spooled, by the proof's download
        ("command", "evidence"),
        ("command", "export"),
    ]
    assert accesses(3) == [("web", "view"), ("command", "export")]  # queued, and spooled
    is_new = release in SINCE_1_2
    assert f"Logs: 1. Notes: {2 + is_new}." in run("check-proof", release / "evidence.zip")
    with engine.connect() as connection:
        assert connection.scalar(sa.select(leaves).where(leaves.c.entry.contains(QUEUED_DIGEST)))

    [hold] = run("hold", "list").splitlines()
    assert "conversation c-1" in hold and hold.endswith("by operator: A complaint")
    run("erase", "--conversation", "c-1", "--yes", exit_code=1)
    assert "c-1" in run("token", "list")

    logs = exported()
    assert logs["stored"]["instructions"] == "Answer from the policy."
    assert logs["stored"]["steps"][0]["output"] == "I will look up the order."
    assert set(exported("--finding", "tool_error")) == {"failed"}
    assert set(exported("--review", "wrong")) == {"stored"}
    assert set(exported("--feedback", "up")) == {"queued"}, "its note waited for it"

    token = run("token", "create", "later", "--role", "read").strip()
    web, headers = create_app().test_client(), {"Authorization": f"Bearer {token}"}
    notes = web.get("/api/v1/logs/1/notes", headers=headers).json["items"]
    texts = [note.get("comment") or note["note"] for note in notes if note["kind"] != "score"]
    assert texts == ["stored 不对", "stored review", "queued", "spooled"]
    total = web.get("/api/v1/stats", headers=headers).json["total"]
    # The trace whose root never came is interrupted, which counts as failed.
    more = len(OPEN_RUNS) if is_new else 0
    assert (total["runs"], total["failed"], total["tokens"]) == (7 + more, 2 + more, 3 * 150)


@pytest.mark.parametrize("release", SINCE_1_2, ids=lambda path: path.name, indirect=True)
def test_its_policy_scores_live_calls_and_shared_texts_open_whole(release):
    logs = exported()
    assert run("policy", "show").strip().endswith(POLICY.strip())
    assert set(exported("--finding", "unhelpful")) == {"stored"}
    scores = [note for note in logs["stored"]["notes"] if note["kind"] == "score"]
    assert [(one["name"], one["value"]) for one in scores] == [("helpful", 0.25), ("polite", True)]
    assert set(exported("--about", "A1", "--status", "interrupted")) == OPEN_RUNS
    assert logs["failed"]["instructions"] == SHARED["instructions"]


def test_stored_hashes_of_ids_keep_their_meaning():
    """Pseudonyms, Redis's keys and tombstones are made of these."""
    assert id_key("u-7") == "redacted-id-a0b4fbad5baa590823708ce4946fac993eca53ff"
