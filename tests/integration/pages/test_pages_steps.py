"""The instructions, the steps, and runs that neither succeeded nor failed."""

import pytest

from tests.events import event
from tests.unit.traces.otlp import event_of, span


def words(tag):
    return " ".join(tag.get_text(" ").split())


@pytest.mark.parametrize(
    "fields", [{"instructions": "Be brief."}, {"metadata": {"system_prompt": "Be brief."}}]
)
def test_the_instructions_are_folded(show, fields):
    card = show(event(**fields)).select_one("details#instructions")
    assert "Be brief." in card.text
    assert not card.has_attr("open")


def test_steps_say_who_did_what_with_times_tokens_and_errors(show):
    usage = {"input_tokens": 1200, "output_tokens": 34}
    steps = [
        {"kind": "model", "agent": "Triage", "model": "m-1", "usage": usage, "duration_ms": 800},
        {"kind": "tool", "agent": "Billing", "tool_call": 0, "offset_ms": 800},
        {"kind": "retrieval", "agent": "Billing", "name": "kb", "chunks": [0, 9]},
        {"kind": "tool", "name": "lost", "tool_call": 5},
    ]
    call = {"name": "refund", "arguments": {}, "error": "Declined", "duration_ms": 200}
    page = show(event(steps=steps, tool_calls=[call], references=["A"], latency_ms=1000))
    assert [words(line) for line in page.select("#steps :is(.agent, .line)")] == [
        "Agent Triage",
        "1 Asked the model m-1 1,234 tokens 800 ms",
        "Agent Billing",
        "2 Used the tool refund 200 ms Starts at 800 ms Declined",
        "3 Searched for documents kb",
        "No agent named",
        "4 Used the tool lost",
    ]
    assert [a["href"] for a in page.select("#steps a")] == ["#source-2", "#source-1"]


def test_reasoning_is_set_apart_from_the_answer(show):
    page = show(event(answer="<think>The user may be lying.</think>Refunds take 5 days."))
    assert "lying" not in page.select_one(".answer").text
    assert "The user may be lying." in page.select_one("#steps .reasoning").text


@pytest.mark.parametrize("count", [200, 1500])
def test_a_long_run_folds_its_routine_and_shows_its_failure(show, count):
    steps = [{"kind": "model", "model": "m", "output": "word " * 50} for _ in range(count)]
    steps[-80] = {"kind": "tool", "name": "pay", "error": "Declined"}
    page = show(event(steps=steps))
    in_sight = page.select("#steps > .steps > .step")
    assert len(in_sight) == 11
    assert "Declined" in in_sight[5].text
    assert f"Steps {count - 78} to {count - 5}" in page.select(".stretch")[-1].text
    assert len(page.select(".step")) < 420


@pytest.mark.parametrize(
    ("status", "told"), [("paused", "paused to wait for a person"), ("blocked", "safety check")]
)
def test_a_stopped_run_is_not_drawn_as_a_failure(show, status, told):
    page = show(event(status=status, answer="", error="Needs a manager"))
    assert told in page.select_one(".notice").text
    assert "Needs a manager" in page.select_one("#answer").text
    assert not page.select(".bad")


def test_an_unread_run_says_so_and_leads_to_what_was_sent(show):
    page = show(event() | {"agent_result": {"zork": {"blip": "kept"}}})
    notice = page.select_one("#unread")
    assert "could not be read" in notice.text
    assert "kept" in page.select_one(notice.a["href"]).text
    assert "Success" not in page.select_one(".glance").text


def test_steps_show_their_command_file_or_id_and_no_empty_model_rows(show):
    given = [
        ("Bash", {"command": "git push --force", "description": "Push"}),
        ("shell", {"command": ["bash", "-lc", "ls\npwd"]}),
        ("Edit", {"file_path": "/src/app.py", "new_string": "x = 1\n" * 50}),
        ("Grep", {"pattern": "TODO"}),
        ("get_order", {"order_id": "W1001"}),
    ]
    calls = [{"name": name, "arguments": arguments, "result": "ok"} for name, arguments in given]
    model = {"kind": "model", "model": "m-1", "usage": {"input_tokens": 70}}
    steps = [step for n in range(5) for step in (model, {"kind": "tool", "tool_call": n})]
    page = show(event(steps=[*steps, model], tool_calls=calls))
    assert [words(line) for line in page.select("#steps .what")] == [
        *("Bash git push --force", "shell bash -lc ls ⏎ pwd", "Edit /src/app.py"),
        *("Grep pattern: TODO", "get_order W1001", "Wrote the answer m-1"),
    ]
    assert "6 model calls" in page.select_one("#steps .counts").text
    assert "m-1 · 70 tokens" in page.select_one("#step-1").text


def test_a_step_with_no_agent_is_not_put_under_the_last_one(show):
    steps = [{"kind": "other", "name": "a", "agent": agent} for agent in ("", "Billing", "", "")]
    assert [
        words(line) for line in show(event(steps=steps)).select(".step :is(.agent, .line)")
    ] == [*("1 a", "Agent Billing", "2 a", "No agent named", "3 a", "4 a")]


def test_a_guardrail_that_stopped_a_trace_is_listed_once(show):
    agent = {"gen_ai.operation.name": "invoke_agent"}
    spans = span(1, 0, agent, error="Guardrail tripwire triggered")
    page = show(event_of(spans, span(3, 1, {"openinference.span.kind": "GUARDRAIL"})))
    [row] = page.select("[data-kind=guardrail]")
    assert "tripwire" in row.text


def test_a_steps_error_is_told_beside_the_answer(show):
    page = show(event(steps=[{"kind": "retrieval", "name": "kb", "error": "Index is offline"}]))
    notice = page.select_one("#answer .failed-steps")
    assert "Index is offline" in notice.text and page.select_one(notice.a["href"])


def test_structured_output_is_the_answer_where_there_is_no_other(show, visit):
    run = event(answer="", structured_output={"intent": "return"}, conversation_id="c")
    for part in (show(run).select_one("#answer"), visit("/audit/conversation?id=c").article):
        assert '"intent": "return"' in part.text and "No answer" not in part.text
