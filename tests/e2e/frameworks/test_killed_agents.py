"""Real agents that end, raise or are killed. Each side effect is in the trail exactly once."""

import json
import os
import subprocess
from pathlib import Path

from agentaudit.shared.runs.calls import read_tool_calls
from tests.servers import agentaudit, eventually

PROGRAM = Path(__file__).parent / "programs" / "killed_agent.py"
FRAMEWORKS = ("langgraph", "agents", "pydantic-ai")
EXPECTED = {
    "ends": ("success", ["done", "done"]),
    "raises": ("failed", ["done", "failed"]),
    "killed": ("interrupted", ["done", "unknown"]),
}


def test_each_side_effect_is_in_the_trail_once(
    python, model_url, engine, redis_server, spawn, tmp_path, monkeypatch
):
    monkeypatch.setenv("AUDIT_TRACE_TIMEOUT_SECONDS", "3")
    monkeypatch.setenv("AUDIT_TRACE_QUIET_SECONDS", "0")
    effects = tmp_path / "effects"
    # Nothing else is inherited, so that no hosted exporter is switched on.
    ours = {k: v for k, v in os.environ.items() if k.startswith(("AUDIT_", "PATH", "PYTHONPATH"))}
    environment = ours | {"OPENAI_BASE_URL": model_url, "OPENAI_API_KEY": "none"}
    for framework in FRAMEWORKS:
        ended = subprocess.run(
            [python, PROGRAM, framework, effects], env=environment, capture_output=True, text=True
        )
        assert (ended.returncode, "on a disk" in ended.stderr) == (0, False), ended.stderr

    spawn("worker")
    with engine.connect() as connection:
        count = "SELECT count(*) FROM agent_audit_log"
        eventually(lambda: connection.exec_driver_sql(count).scalar() >= 6 * len(FRAMEWORKS))
    recorded = []
    for log in map(json.loads, agentaudit("export").stdout.splitlines()):
        question, calls = log["user_input"], read_tool_calls(log["tool_calls"])
        found = log["status"], [call.outcome for call in calls]
        assert found == EXPECTED[question.split()[-1]], question
        assert (calls[0].arguments, calls[1].arguments["order_id"]) == (
            {"query": "refund"},
            "A1001",
        )
        assert all(call.started_at for call in calls), question
        recorded += [f"{question}: {call.name}" for call in calls]
    assert sorted(recorded) == sorted(effects.read_text().splitlines())
