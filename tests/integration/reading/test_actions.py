"""Actions, an id's history and conversations, over HTTP, against a plain count."""

import csv
import io
import random
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
import sqlalchemy as sa
from bs4 import BeautifulSoup
from click.testing import CliRunner

from agentaudit.api.app import create_app
from agentaudit.cli import main
from agentaudit.shared.redaction import Redactor
from agentaudit.shared.store.actions import action_keys, log_actions
from agentaudit.shared.store.database import write_transaction
from agentaudit.shared.store.queries import conversation_list, paging
from agentaudit.shared.system.settings import Settings
from agentaudit.worker.derived.builder import Builder
from agentaudit.worker.removal.remover import Remover
from agentaudit.worker.removal.selection import Selection
from agentaudit.worker.tokens import create_token
from tests.events import event

START = datetime(2024, 3, 1, tzinfo=UTC)
EFFECTS = {"issue_refund": "write", "cancel_order": "write", "get_order": "read", "Bash": "unknown"}
ENDINGS = {"done": {"result": "ok"}, "failed": {"error": "No."}, "unknown": {}}


@pytest.fixture
def web(both_databases, engine):
    app = create_app()
    yield app.test_client()
    app.extensions["agentaudit"].engine.dispose()


def call(name, order="W100", outcome="done", **arguments):
    return {"name": name, "arguments": {"order_id": order, **arguments}, **ENDINGS[outcome]}


def soup(web, path, **options):
    reply = web.get(path, **options)
    assert reply.status_code == 200
    return BeautifulSoup(reply.text, "html.parser")


def walk(web, query, way="next_cursor", cursor=""):
    """Return each page of actions, from a cursor on."""
    pages = []
    while cursor is not None:
        pages.append(web.get("/api/v1/actions", query_string=query | {"cursor": cursor}).json)
        cursor = pages[-1][way]
    return pages


def rows_of(web, path):
    """Return the rows of a list page and of those after it."""
    page = soup(web, path)
    older = page.select_one("a[rel=next]")
    return page.select("tbody tr") + (
        rows_of(web, path.split("?")[0] + older["href"]) if older else []
    )


@pytest.fixture
def calls(web, store, analyse):
    """Store 40 runs. Give their calls as the route should, newest first."""
    chance, calls, runs = random.Random(1), [], []
    for number in range(40):
        run = {"event_id": f"e-{number}", "conversation_id": chance.choice(["", *"abcdefg"])}
        made = []
        for place in range(chance.randrange(6)):
            tool, outcome = chance.choice([*EFFECTS]), chance.choice(["done", *ENDINGS])
            order = f"W10{chance.randrange(4)}"
            money = {"amount": chance.choice([0.1, -0.7, 9e11])} if tool == "issue_refund" else {}
            made.append(call(tool, order, outcome, **money))
            found = {"call": place, "tool": tool, "effect": EFFECTS[tool], "outcome": outcome}
            calls.append(run | found | {"about": [order], "amount": money.get("amount")})
        at = (START + timedelta(hours=5 * number)).isoformat()
        runs.append(event(**run, tool_calls=made, created_at=at, user_input="W100 W101 W102"))
    chance.shuffle(runs)
    store(*runs)
    analyse()
    return calls[::-1]


def is_action(one):
    return one["effect"] != "read"


QUERIES = [
    ({}, is_action),
    ({"effect": "read"}, lambda one: one["effect"] == "read"),
    ({"effect": "all", "about": "W101"}, lambda one: one["about"] == ["W101"]),
    ({"about": "W10"}, lambda one: False),
    ({"tool": "get_order"}, lambda one: False),
    ({"tool": "Bash", "outcome": "done"}, lambda o: (o["tool"], o["outcome"]) == ("Bash", "done")),
    ({"finding": "tool_error"}, lambda one: is_action(one) and one["outcome"] == "failed"),
    ({"conversation_id": "a", "q": "W102"}, lambda o: is_action(o) and o["conversation_id"] == "a"),
]


