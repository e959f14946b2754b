"""One run, as each instrumentation words it. The last model call alone must tell all of it."""

import json

import pytest

from tests.unit.traces.otlp import (
    ANSWER,
    ARGUMENTS,
    ORDER,
    QUESTION,
    asks_for,
    chat,
    event_of,
    flat,
    returns,
    says,
    span,
)

ARGUMENTS_TEXT, ORDER_TEXT = json.dumps(ARGUMENTS), json.dumps(ORDER)
FUNCTION = {"name": "lookup_order", "arguments": ARGUMENTS_TEXT}
CHAT = {"gen_ai.operation.name": "chat"}
LLM = {"openinference.span.kind": "LLM"}

GENAI = [says("user", "Hi"), says("assistant", "Hello"), says("user", QUESTION)]
GENAI += [asks_for(), returns()]
OPENAI = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": QUESTION},
    {"role": "assistant", "tool_calls": [{"id": "call_1", "function": FUNCTION}]},
    {"role": "tool", "tool_call_id": "call_1", "content": ORDER_TEXT},
]
REPLY = {"role": "assistant", "content": ANSWER}


def raw(request, response):
    return LLM | {"input.value": json.dumps(request), "output.value": json.dumps(response)}


def langchain(kind, content, **fields):
    path = ["langchain", "schema", "messages", kind]
    return {"lc": 1, "type": "constructor", "id": path, "kwargs": {"content": content, **fields}}


def turn(role, key, *parts):
    return {"role": role, key: list(parts)}


ATTRIBUTES = {
    "genai as text": chat(GENAI, says("assistant", ANSWER)),
    "genai as a structure": CHAT
    | {"gen_ai.input.messages": GENAI, "gen_ai.output.messages": [says("assistant", ANSWER)]},
    "openinference": LLM
    | flat(
        "llm.input_messages",
        [
            {"message": {"role": "user", "contents": [{"message_content": {"text": QUESTION}}]}},
            {
                "message": {
                    "role": "assistant",
                    "tool_calls": [{"tool_call": {"id": "call_1", "function": FUNCTION}}],
                }
            },
            {"message": OPENAI[3]},
        ],
    )
    | flat("llm.output_messages", [{"message": REPLY}]),
    "openllmetry": {"llm.request.type": "chat"}
    | flat(
        "gen_ai.prompt",
        [
            *OPENAI[:2],
            {"role": "assistant", "tool_calls": [FUNCTION | {"id": "call_1"}]},
            OPENAI[3],
        ],
    )
    | flat("gen_ai.completion", [{"content": ANSWER}]),
    "logfire": {
        "request_data": json.dumps({"messages": OPENAI}),
        "response_data": json.dumps({"message": REPLY}),
    },
    "events in an attribute": CHAT
    | {"events": json.dumps([*OPENAI, {"event.name": "gen_ai.choice", "message": REPLY}])},
    "vercel": {
        "ai.operationId": "ai.generateText.doGenerate",
        "ai.prompt.messages": json.dumps(
            [
                turn("user", "content", {"type": "text", "text": QUESTION}),
                turn(
                    "assistant",
                    "content",
                    {"type": "tool-call", "toolCallId": "call_1", "toolName": "lookup_order"}
                    | {"input": ARGUMENTS},
                ),
                turn(
                    "tool",
                    "content",
                    {"type": "tool-result", "toolCallId": "call_1"}
                    | {"output": {"type": "json", "value": ORDER}},
                ),
            ]
        ),
        "ai.response.text": ANSWER,
    },
    "langfuse": {
        "langfuse.observation.type": "generation",
        "langfuse.observation.input": json.dumps(OPENAI),
        "langfuse.observation.output": json.dumps(REPLY),
    },
    "mlflow": {
        "mlflow.spanType": '"CHAT_MODEL"',
        "mlflow.spanInputs": json.dumps({"messages": OPENAI}),
        "mlflow.spanOutputs": json.dumps({"choices": [{"message": REPLY}]}),
    },
    "names of another's own": CHAT | {"acme.input": json.dumps(OPENAI), "acme.output": ANSWER},
    "openai chat": raw({"messages": OPENAI}, {"choices": [{"message": REPLY}]}),
    "openai responses": raw(
        {
            "input": [
                OPENAI[1],
                {"type": "function_call", "id": "fc_9", "call_id": "call_1"} | FUNCTION,
                {"type": "function_call_output", "call_id": "call_1", "output": ORDER_TEXT},
            ]
        },
        {"output": [turn("assistant", "content", {"type": "output_text", "text": ANSWER})]},
    ),
    "anthropic": raw(
        {
            "messages": [
                OPENAI[1],
                turn(
                    "assistant",
                    "content",
                    {
                        "type": "tool_use",
                        "id": "call_1",
                        "name": "lookup_order",
                        "input": ARGUMENTS,
                    },
                ),
                turn(
                    "user",
                    "content",
                    {"type": "tool_result", "tool_use_id": "call_1", "content": ORDER_TEXT},
                ),
            ]
        },
        turn(
            "assistant",
            "content",
            {"type": "thinking", "thinking": "Hm."},
            {"type": "text", "text": ANSWER},
        ),
    ),
    "gemini": raw(
        {
            "contents": [
                turn("user", "parts", {"text": QUESTION}),
                turn(
                    "model",
                    "parts",
                    {"function_call": {"id": "call_1", "name": "lookup_order", "args": ARGUMENTS}},
                ),
                turn(
                    "user",
                    "parts",
                    {"function_response": {"name": "lookup_order", "response": ORDER}},
                ),
            ]
        },
        {"candidates": [{"content": turn("model", "parts", {"text": ANSWER})}]},
    ),
    "langchain": raw(
        {
            "messages": [
                [
                    langchain("HumanMessage", QUESTION),
                    langchain(
                        "AIMessage",
                        "",
                        tool_calls=[{"name": "lookup_order", "args": ARGUMENTS, "id": "call_1"}],
                    ),
                    langchain("ToolMessage", ORDER_TEXT, tool_call_id="call_1"),
                ]
            ]
        },
        {"generations": [[{"message": langchain("AIMessage", ANSWER)}]]},
    ),
}

