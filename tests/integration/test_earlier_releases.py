"""What each release stored still opens. Never fix a failure here by changing the fixtures."""

import base64
import json
import shutil
from pathlib import Path

import pytest

from agentaudit.shared.event import id_key
from tests.servers import agentaudit

RELEASES = sorted(path.parent for path in Path(__file__).parents[1].glob("fixtures/*/audit.db"))


def exported(*filters):
    logs = map(json.loads, agentaudit("export", *filters).stdout.splitlines())
    return {log["event_id"]: log for log in logs}


def test_there_is_a_release():
    assert RELEASES


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_its_database_jobs_and_spool_open_whole(release, data_dir, redis_server, monkeypatch):
    shutil.copytree(release, data_dir, dirs_exist_ok=True)
    for job_id, fields in json.loads((release / "jobs.json").read_text()).items():
        fields["data"] = base64.b64decode(fields["data"])
        redis_server.client.hset(f"rq:job:{job_id}", mapping=fields)
        redis_server.client.rpush("rq:queue:agentaudit", job_id)
    monkeypatch.setenv("AUDIT_TRACE_TIMEOUT_SECONDS", "0.001")
    assert agentaudit("worker", "--burst").returncode == 0

    logs = exported()
    assert set(logs) == {"stored", "failed", "queued", "spooled", "a" * 32, "b" * 32}
    for before in map(json.loads, (release / "logs.jsonl").read_bytes().splitlines()):
        assert before.items() <= logs[before["event_id"]].items()
    for name in ("queued", "spooled"):
        differing = {field for field, value in logs[name].items() if value != logs["stored"][field]}
        assert differing == {"id", "event_id", "stored_at"}
    assert "stored" in exported("--search", "政策 refund", "--tool", "lookup_order")
    assert "reader" in agentaudit("token", "list").stdout

    assert agentaudit("verify", "--checkpoint", release / "checkpoint.json").returncode == 0
    assert agentaudit("check-proof", release / "proof.json").returncode == 0


def test_stored_hashes_of_ids_keep_their_meaning():
    """Pseudonyms, Redis's keys and tombstones are made of these."""
    assert id_key("u-7") == "redacted-id-a0b4fbad5baa590823708ce4946fac993eca53ff"