def test_pages_in_both_directions_hold_each_call_that_is_meant_once(web, calls, monkeypatch):
    for most_walked in (paging.MAX_WALKED, 1):
        monkeypatch.setattr(paging, "MAX_WALKED", most_walked)
        for query, is_meant in QUERIES:
            query = query | {"limit": 4}
            older = walk(web, query)
            newer = walk(web, query, "previous_cursor", older[-1]["previous_cursor"])
            for pages in (older, [*newer[::-1], older[-1]]):
                found = [{k: one[k] for k in calls[0]} for page in pages for one in page["items"]]
                assert found == list(filter(is_meant, calls)), query


def test_about_is_a_filter_of_runs(web, calls):
    expected = {one["event_id"] for one in calls if one["about"] == ["W103"]}
    assert {one["event_id"] for one in web.get("/api/v1/logs?about=W103").json["items"]} == expected
    assert web.get("/api/v1/stats?about=W103").json["total"]["runs"] == len(expected)
    assert len(web.get("/api/v1/export?about=W103").text.splitlines()) == len(expected)


@pytest.mark.parametrize(
    "query", ["", "since=2024-03-02T00:50:01Z", "about=W101", "finding=tool_error", "tool=Bash"]
)
def test_each_total_is_that_of_the_actions_behind_it(web, calls, query):
    groups = web.get(f"/api/v1/stats?group_by=tool&{query}").json["groups"]
    for group in groups:
        others = "" if query.startswith("tool") else query
        items = web.get(f"/api/v1/actions?limit=200&tool={group['key']}&{others}").json["items"]
        amounts = [
            Decimal(str(o["amount"])) for o in items if o["outcome"] == "done" and o["amount"]
        ]
        if others == query:
            assert group["amount"] == (float(sum(amounts)) if amounts else None)
    links = soup(web, f"/audit/overview?period=all&{query}").select("#by-action [data-figure]")
    assert links
    for link in links:
        rows = rows_of(web, link["href"])
        figure = Decimal(link.text.split()[0].replace(",", ""))
        if link["data-figure"] == "amount":
            assert figure == sum(
                Decimal(r.select_one(".amount").text.replace(",", "")) for r in rows
            )
        else:
            assert figure == len(rows)


def test_notes_rebuilds_and_erasure_keep_the_rows_in_step(
    web, calls, engine, add_note, analyse, context
):
    def state():
        return walk(web, {"about": "W101"}), web.get("/api/v1/stats?group_by=tool").json["groups"]

    add_note(calls[0]["event_id"], "feedback", "up")
    assert len(walk(web, {"effect": "all", "limit": 200})[0]["items"]) == len(calls)
    before = state()
    with write_transaction(engine) as connection:
        connection.execute(action_keys.insert().values(key=1, position=1))
    Builder(Settings.load(), engine).start_rebuilds(everything=True)
    analyse()
    assert state() == before
    list(Remover(context).remove(Selection.older_than(0, "prune")))
    with engine.connect() as connection:
        assert [connection.execute(sa.select(t)).all() for t in (log_actions, action_keys)] == [
            [],
            [],
        ]


def test_a_call_that_waited_for_approval_is_listed_once(web, store, analyse):
    waiting, done = (
        call("issue_refund", outcome=o, amount=5) | {"id": "c"} for o in ("unknown", "done")
    )
    store(event("a", conversation_id="c", status="paused", tool_calls=[waiting]))
    store(event("b", conversation_id="c", tool_calls=[done]))
    analyse()
    assert [one["event_id"] for one in web.get("/api/v1/actions").json["items"]] == ["b"]


def test_every_one_of_very_many_calls_keeps_its_finding(web, store, analyse):
    store(event(user_input="W100", tool_calls=[call("cancel_order", outcome="failed")] * 150))
    analyse()
    items = web.get("/api/v1/actions?finding=tool_error&limit=200").json["items"]
    assert [one["findings"] for one in items] == [["tool_error"]] * 150


