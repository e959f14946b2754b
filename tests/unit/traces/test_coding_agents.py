"""The spans and log events that Claude Code and Codex send, in the form that their docs give."""

import json

from tests.unit.traces.otlp import START_NS, TRACE, any_value, pairs, request, span
from tests.unit.ways_in import send

TOKENS = {"model": "claude-sonnet-4-5", "input_tokens": 10, "output_tokens": 20}
TOKENS |= {"cache_read_tokens": 1000}
MAKE = {"tool_name": "Bash", "tool_use_id": "t1"}
CLAUDE_EVENTS = [
    ("user_prompt", {"prompt": "Run the tests."}),
    ("api_request", TOKENS | {"request_id": "r1"}),
    ("tool_decision", MAKE | {"decision": "accept"}),
    ("tool_result", MAKE | {"success": "false", "error": "2 fail", "tool_input": '{"c": "make"}'}),
    ("api_request", TOKENS | {"request_id": "r2"}),
    ("assistant_response", {"response": "Two fail.", "request_id": "r2"}),
    ("assistant_response", {"response": "A title", "query_source": "generate_session_title"}),
]
CLAUDE_SPANS = request(
    span(1, 0, {"user_prompt": "Run the tests."}, name="claude_code.interaction"),
    span(2, 1, TOKENS | {"request_id": "r1"}, name="claude_code.llm_request"),
    span(3, 1, MAKE | {"full_command": "make"}, name="claude_code.tool"),
    span(4, 3, {"success": False, "error": "2 fail"}, name="claude_code.tool.execution"),
    span(5, 1, TOKENS | {"request_id": "r2"}, name="claude_code.llm_request"),
)


def logs(events, shared, body=None, **ids):
    records = [
        ids
        | {
            "timeUnixNano": str(START_NS + (number + 1) * 12 * 10**6),
            "attributes": pairs({"event.name": name} | shared | attributes),
            "body": any_value(body and body + name),
        }
        for number, (name, attributes) in enumerate(events)
    ]
    return {"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}


def claude_logs(events, **ids):
    shared = {"session.id": "s1", "prompt.id": "p1", "user.id": "u1"}
    return logs(events, shared, "claude_code.", **ids)


def summary(event):
    result = event["agent_result"]
    errors = [(call["name"], call.get("error")) for call in result["tool_calls"]]
    return event["user_input"], result["status"], result["usage"].get("total_tokens"), errors


def test_claude_codes_events_or_spans_or_both_give_one_log():
    expected = ("Run the tests.", "success", 2060, [("Bash", "2 fail")])
    [event] = send(claude_logs(CLAUDE_EVENTS))
    assert summary(event) == expected and event["agent_result"]["answer"] == "Two fail."
    assert (event["conversation_id"], event["user_id"]) == ("s1", "u1")
    [event] = send(CLAUDE_SPANS)
    assert summary(event) == expected
    assert event["agent_result"]["tool_calls"][0]["arguments"] == {"full_command": "make"}
    [event] = send(CLAUDE_SPANS, claude_logs(CLAUDE_EVENTS, traceId=TRACE, spanId=f"{1:016x}"))
    assert summary(event) == expected and event["agent_result"]["answer"] == "Two fail."


def test_claude_codes_events_tell_how_a_turn_ended():
    [event] = send(claude_logs([*CLAUDE_EVENTS[:4], ("api_error", {"error": "Overloaded"})]))
    assert (event["agent_result"]["status"], event["agent_result"]["error"]) == (
        "failed",
        "Overloaded",
    )
    [event] = send(claude_logs(CLAUDE_EVENTS[:3]))
    assert event["agent_result"]["status"] == "interrupted"
    assert "result" not in event["agent_result"]["tool_calls"][0]


def test_codexs_events_give_a_log_for_each_prompt():
    done = {"event.kind": "response.completed", "input_token_count": "100"}
    done |= {"output_token_count": "10", "cached_token_count": 60}
    call = {"tool_name": "shell", "call_id": "c1", "arguments": json.dumps({"cmd": "ls"})}
    events = [
        ("codex.conversation_starts", {"approval_policy": "never"}),
        ("codex.user_prompt", {"prompt": "List the files."}),
        ("codex.sse_event", {"event.kind": "response.output_text.delta"}),
        ("codex.sse_event", done),
        ("codex.tool_result", call | {"success": "true", "output": "a.txt"}),
        ("codex.sse_event", done),
        ("codex.user_prompt", {"prompt": "[REDACTED]"}),
        ("codex.api_request", {"error.message": "Too many requests"}),
    ]
    first, second = send(logs(events, {"conversation.id": "c", "model": "gpt-5"}))
    assert summary(first) == ("List the files.", "success", 220, [("shell", None)])
    assert first["agent_result"]["tool_calls"][0]["result"] == "a.txt"
    assert summary(second) == ("", "failed", None, [])
    assert "log_user_prompt" in second["metadata"]["otel"]["content_missing"]
    assert (second["scenario_id"], second["conversation_id"]) == ("codex", "c")
