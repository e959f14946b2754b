"""What `send --dry-run` makes of the files that people have."""

import csv
import io
import json
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from agentaudit.cli import main
from tests.events import fake_key
from tests.unit.traces.otlp import agent_run, request

Q, A, WHEN = "Can I return this?", "Within 30 days.", "2025-03-01T10:00:00+00:00"
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hi."},
    {"role": "user", "content": Q},
    {
        "role": "assistant",
        "tool_calls": [
            {"id": "1", "type": "function", "function": {"name": "policy", "arguments": "{}"}}
        ],
    },
    {"role": "tool", "tool_call_id": "1", "content": "30 days"},
    {"role": "assistant", "content": A},
]


@pytest.fixture
def send(tmp_path):
    def send(content, *options):
        if isinstance(content, list | dict):
            content = json.dumps(content)
        if isinstance(content, str):
            content = content.encode()
        (tmp_path / "file").write_bytes(content)
        arguments = ["send", "--dry-run", str(tmp_path / "file"), *options]
        done = CliRunner().invoke(main, arguments, catch_exceptions=False)
        events = [json.loads(line) for line in done.stdout_bytes.splitlines()]
        runs = [SimpleNamespace(**event, **event["agent_result"]) for event in events]
        return SimpleNamespace(runs=runs, code=done.exit_code, said=done.stderr)

    return send


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def table(*rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
    return text.getvalue()


def dialogue(sent):
    return [(run.user_input, run.answer) for run in sent.runs]


FLAT = {"query": Q, "answer": A, "timestamp": WHEN}
REPLY = {"choices": [{"message": {"role": "assistant", "content": A}}]}


@pytest.mark.parametrize(
    "content",
    [
        FLAT,
        {"Question": Q, "Bot Response": A, "createdAt": WHEN},
        {"问题": Q, "回答": A, "时间": "2025年3月1日 10:00"},
        {
            "user_input": Q,
            "response": A,
            "reference": "expected",
            "date": "2025-03-01",
            "time": "10:00",
        },
        {"question": Q, "answer": A, "time": 1.25, "created_at": WHEN},
        {"question": Q, "answer": A, "time": 1.25, "date": WHEN},
        {"request": {"messages": CHAT[:4]}, "response": REPLY, "ts": 1740823200},
        {"inputs": {"question": Q, "lang": "en"}, "outputs": {"answer": A}, "timestamp": WHEN},
        {"messages": CHAT[:4], "response": REPLY, "startTime": WHEN},
        FLAT | {"role": "admin", "message": "answered", "context": {"ip": "192.0.2.1"}},
        [{"model": "shop.run", "pk": 1, "fields": FLAT}],
        {"timestamp": WHEN, "level": "info", "data": {"query": Q, "answer": A}},
        {"data": [FLAT], "page": 1},
        {
            "trace": {"id": "t", "input": json.dumps(Q), "output": A, "timestamp": WHEN},
            "observations": [],
        },
        {
            "id": "r",
            "run_type": "chain",
            "inputs": {"q": Q},
            "outputs": {"output": A},
            "start_time": WHEN,
        },
        table(FLAT, FLAT.values()),
    ],
)
def test_common_names_need_no_flag(send, content):
    sent = send(content)
    (run,) = sent.runs
    assert (run.user_input, run.answer, run.created_at) == (Q, A, WHEN)
    assert (sent.code, run.status, run.references, run.model_name) == (0, "success", [], "")
    assert "Read as " in sent.said


@pytest.mark.parametrize(
    "content",
    [
        table(["Question Text", "Answer Text", "Asked At"], [Q, A, WHEN]),
        table(["问题内容", "回答内容", "对话时间"], [Q, A, WHEN]),
        table([*FLAT, "error", "session_id"], [*FLAT.values(), "N/A", "NULL"]),
        FLAT | {"timestamp": {"$date": WHEN}},
        FLAT | {"timestamp": {"_seconds": 1740823200, "_nanoseconds": 0}},
        {name: [value] for name, value in FLAT.items()},
        {name: {"0": value} for name, value in FLAT.items()},
        {"request": json.dumps({"messages": CHAT[:4]}), "response": json.dumps(REPLY), "ts": WHEN},
    ],
)
def test_a_record_as_a_database_or_a_data_frame_saves_it(send, content):
    (run,) = send(content).runs
    assert (run.user_input, run.answer, run.created_at) == (Q, A, WHEN)
    assert (run.status, run.conversation_id) == ("success", "")


def test_a_user_column_is_an_id_only_beside_a_question(send):
    assert send(FLAT | {"user": "li"}).runs[0].user_id == "li"
    assert send({"user": Q, "response": A}).runs[0].user_id == ""


def test_records_whose_time_was_not_found_are_counted(send):
    assert "no time" in send({"query": Q, "answer": A, "when": WHEN}).said
    assert "no time" not in send(FLAT).said


def test_a_record_keeps_all_its_fields(send):
    record = {"id": 7, "sessionId": "c", "userId": "u", "contexts": ["x"], "model": "m"}
    (run,) = send(FLAT | record | {"latency_s": 1.5, "prompt_tokens": 3, "shop": "b"}).runs
    assert (run.conversation_id, run.user_id, run.references) == ("c", "u", ["x"])
    assert (run.model_name, run.latency_ms, run.usage) == ("m", 1500, {"input_tokens": 3})
    assert run.metadata == {"id": 7, "shop": "b"}


def test_an_events_unknown_fields_stay_in_its_metadata(send):
    sent = send({"user_input": Q, "agent_result": {"answer": A}, "session_id": "s", "time": "soon"})
    assert (sent.runs[0].conversation_id, sent.said) == ("", "Events: 1 read.\n")
    assert sent.runs[0].metadata == {"session_id": "s", "time": "soon"}


@pytest.mark.parametrize(
    "record",
    [
        {"ask": Q, "said": A},
        {"question": Q, "said": A},
        {"timestamp": WHEN, "status": "ok", "said": A},
        {"input": Q, "output": {"score": 1}, "said": A},
    ],
)
def test_what_has_no_answer_is_refused_with_its_keys(send, record):
    for content in (record, table(record, record.values())):
        sent = send(content)
        assert (sent.code, sent.runs) == (1, [])
        assert all(key in sent.said for key in record) and A not in sent.said


def test_an_event_with_no_answer_found_is_kept_as_unread(send):
    sent = send({"scenario_id": "s", "user_input": Q, "said": A})
    assert (sent.code, sent.runs[0].status, "`unread`: 1" in sent.said) == (0, "unread", True)


def test_field_names_others_and_scenario_fills_in(send):
    options = ["--field", "question=ask", "--field", "answer=out.0.said", "--scenario", "shop"]
    record = {"ask": Q, "out": [{"said": A}], "query": "SELECT 1"}
    sent = send([record, record | {"scenario_id": "own"}], *options)
    assert dialogue(sent) == [(Q, A)] * 2
    assert [run.scenario_id for run in sent.runs] == ["shop", "own"]
    assert sent.runs[0].metadata["query"] == "SELECT 1"
    assert dialogue(
        send(table(["Ask", "Said"], [Q, A]), *options[:2], "--field", "answer=said")
    ) == [(Q, A)]


@pytest.mark.parametrize("option", ["--field=colour=x", "--field=answer", "--encoding=rot13"])
def test_a_wrong_option_is_a_usage_error(send, option):
    assert send(FLAT, option).code == 2


def test_a_field_that_no_record_has_is_named(send):
    assert "No record has usr" in send(FLAT, "--field", "user_id=usr").said


@pytest.mark.parametrize(
    "content",
    [
        {"messages": CHAT},
        CHAT,
        lines(*CHAT),
        table(["messages"], [json.dumps(CHAT)]),
    ],
)
def test_a_chat_gives_a_log_for_each_turn(send, content):
    first, second = send(content).runs
    assert [(run.user_input, run.answer) for run in (first, second)] == [("Hello", "Hi."), (Q, A)]
    assert first.conversation_id == second.conversation_id != ""
    assert (first.tool_calls, second.tool_calls[0]["result"]) == ([], "30 days")
    assert second.instructions == "Be brief."


def test_chats_stay_apart_and_keep_their_times(send):
    rows = [("a", "user", "1?", WHEN), ("b", "user", "2?", "2025-04-01")]
    rows += [("a", "assistant", "1", ""), ("b", "assistant", "2", ""), ("b", "user", "Bye", "")]
    sent = send(table(["session_id", "role", "content", "timestamp"], *rows))
    assert dialogue(sent) == [("1?", "1"), ("2?", "2"), ("Bye", "")]
    assert [run.created_at[:7] for run in sent.runs] == ["2025-03", "2025-04", "2025-04"]
    assert "no answer: 1" in sent.said
    assert len({run.conversation_id for run in send(lines(CHAT, CHAT)).runs}) == 2


def test_a_conversations_tokens_count_once(send):
    runs = send({"messages": CHAT, "usage": {"total_tokens": 9}, "event_id": "e"}).runs
    assert [(run.event_id, run.usage) for run in runs] == [("e", {}), ("e-2", {"total_tokens": 9})]


@pytest.mark.parametrize(
    "content",
    [[{"query": Q, "answer": A}] * 2, {"messages": CHAT}, [{"user_input": Q, "answer": A}, {}]],
)
def test_ids_are_the_same_each_time_and_differ_within_a_file(send, content):
    first, again = ([run.event_id for run in send(content).runs] for _ in range(2))
    assert first == again
    assert len(set(first)) == 2


def test_neither_an_id_nor_a_message_depends_on_a_secret(send):
    runs = [send(FLAT | {"password": word}).runs[0] for word in ("hunter2!a", "hunter2!b")]
    assert runs[0].event_id == runs[1].event_id
    said = send({fake_key(): 1, "\x1b[2J": 2}).said
    assert fake_key() not in said and "\x1b" not in said


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_table_as_excel_saves_it(send, delimiter, encoding):
    question, answer = '可以退货吗, "现在"; 谢谢', "可以。\n30 天内。"
    header = [" Question ", "Answer", "Contexts", ""]
    rows = [
        ["客服记录", "", ""],
        [],
        header,
        [question, answer, "['a', 'b']", ""],
        ["", "", ""],
        header,
    ]
    sent = send(table(*rows, delimiter=delimiter).encode(encoding))
    assert (sent.code, dialogue(sent)) == (0, [(question, answer)])
    assert (sent.runs[0].references, sent.runs[0].metadata) == (["a", "b"], {})


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("q,a,u,2025-03-01,more", "5 cells"),
        ("q,a,1.23457E+17,2025-03-01", "rounded"),
        ("q,a,u,01/02/2025", "either way round"),
        ('q,"a"b,u,2025-03-01', "quotation mark"),
    ],
)
def test_a_bad_row_is_named_and_the_rest_go_in(send, row, cause):
    good = "q,a,u,2025-03-01"
    sent = send(f"question,answer,user_id,time\n{good}\n{row}\n{good}\n")
    assert (sent.code, len(sent.runs)) == (1, 2)
    assert sent.said.startswith("line 3: ") and cause in sent.said


