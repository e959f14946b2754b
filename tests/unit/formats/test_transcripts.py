"""What `send --dry-run` makes of Claude Code's and Codex's files, and of folders."""

import json
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from agentaudit.cli import main
from tests.events import fake_key
from tests.transcripts import (
    CLAUDE_TURN,
    SUB_AGENT,
    claude,
    codex,
    codex_header,
    codex_turn,
    reply,
    returns,
    says,
    user,
    uses,
    write,
)

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CODEX = [codex_header(), *codex_turn(1, "0101", "List the files.")]


def send(*arguments, text=None):
    arguments = ["send", "--dry-run", *map(str, arguments)]
    done = CliRunner().invoke(main, arguments, text, catch_exceptions=False)
    events = [json.loads(line) for line in done.stdout_bytes.splitlines()]
    runs = [SimpleNamespace(**event, **event["agent_result"]) for event in events]
    return SimpleNamespace(runs=runs, code=done.exit_code, said=done.stderr)


def read(lines):
    sent = send("-", text="".join(json.dumps(line) + "\n" for line in lines))
    assert sent.code == 0, sent.said
    return sent.runs


def totals(runs):
    return [(run.user_input, run.usage["total_tokens"], len(run.tool_calls)) for run in runs]


def test_a_turn_of_claude_code_has_each_call_and_token_once():
    bookkeeping = {"type": "summary", "summary": "Tests", "leafUuid": "u1"}
    progress = claude(30, "progress", data={"type": "bash_progress", "output": "collecting"})
    [run] = read([bookkeeping, *CLAUDE_TURN, *CLAUDE_TURN[2:4], progress])
    assert totals([run]) == [("Run the tests.", 3090, 2)]
    assert (run.answer, run.status, run.latency_ms) == ("One fails, for a typo.", "success", 20000)
    assert (run.scenario_id, run.conversation_id) == ("claude-code", "s1")
    assert run.metadata["cwd"] == "/srv/app" and run.created_at == "2026-03-01T09:00:01+00:00"
    command, task = run.tool_calls
    assert (command["arguments"], command["error"]) == ({"command": "make test"}, "Exit code 2")
    assert task["sub_agent"] == "Explore"


def test_a_turn_of_codex_has_each_call_and_token_once():
    first, second = read(CODEX + codex_turn(20, "0102", "And now?", 2))
    assert totals([first, second]) == [("List the files.", 220, 1), ("And now?", 220, 1)]
    assert (first.answer, first.status, first.model_name) == ("There are none.", "success", "gpt-5")
    assert first.usage["cache_read_tokens"] == 120 and first.metadata["cwd"] == "/srv/app"
    assert first.tool_calls[0]["error"] == "exit code 2"


@pytest.mark.parametrize(
    "notice",
    [
        user(10, "Caveat: a note.", isMeta=True),
        user(10, "So far: a note.", isCompactSummary=True),
        user(10, "<task-notification>a note</task-notification>\nRead the output."),
        user(10, [{"type": "text", "text": "<system-reminder>a note</system-reminder>"}]),
        user(10, "<bash-input>a note</bash-input>"),
        claude(10, "attachment", attachment={"commandMode": "prompt", "prompt": "a note"}),
    ],
)
def test_a_notice_is_a_step_and_no_question(notice):
    [run] = read([*CLAUDE_TURN[:5], notice, *CLAUDE_TURN[5:]])
    assert run.user_input == "Run the tests." and "a note" in str(run.steps)


def test_a_command_is_a_question_only_if_the_model_takes_it_up():
    runs = read(
        [
            user(1, "<command-name>/model</command-name>"),
            user(2, "<local-command-stdout>Changed</local-command-stdout>"),
            user(3, "<command-name>/fix</command-name><command-args>bug 7</command-args>"),
            reply(4, "m1", "Fixed."),
            user(5, "<ide_opened_file>app.py</ide_opened_file>\n<b>Why</b> so?"),
            reply(6, "m2", "A typo."),
            user(7, "<command-name>/exit</command-name>"),
        ]
    )
    assert [run.user_input for run in runs] == ["/fix bug 7", "<b>Why</b> so?"]


OVERLOADED = reply(9, "e", "API Error: 529", model="<synthetic>") | {"isApiErrorMessage": True}
FAILED = codex(9, "event_msg", "task_complete", error={"message": "API Error: 529"})


@pytest.mark.parametrize(
    ("lines", "status", "cause"),
    [
        (
            [*CLAUDE_TURN[:4], OVERLOADED, claude(10, "system", subtype="turn_duration")],
            "failed",
            "529",
        ),
        ([*CLAUDE_TURN[:2], user(9, "[Request interrupted by user]")], "interrupted", "person"),
        (CLAUDE_TURN[:1], "interrupted", ""),
        (CLAUDE_TURN[:4], "interrupted", ""),
        ([*CODEX[:9], FAILED], "failed", "529"),
        ([*CODEX[:9], codex(9, "event_msg", "turn_aborted")], "interrupted", "person"),
        (CODEX[:7], "interrupted", ""),
    ],
)
def test_a_turn_that_ends_badly_says_so_and_has_no_answer(lines, status, cause):
    [run] = read(lines)
    assert (run.status, run.answer) == (status, "") and cause in run.error


