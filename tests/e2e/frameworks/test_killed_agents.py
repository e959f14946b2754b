"""Real agents that end, raise or are killed. Each side effect is in the trail exactly once."""

import json
import os
import subprocess
from pathlib import Path

from agentaudit.shared.runs.calls import read_tool_calls
from tests.events import fake_key
from tests.servers import agentaudit, eventually
from tests.trails import files_holding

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


def test_a_slow_trace_stays_open_and_a_killed_one_has_its_arguments(
    python, engine, redis_server, spawn, monkeypatch, tmp_path
):
    def ended():
        logs = map(json.loads, agentaudit("export").stdout.splitlines())
        return {log["status"]: log for log in logs}

    monkeypatch.setenv("AUDIT_TRACE_TIMEOUT_SECONDS", "2")
    spawn("worker")
    command = [python, PROGRAM.with_name("own_spans.py"), f"key {fake_key()}"]
    slow, killed = (spawn(command=command, stdin=subprocess.PIPE) for _ in range(2))
    with engine.connect() as connection:
        staged = "SELECT count(DISTINCT key) FROM staged_spans WHERE spans LIKE '%note%'"
        eventually(lambda: connection.exec_driver_sql(staged).scalar() == 2)
    killed.kill()
    killed.communicate()
    [(status, log)] = eventually(ended).items()
    [call] = read_tool_calls(log["tool_calls"])
    assert (status, log["user_input"], log["user_id"]) == ("interrupted", "Refund A1", "ann")
    assert (call.name, call.outcome, call.arguments["note"][:4]) == ("refund", "unknown", "key ")

    slow.communicate(b"\n")
    log = eventually(lambda: ended().get("success"))
    assert "-late-" not in log["event_id"] and log["final_answer"] == "Refunded."
    assert [call.outcome for call in read_tool_calls(log["tool_calls"])] == ["done"]
    [captured] = json.loads(slow.output())
    assert captured["agent_result"]["answer"] == "Refunded."
    assert not files_holding(tmp_path, fake_key())


def test_a_cancelled_span_is_no_success(python):
    command = [python, PROGRAM.with_name("cancelled_spans.py")]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
    events, exported = json.loads(ended.stdout)
    results = [event["agent_result"] for event in events]
    outcomes = [[call.outcome for call in read_tool_calls(one["tool_calls"])] for one in results]
    assert [one["status"] for one in results] == ["success", "failed"]
    assert (outcomes, exported) == ([["unknown"], ["unknown", "done"]], 5)