def test_a_policy_redoes_old_actions(web, store, analyse, tmp_path):
    store(event(tool_calls=[call("get_voucher", cents=250), call("Bash")]))
    analyse()
    policy = tmp_path / "policy.toml"
    policy.write_text(
        '[tools.get_voucher]\neffect = "write"\namount = "double(call.arguments.cents) / 100.0"\n'
        '[tools.Bash]\neffect = "read"'
    )
    assert CliRunner().invoke(main, ["policy", "apply", str(policy)]).exit_code == 0
    analyse()
    (found,) = web.get("/api/v1/actions").json["items"]
    assert (found["tool"], found["is_guess"], found["amount"]) == ("get_voucher", False, 2.5)
    groups = web.get("/api/v1/stats?group_by=tool").json["groups"]
    assert {one["key"]: one["amount"] for one in groups} == {"get_voucher": 2.5, "Bash": None}


def test_the_csv_has_every_match_and_text_stays_text(web, store, analyse):
    made = [call("=refund", amount=-2.5), call("取消订单", "0012"), call("get_order")]
    store(event(user_id="@li", tool_calls=made))
    analyse()
    link = soup(web, "/audit/actions?limit=1").find("a", href=lambda href: "csv" in href)
    rows = csv.DictReader(io.StringIO(web.get(link["href"]).data.decode("utf-8-sig")))
    assert [(row["tool"], row["user_id"], row["about"], row["amount"]) for row in rows] == [
        ("取消订单", "'@li", '["0012"]', ""),
        ("'=refund", "'@li", '["W100"]', "-2.5"),
    ]


@pytest.mark.parametrize("query", ["effect=writes", "outcome=", "about=", "abuot=1", "cursor=1"])
def test_a_mistaken_filter_is_refused(engine, query):
    web = create_app().test_client()
    for path in ("/api/v1/actions", "/api/v1/actions.csv"):
        assert web.get(f"{path}?{query}").status_code == 400


def test_a_token_sees_only_its_scenarios_turns(web, engine, store, analyse):
    for name in ("mine", "theirs"):
        made = [call(f"cancel_{name}", amount=1)]
        store(event(name, scenario_id=name, conversation_id="c", user_input=name, tool_calls=made))
    analyse()
    with write_transaction(engine) as connection:
        token = create_token(connection, Redactor(Settings.load()), "li", "read", ["mine"])
    headers = {"Authorization": f"Bearer {token}"}
    for path in (
        *("/api/v1/actions?about=W100", "/api/v1/actions.csv", "/api/v1/stats?group_by=tool"),
        *("/audit/actions", "/audit/conversations", "/audit/overview"),
    ):
        text = web.get(path, headers=headers).text
        assert "cancel_mine" in text
        assert "theirs" not in text
    figures = soup(web, "/audit/conversations", headers=headers).select("[data-figure]")
    assert [one.text for one in figures] == ["1", "1"]


def test_each_conversation_is_listed_once_with_the_figures_of_all_its_turns(web, calls, add_note):
    add_note(next(one["event_id"] for one in calls if one["conversation_id"]), "review", "wrong")
    for query in ("", "about=W101", "until=2024-03-04", "q=cancel_order"):
        logs = web.get(f"/api/v1/logs?{query}").json["items"]
        rows = rows_of(web, f"/audit/conversations?limit=2&{query}")
        names = [row.select_one(".name").text for row in rows]
        assert names == list(filter(None, dict.fromkeys(log["conversation_id"] for log in logs)))
    rows = rows_of(web, "/audit/conversations")
    assert [one.text for row in rows for one in row.select("[data-verdict]")] == ["Wrong 1"]
    for row in rows:
        for link in row.select("[data-figure]"):
            assert int(link.text) == len(rows_of(web, link["href"]))
        turns = web.get(f"/api/v1/logs?conversation_id={row.select_one('.name').text}").json[
            "items"
        ]
        found = {one["data-finding"] for one in row.select("[data-finding]")}
        assert found == {name for turn in turns for name in turn["findings"]}


def test_a_conversation_too_long_to_count_shows_only_its_turns(web, store, monkeypatch):
    monkeypatch.setattr(conversation_list, "MAX_COUNTED_TURNS", 2)
    store(*(event(f"e-{n}", conversation_id="c") for n in range(4)))
    page = soup(web, "/audit/conversations")
    assert [one.text for one in page.select("[data-figure]")] == ["4", "Show"]
    assert "4 runs wait for analysis" in page.text
