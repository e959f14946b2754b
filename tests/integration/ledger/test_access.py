"""Who looked."""

import json
import re
from datetime import UTC, datetime

import pytest

from agentaudit import AuditClient
from agentaudit.api.access.reader import MAX_COUNTED_IDS, NotingReader
from agentaudit.api.app import create_app
from agentaudit.shared.errors import AuditWriteError
from agentaudit.shared.store.queries import LogReader
from agentaudit.shared.store.queries.totals_reader import GROUP_BY
from agentaudit.shared.store.records import accesses_to
from tests.events import days_ago, event
from tests.servers import eventually
from tests.trails import files_holding, findings

pytestmark = pytest.mark.usefixtures("redis_server")


@pytest.fixture
def web(store, run, redis_server):
    call = {"name": "lookup", "result": "Order marker1 is delivered."}
    store(
        event("a", user_id="u-1", conversation_id="c", user_input="marker1", tool_calls=[call]),
        event("b", user_id="u-1", conversation_id="c", answer="marker2. The order is delivered."),
        event("c", user_id="u-2", user_input="marker3"),
    )
    token = run("token", "create", "李雷", "--role", "read").stdout.strip()
    client = create_app().test_client()
    client.environ_base["HTTP_AUTHORIZATION"] = f"Bearer {token}"
    return client


@pytest.fixture
def looks(run, work):
    def looks(*subject):
        work()
        found = json.loads(run("access", *subject, "--json").stdout)
        return [(each["by"], each["via"], each["action"], each["logs"]) for each in found]

    return looks


def test_each_kind_of_access_is_recorded(
    both_databases, web, run, looks, engine, tmp_path, monkeypatch
):
    monkeypatch.setenv("SUDO_USER", "ops")
    for path in ("/audit/?user_id=u-1", "/api/v1/logs/2", "/api/v1/export", "/api/v1/logs/9"):
        assert web.get(path).data
    run("export", "--event-id", "a")
    run("evidence", "--conversation", "c", "--output", tmp_path / "e.zip")
    assert looks("--user", "u-1") == [
        ("李雷", "web", "list", [1, 2]),
        ("李雷", "web", "view", [2]),
        ("李雷", "web", "export", [1, 2]),
        ("ops", "command", "export", [1]),
        ("ops", "command", "evidence", [1, 2]),
    ]
    assert looks("--id", 3) == [("李雷", "web", "export", [3])]
    assert "李雷  web view  logs 2" in run("access", "--conversation", "c").stdout
    assert findings(engine) == []


def marked(number):
    """A run with a word of its own, `marker` and its log's id, in every text that it can have."""
    word = f"marker{number}"
    chunk = {"content": f"The {word} parcel was shipped from the northern warehouse on Monday."}
    result = {
        "answer": "The parcel was shipped from the northern warehouse on Monday.",
        "retrieved_chunks": [chunk] if number != 5 else [],  # so it rests on the turn before
        "tool_calls": [{"name": f"tool_{word}", "arguments": {"a": word}, "result": word}],
        "status": f"status_{word}",
        "instructions": f"Be {word}.",
    }
    return event(
        f"e-{word}",
        scenario_id=f"s-{word}" if number == 6 else "shop",
        scenario_name=f"Shop {word}",
        user_input=word,
        user_id=f"u-{word}" if number > 5 else "bob",
        conversation_id="talk" if number < 7 else "own",
        metadata={"note": word, f"key_{word}": 1},
        model_name=f"model-{word}",
        **result,
    )


