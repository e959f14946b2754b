import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentaudit.shared.formats import messages
from agentaudit.shared.formats.otlp import conventions
from agentaudit.shared.formats.otlp.assembly import assemble_trace
from tests.unit.traces.otlp import (
    ANSWER,
    ARGUMENTS,
    ORDER,
    QUESTION,
    TRACE,
    agent_run,
    asks_for,
    chat,
    decoded,
    event_of,
    events_of,
    flat,
    returns,
    says,
    span,
    tool,
)

ASKED, ANSWERED = says("user", QUESTION), says("assistant", ANSWER)
CHAIN = {"openinference.span.kind": "CHAIN"}
SEEDED = settings(derandomize=True, deadline=None, database=None)


def calls_of(*spans):
    calls = event_of(*spans)["agent_result"]["tool_calls"]
    return [(call["name"], call["arguments"], call["result"]) for call in calls]


def test_a_whole_run():
    event = event_of(*agent_run(tenant="east"))
    assert event["agent_result"].pop("tool_calls") == [
        {
            "id": "call_1",
            "name": "lookup_order",
            "arguments": ARGUMENTS,
            "result": ORDER,
            "error": None,
            "started_at": "2026-12-25T08:00:00.030000+00:00",
            "duration_ms": 5,
        }
    ]
    assert {
        "answer": ANSWER,
        "model_name": "model-1",
        "latency_ms": 1000,
        "status": "success",
        "usage": {"input_tokens": 200, "output_tokens": 40, "total_tokens": 240},
    }.items() <= event["agent_result"].items()
    assert (event["scenario_id"], event["conversation_id"]) == ("refunds", "c-1")
    assert (event["user_id"], event["user_input"]) == ("u-7", QUESTION)
    assert event["created_at"] == "2026-12-25T08:00:00+00:00"
    otel = event["metadata"]["otel"]
    assert (otel["trace_id"], otel["incomplete"]) == (TRACE, False)
    assert otel["attributes"]["tenant"] == "east"


@SEEDED
@given(st.permutations(agent_run()))
def test_the_order_of_arrival_changes_nothing(spans):
    assert event_of(*spans) == event_of(*agent_run())


@pytest.mark.parametrize(
    ("root", "resource", "scenario"),
    [
        ({"agentaudit.scenario_id": "mine"}, {"service.name": "shop"}, "mine"),
        ({}, {"agentaudit.scenario_id": "mine"}, "mine"),
        ({}, {"service.name": "shop"}, "refunds"),
        ({"gen_ai.agent.name": "LangGraph"}, {"service.name": "shop"}, "shop"),
        ({"gen_ai.agent.name": "agent"}, {"service.name": "unknown_service:python"}, "agent"),
    ],
)
def test_the_scenario(root, resource, scenario):
    assert event_of(*agent_run(**root), resource=resource)["scenario_id"] == scenario


@pytest.mark.parametrize(
    "root_input",
    [
        QUESTION,
        json.dumps({"question": QUESTION, "messages": [["user", "Hi"], ["ai", "Hello"]]}),
        json.dumps({"messages": [["user", "Hi"], ["ai", "Hello"], ["user", QUESTION]]}),
        json.dumps({"args": [QUESTION], "kwargs": {}}),
    ],
)
def test_the_outermost_words_win_over_a_prompt_and_a_draft(root_input):
    first_message = flat("llm.input_messages.0.message", {"role": "user", "content": "Hi"})
    root = CHAIN | {"input.value": root_input, "output.value": json.dumps({"output": ANSWER})}
    model = chat([says("user", f"Context: …\nQuestion: {QUESTION}")], says("assistant", "draft"))
    event = event_of(
        span(1, 0, root | (first_message if "Hi" in root_input else {})), span(2, 1, model)
    )
    assert (event["user_input"], event["agent_result"]["answer"]) == (QUESTION, ANSWER)


