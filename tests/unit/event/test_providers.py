"""Providers' replies and streams: their built-in tools, their sources, and servers' quirks."""

import json

import pytest

from agentaudit.shared.checks.analysis import Analysis
from agentaudit.shared.runs.run import Run

PAGE = {"url": "https://shop.example/returns", "title": "Returns"}
POLICY = "Returns are free for 30 days."
WRONG = "Returns are free for 90 days."


@pytest.fixture
def read(intake):
    def read(result, question="q"):
        return Run.from_event(intake.from_agent({"user_input": question, "agent_result": result}))

    return read


def chunk(reply_id="c", finish=None, **delta):
    return {"id": reply_id, "choices": [{"delta": delta, "finish_reason": finish}]}


def completion(**message):
    return {"choices": [{"message": {"role": "assistant", "content": WRONG} | message}]}


def gemini(*parts, **candidate):
    return {"candidates": [{"content": {"role": "model", "parts": list(parts)}} | candidate]}


def grounded(source):
    return gemini({"text": WRONG}, groundingMetadata={"groundingChunks": [source]})


def said(text, *annotations):
    block = {"type": "output_text", "text": text, "annotations": list(annotations)}
    return {"type": "message", "role": "assistant", "content": [block]}


def response(*output):
    return {"object": "response", "id": "r", "output": list(output)}


def cohere(kind, **message):
    return {"type": kind, "index": 0, "delta": {"message": message}}


def calls(run):
    return [(call.name, call.arguments, call.outcome) for call in run.calls]


def reasoning(run):
    return "".join(step.reasoning for step in run.timeline)


GROQ_CALL = {"index": 0, "type": "search", "arguments": '{"query": "returns"}'}
GROQ_DONE = GROQ_CALL | {"output": "1", "search_results": {"results": [PAGE | {"content": POLICY}]}}
ROUTER_CITATION = {"type": "url_citation", "url_citation": PAGE | {"content": POLICY}}
COHERE_CITATION = {"start": 0, "text": WRONG, "sources": [{"document": {"snippet": POLICY}}]}
BEDROCK_CITED = {"content": [{"text": WRONG}], "citations": [{"sourceContent": [{"text": POLICY}]}]}
PERPLEXITY = {"citations": [PAGE["url"]], "search_results": [PAGE | {"snippet": POLICY}]}
SEARCH = {"type": "web_search_call", "id": "w", "status": "completed", "action": {"query": "r"}}
CITED_FILE = {"type": "file_citation", "file_id": "f", "filename": "a.txt", "index": 3}


@pytest.mark.parametrize(
    "reply",
    [
        grounded({"retrievedContext": {"title": "a.txt", "text": POLICY}}),
        [grounded({"retrievedContext": {"text": POLICY}}), gemini(finishReason="STOP")],
        completion(annotations=[ROUTER_CITATION]),
        [chunk(content=WRONG), chunk(annotations=[ROUTER_CITATION])],
        completion() | PERPLEXITY,
        [chunk(content=text) | PERPLEXITY for text in (WRONG[:9], WRONG[9:])],
        [
            cohere("content-delta", content={"text": WRONG}),
            cohere("citation-start", citations=COHERE_CITATION),
        ],
        completion(executed_tools=[GROQ_DONE]),
        {"message": {"role": "assistant", "content": WRONG, "citations": [COHERE_CITATION]}},
        {
            "output": {
                "message": {"role": "assistant", "content": [{"citationsContent": BEDROCK_CITED}]}
            }
        },
        [
            {"type": "content_block_delta", "delta": {"citation": {"cited_text": POLICY}}},
            {"type": "content_block_delta", "delta": {"text": WRONG}},
        ],
        response(
            {"type": "file_search_call", "results": [{"filename": "a.txt", "text": POLICY}]},
            said(WRONG, CITED_FILE),
        ),
    ],
)
def test_an_answer_is_checked_against_the_text_that_its_provider_found(read, reply):
    run = read(reply)
    assert (run.final_answer, [chunk.text for chunk in run.chunks]) == (WRONG, [POLICY])
    assert [(one.reason, one.complete) for one in Analysis(run).sentences] == [("figure", True)]


