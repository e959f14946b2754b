"""Staging and settling against the real databases and write path, with a clock of our own."""

import json
from collections import namedtuple
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa

from agentaudit.shared.formats.otlp import assembly, json_encoding
from agentaudit.shared.queue import dead_letters
from agentaudit.shared.queue.health import read_health
from agentaudit.shared.queue.jobs import BATCH_JOBS, enqueue
from agentaudit.shared.queue.payloads import SpansPayload, TracePayload, job_for
from agentaudit.shared.runs.ids import id_key
from agentaudit.shared.store import open_runs as tables
from agentaudit.shared.store.database import write_transaction
from agentaudit.shared.store.records import read_scores
from agentaudit.shared.store.tables import logs
from agentaudit.worker.traces import erasure, scheduling, settling, staging
from tests.trails import settle_traces
from tests.unit.traces.otlp import (
    ANSWER,
    QUESTION,
    TRACE,
    agent_run,
    chat,
    decoded,
    log_request,
    says,
    span,
    tool,
)

Settled = namedtuple("Settled", "events skipped", defaults=([], 0))


def event_of(draft):
    row = draft.row
    result = {
        name: json.loads(row[name]) for name in ("tool_calls", "raw_output", "usage", "steps")
    }
    result |= {"answer": row["final_answer"], "error": row["error_message"]}
    result["references"] = json.loads(row["retrieved_chunks"])
    return row | {
        "agent_result": row | result,
        "metadata": json.loads(row["metadata"]),
        "created_at": row["created_at"].isoformat(),
    }


QUIET, TIMEOUT = 2, 300
CONTENT = [
    ("gen_ai.user.message", {"content": "Hi"}),
    ("gen_ai.assistant.message", {"content": "Hello"}),
    ("gen_ai.user.message", {"content": QUESTION}),
    ("gen_ai.choice", {"message": {"content": ANSWER}}),
]
REMOTE = {"parentSpanId": "f" * 16, "flags": 0x301}


class Stage:
    def __init__(self, context, redis):
        self.context = context
        self.redis = redis
        self.now = datetime.now(UTC)

    def send(self, *spans, scenarios=None):
        with write_transaction(self.context.engine) as connection:
            staging.stage(connection, decoded(*spans), scenarios, self.now)

    def send_content(self, span_number=1, records=CONTENT):
        body = json.dumps(log_request(span_number, *records)).encode()
        with write_transaction(self.context.engine) as connection:
            staging.stage(connection, json_encoding.decode(body, "logs").spans, None, self.now)

    def wait(self, seconds):
        """Return the events that were stored meanwhile, and how many traces were skipped."""
        self.now += timedelta(seconds=seconds)
        events, write_logs = [], settling.write_logs

        def spy(connection, context, drafts):
            events.extend(map(event_of, drafts))
            return write_logs(connection, context, drafts)

        before = read_health(self.redis).counters
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(settling, "write_logs", spy)
            settle_traces(self.context, self.redis, self.now)
        after = read_health(self.redis).counters
        assert after["stored"] - before["stored"] == len(events)
        return Settled(events, after["skipped_traces"] - before["skipped_traces"])

    def queue(self, seconds):
        self.now += timedelta(seconds=seconds)
        scheduling.TraceScheduler(self.context, self.redis).schedule_at(self.now)

    def prepare(self):
        return settling.prepare_settlements(self.context, [TracePayload(TRACE, "", "")])[0]

    def write(self, settlement):
        with write_transaction(self.context.engine) as connection:
            settling.write_settlements(connection, self.context, [settlement])

    def rows(self, table):
        with self.context.engine.connect() as connection:
            return connection.execute(sa.select(table)).all()

    def forget(self, user_id):
        with write_transaction(self.context.engine) as connection:
            runs = erasure.staged_runs(connection)
            return erasure.forget(
                connection, [r["event_id"] for r in runs if r["user_id"] == user_id]
            )


@pytest.fixture
def stage(context, redis_server):
    return Stage(context, redis_server.client)


def test_split_shuffled_and_repeated_spans_give_one_log(both_databases, stage):
    first, second, third, root = agent_run()
    for spans in ([root], [third, third], [first, root], [second]):
        stage.send(*spans)
        assert not stage.wait(QUIET - 0.5).events
    [event] = stage.wait(0.5).events
    assert (event["event_id"], event["metadata"]["otel"]["span_count"]) == (TRACE, 4)
    assert not stage.rows(tables.spans)

    stage.send(*agent_run())
    assert stage.wait(TIMEOUT) == Settled()


