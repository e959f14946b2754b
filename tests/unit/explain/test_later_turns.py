"""What turns and threads share changes no result."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Event

from agentaudit import check
from agentaudit.shared.checks.analysis import Analysis
from agentaudit.shared.runs.conversation import History, Turn
from agentaudit.shared.runs.run import NO_TIME, Run
from tests.events import event

ORDER = {"name": "get_order", "arguments": {"id": "A1001"}, "result": {"price": 125}}
AFTER_ONE = History((Turn(NO_TIME, 1),))


def asked(number, **fields):
    return Run(id=number, conversation_id="c", final_answer="Order A1001 costs $125.", **fields)


def test_a_turn_that_was_traced_is_the_same_source_as_one_that_was_not():
    first = asked(1, tool_calls=[ORDER], instructions="Orders cost $125.")
    own = Analysis(first).sentences
    handed_on = Analysis(asked(2), AFTER_ONE, lambda _: {1: first}).sentences
    assert handed_on == Analysis(asked(2), AFTER_ONE, lambda _: {1: replace(first)}).sentences
    assert {source.turn for source in handed_on[0].sources} == {0}
    assert Analysis(first).sentences == own


def test_an_answer_with_no_sources_is_flagged_only_for_citing_one():
    answers = ["It costs $5 (with tax).", "It costs $5 [1].", "Passage 2 says so."]
    report = check(event(str(n), answer=answer) for n, answer in enumerate(answers))
    names = [[finding["name"] for finding in run["findings"]] for run in report]
    assert names == [[], ["bad_citation"], ["bad_citation"]]


def test_a_run_that_waits_for_its_history_holds_up_no_other():
    reading, done = Event(), Event()

    def read(_):
        reading.set()
        assert done.wait(10)
        return {1: asked(1, tool_calls=[ORDER])}

    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(lambda: Analysis(asked(2), AFTER_ONE, read).sentences)
        assert reading.wait(10)
        assert Analysis(asked(3, tool_calls=[ORDER])).sentences[0].verdict == "supported"
        done.set()
    assert waiting.result()[0].verdict == "supported"