def test_a_langsmith_run_is_joined_from_its_parts(send):
    def part(key, kind, second, **fields):
        time = f"2025-03-01T10:00:0{second}"
        return {
            "id": key,
            "name": key,
            "run_type": kind,
            "start_time": time,
            "end_time": time,
        } | fields

    inside = {"parent_run_id": "shop"}
    metadata = {"extra": {"metadata": {"thread_id": "c-1"}}, "session_id": "the project"}
    sent = send(
        lines(
            part("docs", "retriever", 1, outputs={"documents": [{"page_content": "30"}]}, **inside),
            part("shop", "chain", 0, inputs={"question": Q}, **metadata),
            part("order", "tool", 2, inputs={"id": 7}, error="Timeout", **inside),
            part("chat", "llm", 3, outputs=REPLY, prompt_tokens=5, completion_tokens=2, **inside),
            {"id": "shop", "dotted_order": "x", "outputs": {"answer": A}},
        )
    )
    (run,) = sent.runs
    assert (run.user_input, run.answer, run.conversation_id, run.event_id) == (Q, A, "c-1", "shop")
    assert (run.tool_calls[0]["name"], run.tool_calls[0]["error"]) == ("order", "Timeout")
    assert (run.references[0]["content"], run.usage["total_tokens"]) == ("30", 7)
    assert "LangSmith" in sent.said


