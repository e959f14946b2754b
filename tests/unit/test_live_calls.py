"""Calls that are recorded as they happen, as `capture` shows them."""

import asyncio
import contextvars
import inspect
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime

import pytest

from agentaudit import AuditClient, AuditError
from agentaudit.shared.runs.run import Run
from agentaudit.testing import capture
from tests.events import fake_key


@pytest.fixture
def events():
    with capture() as events:
        yield events


@pytest.fixture
def audit(events):
    return AuditClient()


@pytest.fixture
def refund(audit):
    @audit.tool(effect="write")
    def refund(order: str, amount: float = 5) -> dict:
        """Pay back."""
        if amount < 0:
            raise ValueError("not an amount")
        return {"refunded": order}

    return refund


def calls(event):
    return Run.from_event(event).calls


def orders(events):
    return {e["user_input"]: sorted(c.arguments["order"] for c in calls(e)) for e in events}


def test_a_tool_keeps_its_signature_result_and_exception(audit, events, refund):
    assert str(inspect.signature(refund)) == "(order: str, amount: float = 5) -> dict"
    with pytest.raises(ValueError, match="not an amount"), audit.run("shop", "", "Hi"):
        assert refund("A1") == {"refunded": "A1"}
        refund("A2", amount=-1)
    [event] = events
    assert (event["agent_result"]["status"], event["metadata"]) == ("failed", {})
    assert [(c.arguments, c.outcome, c.effect) for c in calls(event)] == [
        ({"order": "A1"}, "done", "write"),
        ({"order": "A2", "amount": -1}, "failed", "write"),
    ]


@pytest.mark.parametrize("result", [None, "", [], {}, 0, False, "null"])
def test_a_tool_that_returns_nothing_is_done(audit, events, result):
    with audit.run("shop") as run, run.tool("notify", {"to": "ann"}) as call:
        call.result = result
    assert [call.outcome for call in calls(events[0])] == ["done"]


def test_arguments_are_kept_as_given_and_without_secrets_or_context(audit, events):
    class RunContext:
        deps = "private"

    class Shop:
        @audit.tool(name="pay")
        def charge(self, context, cards, **more):
            cards.clear()
            return iter([fake_key()])

    with audit.run("shop"):
        assert list(Shop().charge(RunContext(), ["visa"], note=fake_key())) == [fake_key()]
    [call] = calls(events[0])
    assert (call.name, list(call.arguments)) == ("pay", ["cards", "note"])
    assert call.arguments["cards"] == ["visa"] and fake_key() not in json.dumps(events)


def test_a_call_outside_a_block_is_a_log_with_one_warning(events, refund, caplog):
    refund("A1"), refund("A2")
    assert [[call.outcome for call in calls(event)] for event in events] == [["done"]] * 2
    assert caplog.text.count("outside `audit.run`") == 1


def test_a_static_or_class_method_stays_one(audit, events):
    class Shop:
        @audit.tool
        @staticmethod
        def pay(order):
            return order

        @audit.tool
        @classmethod
        def cancel(cls, order):
            return cls

    with audit.run("shop", "", "a"):
        assert (Shop().pay("A1"), Shop().cancel("A2")) == ("A1", Shop)
    assert orders(events) == {"a": ["A1", "A2"]}


def test_a_call_is_not_done_because_its_stream_was_closed(audit, events):
    def reply():
        with audit.run("shop") as run, run.tool("refund", {"order": "A1"}) as call:
            yield "Paying..."
            call.result = "paid"

    next(reply())
    assert [call.outcome for call in calls(events[0])] == ["unknown"]


def test_a_call_that_is_dropped_after_its_block_adds_no_log(audit, events):
    with audit.run("shop"):
        stream = audit.tool(lambda: (yield))()
        next(stream)
    stream.close()
    assert [[call.outcome for call in calls(event)] for event in events] == [["unknown"]]


