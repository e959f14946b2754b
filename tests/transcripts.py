"""Builds coding agents' transcripts, as they write them."""

import json

USAGE = {"input_tokens": 10, "cache_read_input_tokens": 1000, "output_tokens": 20}


def at(second):
    return f"2026-03-01T09:{second // 60:02}:{second % 60:02}.000Z"


def write(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def claude(second, kind, **fields):
    ids = {"sessionId": "s1", "uuid": f"u{second}", "parentUuid": None, "isSidechain": False}
    return {"type": kind, **ids, "timestamp": at(second), "cwd": "/srv/app"} | fields


def user(second, content, **fields):
    return claude(second, "user", message={"role": "user", "content": content}, **fields)


def reply(second, name, block, stop=None, model="claude-sonnet-4-5", **usage):
    block = {"type": "text", "text": block} if isinstance(block, str) else block
    message = {"id": name, "role": "assistant", "model": model, "content": [block]}
    return claude(
        second, "assistant", message=message | {"stop_reason": stop, "usage": USAGE | usage}
    )


def uses(call_id, name="Bash", **arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def returns(second, call_id, content, **fields):
    return user(
        second, [{"type": "tool_result", "tool_use_id": call_id, "content": content} | fields]
    )


def of_agent(lines, name="a1"):
    return [line | {"isSidechain": True, "agentId": name} for line in lines]


# Three model calls of 1,030 tokens each, and two tool calls.
CLAUDE_TURN = [
    user(1, "Run the tests."),
    reply(2, "m1", "Running them.", output_tokens=2),
    reply(3, "m1", uses("t1", command="make test")),
    returns(4, "t1", "Exit code 2", is_error=True),
    reply(5, "m2", uses("t2", "Task", prompt="Find the fault.", subagent_type="Explore")),
    returns(20, "t2", "A typo."),
    reply(21, "m3", "One fails, for a typo.", "end_turn"),
]
# Two more model calls, and one more tool call.
SUB_AGENT = of_agent(
    [
        user(6, "Find the fault."),
        reply(7, "m4", uses("t3", "Read", file_path="app.py")),
        returns(8, "t3", "prnt(1)"),
        reply(9, "m5", "A typo."),
    ]
)


def codex(second, envelope, kind=None, **payload):
    return {"timestamp": at(second), "type": envelope, "payload": {"type": kind} | payload}


def says(second, role, text, **fields):
    content = [{"type": "input_text", "text": text}]
    return codex(second, "response_item", "message", role=role, content=content, **fields)


def counts(second, calls):
    last = {
        "input_tokens": 100,
        "cached_input_tokens": 60,
        "output_tokens": 10,
        "total_tokens": 110,
    }
    info = {"total_token_usage": {"total_tokens": 110 * calls}, "last_token_usage": last}
    return codex(second, "event_msg", "token_count", info=info)


def codex_header(thread="0100", **fields):
    return codex(0, "session_meta", id=thread, cwd="/srv/app", **fields)


def codex_turn(second, turn, question, calls_before=0):
    """Two model calls of 110 tokens each, and one tool call."""
    call = {"call_id": f"call {turn}"}
    output = "Process exited with code 2\nOutput:\nno such file"
    return [
        codex(second, "event_msg", "task_started", turn_id=turn),
        says(second, "user", "<environment_context>\n<cwd>/srv/app</cwd></environment_context>"),
        codex(second, "turn_context", model="gpt-5"),
        says(second, "user", question),
        codex(second, "event_msg", "user_message", message=question),
        says(second + 1, "assistant", "Looking.", phase="commentary"),
        codex(second + 1, "response_item", "function_call", name="shell", arguments="{}", **call),
        counts(second + 1, calls_before + 1),
        codex(second + 2, "response_item", "function_call_output", output=output, **call),
        counts(second + 2, calls_before + 1),
        says(second + 8, "assistant", "There are none."),
        counts(second + 8, calls_before + 2),
        codex(second + 8, "event_msg", "task_complete", turn_id=turn),
    ]