def test_every_route_records_each_log_whose_text_it_shows(
    both_databases, web, store, analyse, work, engine
):
    assert store(*map(marked, range(4, 8))) == [4, 5, 6, 7]
    analyse()
    rules = [rule for rule in web.application.url_map.iter_rules() if "GET" in rule.methods]
    paths = {re.sub("<.*?>", "user_input", r.rule.replace("<int:log_id>", "5")) for r in rules}
    paths |= {f"/api/v1/stats?group_by={name}" for name in (*GROUP_BY, "meta.note")}
    paths |= {f"/audit/conversation?id=talk&turn={turn}" for turn in (0, 5)}
    paths |= {"/audit/?limit=0", "/audit/?q=nothing", "/audit/overview?q=nothing"}
    paths |= {"/audit/overview?user_id=bob&version=meta.note"}
    asked = {}
    for path in sorted(paths):
        started, text = datetime.now(UTC), web.get(path).text
        asked[path] = started, datetime.now(UTC), {*map(int, re.findall(r"marker(\d)", text))}
    work()
    with engine.connect() as connection:
        looks = accesses_to(connection, range(1, 8))
    for path, (started, ended, shown) in asked.items():
        during = [look for look in looks if started <= look.access.at <= ended]
        assert shown <= {log_id for look in during for log_id in look.log_ids}, path
    assert sum(bool(shown) for *_, shown in asked.values()) >= 20
    assert 4 in asked["/api/v1/logs/5/explain"][2]


def test_each_way_to_read_logs_notes_them_or_gives_no_text():
    no_text = {"first_position", "has_log", "neighbours", "first_time", "latest_id", "count_newer"}
    no_text |= {"pending", "appraisal"}
    noted_otherwise = {"page", "page_with_series", "conversation", "stream", "stream_actions"}
    inherited = {name for name in vars(LogReader).keys() - vars(NotingReader) if name[0] != "_"}
    assert inherited <= no_text | noted_otherwise


def test_one_turn_is_one_view(web, looks):
    web.get("/audit/2/")
    web.get("/audit/conversation?id=nothing&turn=3")
    assert looks("--user", "u-1") == [("李雷", "web", "view", [2]), ("李雷", "web", "list", [1])]
    assert looks("--id", 3) == []


def test_totals_are_recorded_for_the_logs_that_they_count(web, looks, analyse):
    analyse()
    web.get("/api/v1/stats?user_id=u-2&group_by=document")
    assert (looks("--id", 3), looks("--user", "u-1")) == ([("李雷", "web", "totals", [3])], [])


def test_only_a_name_that_is_one_users_own_is_an_access(both_databases, web, looks):
    assert "lookup" in web.get("/audit/?q=nothing").text
    assert (looks("--user", "u-1"), looks("--id", 3)) == ([("李雷", "web", "names", [1])], [])


def test_totals_of_many_logs_take_one_small_record(web, store, run, looks, sql):
    store(event("hr", scenario_id="hr"), event("old", created_at=days_ago(9)))
    store(*(event(f"e-{n}", user_id=f"u-{n % 2 + 7}") for n in range(MAX_COUNTED_IDS)))
    scenario = sql("SELECT scenario_id FROM agent_audit_log WHERE id = 1")[0][0]
    token = run("token", "create", "mei", "--role", "read", "--scenario", scenario).stdout.strip()
    web.environ_base["HTTP_AUTHORIZATION"] = f"Bearer {token}"
    web.get("/api/v1/stats", query_string={"group_by": "meta.quokka", "since": days_ago(2)})
    [later] = store(event("later"))
    assert [len(looks("--id", log_id)) for log_id in (3, 4, 5, later)] == [1, 0, 0, 0]
    assert "mei  web totals  of many logs, possibly logs 3" in run("access", "--id", 3).stdout
    [[content]] = sql("SELECT content FROM ledger_record")
    assert len(content) < 400 and "quokka" not in content


def test_a_poll_is_recorded_once_and_only_if_it_tells_of_text(web, looks, analyse):
    analyse()
    for path in ("/metrics", "/audit/arrivals", *["/audit/arrivals?q=marker3"] * 3):
        assert web.get(path).status_code == 200
    assert (looks("--id", 3), looks("--user", "u-1")) == ([("李雷", "web", "totals", [3])], [])


