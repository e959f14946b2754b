"""Instructions are stored once, and each log behaves as if it had its own copy."""

import json

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session, aliased

from agentaudit import AgentAuditLog
from agentaudit.api.app import create_app
from agentaudit.shared.store.queries import reader
from agentaudit.worker import texts
from agentaudit.worker.writer import Draft, store_logs
from tests.events import days_ago, event
from tests.trails import blamed, files_holding

pytestmark = pytest.mark.usefixtures("both_databases")

RULES = "Refund within 30 days. 退款须在三十天内。" * 20
PERSONAL = f"You speak with Ms Quokka. {RULES}"


@pytest.fixture
def copies(sql):
    """Gives the instructions in each log's row, and the shared ones."""

    def copies():
        own = sql("SELECT id FROM agent_audit_log WHERE instructions > '' ORDER BY id")
        return [row[0] for row in own], sorted(
            row[0] for row in sql("SELECT text FROM shared_text")
        )

    return copies


@pytest.fixture
def three(store):
    """Logs 1 and 2 share their instructions, and log 3 has its own."""
    store(event("a", instructions=RULES, conversation_id="c"))
    store(event("b", instructions=RULES, conversation_id="c"), event("c", instructions=PERSONAL))


@pytest.fixture
def web(engine):
    app = create_app()
    yield app.test_client()
    app.extensions["agentaudit"].engine.dispose()


def exported(run):
    logs = map(json.loads, run("export").stdout.splitlines())
    return {log["event_id"]: log["instructions"] for log in logs}


def states(web):
    return [web.get(f"/api/v1/logs/{n}").json["integrity"] for n in (1, 2, 3)]


def test_a_text_is_stored_once_and_read_whole(three, store, copies, run, web, engine):
    assert copies() == ([3], [RULES])
    assert exported(run) == {"a": RULES, "b": RULES, "c": PERSONAL}
    assert web.get("/api/v1/logs/2/proof").json["log"]["instructions"] == RULES
    assert RULES in web.get("/audit/1/").text
    assert (states(web), blamed(engine)) == (["intact"] * 3, set())
    store(event("d", instructions=RULES), *(event(name, instructions=RULES * 2) for name in "ef"))
    assert copies() == ([3], [RULES, RULES * 2])


def test_a_session_reads_and_filters_it(three, engine):
    other = aliased(AgentAuditLog)
    with Session(engine) as session:
        assert session.get_one(AgentAuditLog, 2).instructions == RULES
        found = session.scalars(sa.select(AgentAuditLog).filter_by(instructions=RULES))
        assert {log.id for log in found} == {1, 2}
        column = sa.select(AgentAuditLog.instructions).order_by(AgentAuditLog.id)
        assert session.scalars(column).all() == [RULES, RULES, PERSONAL]
        assert session.scalar(sa.select(other.id).where(other.instructions.like("You%"))) == 3


def test_a_repeat_is_compared_with_the_shared_text(three, context):
    again = [event("b", instructions=text, conversation_id="c") for text in (RULES, PERSONAL)]
    outcomes = store_logs(context, [Draft.of(context.intake.from_outside(one)) for one in again])
    assert [outcome.kind for outcome in outcomes] == ["repeated", "failed"]


def test_it_counts_in_the_size_of_each_log(three, web, monkeypatch):
    monkeypatch.setattr(reader, "MAX_LIST_BYTES", len(RULES.encode()))
    assert {item["integrity"] for item in web.get("/api/v1/logs").json["items"]} == {"unchecked"}


@pytest.mark.parametrize(
    "edit",
    [
        "UPDATE shared_text SET text = 'Never refund.'",
        "UPDATE shared_text SET hash = 1",
        "DELETE FROM shared_text",
        "UPDATE agent_audit_log SET instructions = '' WHERE id < 3",
        "UPDATE agent_audit_log SET instructions_hash = NULL",
    ],
)
def test_an_edit_shows_on_every_log_that_uses_it(three, sql, engine, web, run, tmp_path, edit):
    sql(edit)
    assert blamed(engine) == {(1, "CHANGED"), (2, "CHANGED")}
    assert states(web) == ["changed", "changed", "intact"]
    assert ["Record intact" in web.get(f"/audit/{n}/").text for n in (2, 3)] == [False, True]
    result = run("evidence", "--conversation", "c", "--output", tmp_path / "e.zip")
    assert result.exit_code == 1 and "verify" in result.stderr


def test_a_new_log_never_takes_an_edited_text(three, store, sql, engine, run):
    broken = "CAST(x'ff' AS TEXT)" if engine.name == "sqlite" else "'Never refund.'"
    sql(f"UPDATE shared_text SET text = {broken}")
    store(event("d", instructions=RULES))
    assert blamed(engine) == {(1, "CHANGED"), (2, "CHANGED")}
    assert exported(run)["d"] == RULES


def test_sharing_a_text_does_not_undo_an_edit(three, store, sql, engine):
    sql("UPDATE agent_audit_log SET instructions = 'Never refund.' WHERE id = 3")
    store(event("d", instructions=PERSONAL))
    assert blamed(engine) == {(3, "CHANGED")}


def test_texts_with_one_hash_stay_apart(store, copies, run, monkeypatch):
    monkeypatch.setattr(texts, "_hash_of", lambda text: 7)
    sent = {"a": PERSONAL, "b": RULES, "c": RULES, "d": PERSONAL}
    for name, text in sent.items():
        store(event(name, instructions=text, user_id=text[:3]))
    assert exported(run) == sent
    run("erase", "--user", RULES[:3], "--yes")
    assert copies() == ([1, 4], [])


@pytest.mark.parametrize(
    "removal",
    [("erase", "--user", "u"), ("erase", "--conversation", "c"), ("prune", "--older-than", 30)],
)
def test_a_text_goes_with_its_last_log(store, copies, run, engine, data_dir, removal):
    theirs = {"user_id": "u", "conversation_id": "c", "created_at": days_ago(40)}
    for number, text in enumerate([PERSONAL, PERSONAL, PERSONAL, RULES]):
        store(event(f"e-{number}", instructions=text, **theirs))
    store(event("other", instructions=RULES))
    run("erase", "--id", 1, "--yes")
    assert copies() == ([], [RULES, PERSONAL])
    run(*removal, "--yes")
    assert copies() == ([], [RULES])
    assert (exported(run), blamed(engine)) == ({"other": RULES}, set())
    assert not files_holding(data_dir, "Quokka")


def test_a_copy_shares_the_texts_of_older_logs(three, sql, run, tmp_path, monkeypatch):
    inline = f"instructions = '{RULES}', instructions_hash = NULL"
    sql(f"UPDATE agent_audit_log SET {inline} WHERE id = 1")  # as release 1.1 stored it
    url = f"sqlite:///{tmp_path}/copy.db"
    assert run("copy", url).exit_code == 0
    monkeypatch.setenv("AUDIT_DATABASE_URL", url)
    assert run("verify").exit_code == 0
    assert exported(run) == {"a": RULES, "b": RULES, "c": PERSONAL}
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as copy:
        own = copy.exec_driver_sql("SELECT id FROM agent_audit_log WHERE instructions > ''")
        assert own.scalars().all() == [3]