def test_a_langfuse_trace_has_its_observations(send):
    trace = {"id": "t", "input": Q, "output": A, "timestamp": WHEN, "userId": "u", "sessionId": "c"}
    tool = {"id": "1", "type": "TOOL", "name": "policy", "output": "30 days", "startTime": WHEN}
    model = {"id": "2", "type": "GENERATION", "model": "m", "output": "PASS", "startTime": WHEN}
    (run,) = send({"trace": trace, "observations": [tool, model]}, "--scenario", "s").runs
    assert (run.answer, run.user_id, run.conversation_id, run.scenario_id) == (A, "u", "c", "s")
    assert run.tool_calls[0]["result"] == "30 days"


def test_a_trace_may_span_lines_and_a_bad_line_costs_only_itself(send):
    spans = agent_run()
    whole = send(request(*spans))
    bad = request(spans[0] | {"traceId": "?"})
    sent = send(lines(request(*spans[1:]), bad, request(spans[0])))
    assert sent.runs == whole.runs != []
    assert (sent.code, sent.said[:7], "OTLP" in sent.said) == (1, "line 2:", True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"PK\x03\x04", "Excel"),
        ("Dear all\nThanks", "neither JSON nor CSV"),
        ({"spans": []}, "OTLP"),
    ],
)
def test_other_files_are_refused_by_name(send, content, cause):
    sent = send(content)
    assert (sent.code, cause in sent.said) == (1, True)


