"""Rows that were edited or deleted in the database, wherever a reader meets them."""

import csv
import io
import json

import pytest
import sqlalchemy as sa

from agentaudit.shared.store.queries import reader
from agentaudit.shared.system.settings import Settings
from tests.events import event
from tests.servers import agentaudit


@pytest.fixture
def tamper(store, engine):
    store(*(event(f"e-{n}", latency_ms=5) for n in range(3)))

    def tamper(statement):
        with engine.begin() as connection:
            connection.execute(sa.text(statement))

    return tamper


def assert_only_the_second_is_marked(web, visit):
    states = ["intact", "changed", "intact"]
    rows = visit("/audit/").select("tbody tr")
    assert ["Record changed" in row.text for row in rows] == [False, True, False]
    assert [item["integrity"] for item in web.get("/api/v1/logs").json["items"]] == states
    assert [web.get(f"/api/v1/logs/{n}").json["integrity"] for n in (1, 2, 3)] == states
    with web.get("/api/v1/export") as lines:
        assert [json.loads(line)["integrity"] for line in lines.text.splitlines()] == states
    with web.get("/api/v1/export?format=csv") as table:
        assert [row["integrity"] for row in csv.DictReader(io.StringIO(table.text))] == states


def test_an_edited_row_is_marked_in_the_list_in_json_and_in_exports(
    both_databases, tamper, web, visit
):
    tamper("UPDATE agent_audit_log SET final_answer = 'No refunds.' WHERE id = 2")
    assert_only_the_second_is_marked(web, visit)


@pytest.mark.slow
def test_an_edited_row_is_marked_by_the_export_command(tamper):
    tamper("UPDATE agent_audit_log SET user_id = 'eve' WHERE id = 2")
    lines = agentaudit("export").stdout.splitlines()
    assert [json.loads(line)["integrity"] for line in lines] == ["intact", "changed", "intact"]


@pytest.mark.parametrize(
    "edit",
    [
        "latency_ms = 'slow'",
        "latency_ms = 9e999",
        "status = x'ff00', model_name = x'ff', usage = x'ff', created_at = 'then'",
        "final_answer = CAST(x'ff' AS TEXT)",
    ],
)
def test_a_value_of_the_wrong_type_breaks_no_view(tamper, web, visit, edit):
    tamper(f"UPDATE agent_audit_log SET {edit} WHERE id = 2")
    assert_only_the_second_is_marked(web, visit)


def test_a_list_says_which_logs_were_too_large_to_check(store, visit, monkeypatch):
    monkeypatch.setattr(reader, "MAX_LIST_BYTES", 5000)
    store(event(), event("e-2", raw_output="word " * 1000))
    rows = visit("/audit/").select("tbody tr")
    assert ["Record not checked" in row.text for row in rows] == [True, False]


@pytest.mark.parametrize("with_its_leaf", [False, True])
def test_a_deleted_row_is_told_from_one_that_never_was(
    both_databases, tamper, web, visit, with_its_leaf
):
    tamper("DELETE FROM agent_audit_log WHERE id = 2")
    if with_its_leaf:
        tamper("DELETE FROM ledger_leaf WHERE log_id = 2")
    assert "deleted from the database" in visit("/audit/2/", 410).h1.text
    assert web.get("/api/v1/logs/2").json["reason"] == "deleted"
    assert web.get("/api/v1/logs/4").json["reason"] == "not_found"


def test_without_the_public_key_nobody_is_accused_of_a_deletion(tamper, visit):
    tamper("DELETE FROM agent_audit_log WHERE id = 2")
    Settings.load().public_key_path.unlink()
    assert "cannot tell whether" in visit("/audit/2/", 410).text


def test_without_the_public_key_a_transcript_says_so_once_for_each_turn(store, visit):
    store(event(conversation_id="c"))
    Settings.load().public_key_path.unlink()
    assert visit("/audit/conversation?id=c").text.count("Record cannot be checked") == 1