def test_what_a_block_leaves_behind_keeps_its_scenario_and_no_user(audit, events, refund):
    with audit.run("shop", user_id="ann") as run:
        left_behind = contextvars.copy_context()
    left_behind.run(refund, "A1")
    assert [(e["scenario_id"], e["user_id"]) for e in events] == [("shop", "ann"), ("shop", "")]
    with run.tool("notify"):
        pass
    assert events[-1]["event_id"].startswith(f"{run.receipt.event_id}-late-")


def test_wrong_use_is_refused_when_the_tool_is_defined(audit):
    with pytest.raises(AuditError, match="effect"):
        audit.tool(effect="wirte")
    with pytest.raises(AuditError, match="below a framework"):
        audit.tool(object())


def test_threads_join_the_block_that_gave_them_their_work(audit, events, refund):
    both_open = threading.Barrier(3, timeout=60)

    def serve(name):
        with audit.run("shop", "", name):
            list(pool.map(refund, [name] * 3))
            both_open.wait()
            both_open.wait()
            thread = threading.Thread(target=refund, args=[name])
            thread.start()
            thread.join()

    with ThreadPoolExecutor(1) as pool, ThreadPoolExecutor(2) as requests:
        served = requests.map(serve, "ab")
        both_open.wait()
        pool.submit(refund, "nobody's").result()
        both_open.wait()
        list(served)
    assert orders(events) == {"a": ["a"] * 4, "b": ["b"] * 4, "": ["nobody's"]}


def test_tasks_keep_their_blocks_apart_and_a_cancelled_call_may_have_happened(audit, events):
    @audit.tool
    async def pay(order, begun=None):
        if begun:
            begun.set()
            await asyncio.Event().wait()

    async def serve(name):
        async with audit.run("shop", "", name):
            await asyncio.gather(pay(name), pay(name))
            task = asyncio.create_task(pay(name, begun := asyncio.Event()))
            await begun.wait()
            task.cancel()
            await asyncio.wait([task])

    async def main():
        await asyncio.gather(serve("a"), serve("b"))

    asyncio.run(main())
    assert orders(events) == {"a": ["a"] * 3, "b": ["b"] * 3}
    assert [call.outcome for call in calls(events[0])] == ["done", "done", "unknown"]


@pytest.mark.parametrize("new_contexts", [False, True])
def test_streams_that_take_turns_keep_their_own_calls(audit, events, refund, new_contexts):
    @contextmanager
    def inner(name):
        with audit.run("shop", "", name):
            yield

    def reply(name):
        with audit.run("shop", "", name):
            yield
            refund(name)
            with inner(name * 2):
                refund(name * 2)
            yield
            refund(name)

    streams = [reply("a"), reply("b")]
    for stream in streams * 3:
        contextvars.copy_context().run(next, stream, 0) if new_contexts else next(stream, 0)
    assert orders(events) == {"a": ["a"] * 2, "aa": ["aa"], "b": ["b"] * 2, "bb": ["bb"]}


def test_a_generator_is_one_call_of_all_that_it_yields(audit, events):
    @audit.tool
    def pages():
        yield (yield "one")
        yield "never read"

    @audit.tool
    async def rows():
        yield 1
        raise OSError("gone")

    async def read():
        return [row async for row in rows()]

    with audit.run("shop"):
        stream = pages()
        assert (next(stream), stream.send("two")) == ("one", "two")
        stream.close()
        with pytest.raises(OSError, match="gone"):
            asyncio.run(read())
    first, second = calls(events[0])
    assert first.outcome == "unknown", "it was dropped, perhaps before its side effect"
    assert events[0]["agent_result"]["tool_calls"][0]["partial_result"] == ["one", "two"]
    assert (second.result, second.error) == ([1], "OSError: gone")


def listed(call_id, arguments, **more):
    return {"id": call_id, "name": "refund", "arguments": arguments, **more}


PAID = {"result": "{'refunded': 'A1'}"}