@pytest.mark.parametrize("noise", ["StopEvent(result=Output(te...", '{"messages": [{"role": "us'])
def test_a_printed_object_or_cut_json_is_not_prose(noise):
    root = CHAIN | {"input.value": noise, "output.value": noise}
    event = event_of(span(1, 0, root), span(2, 1, chat([ASKED], ANSWERED)))
    assert (event["user_input"], event["agent_result"]["answer"]) == (QUESTION, ANSWER)


def test_a_flattened_list_that_the_sdk_cut_gives_way_to_the_whole_request():
    history = [{"role": role, "content": "old"} for role in ["user", "assistant"] * 40]
    whole = json.dumps({"messages": [*history, {"role": "user", "content": QUESTION}]})
    attributes = flat("llm.input_messages", [{"message": message} for message in history[:63]])
    attributes |= {"openinference.span.kind": "LLM", "input.value": whole}
    assert event_of(span(1, 0, attributes))["user_input"] == QUESTION


def test_the_query_is_the_question_when_the_prompt_is_made_of_it_and_the_chunks():
    retriever = {
        "gen_ai.retrieval.query.text": QUESTION,
        "gen_ai.retrieval.documents": [{"content": "30 days"}],
    }
    model = chat([says("user", f"Use: 30 days\n{QUESTION}")], ANSWERED)
    assert event_of(span(1), span(2, 1, retriever), span(3, 1, model))["user_input"] == QUESTION


def test_a_later_question_is_a_turn_and_an_observation_is_not():
    first = [says("user", "Hi"), says("assistant", "Hello")]
    later = [*first, ASKED, says("assistant", "Action: look"), says("user", "Observation: 12")]
    spans = span(1), span(2, 1, chat(first[:1], first[1])), span(3, 1, chat(later, ANSWERED))
    assert [event["user_input"] for event in events_of(*spans)] == ["Hi", QUESTION]


def test_a_sub_agent_and_a_guardrail_do_not_speak_for_the_run():
    inner = chat([says("user", "inner")], says("assistant", "safe")) | {"gen_ai.request.model": "x"}
    guard = span(5, 1, {"openinference.span.kind": "GUARDRAIL"})
    event = event_of(*agent_run(), span(6, 3, inner), guard, span(7, 5, inner))
    result = event["agent_result"]
    assert (event["user_input"], result["answer"]) == (QUESTION, ANSWER)
    assert (result["model_name"], result["usage"]["input_tokens"]) == ("model-1", 400)


def test_two_instrumentations_of_one_model_call_count_once():
    call = chat([ASKED], asks_for())
    spans = decoded(span(1), span(2, 1, call, ms=(10, 50)), library="framework")
    spans += decoded(span(3, 1, call, ms=(11, 49)), library="client")
    result = assemble_trace(spans, TRACE).events[0]["agent_result"]
    assert (result["usage"]["total_tokens"], len(result["tool_calls"])) == (120, 1)


def test_calls_of_an_earlier_turn_are_left_out_even_if_ids_repeat():
    earlier = [says("user", "Hi"), asks_for(), returns("old"), says("assistant", "Hello"), ASKED]
    first = span(2, 1, chat(earlier, asks_for()))
    second = span(3, 1, chat([*earlier, asks_for(), returns()], ANSWERED))
    assert calls_of(span(1), first, second) == [("lookup_order", ARGUMENTS, ORDER)]
    assert calls_of(span(1), first) == [("lookup_order", ARGUMENTS, None)]


def test_the_same_call_made_twice_is_two_calls():
    once = [ASKED, asks_for(), returns("busy")]
    spans = [
        span(2, 1, chat([ASKED], asks_for())),
        span(3, 1, chat(once, asks_for())),
        span(4, 1, chat([*once, asks_for(), returns()], ANSWERED)),
    ]
    assert [result for *_, result in calls_of(span(1), *spans)] == ["busy", ORDER]


def test_parallel_calls_find_their_spans_by_their_arguments():
    asks = [asks_for(arguments={"order_id": name}, call_id=name)["parts"][0] for name in "AB"]
    model = span(2, 1, chat([ASKED], {"role": "assistant", "parts": asks}))
    runs = [
        span(number, 1, {"tool.name": "lookup_order", "input.value": name, "output.value": name})
        for number, name in ((3, "B"), (4, "A"))
    ]
    assert [call[1:] for call in calls_of(span(1), model, *runs)] == [
        ({"order_id": "B"}, "B"),
        ({"order_id": "A"}, "A"),
    ]