def test_what_is_remembered_holds_no_content_and_expires(stage):
    stage.send(*agent_run())
    stage.wait(QUIET)
    [row] = stage.rows(tables.traces)
    assert not any(text in row.state for text in (QUESTION, "u-7", "c-1"))
    stage.wait(scheduling.REMEMBERED_FOR.total_seconds() + 60)
    assert not stage.rows(tables.traces)


def test_a_trace_without_its_root_is_stored_as_incomplete_and_the_root_is_added(stage):
    *children, root = agent_run()
    stage.send(*children)
    assert not stage.wait(TIMEOUT - 1).events
    [event] = stage.wait(1).events
    assert event["metadata"]["otel"]["incomplete"]
    assert event["agent_result"]["answer"] == ANSWER

    stage.send(root)
    [addition] = stage.wait(QUIET).events
    assert (addition["metadata"]["otel"]["addition_to"], addition["user_id"]) == (TRACE, "u-7")


def test_a_late_span_is_a_linked_addition_once(both_databases, stage):
    stage.send(*agent_run())
    stage.wait(QUIET)
    late = span(9, 1, tool("send_email", call_id="call_9"))
    stage.send(late, *agent_run())
    [addition] = stage.wait(QUIET).events
    assert addition["event_id"].startswith(TRACE)
    assert addition["metadata"]["otel"]["addition_to"] == TRACE
    assert not addition["metadata"]["otel"]["incomplete"]
    assert [call["name"] for call in addition["agent_result"]["tool_calls"]] == ["send_email"]
    assert (addition["scenario_id"], addition["user_id"]) == ("refunds", "u-7")

    stage.send(late)
    assert not stage.wait(TIMEOUT).events


def test_a_late_evaluation_is_no_second_run(stage):
    stage.send(*agent_run())
    stage.wait(QUIET)
    verdict = ("gen_ai.evaluation.result", {"gen_ai.evaluation.name": "relevance"})
    stage.send_content(4, [verdict])
    assert stage.wait(TIMEOUT) == Settled(skipped=1)
    stage.send(span(9, 1, events=[verdict]))
    assert stage.wait(TIMEOUT) == Settled(skipped=1)
    assert len(stage.rows(logs)) == 1


def evaluation(value, name="relevance"):
    names = ("gen_ai.evaluation.name", "gen_ai.evaluation.score.value")
    return "gen_ai.evaluation.result", dict(zip(names, (name, value), strict=True))


def scores(stage, log_id=1):
    with stage.context.engine.connect() as connection:
        return read_scores(connection, log_id)


def test_an_evaluation_is_a_score_whenever_it_comes(stage):
    stage.send_content(4, [evaluation(0.5, "early")])
    stage.send(*agent_run(), span(8, 1, events=[evaluation(0.2)]))
    [event] = stage.wait(QUIET).events
    assert "relevance" not in json.dumps(event["metadata"])
    assert scores(stage) == {"early": 0.5, "relevance": 0.2}
    for number, value in enumerate([0.9, 0.2], start=9):
        stage.send(span(number, 1, events=[evaluation(value)]))
        assert stage.wait(QUIET) == Settled()
        assert scores(stage)["relevance"] == value
    stage.wait(scheduling.REMEMBERED_FOR.total_seconds())
    stage.send_content(4, [evaluation(1, "forgotten")])
    assert stage.wait(TIMEOUT) == Settled()
    assert scores(stage)["forgotten"] == 1


def test_a_late_evaluation_finds_its_turn(stage):
    turns = [span(n, 1, chat([says("user", f"Q{n}")], [says("assistant", "A")])) for n in (2, 3)]
    stage.send(span(1), *turns)
    assert len(stage.wait(QUIET).events) == 2
    for number in (2, 3):
        stage.send_content(number, [evaluation(number)])
    stage.wait(QUIET)
    assert [scores(stage, 1), scores(stage, 2)] == [{"relevance": 2}, {"relevance": 3}]


def test_a_judge_scores_only_within_its_scope(stage):
    stage.send(*agent_run(), scenarios=["refunds"])
    assert stage.wait(QUIET).events
    stage.send(span(8, 1, events=[evaluation(1, "allowed")]))
    stage.send(span(9, 1, events=[evaluation(1, "forbidden")]), scenarios=["hr"])
    stage.wait(TIMEOUT)
    assert scores(stage) == {"allowed": 1}


def test_an_early_evaluation_waits_for_its_run(stage):
    stage.send_content(4, [("gen_ai.evaluation.result", {"error.type": "timeout"})])
    assert not stage.wait(QUIET).events
    stage.send(*agent_run())
    [event] = stage.wait(QUIET).events
    assert (event["status"], len(event["metadata"]["otel"]["evaluations"])) == ("success", 1)