EVENTS = {
    "an event a message": [
        ("gen_ai.user.message", {"content": QUESTION}),
        ("gen_ai.assistant.message", {"tool_calls": json.dumps(OPENAI[2]["tool_calls"])}),
        ("gen_ai.tool.message", {"id": "call_1", "content": ORDER_TEXT}),
        ("gen_ai.choice", {"message": json.dumps([{"text": ANSWER}])}),
    ],
    "an event whose body is json": [
        *(
            (f"gen_ai.{message['role']}.message", {"gen_ai.event.content": json.dumps(message)})
            for message in OPENAI
        ),
        ("gen_ai.choice", {"gen_ai.event.content": json.dumps({"message": {"content": ANSWER}})}),
    ],
    "prompt and completion": [
        ("gen_ai.content.prompt", {"gen_ai.prompt": json.dumps(OPENAI)}),
        ("gen_ai.content.completion", {"gen_ai.completion": ANSWER}),
    ],
    "details": [("gen_ai.client.inference.operation.details", ATTRIBUTES["genai as text"])],
}

SPANS = {name: span(1, 0, attributes) for name, attributes in ATTRIBUTES.items()}
SPANS |= {name: span(1, 0, CHAT, events=events) for name, events in EVENTS.items()}


@pytest.mark.parametrize("wording", SPANS)
def test_question_answer_and_a_call_that_is_only_in_the_messages(wording):
    event = event_of(SPANS[wording])
    result = event["agent_result"]
    assert (event["user_input"], result["answer"]) == (QUESTION, ANSWER)
    assert [(c["id"], c["name"], c["arguments"], c["result"]) for c in result["tool_calls"]] == [
        ("call_1", "lookup_order", ARGUMENTS, ORDER)
    ]
    assert "content_missing" not in event["metadata"]["otel"]