def test_a_result_finds_its_call_when_the_provider_keeps_the_conversation():
    spans = span(2, 1, chat([ASKED], asks_for())), span(3, 1, chat([returns()], ANSWERED))
    assert calls_of(span(1), *spans) == [("lookup_order", ARGUMENTS, ORDER)]


def test_a_call_that_client_and_server_both_report_is_one():
    assert len(calls_of(*agent_run(), span(5, 3), span(6, 5, tool()))) == 1


def test_an_answer_handed_in_through_a_tool_is_no_source():
    model = chat([ASKED], asks_for("final_answer", {"answer": ANSWER}))
    result = event_of(span(1, 0, model))["agent_result"]
    assert (result["answer"], result["tool_calls"]) == (ANSWER, [])


EXCEPTION = [("exception", {"exception.type": "RuntimeError", "exception.message": "down"})]


@pytest.mark.parametrize(
    "root",
    [
        span(1, error="RuntimeError('down')Traceback (most recent call last): …", events=EXCEPTION),
        span(1, error="RuntimeError: down\nTraceback (most recent call last): …"),
        span(1, 0, {"error.type": "500"}),
        span(1),
    ],
)
def test_a_run_that_ends_in_a_failed_tool_has_its_error_and_no_answer(root):
    preamble = {
        "role": "assistant",
        "parts": says("", "Let me look.")["parts"] + asks_for()["parts"],
    }
    failed = span(3, 1, tool(result=None), error="", events=EXCEPTION)
    result = event_of(root, span(2, 1, chat([ASKED], preamble)), failed)["agent_result"]
    assert (result["status"], result["error"]) == ("failed", "RuntimeError: down")
    assert (result["answer"], result["tool_calls"][0]["error"]) == ("", "RuntimeError: down")


def test_a_failure_that_the_agent_got_over_is_no_failed_run():
    spans = agent_run()
    spans[1]["status"] = {"code": 2, "message": "slow"}
    result = event_of(*spans)["agent_result"]
    assert (result["status"], result["tool_calls"][0]["error"]) == ("success", "slow")


def test_parents_in_a_circle_and_missing_times():
    timeless = {"startTimeUnixNano": "0", "endTimeUnixNano": str(2**70)}
    event = event_of(span(1, 2, chat([ASKED], ANSWERED), **timeless), span(2, 1, **timeless))
    assert (event["agent_result"]["answer"], event["agent_result"]["latency_ms"]) == (ANSWER, None)
    assert event["metadata"]["otel"]["incomplete"]


_KEYS = sorted(
    {
        "role",
        "type",
        "tool_calls",
        "data",
        "event.name",
        *messages._CONTENT.keys,
        *messages._MESSAGES.keys,
    }.union(*conventions.MEMBERS.values())
)
_WORDS = sorted({"", *messages._ROLES, *messages._BLOCK_KINDS})
_NAMES = sorted(
    {name.replace("*", "0") for paths in conventions._PATHS.values() for name, _ in paths}
)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 9) | st.sampled_from(_WORDS),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(_KEYS), inner, max_size=4)
    ),
    max_leaves=10,
)
_KINDS = st.sampled_from(["LLM", "TOOL", "RETRIEVER", "AGENT", "CHAIN"])


@settings(SEEDED, max_examples=150)
@given(
    st.lists(
        st.tuples(_KINDS, st.dictionaries(st.sampled_from(_NAMES), _VALUES)), min_size=1, max_size=3
    )
)
def test_any_value_under_any_known_name_gives_an_event(steps):
    spans = [
        span(n + 1, n, values | {"openinference.span.kind": kind})
        for n, (kind, values) in enumerate(steps)
    ]
    for event in events_of(*spans):
        assert isinstance(event["user_input"], str)
        assert isinstance(event["agent_result"]["answer"], str)
