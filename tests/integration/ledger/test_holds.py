import json
from datetime import UTC, datetime
from zipfile import ZipFile

import pytest

from agentaudit.api.app import create_app
from agentaudit.shared.queue.erasure import list_jobs
from agentaudit.shared.queue.jobs import enqueue
from agentaudit.shared.queue.payloads import EventPayload, SpansPayload, job_for
from agentaudit.shared.queue.spool import all_spools
from agentaudit.shared.store.database import write_transaction
from agentaudit.shared.system.settings import Settings
from agentaudit.worker.context import WorkerContext, open_context
from agentaudit.worker.removal.retention import Retention
from agentaudit.worker.traces.staging import stage
from tests.events import days_ago, event, fake_key
from tests.trails import files_holding, findings, span

both = pytest.mark.usefixtures("both_databases")


@pytest.fixture
def runs(store):
    store(
        event("a", user_id="李雷", conversation_id="c-1", created_at=days_ago(40)),
        event("b", user_id="李雷", conversation_id="c-2", created_at=days_ago(40)),
        event("c", user_id="han", conversation_id="c-3", created_at=days_ago(40)),
    )


@pytest.fixture
def hold(run):
    def hold(*subject, reason="complaint 77"):
        return int(run("hold", "add", *subject, "--reason", reason).stdout)

    return hold


@both
@pytest.mark.parametrize(
    ("subject", "command", "left", "exit_code"),
    [
        (("--conversation", "c-1"), ("erase", "--user", "李雷"), "ac", 1),
        (("--conversation", "c-1"), ("erase", "--id", 1), "abc", 1),
        (("--user", "李雷"), ("erase", "--conversation", "c-2"), "abc", 1),
        (("--user", "李雷"), ("prune", "--older-than", 30), "ab", 0),
        (("--user", "not yet"), ("erase", "--user", "not yet"), "abc", 1),
    ],
)
def test_removal_skips_what_is_held_and_names_the_hold(
    runs, hold, run, kept, engine, subject, command, left, exit_code
):
    number = hold(*subject)
    result = run(*command, "--yes")
    assert (result.exit_code, kept()) == (exit_code, list(left))
    assert f"hold {number} (complaint 77)" in result.stdout
    assert findings(engine) == []


def test_a_hold_covers_later_runs_and_those_on_their_way(
    runs, hold, run, kept, store, work, context, redis_server
):
    hold("--conversation", "c-1")
    store(event("later", user_id="李雷", conversation_id="c-1"))
    waiting = [event(f"in {name}", user_id="李雷", conversation_id=name) for name in ("c-1", "c-2")]
    enqueue(
        redis_server.client,
        [job_for(EventPayload(context.intake.from_outside(e))) for e in waiting],
    )
    assert run("erase", "--user", "李雷", "--yes").exit_code == 1
    work()
    assert kept() == ["a", "c", "later", "in c-1"]


def test_retention_skips_a_hold_until_it_is_released(
    runs, hold, run, kept, engine, redis_server, monkeypatch, caplog
):
    number = hold("--user", "李雷")
    monkeypatch.setenv("AUDIT_RETENTION_DAYS", "1e-9")
    retention = Retention(WorkerContext(Settings.load(), engine), redis_server.client)
    with caplog.at_level("INFO"):
        assert [retention.apply(), retention.apply()] == [True, False]
    assert kept() == ["a", "b"] and f"under hold {number}: 2" in caplog.text
    assert run("hold", "release", number).exit_code == 0
    retention.apply()
    assert (kept(), findings(engine)) == ([], [])


def test_no_entry_names_the_person_and_nothing_does_after_the_erasure(
    runs, hold, run, sql, data_dir, engine
):
    number = hold("--user", "李雷", reason=f"quokka {fake_key()}")
    listed = run("hold", "list").stdout
    assert listed.startswith(f"{number}  user 李雷  logs: 2") and fake_key() not in listed
    assert run("hold", "release", number).exit_code == 0
    assert run("hold", "release", number).exit_code == 1
    entries = [row[0] for row in sql("SELECT entry FROM ledger_leaf WHERE entry IS NOT NULL")]
    assert len(entries) == 2 and '"release"' in entries[1]
    assert run("erase", "--user", "李雷", "--yes").exit_code == 0
    assert not files_holding(data_dir, "李雷") | files_holding(data_dir, "quokka")
    assert (run("hold", "list").stdout, findings(engine)) == ("No hold is in force.\n", [])