@pytest.mark.parametrize(
    "reply",
    [
        grounded({"web": {"uri": PAGE["url"], "title": "Returns"}}),
        completion() | {"search_results": [PAGE | {"date": "2026-01-05"}]},
        response(SEARCH, said(WRONG, *({"start_index": n} | PAGE for n in range(2)))),
        [
            {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
            {
                "type": "web_search_tool_result",
                "tool_use_id": "s",
                "content": [PAGE | {"type": "web_search_result", "encrypted_content": "x"}],
            },
            {"type": "text", "text": WRONG},
        ],
    ],
)
def test_a_page_that_only_the_model_read_is_a_chunk_and_gives_no_finding(read, reply):
    run = read(reply)
    assert [(chunk.source, chunk.text) for chunk in run.chunks] == [(PAGE["url"], "")]
    assert not Analysis(run).is_complete


def test_a_built_in_tool_that_ran_is_done_and_one_left_to_the_caller_is_not(read):
    shell = {"type": "shell_call", "call_id": "c", "status": "completed", "action": {"run": "ls"}}
    run = read(response(SEARCH, shell, said(WRONG)))
    assert [call.outcome for call in run.calls] == ["done", "unknown"]
    assert Analysis(run).nothing_to_compare


@pytest.mark.parametrize("is_streamed", [False, True])
def test_geminis_built_in_tools_are_calls(read, is_streamed):
    parts = [
        {"executableCode": {"language": "PYTHON", "code": "1/0"}},
        {"codeExecutionResult": {"outcome": "OUTCOME_FAILED", "output": "division by zero"}},
        {"toolCall": {"id": "a", "toolType": "FILE_SEARCH"}},
        {"toolResponse": {"id": "a", "toolType": "FILE_SEARCH"}},
        {"text": "No."},
    ]
    run = read(list(map(gemini, parts)) if is_streamed else gemini(*parts))
    assert calls(run) == [("code_execution", "1/0", "failed"), ("FILE_SEARCH", {}, "done")]
    assert run.final_answer == "No."


def test_geminis_pieces_are_joined_with_nothing_between(read):
    thoughts = [{"text": text, "thought": True} for text in ("H", "m")]
    run = read(list(map(gemini, [*thoughts, {"text": "See shop."}, {"text": "example"}])))
    assert (run.final_answer, reasoning(run)) == ("See shop.example", "Hm")


def test_a_built_in_tool_that_is_streamed_twice_is_one_call(read):
    run = read([chunk(executed_tools=[tool]) for tool in (GROQ_CALL, GROQ_DONE)])
    assert calls(run) == [("search", {"query": "returns"}, "done")]


def test_a_blank_call_is_no_call(read):
    assert read(completion(function_call={"name": "", "arguments": ""})).calls == []


def test_bedrocks_stream(read):
    def event(name, index, **fields):
        return {f"contentBlock{name.title()}": {"contentBlockIndex": index, name: fields}}

    run = read(
        [
            {"messageStart": {"role": "assistant"}},
            event("delta", 0, reasoningContent={"text": "Hm"}),
            event("start", 1, toolUse={"toolUseId": "t", "name": "add"}),
            *(event("delta", 1, toolUse={"input": text}) for text in ('{"a"', ": 1}")),
            event("start", 2, toolResult={"toolUseId": "t", "status": "success"}),
            event("delta", 2, toolResult=[{"json": {"sum": 1}}]),
            *(event("delta", 3, text=text) for text in ("On", "e.")),
            {"messageStop": {"stopReason": "end_turn"}},
            {"metadata": {"usage": {"totalTokens": 9}, "metrics": {"latencyMs": 5}}},
        ]
    )
    assert (run.final_answer, reasoning(run), run.tokens.total) == ("One.", "Hm", 9)
    assert calls(run) == [("add", {"a": 1}, "done")]


@pytest.mark.parametrize("ids", ["aaaaaa", "abcdef", "aaabbb"])
def test_a_new_id_begins_a_reply_only_after_the_last_has_finished(read, ids):
    deltas = [{"content": "Wait"}, {"content": "."}, {"finish": "stop"}]
    deltas += [{"content": "Ye"}, {"content": "s.", "finish": "stop"}, {}]
    pieces = [chunk(reply_id, **delta) for reply_id, delta in zip(ids, deltas, strict=True)]
    pieces[-1]["usage"] = {"total_tokens": 9}
    run = read(pieces)
    assert (run.final_answer, run.tokens.total) == ("Wait.Yes." if ids[3] == "a" else "Yes.", 9)


def fragment(arguments, name=None, **keys):
    return chunk(tool_calls=[keys | {"function": {"name": name, "arguments": arguments}}])


@pytest.mark.parametrize(
    "pieces",
    [
        [fragment('{"n": 1}', "f", index=0, id="a"), fragment('{"n": 2}', "f", index=0, id="b")],
        [fragment('{"n": 1}', "f", index=0), fragment('{"n": 2}', "f", index=0)],
        [fragment({"n": 1}, "f", index=0, id="a"), fragment({"n": 2}, "f", index=1, id="a")],
        [fragment('{"n"', "f", id="a"), fragment(": 1}"), fragment('{"n": 2}', "f", id="b")],
        [
            fragment('{"n"', "f", index=0),
            fragment('{"n": 2}', "f", index=1),
            fragment(": 1}", "f", index=0),
        ],
        [
            fragment('{"n"', "f", index=0, id="a"),
            fragment(": 1}", index=0, id="x"),
            fragment('{"n": 2}', "f", index=1),
        ],
    ],
)
def test_parallel_calls_stay_apart_however_they_are_numbered(read, pieces):
    assert calls(read(pieces)) == [("f", {"n": 1}, "unknown"), ("f", {"n": 2}, "unknown")]


@pytest.mark.parametrize("has_pieces", [False, True])
def test_a_streamed_response_has_the_answer_of_the_whole_one(read, has_pieces):
    whole = response(said("Let me see."), said("Yes.")) | {"usage": {"total_tokens": 9}}
    pieces = [{"type": "response.created", "response": response()}]
    for text in ("Let me see.", "Yes.") if has_pieces else ():
        pieces.append({"type": "response.output_item.added", "item": said("")})
        pieces.append({"type": "response.output_text.delta", "delta": text})
    run = read([*pieces, {"type": "response.completed", "response": whole}])
    assert (run.final_answer, run.tokens.total) == ("Yes.", 9)
    assert "Let me see." in [step.output for step in run.timeline]


@pytest.mark.parametrize(
    "reply",
    [
        '<details type="reasoning" done="true">\n<summary>Thought</summary>\nHm\n</details>\nYes.',
        "<reasoning>Hm</reasoning>Yes.",
        [chunk(reasoning_details=[{"text": "Hm"}]), chunk(content="Yes.")],
        [
            chunk(content=[{"type": "thinking", "thinking": [{"text": "Hm"}]}]),
            chunk(content="Yes."),
        ],
        {"message": {"role": "assistant", "tool_plan": "Hm", "content": "Yes."}},
    ],
)
def test_reasoning_is_kept_apart_from_the_answer(read, reply):
    run = read(reply)
    assert (run.final_answer, reasoning(run)) == ("Yes.", "Hm")


def test_other_folded_text_is_the_answer(read):
    text = "<details><summary>Steps</summary>Pack it.</details>"
    assert read(text).final_answer == text


@pytest.mark.parametrize(
    ("reply", "status"),
    [
        ({"candidates": [{"finishReason": "MODEL_ARMOR"}]}, "blocked"),
        ([{"promptFeedback": {"blockReason": "SAFETY"}}], "blocked"),
        (gemini({"functionCall": {"name": "f"}}, finishReason="UNEXPECTED_TOOL_CALL"), "failed"),
        ({"role": "assistant", "content": [], "stop_reason": "refusal"}, "blocked"),
        ([{"type": "message_delta", "delta": {"stop_reason": "refusal"}}], "blocked"),
        ({"role": "assistant", "content": [], "stop_reason": "server_timeout"}, "failed"),
        (response() | {"incomplete_details": {"reason": "reasoning_deadline_exceeded"}}, "failed"),
        ([{"messageStop": {"stopReason": "malformed_tool_use"}}], "failed"),
        ([{"type": "message-end", "delta": {"finish_reason": "ERROR", "error": "down"}}], "failed"),
        ({"role": "assistant", "content": "Searching.", "stop_reason": "pause_turn"}, "paused"),
        ([chunk(content="Ye"), chunk() | {"error": {"message": "down"}}], "failed"),
    ],
)
def test_a_reply_tells_how_it_ended(read, reply, status):
    assert read(reply).status == status


CHAT = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "An earlier answer."},
    {"role": "user", "content": "Cancel it."},
]