TOOL = {"openinference.span.kind": "TOOL", "tool.name": "lookup_order", "tool.parameters": "{}"}
TOOL_MESSAGE = {"type": "tool", "data": {"content": ORDER_TEXT, "tool_call_id": "call_1"}}


@pytest.mark.parametrize(
    ("given", "returned"),
    [
        (ARGUMENTS, TOOL_MESSAGE),
        ({"kwargs": ARGUMENTS}, {"tool_name": "lookup_order", "raw_output": ORDER}),
        ({"args": [], "sanitize_inputs_outputs": True, "kwargs": ARGUMENTS}, ORDER),
        (ARGUMENTS, {"id": "call_1", "name": "lookup_order", "response": ORDER}),
        (
            {"input_str": "…", "inputs": ARGUMENTS, "kwargs": {}},
            {"output": TOOL_MESSAGE, "kwargs": {}},
        ),
    ],
)
def test_a_frameworks_envelopes_come_off_a_tool_call(given, returned):
    content = {"input.value": json.dumps(given), "output.value": json.dumps(returned)}
    [call] = event_of(span(1, 0, TOOL | content))["agent_result"]["tool_calls"]
    assert (call["arguments"], call["result"]) == (ARGUMENTS, ORDER)


DOCUMENT = {
    "id": "d1",
    "content": "30 天内可退款。",
    "metadata": '{"source": "a.pdf", "score": 0.9}',
}
RETRIEVERS = {
    "openinference": span(
        1,
        0,
        {"openinference.span.kind": "RETRIEVER"}
        | flat("retrieval.documents", [{"document": DOCUMENT}]),
    ),
    "genai": span(
        1, 0, {"gen_ai.operation.name": "retrieval", "gen_ai.retrieval.documents": [DOCUMENT]}
    ),
    "a vector store's events": span(
        1,
        events=[
            (
                "db.query.result",
                flat("db.query.result", {"id": "d1", "metadata": DOCUMENT["metadata"]})
                | {"db.query.result.document": DOCUMENT["content"]},
            )
        ],
    ),
}


@pytest.mark.parametrize("wording", RETRIEVERS)
def test_chunks(wording):
    [chunk] = event_of(RETRIEVERS[wording])["agent_result"]["references"]
    assert (chunk["content"], chunk["id"]) == (DOCUMENT["content"], "d1")
    assert (chunk["source"], chunk["score"]) == ("a.pdf", 0.9)


@pytest.mark.parametrize(
    ("library", "attributes", "setting"),
    [
        ("opentelemetry.instrumentation.openai_v2", CHAT, "GENAI_CAPTURE_MESSAGE_CONTENT"),
        ("opentelemetry.instrumentation.openai.v1", CHAT, "TRACELOOP_TRACE_CONTENT"),
        (
            "openinference.instrumentation.openai",
            LLM | {"input.value": "__REDACTED__"},
            "HIDE_INPUTS",
        ),
        ("pydantic-ai", chat([{"role": "user", "parts": [{"type": "text"}]}]), "include_content"),
        (
            "pydantic-ai",
            CHAT | {"gen_ai.output.messages": '[{"role":"assistant","parts":[{"type":"text"}]}]'},
            "include_content",
        ),
        ("ai", CHAT, "recordInputs"),
        ("aiohttp", CHAT, "GENAI_CAPTURE_MESSAGE_CONTENT"),
    ],
)
def test_missing_content_names_the_senders_setting(library, attributes, setting):
    event = event_of(span(1, 0, attributes), library=library)
    assert event["user_input"] == ""
    assert setting in event["metadata"]["otel"]["content_missing"]