def test_a_hold_holds_an_id_that_is_stored_in_either_form(store, hold, run, kept, monkeypatch):
    store(event("plain", user_id="li@example.com"), event("key", user_id=fake_key()))
    monkeypatch.setenv("AUDIT_REDACT_PII", "1")
    hold("--user", "li@example.com")
    hold("--user", fake_key())
    run("prune", "--older-than", 0, "--yes")
    assert kept() == ["plain", "key"]


def test_a_hold_deleted_in_the_database_is_named(runs, hold, sql, engine):
    number = hold("--user", "李雷")
    sql("DELETE FROM ledger_record")
    assert list(map(str, findings(engine))) == [
        f"record {number} (a hold): removed, with no signed entry"
    ]


@pytest.mark.parametrize("subject", [(), ("--user", ""), ("--user", "a", "--conversation", "b")])
def test_a_hold_needs_exactly_one_id(runs, run, subject):
    assert run("hold", "add", *subject, "--reason", "why").exit_code == 2


def test_a_restricted_reader_is_not_told_why_a_user_is_held(runs, hold, run):
    hold("--user", "李雷", reason="a dispute elsewhere")
    web = create_app().test_client()
    for name, limits in (("all", ()), ("outside", ("--conversation", "c-1"))):
        token = run("token", "create", name, "--role", "read", *limits).stdout.strip()
        page = web.get("/audit/1/", headers={"Authorization": f"Bearer {token}"}).text
        assert ("On hold." in page, "a dispute elsewhere" in page) == (True, not limits)


@both
@pytest.mark.parametrize(
    "edit",
    [
        "UPDATE ledger_record SET content = replace(content, 'complaint', 'forged')",
        "UPDATE ledger_record SET content = replace(content, '李雷', 'forged')",
        "UPDATE ledger_record SET kind = 'access'",
        "UPDATE ledger_record SET value = 'conversation'",
        "DELETE FROM ledger_record",
        "DELETE FROM ledger_record; UPDATE ledger_leaf SET erased_by = 2 WHERE leaf_index = 3",
        "UPDATE installation SET value = 'another'",
    ],
)
def test_a_changed_hold_is_marked_and_stops_every_removal_until_it_is_released(
    runs, hold, run, sql, kept, engine, redis_server, monkeypatch, edit
):
    number = hold("--user", "李雷")
    sql(*edit.split(";"))
    listed, page = run("hold", "list"), create_app().test_client().get("/audit/1/").text
    assert listed.exit_code == 1 and listed.stdout.startswith(f"{number}  changed")
    assert f"Hold {number} was changed" in page and "forged" not in page + listed.output

    for command in (
        ("erase", "--user", "李雷"),
        ("erase", "--id", 3),
        ("prune", "--older-than", 0),
    ):
        refused = run(*command, "--yes")
        assert refused.exit_code == 1 and f"hold release {number}" in refused.stderr
    monkeypatch.setenv("AUDIT_RETENTION_DAYS", "1e-9")
    with open_context() as context:
        assert not Retention(context, redis_server.client).apply()
    assert (kept(), sql("SELECT * FROM tombstone")) == (["a", "b", "c"], [])

    hold("--user", "李雷")
    assert run("hold", "release", number).exit_code == 0
    assert run("prune", "--older-than", 0, "--yes").exit_code == 0
    assert kept() == ["a", "b"]


def test_a_hold_that_was_changed_and_restored_is_in_force_again(runs, hold, run, sql, kept):
    hold("--user", "李雷")
    web = create_app().test_client()
    assert "On hold." in web.get("/audit/1/").text
    sql("UPDATE ledger_record SET salt = 'x' || salt WHERE kind = 'hold'")
    assert "was changed" in web.get("/audit/conversation?id=c-1").text
    sql("UPDATE ledger_record SET salt = substr(salt, 2) WHERE kind = 'hold'")
    assert (run("prune", "--older-than", 0, "--yes").exit_code, kept()) == (0, ["a", "b"])


