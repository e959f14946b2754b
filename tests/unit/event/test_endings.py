"""Results that look like an answer and are none: raw streams, old state, cut replies, thoughts."""

import json

import pytest

from tests.unit.event.test_results import REPLIES, TOKENS, read


def chunk(text=None, finish=None):
    return {"choices": [{"delta": {"content": text}, "finish_reason": finish}]}


def sent(*pieces, before="", newline="\n"):
    events = (f"{before}data: {json.dumps(piece, ensure_ascii=False)}\n\n" for piece in pieces)
    return "".join(events).replace("\n", newline)


def gemini(text):
    return {"candidates": [{"content": {"role": "model", "parts": [{"text": text}]}}]}


OPENAI = sent(chunk("可以"), chunk(", yes."), chunk(finish="stop")) + "data: [DONE]\n\n"
ANTHROPIC = [{"type": "content_block_delta", "delta": {"text": t}} for t in ("可以", ", yes.")]
OLLAMA = [{"model": "m", "done": t != "可以", "response": t} for t in ("可以", ", yes.")]


@pytest.mark.parametrize(
    "result",
    [
        OPENAI,
        OPENAI.encode(),
        "\ufeff" + OPENAI.replace("data: ", "data:"),
        sent({"choices": [{"message": {"role": "assistant", "content": "可以, yes."}}]}),
        "".join(map(json.dumps, ANTHROPIC)),
        OPENAI.splitlines(),
        [OPENAI.encode()[at : at + 7] for at in range(0, len(OPENAI.encode()), 7)],
        ": keep-alive\n\n" + OPENAI + 'data: {"cho',
        {"answer": OPENAI},
        {"response": OPENAI, "tenant": "t"},
        sent(*ANTHROPIC, before="event: content_block_delta\n", newline="\r\n"),
        sent(gemini("可以"), gemini(", yes.")),
        [gemini("可以"), gemini(", yes.")],
        "\n".join(map(json.dumps, OLLAMA)),
    ],
)
def test_a_raw_stream_gives_its_text(intake, result):
    found = intake.from_agent({"agent_result": result})["agent_result"]
    assert (found["answer"], found["status"]) == ("可以, yes.", "success")


def test_a_raw_stream_gives_its_chunks_and_tokens(intake):
    assert read(intake, sent(*REPLIES["dify stream"])) == read(intake, REPLIES["dify stream"])


@pytest.mark.parametrize(
    "text",
    [
        sent({"words": "kept"}),
        "data: kept\n\ndata: too\n\n",
        "event: message\ndata: kept\n\n",
        '0:"kept"\n0:"too"\n',
        sent(*({"role": "assistant", "content": text} for text in ("ke", "pt"))),
    ],
)
def test_a_raw_stream_of_unknown_pieces_is_unread(intake, text):
    result = read(intake, text)
    assert (result["status"], result["answer"], result["raw_output"]) == ("unread", "", text)


@pytest.mark.parametrize(
    "text",
    [
        "data: 5 rows",
        "event: sale\nid: 7",
        "id: 7\ndata: 5 rows\nevent: sale",
        f"A stream looks like this:\n\n{OPENAI}",
        '{"a": 1}\n{"a": 2}',
        "Thought: a noun.",
        "<code>\nprint(1)\n</code>",
    ],
)
def test_an_answer_that_only_resembles_these_stays(intake, text):
    result = read(intake, text)
    assert (result["answer"], result["status"]) == (text, "success")


@pytest.mark.parametrize(
    "result",
    [
        sent(chunk("Ye"), {"error": {"message": "down"}}),
        [*ANTHROPIC, {"type": "error", "error": {"message": "down"}}],
        json.dumps({"error": {"message": "down", "code": 500}}),
    ],
)
def test_an_error_in_a_stream_or_as_text_is_a_failed_run(intake, result):
    result = read(intake, result)
    assert result["status"] == "failed"
    assert "down" in result["error"]


OLD, NEW = "Refunds take 30 days at most.", "Shipping takes 5 days."


def state(*said, **members):
    kinds = ("human", "ai") * 2
    messages = [
        {"type": kind, "content": text, "id": str(number)}
        for number, (kind, text) in enumerate(zip(kinds, ("q1", *said), strict=False))
    ]
    return {"messages": messages, **members}


