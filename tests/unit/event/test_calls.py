"""Each result finds its own call, and each step the call that it was written for."""

import pytest

from agentaudit import AgentResult
from agentaudit.shared.runs.calls import read_tool_calls
from agentaudit.shared.runs.steps import read_steps
from tests.unit.traces.otlp import chat, request, says, span
from tests.unit.ways_in import record, send

FOUND, ERROR = "Ann", "Error: already shipped"


def asks(*names, ids=True):
    calls = [{"name": name, "arguments": {}} | ({"id": name} if ids else {}) for name in names]
    return {"role": "assistant", "tool_calls": calls}


def returns(content, **label):
    return {"role": "tool", "content": content, **label}


def as_result(messages):
    return record(messages)[0]["agent_result"]["tool_calls"]


def as_own_list(messages):
    stored = record(AgentResult(tool_calls=messages))[0]["agent_result"]["tool_calls"]
    assert stored == messages
    return stored


def as_stream(messages):
    return as_result([*messages, {"choices": [{"delta": {"content": "No."}}]}])


def as_trace(messages):
    model = chat([says("user", "Cancel it."), *messages], says("assistant", "No."))
    return send(request(span(1, 0, model)))[0]["agent_result"]["tool_calls"]


BOTH = asks("get_user", "cancel_order")
RETURNED = {
    "by id": [BOTH, returns(ERROR, id="cancel_order"), returns(FOUND, id="get_user")],
    "by name": [BOTH, returns(ERROR, name="cancel_order"), returns(FOUND, name="get_user")],
    "by order": [BOTH, returns(FOUND), returns(ERROR)],
    "an id before order": [BOTH, returns(ERROR), returns(FOUND, id="get_user")],
    "a name before order": [BOTH, returns(ERROR), returns(FOUND, name="get_user")],
    "ids on the results alone": [
        asks("get_user", "cancel_order", ids=False),
        returns(FOUND, id="1"),
        returns(ERROR, id="2"),
    ],
    "a message for each call": [
        asks("get_user") | {"usage": {"total_tokens": 1}},
        asks("cancel_order"),
        returns(FOUND),
        returns(ERROR),
    ],
}
WAYS = [as_result, as_own_list, as_stream, as_trace]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("clue", RETURNED)
def test_an_error_stays_with_its_tool(way, clue):
    calls = read_tool_calls(way(RETURNED[clue]))
    assert [(c.position, c.name, c.result, c.error, c.outcome) for c in calls] == [
        (0, "get_user", FOUND, "", "done"),
        (1, "cancel_order", None, ERROR, "failed"),
    ]


@pytest.mark.parametrize("way", WAYS)
def test_a_call_that_never_returned_takes_no_later_result(way):
    first = asks("get_user") | {"usage": {"total_tokens": 1}}
    calls = read_tool_calls(way([first, asks("cancel_order"), returns(ERROR)]))
    assert [(call.name, call.outcome) for call in calls] == [
        ("get_user", "unknown"),
        ("cancel_order", "failed"),
    ]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("label", [{"id": "other"}, {"name": "cancel_order"}])
def test_the_result_of_another_call_is_not_joined(way, label):
    first, *_ = read_tool_calls(way([asks("get_user"), returns(ERROR, **label)]))
    assert (first.name, first.outcome) == ("get_user", "unknown")


@pytest.mark.parametrize("way", [as_result, as_own_list, as_stream])
def test_a_call_that_is_tried_again_under_its_id_is_two_calls(way):
    calls = read_tool_calls(way([asks("pay"), returns(ERROR), asks("pay"), returns("Paid")]))
    assert [call.outcome for call in calls] == ["failed", "done"]


def test_a_stored_step_keeps_its_call_though_more_results_are_joined():
    """Release 1.1 read this list as five calls, since it did not join the two bare results."""
    mail = {"name": "mail", "arguments": {}, "id": "m"}
    calls = read_tool_calls([BOTH, returns(FOUND), returns(ERROR), mail, returns("Sent", id="m")])
    steps = read_steps([{"kind": "tool", "tool_call": number} for number in range(6)], calls)
    assert [(step.tool_call, step.name) for step in steps] == [
        (0, "get_user"),
        (1, "cancel_order"),
        (0, "get_user"),
        (1, "cancel_order"),
        (2, "mail"),
        (5, ""),
    ]


def test_two_spans_without_arguments_stay_two_calls():
    tool = {"gen_ai.tool.name": "pay"}
    [event] = send(request(span(1), span(2, 1, tool), span(3, 1, tool, error="declined")))
    calls = read_tool_calls(event["agent_result"]["tool_calls"])
    assert [call.outcome for call in calls] == ["done", "failed"]


def test_a_step_never_points_into_a_list_that_it_was_not_written_for():
    messages = [asks("cancel_order"), returns(ERROR), {"role": "assistant", "content": "No."}]
    own = [{"name": "get_user", "result": FOUND}]
    result = record({"result": messages, "tool_calls": own})[0]["agent_result"]
    assert result["tool_calls"] == own
    assert {"kind": "tool", "name": "cancel_order", "error": ERROR} in result["steps"]


def test_steps_are_in_the_order_of_their_start():
    ended = [
        {"kind": "model", "offset_ms": 0},
        {"kind": "tool", "name": "quick", "offset_ms": 30},
        {"kind": "tool", "name": "slow", "offset_ms": 20},
        {"kind": "agent", "offset_ms": 0},
        {"kind": "other"},
    ]
    started = [ended[place] for place in (3, 0, 2, 1, 4)]
    assert record(AgentResult(answer="a", steps=ended))[0]["agent_result"]["steps"] == started
    assert read_steps(ended) == read_steps(started)