@pytest.mark.parametrize("held", [("--user", "李雷"), ("--conversation", "c-1")])
@pytest.mark.parametrize("erased", [("--user", "李雷"), ("--conversation", "c-1")])
def test_what_a_hold_kept_from_an_erasure_is_not_erased_by_its_release(
    runs, hold, run, sql, store, kept, held, erased
):
    number = hold(*held)
    assert run("erase", *erased, "--yes").exit_code == 1
    is_partial = (held[0], erased[0]) == ("--conversation", "--user")
    assert bool(sql("SELECT * FROM tombstone")) == is_partial
    run("hold", "release", number)
    late = {"conversation_id": "c-1", "created_at": days_ago(1)}
    store(event("late", user_id="李雷", **late), event("nameless", **late))
    store(event("elsewhere", user_id="李雷", conversation_id="c-2", created_at=days_ago(1)))
    assert kept() == (
        ["a", "c", "late", "nameless"] if is_partial else [*"abc", "late", "nameless", "elsewhere"]
    )


@pytest.fixture(params=["queued", "spooled", "staged", "queued spans"])
def waiting(request, context, redis_server, sql):
    """Put turns on their way. Gives a function that returns the texts which still are."""
    spool, words = all_spools(context.settings)[0], []

    def send(word, user_id, conversation_id):
        words.append(word)
        spans = [span(len(words), 1, word, user_id), span(len(words), 2, word)]
        spans[1]["conversation_id"] = conversation_id  # no one span has both ids
        fields = event(word, user_id=user_id, conversation_id=conversation_id, user_input=word)
        job = job_for(EventPayload(context.intake.from_outside(fields)))
        if request.param == "staged":
            with write_transaction(context.engine) as connection:
                stage(connection, spans, None, datetime.now(UTC))
        elif request.param == "spooled":
            spool.add([job])
        else:
            is_run = request.param == "queued"
            enqueue(redis_server.client, [job if is_run else job_for(SpansPayload(spans, None))])

    def left():
        jobs = [*spool.jobs(), *list_jobs(redis_server.client, context.settings)]
        text = str([job.call for _, job in jobs]) + str(sql("SELECT spans FROM staged_spans"))
        return [word for word in words if word in text]

    send.left = left
    return send


def test_erasing_a_user_takes_their_waiting_turns_that_name_no_user(waiting, store, run, kept):
    store(
        event("named", user_id="li", conversation_id="c-1"), event("first", conversation_id="c-2")
    )
    store(event("shared", conversation_id="c-3"), event("li", user_id="li", conversation_id="c-3"))
    waiting("aardvark", "", "c-1")
    waiting("badger", "li", "c-2")
    waiting("coyote", "han", "c-3")
    waiting("dingo", "", "c-3")
    assert run("erase", "--user", "li", "--yes").exit_code == 0
    assert (kept(), waiting.left()) == (["shared"], ["coyote", "dingo"])


def test_a_hold_on_a_user_keeps_waiting_turns_that_may_be_theirs(waiting, store, hold, run, kept):
    store(event("han", user_id="han", conversation_id="c-1"))
    hold("--user", "li")
    waiting("aardvark", "", "c-1")
    waiting("badger", "li", "c-1")
    waiting("coyote", "han", "c-1")
    assert run("erase", "--conversation", "c-1", "--yes").exit_code == 1
    assert (kept(), waiting.left()) == ([], ["aardvark", "badger"])


def test_a_sender_cannot_remove_a_turn_by_naming_an_erased_user(store, run, kept):
    early = {"created_at": days_ago(1)}
    store(event("nameless", conversation_id="c-1", **early), event("li", user_id="li"))
    run("erase", "--user", "li", "--yes")
    store(event("claim", user_id="li", conversation_id="c-1", **early))
    assert kept() == ["nameless"]


def test_erasing_one_of_two_users_gives_the_other_no_shared_turn(store, run, kept, tmp_path):
    store(
        event("nameless", conversation_id="c-1", user_input="My code is quokka."),
        *(event(name, user_id=name, conversation_id="c-1") for name in ("li", "han")),
    )
    run("erase", "--user", "li", "--yes")
    run("evidence", "--user", "han", "--output", tmp_path / "han.zip")
    assert json.loads(ZipFile(tmp_path / "han.zip").read("manifest.json"))["logs"] == [3]
    web = create_app().test_client()
    assert "quokka" not in web.get("/audit/conversation?id=c-1&turn=3").text
    assert "quokka" not in web.get("/audit/3/").text
    run("erase", "--user", "han", "--yes")
    assert kept() == []