def test_a_result_may_be_written_before_its_call():
    [run] = read([user(1, "Go."), returns(3, "t1", "ok"), reply(2, "m1", uses("t1"))])
    assert [(call["name"], call["result"]) for call in run.tool_calls] == [("Bash", "ok")]


def test_what_a_script_of_codex_ran_is_a_call_and_what_the_person_adds_is_a_step():
    ran = {"type": "CommandExecution", "id": "inner", "command": ["rm", "a"], "exit_code": 0}
    more = [codex(3, "event_msg", "item_completed", item=ran), says(3, "user", "Be quick.")]
    [run] = read([*CODEX[:10], *more, *CODEX[10:]])
    assert run.tool_calls[1]["arguments"] == {"command": ["rm", "a"]}
    assert [step["input"] for step in run.steps if step.get("name") == "user"] == ["Be quick."]


def test_a_sub_agent_joins_its_parents_turn_once(tmp_path):
    echoes = [
        claude(10 + n, "progress", data={"type": "agent_progress", "agentId": "a1", "message": one})
        for n, one in enumerate(SUB_AGENT[:3])
    ]
    later = [user(30, "Thanks."), reply(31, "m9", "Welcome.")]
    session = write(tmp_path / "s1.jsonl", [*CLAUDE_TURN[:5], *echoes, *CLAUDE_TURN[5:], *later])
    helper = write(tmp_path / "s1/subagents/agent-a1.jsonl", SUB_AGENT)
    for paths in ([tmp_path], [session], [helper, session]):
        runs = send(*paths).runs
        assert totals(runs) == [("Run the tests.", 5150, 3), ("Thanks.", 1030, 0)]
        own = [step["kind"] for step in runs[0].steps if step.get("agent") == "a1"]
        assert own == ["agent", "model", "tool", "model"]
    alone = send(helper)
    assert (alone.code, alone.runs) == (1, []) and "s1.jsonl" in alone.said


def test_forks_and_sub_agents_of_codex_do_not_repeat_their_parent(tmp_path):
    write(tmp_path / "a.jsonl", CODEX)
    fork = codex_header("0200", forked_from_id="0100")
    write(tmp_path / "b.jsonl", [fork, *CODEX, *codex_turn(30, "0201", "Again.", 2)])
    source = {"subagent": {"thread_spawn": {"parent_thread_id": "0100"}}}
    helper = codex_header("0150", forked_from_id="0100", source=source)
    write(tmp_path / "c.jsonl", [helper, *CODEX[:9], *codex_turn(3, "0151", "Help.", 1)])
    assert totals(send(tmp_path).runs) == [("List the files.", 440, 2), ("Again.", 220, 1)]


def test_a_sub_agent_of_codex_alone_has_only_its_own_work():
    old, thread, own = (f"019d7d0{n}-46c9-7f73-affe-4e6ca9852d56" for n in range(3))
    header = codex_header(thread, forked_from_id="0100", parent_thread_id="0100")
    lines = [header, *codex_turn(1, old, "List."), *codex_turn(20, own, "Help.", 2)]
    assert totals(read(lines)) == [("Help.", 220, 1)]


def test_a_resumed_session_does_not_repeat_its_start(tmp_path):
    write(tmp_path / "s1.jsonl", CLAUDE_TURN[:4])
    resumed = [*CLAUDE_TURN, user(30, "Thanks."), reply(31, "m9", "Welcome.")]
    write(tmp_path / "s2.jsonl", [line | {"sessionId": "s2"} for line in resumed])
    runs = send(tmp_path).runs
    assert totals(runs) == [("Run the tests.", 3090, 2), ("Thanks.", 1030, 0)]
    assert runs[0].status == "success"


def test_other_files_do_not_spoil_a_folder(tmp_path):
    write(tmp_path / "a/b/rollout.jsonl", CODEX)
    write(tmp_path / "runs.jsonl", [{"question": "Open?", "answer": "Yes."}])
    write(tmp_path / "s1/tool-results/t1.json", [{"question": "Read by a tool?", "answer": "Yes."}])
    write(tmp_path / "settings.json", [{"theme": "dark"}])
    (tmp_path / "notes.md").write_text("Notes")
    sent = send(tmp_path)
    assert (sent.code, [run.user_input for run in sent.runs]) == (0, ["Open?", "List the files."])
    assert "settings.json is left out" in sent.said
    empty = send(tmp_path / "s1")
    assert empty.code == 1 and "no file in this folder holds a run" in empty.said