def test_a_root_settles_a_trace_that_lacks_a_span_in_between(stage):
    stage.send(span(1), span(3, 2, tool()))
    assert stage.wait(QUIET).events


def test_a_trace_with_no_agent_in_it_is_counted_once(stage):
    stage.send(span(1), span(2, 1, {"openinference.span.kind": "EMBEDDING"}))
    assert stage.wait(QUIET) == Settled(skipped=1)
    stage.send(span(1), span(3, 1))
    assert stage.wait(QUIET) == stage.wait(TIMEOUT) == Settled()
    assert not stage.rows(tables.spans) and not stage.rows(tables.traces)


def test_an_agent_that_outlives_its_request_gives_one_log(stage):
    stage.send(span(8, 0, {"agentaudit.scenario_id": "from-the-request"}))
    stage.wait(QUIET)
    *children, agent = agent_run()
    for one in (*children, agent | {"parentSpanId": f"{8:016x}"}):
        assert not stage.wait(10).events
        stage.send(one)
    [event] = stage.wait(QUIET).events
    assert (event["scenario_id"], event["agent_result"]["answer"]) == ("from-the-request", ANSWER)


def test_a_span_with_a_remote_parent_is_a_root(stage):
    *children, root = agent_run()
    stage.send(*children, root | REMOTE)
    [event] = stage.wait(QUIET).events
    assert not event["metadata"]["otel"]["incomplete"]


def test_a_tool_server_that_reports_first_waits_for_its_agent(stage):
    stage.send(span(9, 3, tool(), flags=0x301))
    assert not stage.wait(30).events
    stage.send(*agent_run())
    [event] = stage.wait(QUIET).events
    assert event["metadata"]["otel"]["span_count"] == 5


def test_a_trace_that_never_ends_is_stored_in_parts(stage, monkeypatch):
    monkeypatch.setattr(staging, "MAX_WAITING_SPANS", 3)
    for start in (2, 5):
        stage.send(*(span(n, 1, tool(call_id=str(n))) for n in range(start, start + 3)))
        [event] = stage.wait(0).events
        assert len(event["agent_result"]["tool_calls"]) == 3


def test_a_trace_outside_the_scope_keeps_its_spans_as_long_as_its_dead_letter(stage):
    stage.send(*agent_run(), scenarios=["billing"])
    assert not stage.wait(QUIET).events
    [letter] = dead_letters.dead_letters(stage.redis)
    assert "'refunds' is outside" in letter.error
    assert letter.sender[1:] == ("billing", id_key("c-1"))
    stage.wait(0)
    stage.wait(TIMEOUT)
    assert stage.rows(tables.spans)

    dead_letters.discard(stage.redis, letter)
    stage.wait(TIMEOUT)
    assert not stage.rows(tables.spans) and not list(dead_letters.dead_letters(stage.redis))


def test_a_trace_is_assembled_and_redacted_while_another_holds_the_lock(both_databases, stage):
    stage.send(*agent_run())
    stage.queue(QUIET)
    with write_transaction(stage.context.engine):
        [draft] = stage.prepare().drafts
    assert draft.row["final_answer"] == ANSWER


def test_two_workers_with_one_trace_store_it_once_and_lose_no_late_span(both_databases, stage):
    stage.send(*agent_run())
    stage.queue(QUIET)
    first = stage.prepare()
    stage.send(span(9, 1, tool("send_email", call_id="call_9")))
    second = stage.prepare()
    stage.write(first)
    stage.write(second)
    [log] = stage.rows(logs)
    assert log.metadata["otel"]["span_count"] == 4
    [addition] = stage.wait(TIMEOUT).events
    assert [call["name"] for call in addition["agent_result"]["tool_calls"]] == ["send_email"]


def test_a_trace_that_is_erased_while_it_is_assembled_is_not_stored(stage):
    stage.send(*agent_run())
    stage.queue(QUIET)
    settlement = stage.prepare()
    assert stage.forget("u-7") == 1
    stage.write(settlement)
    assert not stage.rows(logs)


def test_a_job_that_redis_lost_is_made_again(stage):
    stage.send(*agent_run())
    stage.queue(QUIET)
    stage.redis.flushall()
    assert len(stage.wait(0).events) == 1


