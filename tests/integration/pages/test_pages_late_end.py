"""A run that was stored as interrupted, and what comes under its id afterwards."""

import pytest

from agentaudit.shared.intake.notes import make_note
from agentaudit.shared.queue.payloads import NotePayload
from agentaudit.shared.store.database import write_transaction
from agentaudit.worker.policies import apply_policy
from agentaudit.worker.records import write_notes
from tests.events import event

LOOKUP = {"id": "c1", "name": "lookup", "arguments": {"order": "A1"}, "result": "paid"}
REFUND = {"id": "c2", "name": "refund", "arguments": {"order": "A1"}}
START = event(answer="", status="interrupted", tool_calls=[LOOKUP, REFUND])
WHOLE = event(tool_calls=[LOOKUP, REFUND | {"error": "declined"}])


def tool_counts(web):
    groups = web.get("/api/v1/stats?group_by=tool").json["groups"]
    return {group["key"]: (group["calls"], group["errors"]) for group in groups}


def test_a_late_end_is_linked_and_each_call_counts_once(both_databases, store, analyse, web, visit):
    assert store(START) == [1]
    analyse()
    assert tool_counts(web) == {"lookup": (1, 0), "refund": (1, 0)}
    assert store(WHOLE, WHOLE, START) == [2, 2, 1]
    analyse()
    assert tool_counts(web) == {"lookup": (1, 0), "refund": (1, 1)}

    first, late = visit("/audit/1/"), visit("/audit/2/")
    assert "This run was interrupted" in first.text
    assert "may have happened" in first.select_one(".unknown-calls").text
    assert first.select_one(".notice a[href='/audit/2/']")
    assert late.select_one(".notice a[href='/audit/1/']") and not late.select(".unknown-calls")


@pytest.mark.parametrize(("status", "failed_ids"), [("success", []), ("failed", [2])])
def test_a_run_fails_by_how_it_ended(both_databases, store, analyse, web, status, failed_ids):
    def failed():
        analyse()
        ids = [log["id"] for log in web.get("/api/v1/logs?failed=true").json["items"]]
        assert web.get("/api/v1/stats").json["total"]["failed"] == len(ids)
        return ids

    store(event(answer="", status="interrupted", tool_calls=[LOOKUP]))
    assert failed() == [1]
    store(event(status=status, tool_calls=[LOOKUP]))
    assert failed() == failed_ids


@pytest.mark.parametrize("logs_before", [1, 2])
def test_a_score_reaches_the_late_end(context, store, analyse, web, logs_before):
    apply_policy(context, "[[rule]]\nname = 'poor'\nwhen = 'run.scores.helpful < 0.5'", "me")
    store(*[START, WHOLE][:logs_before])
    analyse()
    note = make_note(context.redactor, "score", START["event_id"], 0.1, name="helpful")
    with write_transaction(context.engine) as connection:
        write_notes(connection, context, [NotePayload(note)])
    store(WHOLE)
    analyse()
    assert len(web.get("/api/v1/logs?finding=poor").json["items"]) == 2
    assert web.get(f"/api/v1/logs/{logs_before}").json["notes"]


def test_the_start_of_a_stored_run_adds_nothing(store):
    assert store(WHOLE, START) == [1, 1]


def test_another_scenario_cannot_end_a_run(store, web):
    store(START, WHOLE | {"scenario_id": "billing"})
    assert len(web.get("/api/v1/logs").json["items"]) == 1


def test_an_agent_that_died_twice_in_one_call_made_it_twice(store, analyse, web):
    for second in (1, 2):
        call = REFUND | {"started_at": f"2026-01-01T00:00:0{second}Z"}
        store(event(answer="", status="interrupted", tool_calls=[call]))
    analyse()
    assert tool_counts(web) == {"refund": (2, 0)}


def test_a_resumed_run_that_ends_late_repeats_nothing(store, analyse, web):
    chat = {"conversation_id": "c-1"}
    paused = event("e-0", status="paused", tool_calls=[LOOKUP, REFUND], **chat)
    store(paused, event(answer="", status="interrupted", tool_calls=[REFUND], **chat), WHOLE | chat)
    analyse()
    assert tool_counts(web) == {"lookup": (1, 0), "refund": (1, 1)}