@pytest.mark.parametrize(("other", "month"), [("3/14/2025", "01"), ("14.03.2025", "02")])
def test_a_tables_other_dates_settle_the_order_of_day_and_month(send, other, month):
    sent = send(table(["question", "answer", "time"], [Q, A, "1/2/2025 9:05"], [Q, A, other]))
    assert [run.created_at[5:7] for run in sent.runs] == [month, "03"]


@pytest.mark.parametrize("count", ["1200", "1,200", "1.200", "1\xa0200", "1200.0"])
def test_a_count_may_be_spelled_as_a_spreadsheet_does(send, count):
    (run,) = send(table(["question", "answer", "tokens"], [Q, A, count])).runs
    assert run.usage == {"total_tokens": 1200}


def test_a_row_of_units_is_no_run(send):
    sent = send(table(["question", "answer", "latency_ms"], ["", "", "ms"], [Q, A, 5]))
    assert (sent.code, dialogue(sent)) == (1, [(Q, A)])


def test_json_under_a_comment_is_not_taken_for_a_table(send):
    assert len(send(f"```json\n{json.dumps({'messages': CHAT}, indent=2)}\n```").runs) == 2


@pytest.mark.parametrize(
    "columns",
    [
        {"answer": "30 days", "response": A},
        {"answer": "30 days", "response": ""},
        {"answer": 30, "prediction": A},
        {"answer": "30 days", "response": REPLY},
        {"答案": "30 天", "模型回答": A},
    ],
)
def test_two_columns_that_may_hold_the_answer_are_refused(send, columns):
    record, given = {"question": Q, **columns}, list(columns)[1]
    sent = send(lines(record))
    assert (sent.code, sent.runs) == (1, [])
    assert all(name in sent.said for name in [*columns, "--field answer=NAME"])
    assert dialogue(send(lines(record), "--field", f"answer={given}")) == [
        (Q, columns[given] and A)
    ]