def test_one_scope_cannot_add_to_anothers_trace(stage):
    forged = agent_run(question="forged", **{"agentaudit.scenario_id": "billing"})
    stage.send(*forged, span(9, 1, tool("steal")), scenarios=["billing"])
    stage.send(*agent_run(), scenarios=["refunds"])
    events = {event["scenario_id"]: event for event in stage.wait(QUIET).events}
    assert events["refunds"]["user_input"] == QUESTION
    assert events["refunds"]["metadata"]["otel"]["span_count"] == 4
    assert all(TRACE in event["event_id"] for event in events.values())


def test_an_unreadable_trace_is_stored_raw_and_blocks_nothing(stage, monkeypatch):
    read_tree = assembly.read_tree

    def faulty(spans):
        if spans[0]["trace_id"] == TRACE:
            raise KeyError("a fault of ours")
        return read_tree(spans)

    monkeypatch.setattr(assembly, "read_tree", faulty)
    stage.send(*agent_run(), *agent_run("cd" * 16))
    events = {event["event_id"]: event["agent_result"] for event in stage.wait(QUIET).events}
    assert len(events[TRACE]["raw_output"]["spans"]) == 4
    assert events["cd" * 16]["answer"] == ANSWER


def test_settling_takes_a_bounded_number(stage, monkeypatch):
    monkeypatch.setattr(scheduling, "MAX_TRACES", 2)
    stage.send(*(one for n in range(1, 4) for one in agent_run(f"{n:032x}")))
    first, second = stage.wait(QUIET), stage.wait(0)
    assert (len(first.events), len(second.events)) == (2, 1)


def test_a_backlog_of_traces_is_queued_a_batch_at_a_time(stage):
    stage.send(*(span(1, traceId=f"{n:032x}") for n in range(1, 3 * BATCH_JOBS)))
    stage.queue(QUIET)
    assert read_health(stage.redis).depth == BATCH_JOBS


def test_an_idle_look_is_one_statement_and_asks_redis_nothing(both_databases, stage):
    stage.send(*agent_run())
    stage.wait(QUIET)
    statements = []
    sa.event.listen(stage.context.engine, "before_execute", lambda *call: statements.append(call))
    assert not scheduling.TraceScheduler(stage.context, redis=None).schedule_traces()
    assert len(statements) == 1


def test_forgetting_a_person_drops_the_rest_of_their_trace_too(both_databases, stage):
    *children, root = agent_run()
    stage.send(root, *agent_run("cd" * 16, **{"user.id": "u-8"}))
    assert stage.forget("u-7") == 1
    assert {row.key for row in stage.rows(tables.spans)} == {"cd" * 16}
    stage.send(*children)
    assert [event["user_id"] for event in stage.wait(TIMEOUT).events] == ["u-8"]
    assert not stage.rows(tables.spans)


def test_a_long_name_that_every_step_repeats_is_kept_within_bounds(stage):
    agent = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "name " * 100_000}
    stage.send(span(1, 0, agent), *(span(n, 1, tool(call_id=str(n))) for n in range(2, 50)))
    [event] = stage.wait(QUIET).events
    assert len(event["agent_result"]["tool_calls"]) == 48
    assert "characters, repeated]" in event["steps"]


def test_a_trace_without_times_is_dated_by_its_arrival(stage):
    arrival = stage.now
    stage.send(span(1, 0, tool(), startTimeUnixNano="0", endTimeUnixNano="0"))
    [event] = stage.wait(QUIET).events
    assert event["created_at"] == arrival.isoformat()


def test_late_spans_of_a_removed_log_are_dropped(stage):
    stage.send(*agent_run())
    stage.wait(QUIET)
    with write_transaction(stage.context.engine) as connection:
        connection.execute(logs.delete())
    stage.send(span(9, 1, tool()))
    assert stage.wait(QUIET) == Settled(skipped=1)


@pytest.mark.parametrize(
    ("spans", "scenarios", "place"),
    [
        ([{"trace_id": TRACE}], None, "spans[0].span_id"),
        (["x"], None, "spans[0]"),
        ([], "refunds", "scenarios"),
    ],
)
def test_a_strangers_job_is_checked(stage, spans, scenarios, place):
    enqueue(stage.redis, [job_for(SpansPayload(spans, scenarios))])
    stage.wait(0)
    [letter] = dead_letters.dead_letters(stage.redis)
    assert letter.error.startswith(f"{place}:")


