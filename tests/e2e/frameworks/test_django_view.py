"""The manual's Django views, under real Django."""

import json
import re
import shutil
import subprocess
from pathlib import Path

from tests.servers import agentaudit

PAGE = Path(__file__).parents[3] / "docs/frameworks.md"
SITE = Path(__file__).parent / "programs/django_chat"


def test_the_view_records_each_turn_and_reports_a_delay(
    python, engine, redis_server, tmp_path, monkeypatch
):
    blocks = re.findall(r"(?s)```python\n(.*?)```", PAGE.read_text("utf-8"))
    [views] = [block for block in blocks if "django" in block]
    site = shutil.copytree(SITE, tmp_path / SITE.name)
    (site / "views.py").write_text(views, "utf-8")
    monkeypatch.setenv("AUDIT_OVERDUE_SECONDS", "0.1")  # and no worker runs yet

    ended = subprocess.run([python, "-m", SITE.name], cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    seen = json.loads(ended.stdout)
    event_id = seen["reply"]["receipt"]["event_id"]
    assert seen["reply"]["answer"] == "Yes, within 30 days."
    assert [(one["event_id"], one["will_retry"]) for one in seen["failures"]] == [(event_id, True)]
    assert (seen["strangers_failures"], seen["crash"]) == ([], 500)

    agentaudit("worker", "--burst").check_returncode()
    turn, crash = map(json.loads, agentaudit("export").stdout.splitlines())
    assert (turn["event_id"], turn["user_id"], turn["status"]) == (event_id, "7", "success")
    assert (crash["conversation_id"], crash["status"]) == (turn["conversation_id"], "failed")