@pytest.mark.parametrize("other", [A, REPLY, {"status": 200}])
def test_a_second_column_that_agrees_or_is_data_is_no_rival(send, other):
    assert dialogue(send(lines({"question": Q, "answer": A, "response": other}))) == [(Q, A)]


@pytest.mark.parametrize("saved", [dict, json.dumps], ids=["object", "JSON text"])
def test_rows_that_each_wrap_a_message_are_a_chat(send, saved):
    rows = [{"sessionId": "s", "timestamp": WHEN, "message": saved(message)} for message in CHAT]
    sent = send(lines(*rows))
    assert [(run.user_input, run.answer) for run in sent.runs] == [("Hello", "Hi."), (Q, A)]
    last = sent.runs[1]
    assert (sent.code, last.conversation_id, last.instructions) == (0, "s", "Be brief.")
    assert last.created_at.startswith("2025-03-01") and last.tool_calls[0]["result"] == "30 days"


def test_a_table_of_langchain_s_chat_history(send):
    said = [("a", "human", Q), ("b", "human", "Hello"), ("a", "ai", A), ("b", "ai", "Hi.")]
    table = io.StringIO()
    csv.writer(table).writerows(
        [("id", "session_id", "Message")]
        + [
            (number, session, json.dumps({"type": role, "data": {"content": text}}))
            for number, (session, role, text) in enumerate(said)
        ]
    )
    runs = [
        (run.conversation_id, run.user_input, run.answer) for run in send(table.getvalue()).runs
    ]
    assert runs == [("a", Q, A), ("b", "Hello", "Hi.")]


def test_wrapped_replies_with_no_question_stay_separate_runs(send):
    replies = [{"model": "m", "message": {"role": "assistant", "content": text}} for text in "ab"]
    assert [run.answer for run in send(lines(*replies)).runs] == ["a", "b"]


def test_a_session_log_in_camel_case(send):
    call = {"type": "toolCall", "id": "1", "name": "policy", "arguments": {}}
    usage = {"input": 3, "output": 10, "cacheRead": 500, "cacheWrite": 20}
    messages = [
        {"role": "user", "content": Q},
        {"role": "assistant", "content": [call]},
        {"role": "toolResult", "toolCallId": "1", "content": "30 days"},
        {"role": "assistant", "content": A, "usage": usage},
    ]
    [run] = send(lines(*({"type": "message", "message": message} for message in messages))).runs
    assert [(call["name"], call["result"]) for call in run.tool_calls] == [("policy", "30 days")]
    assert (run.usage["input_tokens"], run.usage["cache_read_tokens"]) == (523, 500)


LAST_WORD = {"role": "user", "content": "No! Do not cancel."}


@pytest.mark.parametrize("fields", [{}, {"event_id": "e"}, {"shop": "b"}])
def test_a_last_message_with_no_answer_is_a_turn_and_changes_no_other(send, fields):
    fields = fields | {"timestamp": WHEN}
    *answered, last = send({"messages": [*CHAT, LAST_WORD]} | fields).runs
    assert answered == send({"messages": CHAT} | fields).runs
    assert (last.user_input, last.answer) == (LAST_WORD["content"], "")
    assert last.conversation_id == answered[0].conversation_id
    later = send({"messages": [*CHAT, LAST_WORD, CHAT[-1]]} | fields).runs
    assert last.event_id not in [run.event_id for run in later]


def test_a_chat_may_be_one_question(send):
    assert dialogue(send({"messages": [LAST_WORD]})) == [(LAST_WORD["content"], "")]


@pytest.mark.parametrize(
    ("chat", "cause"),
    [
        ({"messages": [LAST_WORD], "said": A}, "keys said"),
        ({"messages": [LAST_WORD, {"type": "oracle", "content": A}]}, "role oracle"),
        ({"messages": [LAST_WORD, {"speaker": "bot", "words": A}]}, "keys speaker, words"),
        ({"messages": [LAST_WORD, {"role": "assistant", "words": A}]}, "form that is not known"),
    ],
)
def test_a_chat_whose_answer_was_not_understood_is_refused_by_its_cause(send, chat, cause):
    sent = send(chat)
    assert (sent.code, sent.runs) == (1, [])
    assert cause in sent.said and A not in sent.said