@pytest.mark.parametrize(
    ("result", "answer", "status"),
    [
        (state(OLD, "q2", NEW, answer=OLD), NEW, "success"),
        (state(f"{OLD} [1]", "q2", NEW, final_answer=OLD), NEW, "success"),
        (state(OLD, "q2", "PASS", answer=OLD, generation=NEW), NEW, "success"),
        (state(OLD, "q2", answer=OLD), "", "unread"),
        (state(OLD, "q2", answer=OLD, error="down"), "", "failed"),
        (state(OLD, "q2", answer=OLD, __interrupt__=[{"value": "Sure?"}]), "", "paused"),
        ({"values": state(OLD, "q2", NEW, answer=OLD), "next": []}, NEW, "success"),
        (state(OLD, "q2", OLD, answer=OLD), OLD, "success"),
        (state(OLD, "q2", "a draft", answer=NEW), NEW, "success"),
    ],
)
def test_an_earlier_turns_answer_is_not_this_turns(intake, result, answer, status):
    found = read(intake, result)
    assert (found["answer"], found["status"]) == (answer, status)
    assert OLD in json.dumps(found) or "values" in result or OLD not in result.values()


def test_an_earlier_turns_structured_output_is_not_this_turns(intake):
    old = {"answer": OLD}
    found = read(intake, state(json.dumps(old), "q2", NEW, structured_response=old))
    assert (found["answer"], found["structured_output"]) == (NEW, {})


def test_a_request_beside_its_answer_may_repeat_an_earlier_one(intake):
    said = [("user", "q1"), ("assistant", OLD), ("user", "q2")]
    messages = [{"role": role, "content": text} for role, text in said]
    assert read(intake, {"messages": messages, "answer": OLD})["answer"] == OLD


CALL = [{"role": "assistant", "tool_calls": [{"name": "f"}]}, {"role": "tool", "content": "1"}]
CUT = {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm"}]}


@pytest.mark.parametrize(
    "result",
    [
        {"choices": [{"finish_reason": "length", "message": {"content": ""}}], "usage": TOKENS},
        CUT | {"stop_reason": "max_tokens"},
        [*CALL, CUT | {"stop_reason": "max_tokens"}],
        {"type": "ai", "content": "", "response_metadata": {"finish_reason": "length"}},
        {"candidates": [{"finishReason": "MAX_TOKENS", "content": {"role": "model"}}]},
        {"object": "response", "incomplete_details": {"reason": "max_output_tokens"}},
        {"steps": [{"finishReason": "length", "content": []}]},
        {"response": "", "done": True, "done_reason": "length"},
        {"answer": "", "finish_reason": "length"},
        {"answer": {"role": "assistant", "content": "", "finish_reason": "length"}},
        [chunk(), chunk(finish="length")],
    ],
)
def test_a_reply_cut_to_nothing_is_a_failed_run(intake, result):
    result = read(intake, result)
    assert (result["status"], result["answer"]) == ("failed", "")
    assert "finish reason" in result["error"]


def test_a_reply_cut_short_is_still_the_answer(intake):
    result = read(intake, [chunk("Ye"), chunk(finish="length")])
    assert (result["status"], result["answer"]) == ("success", "Ye")


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ('<code>\nfinal_answer("It\'s \\"5\\".\\nBye.")\n</code>', 'It\'s "5".\nBye.'),
        ("Code:\n```py\nfinal_answer(answer='''5''')\n```<end_code>", "5"),
        ("Final Answer: 5", "5"),
        ("Answer: 5", "5"),
        ("**Final Answer:** 5", "5"),
        ("<code>\nfinal_answer(total)", ""),
        ('<code>\nfinal_answer("It is " + total)', ""),
        ("Action: add\nAction Input: {}", ""),
    ],
)
def test_a_thought_is_not_the_answer(intake, text, answer):
    text = f"Thought: I know it.\n{text}"
    for result in (text, [*CALL, {"role": "assistant", "content": text}]):
        found = read(intake, result)
        assert (found["answer"], found["status"]) == (answer, "success" if answer else "unread")
        assert found["steps"][-1]["reasoning"].startswith("Thought: I know it.")