def test_an_export_is_on_record_before_it_has_ended(web, store, looks):
    store(event("long", user_input="word " * 20_000))
    with web.get("/api/v1/export") as download:
        assert b"marker3" in next(download.response)
        assert looks("--id", 3) == [("李雷", "web", "export", [3])]


def test_nothing_is_shown_that_cannot_be_recorded(web, run, redis_server, monkeypatch):
    redis_server.kill()
    monkeypatch.setenv("AUDIT_MAX_SPOOL_BYTES", "0")
    full = create_app().test_client()
    full.environ_base = web.environ_base
    for path in ("/audit/3/", "/api/v1/logs"):
        reply = full.get(path)
        assert (reply.status_code, "marker3" in reply.text) == (503, False)
        assert reply.headers["Cache-Control"] == "no-store"
    with pytest.raises(AuditWriteError):
        full.get("/api/v1/export").get_data()
    exported = run("export")
    assert (exported.exit_code, exported.stdout) == (1, "")
    assert full.get("/metrics").status_code == 200


@pytest.mark.parametrize(
    ("edit", "is_listed"),
    [
        ("UPDATE ledger_record SET content = replace(content, '李雷', 'mei')", True),
        ("UPDATE ledger_record SET content = replace(content, '[[3,3]]', '[[1,1]]')", False),
        ("UPDATE ledger_record SET kind = 'other'", False),
        ("DELETE FROM ledger_record", False),
    ],
)
def test_an_edited_record_is_marked(both_databases, web, run, looks, sql, edit, is_listed):
    web.get("/api/v1/logs/3")
    assert len(looks("--id", 3)) == 1 and run("access", "--id", 3).exit_code == 0
    sql(edit)
    told = run("access", "--id", 3)
    assert (told.exit_code, "CHANGED" in told.stdout) == (1, is_listed)
    assert "edited or deleted: 1" in told.stderr and "No access" not in told.stdout
    listed = json.loads(run("access", "--id", 3, "--json").stdout)
    assert [each["changed"] for each in listed] == [True] * is_listed


def test_no_filter_value_is_kept(web, looks, data_dir, redis_server):
    web.get("/api/v1/logs?user_id=u-2&user_id=quokka")
    assert len(looks("--id", 3)) == 1
    assert not files_holding(data_dir, "quokka") | files_holding(redis_server.folder, "quokka")


def test_reading_works_and_is_recorded_while_redis_is_down(web, looks, redis_server, data_dir):
    redis_server.kill()
    assert web.get("/api/v1/logs/1").status_code == 200
    redis_server.start()
    eventually(lambda: not list((data_dir / "spool").rglob("*.job")))
    assert looks("--id", 1) == [("李雷", "web", "view", [1])]


def test_pruning_bounds_the_records_but_keeps_those_of_a_held_log(web, run, looks, engine):
    AuditClient().record(**event("old", created_at=days_ago(3)))
    for log_id in (1, 3):
        web.get(f"/api/v1/logs/{log_id}")
        assert len(looks("--id", log_id)) == 1
    run("hold", "add", "--user", "u-1", "--reason", "a complaint")
    run("prune", "--older-than", 1, "--yes")
    assert len(looks("--id", 3)) == 1
    run("prune", "--older-than", 0, "--yes")
    assert (len(looks("--id", 1)), looks("--id", 3), findings(engine)) == (1, [], [])
    assert run("access", "--id", 3).exit_code == 0  # a pruned record is not a deleted one


def test_a_refused_review_shows_the_log_and_so_is_an_access(web, run, looks):
    token = run("token", "create", "mei", "--role", "review").stdout.strip()
    web.environ_base["HTTP_AUTHORIZATION"] = f"Bearer {token}"
    assert web.post("/api/v1/logs/3/reviews", json={"verdict": "maybe"}).status_code == 400
    assert looks("--id", 3) == []
    assert "marker3" in web.post("/audit/3/reviews", data={"verdict": "maybe"}).text
    assert looks("--id", 3) == [("mei", "web", "view", [3])]