@pytest.mark.parametrize(
    ("tool_calls", "ids"),
    [
        ([listed("x", '{"order": "A1", "amount": "5"}'), listed("y", ["a1"], **PAID)], ["x", "y"]),
        ([listed("x", {"order": "A1"}, **PAID)], ["", "x"]),
        ([listed("x", {"order": "B2"}, **PAID)], ["x", "", ""]),
        ([listed("x", {"order": "A1", "amount": 7})], ["x", "", ""]),
        ([listed(n, {"order": "A1"}, name="pay_back", **PAID) for n in "xy"], ["x", "y"]),
        ([listed(n, {"order": "A1"}, **PAID) for n in "xyz"], ["x", "y", "z"]),
        ([listed("x", {"order": "A1"}, name="pay_back", result="Refunded")], ["", "x"]),
        ([listed("x", {"order": "A1"}, name="cancel", result="Cancelled A1")], ["x", "", ""]),
        (["refund", "lookup"], ["", "", ""]),
    ],
)
def test_a_call_that_the_result_lists_too_is_kept_once(audit, events, refund, tool_calls, ids):
    with audit.run("shop") as run:
        refund("A1", 5.0), refund("A1", 5.0)
        run.result = {"answer": "Done", "tool_calls": tool_calls}
    found = calls(events[0])
    assert [call.call_id for call in found] == ids
    assert [call.outcome for call in found if call.started_at] == ["done", "done"]


def test_the_tool_knows_better_than_the_result_how_it_ended(audit, events):
    when = datetime(2026, 1, 1, tzinfo=UTC)
    with audit.run("shop") as run:
        with run.tool("refund", {"at": when}) as call:
            call.result = "paid"
        run.result = {"tool_calls": [listed("x", {"at": "2026-01-01T00:00Z"}, error="too slow")]}
    assert [(call.call_id, call.outcome) for call in calls(events[0])] == [("x", "done")]
    assert "too slow" in json.dumps(events)


@pytest.mark.parametrize("field", ["messages", "tool_calls"])
def test_steps_point_to_the_merged_calls(audit, events, refund, field):
    function = {"name": "refund", "arguments": '{"order": "A1"}'}
    messages = [
        {"role": "assistant", "tool_calls": [{"id": "x", "function": function}]},
        {"role": "tool", "tool_call_id": "x", "content": "Paid back."},
    ]
    with audit.run("shop") as run:
        refund("A0"), refund("A1")
        answer = [{"role": "assistant", "content": "Done"}] if field == "messages" else []
        run.result = {field: messages + answer}
    log = Run.from_event(events[0])
    assert [(c.call_id, c.arguments["order"]) for c in log.calls] == [("", "A0"), ("x", "A1")]
    assert log.calls[1].result == "Paid back." and json.dumps(events).count("refunded") == 2
    if field == "messages":
        assert [s.input["order"] for s in log.timeline if s.kind == "tool"] == ["A0", "A1"]


def test_a_stream_that_is_dropped_keeps_its_calls(audit, events, refund):
    def reply():
        with audit.run("shop", "", "a"):
            yield refund("a")

    next(reply())
    assert orders(events) == {"a": ["a"]}


def test_many_calls_of_one_tool_are_each_found_in_the_result(audit, events, refund):
    with audit.run("shop") as run:
        for number in range(120):
            refund(f"A{number}", 5)
        run.result = {"tool_calls": [listed(str(n), {"order": f"a{n}"}) for n in range(10)]}
    assert [call.call_id for call in calls(events[0])] == [*"0123456789", *[""] * 110]


def test_defaults_inside_an_argument_make_no_second_call(audit, events, refund):
    with audit.run("shop") as run:
        refund({"id": "A1", "currency": "USD"})
        run.result = {"tool_calls": [listed("x", {"order": {"id": "A1"}})]}
    assert [call.call_id for call in calls(events[0])] == ["x"]