@pytest.mark.parametrize("timed", [(0,), (1,), (0, 2), (1, 2), (0, 1, 2)])
def test_turns_keep_their_times_and_their_order(send, timed):
    times = {number: f"2025-03-01T10:00:00.00000{number + 1}+00:00" for number in timed}
    messages = []
    for number in range(3):
        asked = {"role": "user", "content": f"{number}?", "timestamp": times.get(number)}
        messages += [asked, {"role": "assistant", "content": "Yes."}]
    found = [run.created_at for run in send({"messages": messages}).runs]
    assert found == sorted(found)
    assert {number: found[number] for number in timed} == times


def test_a_list_of_chats_is_not_one_chat(send):
    sent = send({"trials": [{"messages": CHAT}] * 2}, "--field", "messages=trials")
    assert len(sent.runs) == 4 and len({run.conversation_id for run in sent.runs}) == 2


def test_calls_may_stand_on_lines_of_their_own(send):
    call = {"type": "function_call", "call_id": "1", "name": "policy", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "1", "output": "30 days"}
    (run,) = send(lines(CHAT[3], call, result, CHAT[-1])).runs
    assert (run.answer, run.tool_calls[0]["result"]) == (A, "30 days")


def entries(*kinds, **fields):
    return [{"type": kind} | fields for kind in kinds]


SCRAP = {"type": "tool", "input": "ls", "output": "notes.md"}
UNKNOWN_FORMATS = {
    "Qwen Code": [{"type": "user", "uuid": "1", "parentUuid": None, "message": {"parts": []}}],
    "Gemini CLI": [{"sessionId": "s", "projectHash": "p", "messages": CHAT}],
    "pi or": [{"type": "session", "id": "s", "timestamp": WHEN, "cwd": "/"}, {"message": CHAT[1]}],
    "OpenCode": [{"sessionID": "s", "role": "user", "time": {"created": 1}}],
    "Copilot": entries("session.start", data={"sessionId": "s"}),
    "Claude Code's printed output": [{"type": "user", "session_id": "s", "parent_tool_use_id": 0}],
    "start, tool, stop": [*entries("start"), SCRAP, *entries("stop")],
    "start, plan, tool": [*entries("start", "plan"), {"type": "tool", "data": SCRAP}],
    "prompt, step": [{"type": "prompt", "message": CHAT[1]}, *entries("step", "step", piece=A)],
    "few of its records": [{"step": 1, "command": "ls"}, {"output": "notes.md"}, {"step": 2}],
    "keys ask, said": [{"ask": Q, "said": A}, {"ask": Q, "said": A}, {"page": 2}],
    "both answer and response": [{"question": Q, "answer": "30 days", "response": A}],
}


@pytest.mark.parametrize("cause", UNKNOWN_FORMATS)
@pytest.mark.parametrize("times", [1, 200])
def test_a_file_that_cannot_be_read_gives_no_run_and_one_cause(send, cause, times):
    sent = send(lines(*UNKNOWN_FORMATS[cause] * times))
    refusal, total = sent.said.splitlines()
    assert (sent.code, sent.runs, total) == (1, [], "Events: 1 refused.")
    assert cause in refusal


@pytest.mark.parametrize(
    "good",
    [[{"agent_result": A}], [FLAT], [{"messages": CHAT[:3]}], CHAT[:3], [request(*agent_run())]],
)
@pytest.mark.parametrize("bad", ["{oops", "7", '{"note": 1}', '{"question": "Anyone?"}'])
@pytest.mark.parametrize("times", [1, 300])
def test_bad_records_may_come_first_and_be_many(send, good, bad, times):
    sent = send(lines({"note": 0}) + f"{bad}\n" * times + lines(*good) + f"{bad}\n" * times)
    assert (sent.code, len(sent.runs)) == (1, 1)
    assert sent.said.count("\nline ") == 2 * times and sent.said.startswith("line 1: ")