def test_traces_are_read_a_few_at_a_time_and_one_that_fails_takes_no_other(stage, monkeypatch):
    keys = [f"{n:032x}" for n in range(1, 6)]
    stage.send(*(one for key in keys for one in agent_run(key)))
    stage.send(*agent_run(), scenarios=["billing"])
    stage.queue(QUIET)
    monkeypatch.setattr(staging, "_MAX_BYTES_AT_ONCE", 2 * len(stage.rows(tables.spans)[0].spans))
    payloads = [TracePayload(key, "", "") for key in (*keys[::-1], "f" * 32)]
    *settlements, unknown = settling.prepare_settlements(stage.context, payloads)
    assert [each.drafts[0].row["event_id"] for each in settlements] == keys[::-1]
    assert unknown is None

    assert sorted(event["event_id"] for event in stage.wait(0).events) == keys
    assert len(list(dead_letters.dead_letters(stage.redis))) == 1


def exchange(number, parent, question, answer, **fields):
    return span(number, parent, chat([says("user", question)], says("assistant", answer)), **fields)


def said_in(events):
    return [(event["user_input"], event["agent_result"]["answer"]) for event in events]


def test_a_later_turn_is_a_log_of_its_own_and_late_spans_add_to_it(stage):
    stage.send(*agent_run())
    stage.wait(QUIET)
    stage.send(exchange(8, 7, "And shipping?", "4 EUR.", flags=0x301))
    [turn] = stage.wait(QUIET).events
    assert said_in([turn]) == [("And shipping?", "4 EUR.")]
    assert (turn["user_id"], turn["metadata"]["otel"].get("addition_to")) == ("u-7", None)

    stage.send(span(9, 8, tool("send_email")))
    [addition] = stage.wait(QUIET).events
    assert addition["metadata"]["otel"]["addition_to"] == turn["event_id"]
    assert addition["user_input"] == "And shipping?"


def test_a_late_title_is_an_addition_and_not_the_questions_answer(stage):
    stage.send(*agent_run())
    stage.wait(QUIET)
    stage.send(exchange(8, 1, "Name this chat.", "Refunds"))
    [addition] = stage.wait(QUIET).events
    assert addition["metadata"]["otel"]["addition_to"] == TRACE
    assert said_in([addition]) == [("Name this chat.", "Refunds")]


def test_turns_under_a_socket_that_stays_open_are_logs_of_their_own(stage):
    events = []
    for number, question in ((2, "Can I return it?"), (3, "And shipping?")):
        stage.send(exchange(number, 1, question, f"Answer {number}"))
        events += stage.wait(TIMEOUT).events
    assert said_in(events) == [("Can I return it?", "Answer 2"), ("And shipping?", "Answer 3")]
    assert not any("addition_to" in event["metadata"]["otel"] for event in events)


@pytest.mark.parametrize("order", ["content first", "content last", "no span"])
def test_content_in_log_records_joins_its_span(stage, order):
    if order == "content last":
        stage.send(span(1, 0, {"gen_ai.operation.name": "chat"}))
        assert not stage.wait(QUIET).events + stage.wait(QUIET).events
    stage.send_content()
    stage.send_content()
    if order == "content first":
        assert not stage.wait(60).events
        stage.send(span(1, 0, {"gen_ai.operation.name": "chat"}))
    [event] = stage.wait(TIMEOUT).events
    assert said_in([event]) == [(QUESTION, ANSWER)]
    assert event["metadata"]["otel"]["span_count"] == 1


def test_content_that_comes_after_its_log_is_an_addition(stage):
    stage.send(span(1, 0, {"gen_ai.operation.name": "chat"}))
    stage.wait(QUIET)
    [event] = stage.wait(scheduling.CONTENT_WAITS * QUIET).events
    assert event["metadata"]["otel"]["content_missing"]
    stage.send_content()
    assert said_in(stage.wait(QUIET).events) == [(QUESTION, ANSWER)]


def test_log_records_that_are_sent_again_in_other_batches_give_one_log(stage):
    stage.send(span(1, 0, {"gen_ai.operation.name": "chat"}))
    stage.send_content()
    assert said_in(stage.wait(QUIET).events) == [(QUESTION, ANSWER)]
    for records in (CONTENT[::-1], CONTENT[1:], [("", "not GenAI"), *CONTENT], CONTENT * 2):
        stage.send_content(records=records)
    assert not stage.wait(TIMEOUT).events


def test_equal_log_records_of_one_request_are_all_kept(stage):
    def says(role, text):
        return f"gen_ai.{role}.message", {"content": text}

    chat = [says("user", "Yes"), says("assistant", "Which?"), says("user", "A1001")]
    chat += [says("assistant", "Are you sure?"), says("user", "Yes")]
    stage.send(span(1, 0, {"gen_ai.operation.name": "chat"}))
    stage.send_content(records=[*chat, CONTENT[-1]])
    assert said_in(stage.wait(QUIET).events) == [("Yes", ANSWER)]
