"""Which question goes with which answer, when a trace holds more than one model call."""

import json

import pytest

from tests.unit.traces.otlp import asks_for, chat, events_of, returns, says, span, tool

Q1, A1 = "Can I return these shoes?", "Yes, you can return them within 30 days of delivery."
Q2, A2 = "运费是多少？", "4 欧元。"
SHOP = "You are the shop's assistant."
CHAIN = {"openinference.span.kind": "CHAIN"}
AGENT = {"gen_ai.operation.name": "invoke_agent"}
ROOTS = {"socket": {}, "request": {"http.request.method": "POST"}, "agent": AGENT}


def call(*texts, system=None, model="main"):
    """A model call whose user and assistant take turns. The last text is its reply."""
    *prompt, reply = (says(("user", "assistant")[n % 2], text) for n, text in enumerate(texts))
    reply["role"] = "assistant"
    instructions = [says("system", system)] if system else []
    return chat(instructions + prompt, reply) | {"gen_ai.request.model": model}


def under(root, *children):
    return [span(1, 0, root), *(span(n, 1, child) for n, child in enumerate(children, start=2))]


def pairs(*spans):
    return [(e["user_input"], e["agent_result"]["answer"]) for e in events_of(*spans)]


MAIN = call(Q1, A1, system=SHOP)
BEFORE = {
    "router": call(Q1, "returns", system="Classify the request.", model="small"),
    "router of no known wording": call(Q1, "returns", system="Pick a desk.", model="small"),
    "router in a template": call(f"Which desk is this for?\n{Q1}", '{"desk": 2}', model="small"),
    "planner": call(f"Make a plan to answer: {Q1}", "1. Read the policy. " * 9, model="small"),
    "title maker": call(f"请为下面的对话生成一个标题：{Q1}", "退货", model="small"),
}
AFTER = {
    "grader": call(f"Is this grounded?\n{A1}", "PASS", model="small"),
    "grader that explains": call(f"Grade this: {A1}", "It is well supported. " * 9, model="small"),
    "grader in JSON": call(f"{Q1}\n{A1}", json.dumps({"why": "It holds. " * 20}), model="small"),
    "grader by a tool": chat([says("user", f"Check: {A1}")], asks_for("Verdict", {"ok": True})),
    "supervisor": call(Q1, A1, "FINISH", system="Who acts next?", model="small"),
    "title maker": call("Write a short title for this chat.", "Returns", model="small"),
    "title maker with history": call(Q1, A1, "给这段对话起个标题", "退货", model="small"),
    "title of no known wording": call(f"In three words: {Q1}", "Shoe returns", model="small"),
    "suggestions": call(f"Suggest follow-up questions to: {A1}", "How? " * 30, model="small"),
}


@pytest.mark.parametrize("root", ROOTS)
@pytest.mark.parametrize(
    "calls",
    [pytest.param((side, MAIN), id=f"{name} before") for name, side in BEFORE.items()]
    + [pytest.param((MAIN, side), id=f"{name} after") for name, side in AFTER.items()],
)
def test_a_side_call_is_a_step(root, calls):
    [event] = events_of(*under(ROOTS[root], *calls))
    result = event["agent_result"]
    assert (event["user_input"], result["answer"]) == (Q1, A1)
    assert (result["model_name"], result["instructions"], result["tool_calls"]) == (
        "main",
        SHOP,
        [],
    )
    assert [step["kind"] for step in result["steps"]].count("model") == 2
    assert result["usage"]["total_tokens"] == 240


@pytest.mark.parametrize("root", ROOTS)
@pytest.mark.parametrize(
    "calls",
    [
        [call(Q1, "They may be returned."), call("Make it warmer: They may be returned.", A1)],
        [
            call(Q1, "They may be returned."),
            call("They may be returned.", "It should name the period. " * 4, system="Find faults."),
            call(Q1, "They may be returned.", "It should name the period. " * 4, A1),
        ],
        [
            call(f"Task: {Q1}\nFirst list what you know.", "I must read the policy."),
            call(Q1, "My plan: I must read the policy.", "Go on.", "Thought: ask the policy desk."),
            call("What is the return period?", "It is 30 days.", system="You know the policy."),
            call(Q1, "My plan", "Go on.", "Thought: ask the policy desk.", "Observation: 30", A1),
        ],
        [call(Q1, "Action: lookup_order"), tool(), call(Q1, "Action: lookup_order", "12 days", A1)],
    ],
    ids=["a chain", "a critic", "a sub-agent", "a tool call in words"],
)
def test_an_agent_that_prompts_itself_is_one_turn(root, calls):
    assert pairs(*under(ROOTS[root], *calls)) == [(Q1, A1)]


def test_a_short_answer_after_a_plan_or_a_search_is_the_answer():
    plan = "1. Read the policy. 2. Reply."
    planned = call(f"Make a plan for: {Q1}", plan), call(Q1, "Yes.", system=f"Follow: {plan}")
    searched = call(Q1, A1), tool(), call(f"Given the order, answer: {Q1}", "Yes.")
    for calls in (planned, searched):
        assert pairs(*under({}, *calls)) == [(Q1, "Yes.")]


def test_a_title_maker_that_fails_does_not_cost_the_answer():
    title = span(3, 1, chat([says("user", f"Write a title for: {Q1}")]), error="429")
    [event] = events_of(*under({}, MAIN), title)
    result = event["agent_result"]
    assert (result["status"], result["answer"]) == ("success", A1)
    assert "429" in result["steps"][-1]["error"]