def test_claude_codes_record_of_a_workflow_is_no_run(tmp_path):
    write(tmp_path / "s1.jsonl", CLAUDE_TURN)
    write(tmp_path / "s1/subagents/workflows/wf_1/agent-a1.jsonl", SUB_AGENT)
    write(tmp_path / "s1/subagents/workflows/wf_1/agent-a1.meta.json", [{"agentType": "Explore"}])
    write(tmp_path / "s1/workflows/wf_1.json", [{"result": "A typo.", "totalTokens": 2060}])
    sent = send(tmp_path)
    assert totals(sent.runs) == [("Run the tests.", 5150, 3)] and "left out" not in sent.said


def test_a_broken_line_is_reported_and_secrets_are_removed(tmp_path):
    key = fake_key()
    path = write(tmp_path / "s1.jsonl", [user(1, f"Use {key}"), reply(2, "m1", uses("t1", c=key))])
    path.write_text(path.read_text() + '{"type": "us\n')
    sent = send(path)
    assert (sent.code, len(sent.runs)) == (1, 1) and "line 3" in sent.said
    assert key not in str(sent)


@pytest.mark.parametrize("missing", [1, 2, 40, 200])
def test_a_line_that_is_still_being_written_is_no_fault(tmp_path, missing):
    path = write(tmp_path / "s1.jsonl", CLAUDE_TURN)
    [whole] = send(path).runs
    path.write_bytes(path.read_bytes()[:-missing])
    for sent in (send(path), send("-", text=path.read_text())):
        [run] = sent.runs
        assert (sent.code, run.event_id) == (0, whole.event_id)  # so the rest can join it
        assert run.status == ("interrupted" if missing > 1 else "success")
        assert ("still being written" in sent.said) == (missing > 1)


def test_a_sub_agent_of_codex_is_refused_while_its_parent_is_left_out(tmp_path):
    parent = write(tmp_path / "2026/02/28/rollout-2026-02-28T23-00-00-0100.jsonl", CODEX)
    lines = [codex_header("0150", parent_thread_id="0100"), *codex_turn(3, "0151", "Help.")]
    helper = write(tmp_path / "2026/03/01/rollout-2026-03-01T09-00-03-0150.jsonl", lines)
    alone = send(helper)
    assert (alone.code, alone.runs) == (1, []) and parent.name in alone.said
    assert totals(send(helper, parent).runs) == [("List the files.", 440, 2)]


def test_a_session_that_codex_has_compressed_is_read(tmp_path):
    plain = write(tmp_path / "a/rollout.jsonl", CODEX)
    expected, packed = send(plain).runs, plain.with_suffix(".jsonl.zst")
    packed.write_bytes(zstd.compress(plain.read_bytes()))
    assert send(tmp_path).runs == expected  # both stand there while it is resumed
    plain.unlink()
    assert send(tmp_path).runs == expected
    packed.write_bytes(packed.read_bytes()[:-9])
    cut = send(packed)
    assert cut.code == 1 and "damaged or cut short" in cut.said


MCP_CALL = {"server": "shop", "tool": "refund", "arguments": {"order": "A1"}}
MCP_TEXT = {"content": [{"type": "text", "text": "No such order."}]}


@pytest.mark.parametrize(
    ("kind", "fields", "fails"),
    [
        ("mcp_tool_call_end", {"invocation": MCP_CALL, "result": {"Ok": MCP_TEXT}}, False),
        ("mcp_tool_call_end", {"invocation": MCP_CALL, "result": {"Err": "No such order."}}, True),
        (
            "mcp_tool_call_end",
            {"invocation": MCP_CALL, "result": {"Ok": MCP_TEXT | {"isError": True}}},
            True,
        ),
        ("item_completed", {"item": MCP_CALL | {"type": "McpToolCall", "result": MCP_TEXT}}, False),
    ],
)
def test_a_scripts_call_to_mcp_has_its_server_arguments_and_outcome(kind, fields, fails):
    [run] = read([*CODEX[:10], codex(3, "event_msg", kind, **fields), *CODEX[10:]])
    call = run.tool_calls[1]
    assert (call["name"], call["arguments"]) == ("mcp__shop__refund", {"order": "A1"})
    assert ("error" in call) == fails and "No such order." in str(call)


def test_a_scripts_call_to_mcp_has_the_effect_that_its_server_declared():
    item = MCP_CALL | {"type": "McpToolCall", "readOnlyHint": False}
    [run] = read([*CODEX[:10], codex(3, "event_msg", "item_completed", item=item), *CODEX[10:]])
    assert run.tool_calls[1]["effect"] == "write"


def test_an_edit_that_the_person_declined_has_failed_and_agents_messages_are_kept():
    edit = {"type": "FileChange", "id": "e", "changes": {"a.py": {}}, "status": "declined"}
    more = [
        codex(3, "event_msg", "item_completed", item=edit),
        codex(3, "inter_agent_communication", content="Leave a.py alone."),
    ]
    [run] = read([*CODEX[:10], *more, *CODEX[10:]])
    assert run.tool_calls[1]["error"] == "declined" and "Leave a.py alone." in str(run.steps)