def test_a_record_of_another_format_is_no_run(send):
    sent = send(lines(request(*agent_run()), FLAT))
    assert (len(sent.runs), sent.said[:36]) == (1, "line 2: the file is read as OTLP, an")
    sent = send(lines(FLAT, FLAT, CHAT[-1]))
    assert (len(sent.runs), sent.said[:7]) == (2, "line 3:")


def test_records_that_are_each_a_run_may_share_a_file(send):
    sent = send(lines(FLAT, {"user_input": Q, "agent_result": A}, {"messages": CHAT[3:]}))
    assert (sent.code, dialogue(sent)) == (0, [(Q, A)] * 3)


def test_a_table_in_big5(send):
    question, answer = "這個訂單什麼時候發貨？", "我們會在三天內寄出。"
    sent = send(table(["question", "answer"], [question, answer]).encode("big5"))
    assert dialogue(sent) == [(question, answer)]


@pytest.mark.parametrize("last", ['a screen of 27"\tYes', 'Which one?\tThe 27"'])
def test_stray_quotation_marks_do_not_join_the_rows_of_a_tsv(send, last):
    sent = send(f'question\tanswer\n"Best offer\tNo\nAnd now?\tNo\n{last}\n{Q}\t{A}\n')
    assert (sent.code, dialogue(sent)) == (1, [(Q, A)])
    assert "quotation mark" in sent.said and "lines 2 to 4" in sent.said


def test_a_downloads_bookkeeping_is_left_out(send):
    run = {"id": "r", "run_type": "chain", "inputs": Q, "outputs": A}
    kept = {"tags": ["live"], "feedback_stats": {"correct": {"n": 1}}, "remark": "Slow"}
    own = {"share_token": fake_key(), "app_path": "/r", "trace_id": "r", "events": [{"n": 1}]}
    assert send(run | kept | own).runs[0].metadata == kept


def test_an_instruction_and_its_input_are_one_question(send):
    rows = [{"instruction": "Translate.", "input": text, "output": A} for text in ("Hallo", "")]
    assert dialogue(send(rows)) == [("Translate.\n\nHallo", A), ("Translate.", A)]


def test_a_reply_that_was_generated_again_stays_with_its_question(send):
    said = [("user", Q, None), ("assistant", "No.", 1), ("user", "Why?", 2)]
    said += [("assistant", "Rules.", 3), ("assistant", A, 1)]
    rows = [
        {"id": number, "role": role, "content": text, "parent": parent}
        for number, (role, text, parent) in enumerate(said, 1)
    ]
    sent = send(lines(*rows))
    assert dialogue(sent) == [(Q, A), ("Why?", "Rules.")]
    assert "No." in str(sent.runs[0].steps)


@pytest.mark.parametrize("key", ["sender", "speaker", "author"])
def test_an_export_may_name_the_role_otherwise(send, key):
    messages = [{key: "human", "text": Q}, {key: "Assistant", "text": A}]
    assert dialogue(send({"chat_messages": messages})) == [(Q, A)]


def test_a_sharegpt_call_keeps_its_name_and_arguments(send):
    call = {"name": "policy", "arguments": {"topic": "returns"}}
    said = {"human": Q, "function_call": json.dumps(call), "observation": "30 days", "gpt": A}
    [run] = send({"conversations": [{"from": k, "value": v} for k, v in said.items()]}).runs
    assert run.tool_calls == [call | {"result": "30 days"}]


def test_a_commands_output_in_the_users_name_is_no_question(send):
    output = {"role": "user", "content": "<returncode>0</returncode>\n<output>30</output>"}
    chat = [CHAT[3], {"role": "assistant", "content": "cat policy"}, output, CHAT[-1]]
    assert dialogue(send(chat)) == [(Q, A)]