@pytest.mark.parametrize("text", ["", "Yes, you"])
def test_a_reply_that_says_it_was_filtered_is_blocked(text):
    reply = says("assistant", text) | {"finish_reason": "content_filter"}
    [event] = events_of(*under({}, chat([says("user", Q1)], reply)))
    assert event["agent_result"]["status"] == "blocked"


@pytest.mark.parametrize(
    ("text", "reason", "status", "answer"),
    [
        ("", "length", "failed", ""),
        ("Yes, you", "length", "success", "Yes, you"),
        ('Thought: I know.\n<code>\nfinal_answer("Yes.")\n', "stop", "success", "Yes."),
        ("Thought: I know.\n<code>\nfinal_answer(found)\n", "stop", "unread", ""),
    ],
)
def test_a_cut_reply_or_a_thought_is_no_answer(text, reason, status, answer):
    attributes = chat([says("user", Q1)], says("assistant", text))
    [event] = events_of(*under({}, attributes | {"gen_ai.response.finish_reasons": [reason]}))
    result = event["agent_result"]
    assert (result["status"], result["answer"]) == (status, answer)
    assert ("length" in result["error"]) == (status == "failed")


def test_a_user_may_ask_for_a_title():
    question = "Write a title for my essay on shoes."
    assert pairs(*under({}, call(question, "Soles"))) == [(question, "Soles")]
    second = call(Q1, A1, question, "Soles", system=SHOP)
    assert pairs(*under({}, MAIN, second)) == [(Q1, A1), (question, "Soles")]


def test_a_graders_message_at_the_end_of_a_state_is_not_the_answer():
    state = {"messages": [["user", Q1], ["ai", A1], ["ai", "PASS"]]}
    root = CHAIN | {"input.value": Q1, "output.value": json.dumps(state)}
    assert pairs(*under(root, MAIN, AFTER["grader"])) == [(Q1, A1)]


def test_the_roots_own_answer_is_believed_over_a_guess():
    root = CHAIN | {"input.value": Q1, "output.value": "Yes"}
    [event] = events_of(*under(root, MAIN, call(f"In one word: {A1}", "Yes", model="small")))
    assert (event["agent_result"]["answer"], event["agent_result"]["model_name"]) == (
        "Yes",
        "small",
    )


@pytest.mark.parametrize(
    ("root", "second", "question"),
    [
        ("socket", call(Q2, A2, system=SHOP), Q2),
        ("socket", call(Q2, A2, model="other"), Q2),
        ("socket", call(Q1, A1, Q2, A2), Q2),
        ("socket", call(Q1, A1, Q1, A2), Q1),
        ("socket", call(Q1, A1, f"You said: {A1} Why?", A2), f"You said: {A1} Why?"),
        ("agent", call(Q1, A1, Q2, A2, system=SHOP), Q2),
        ("request", call(Q2, A2, system=SHOP), Q2),
    ],
)
def test_two_turns_are_two_events(root, second, question):
    assert pairs(*under(ROOTS[root], MAIN, second)) == [(Q1, A1), (question, A2)]


def test_each_turn_has_only_its_own_work_and_the_ids_of_the_whole():
    asked = says("user", Q1)
    search = {"gen_ai.retrieval.documents": [{"content": "Shipping is 4 EUR."}]}
    first, second = events_of(
        *under(
            {"user.id": "u-7", "session.id": "c-1", "output.value": A2},
            chat([asked], asks_for()),
            tool(),
            chat([asked, asks_for(), returns()], says("assistant", A1)),
            AFTER["title maker"],
            call(Q2, "shipping", system="Classify the request."),
            search,
            call(Q2, A2),
        )
    )
    results = [event["agent_result"] for event in (first, second)]
    assert [result["answer"] for result in results] == [A1, A2]
    assert [[step["kind"] for step in result["steps"]] for result in results] == [
        ["model", "tool", "model", "model"],
        ["model", "retrieval", "model"],
    ]
    assert [result["usage"]["total_tokens"] for result in results] == [360, 240]
    assert [result["latency_ms"] for result in results] == [35, 25]
    assert {(e["user_id"], e["conversation_id"]) for e in (first, second)} == {("u-7", "c-1")}
    assert first["event_id"] != second["event_id"]


def test_a_failed_turn_does_not_fail_the_next_nor_a_closed_socket_the_last():
    failed = span(2, 1, chat([says("user", Q1)]), error="rate limit")
    events = events_of(span(1, error="closed"), failed, span(3, 1, call(Q2, A2)))
    assert [(e["user_input"], e["agent_result"]["status"]) for e in events] == [
        (Q1, "failed"),
        (Q2, "success"),
    ]


def test_a_retry_is_one_turn():
    failed = span(2, 1, chat([says("user", Q1)]), error="rate limit")
    [event] = events_of(span(1), failed, span(3, 1, MAIN))
    assert (event["agent_result"]["answer"], event["agent_result"]["status"]) == (A1, "success")
    assert event["agent_result"]["steps"][0]["error"] == "rate limit"


def test_agents_with_their_own_questions_are_turns_with_their_own_users():
    def turn(number, question, answer, user):
        agent = CHAIN | {"input.value": question, "output.value": answer, "user.id": user}
        times = (number * 10, number * 10 + 19)
        return span(number, 1, agent, ms=times), span(number + 1, number, call("Prompt", "draft"))

    events = events_of(span(1), *turn(2, Q1, A1, "u-1"), *turn(4, Q2, A2, "u-2"))
    assert [(e["user_id"], e["user_input"], e["agent_result"]["answer"]) for e in events] == [
        ("u-1", Q1, A1),
        ("u-2", Q2, A2),
    ]