@pytest.mark.parametrize("question", ["", "Cancel it."])
@pytest.mark.parametrize("result", [CHAT, {"messages": CHAT}, {"result": CHAT}])
def test_messages_that_end_with_the_question_are_a_turn_with_no_answer(read, result, question):
    run = read(result, question)
    assert (run.user_input, run.final_answer, run.status) == ("Cancel it.", "", "success")
    assert "earlier" not in json.dumps(run.to_row(), default=str)


def test_a_state_that_may_hold_the_answer_is_still_unread(read):
    assert read({"messages": CHAT, "words": "Done."}, "Cancel it.").status == "unread"
    assert read({"messages": CHAT, "response": "Done."}, "Cancel it.").final_answer == "Done."


def test_coheres_stream(read):
    def call(call_id, *texts):
        start = {"id": call_id, "type": "function", "function": {"name": "add", "arguments": ""}}
        more = (cohere("tool-call-delta", tool_calls={"function": {"arguments": t}}) for t in texts)
        return [cohere("tool-call-start", tool_calls=start), *more, {"type": "tool-call-end"}]

    usage = {"tokens": {"input_tokens": 7, "output_tokens": 2}}
    run = read(
        [
            cohere("message-start", role="assistant", content=[], tool_plan="") | {"id": "m"},
            *(cohere("tool-plan-delta", tool_plan=text) for text in "Hm"),
            *call("a", '{"n"', ": 1}"),
            *call("b", '{"n": 2}'),
            cohere("content-start", content={"type": "text", "text": ""}),
            *(cohere("content-delta", content={"text": text}) for text in ("On", "e.")),
            {"type": "content-end", "index": 0},
            {"type": "message-end", "delta": {"finish_reason": "COMPLETE", "usage": usage}},
        ]
    )
    assert (run.final_answer, reasoning(run), run.tokens.total) == ("One.", "Hm", 9)
    assert calls(run) == [("add", {"n": 1}, "unknown"), ("add", {"n": 2}, "unknown")]


def test_the_links_on_each_piece_of_perplexitys_stream_are_kept_once(read):
    run = read([chunk(content=text) | {"citations": [PAGE["url"]]} for text in ("Ye", "s.")])
    assert json.dumps(run.steps).count(PAGE["url"]) == 1


@pytest.mark.parametrize(
    ("hints", "effect"),
    [
        ({"readOnlyHint": True, "destructiveHint": True}, "read"),
        ({"read_only_hint": True, "destructive_hint": None}, "read"),
        ({"read_only_hint": None, "destructive_hint": False}, "write"),
        ({"title": "Look up"}, None),
    ],
)
def test_mcp_declares_an_effect_in_either_spelling(read, hints, effect):
    run = read({"tool_calls": [{"name": "get", "arguments": {}, "annotations": hints}]})
    assert run.calls[0].effect == effect
