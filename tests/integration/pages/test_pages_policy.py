"""Rules as findings: on the pages, in JSON and in the metrics."""

import sys

import pytest

from agentaudit.shared.errors import SetupError
from agentaudit.shared.policy.expressions import environment, expression
from agentaudit.shared.store.records import read_access_records
from agentaudit.shared.store.tables import records
from agentaudit.worker.policies import apply_policy
from tests.policies import ABOVE_PRICE, ORDER, command, refund, rule, turn

TITLE = "Refund above the price"


@pytest.fixture
def runs(context, store, analyse):
    apply_policy(context, ABOVE_PRICE + rule("false", "theirs") + "scenarios = ['b*']", "Ada")
    store(
        turn("order", ORDER),
        turn("broken", refund(50)),
        turn("kept", refund(5)),
        turn("unknown", refund(5, "B2")),
        turn("hidden", refund(50), scenario_id="billing"),
    )
    analyse()


def figures(page, name="above_price"):
    return {a["data-figure"]: a for a in page.select(f"[data-rule={name}] [data-figure]")}


def test_each_count_leads_to_its_runs(both_databases, runs, visit, web):
    page = visit("/audit/policy")
    assert "applied by Ada" in page.text and ABOVE_PRICE in page.pre.text
    found = {}
    for name, link in figures(page).items():
        items = web.get(link["href"].replace("/audit/", "/api/v1/logs")).json["items"]
        found[name] = [item["event_id"] for item in items]
        assert link.text.endswith(str(len(items))) and TITLE in visit(link["href"]).text
    assert found == {
        **{"kept": ["kept"], "broken": ["broken"], "not_checked": ["hidden", "unknown"]},
        **{"no_record": ["unknown"], "gap": ["hidden"]},
    }


def test_counts_are_left_out_while_they_are_those_of_an_earlier_rule(runs, context, visit, analyse):
    apply_policy(context, ABOVE_PRICE.replace(" > ", " < "), "Ada")
    page = visit("/audit/policy")
    assert "The counts are left out" in page.text and not page.select("#rules td")
    analyse()
    assert figures(visit("/audit/policy"))["broken"].text == "1"


def test_a_scoped_reader_sees_only_their_own_counts_and_rules(runs, visit):
    made = command("token", "create", "ann", "--role", "read", "--scenario", "support")
    page = visit("/audit/policy", headers={"Authorization": f"Bearer {made.stdout.strip()}"})
    assert {name: link.text[-1] for name, link in figures(page).items()} == dict.fromkeys(
        ("kept", "broken", "not_checked", "no_record"), "1"
    )
    assert "theirs" not in page.html


def test_a_broken_rule_is_a_finding_like_ours(runs, visit, web):
    for path in ("/audit/", "/audit/overview?period=all", "/audit/2/", "/audit/conversation?id=c"):
        assert TITLE in visit(path).text
        assert "退款高于售价" in visit(path, headers={"Accept-Language": "zh"}).text
    explained = web.get("/api/v1/logs/2/explain", headers={"Accept-Language": "zh-CN,en;q=0.5"})
    assert "退款高于售价" in explained.text
    assert visit("/audit/").select_one("option[value=above_price]").text == TITLE
    assert [one["id"] for one in web.get("/api/v1/logs?flagged=true").json["items"]] == [2]
    metrics = web.get("/metrics").text.splitlines()
    assert 'agentaudit_findings{finding="above_price"} 1' in metrics
    assert 'agentaudit_findings{finding="theirs"} 0' in metrics
    assert 'agentaudit_not_checked{rule="above_price"} 2' in metrics
    for path in ("/audit/", "/audit/overview", "/api/v1/logs", "/api/v1/export", "/api/v1/stats"):
        for query in ("finding=above_prize", "rule=above_price:fine"):
            assert web.get(f"{path}?{query}").status_code == 400


def test_the_values_that_broke_a_rule_are_shown_and_not_stored(runs, visit, explained, engine):
    values = {
        "call.arguments.amount": "50",
        'latest("order_id", call.arguments.order_id).price': "49.9",
        "call.arguments.order_id": "A1",
    }
    [finding] = explained(2)["findings"]
    assert (finding["title"], finding["step"], finding["values"]) == (TITLE, 0, values)
    notice = visit("/audit/2/?finding=above_price").select_one("[autofocus]")
    assert all(f"{words} = {value}" in notice.text for words, value in values.items())
    assert "No earlier result has the record" in visit("/audit/4/").text
    assert explained(4)["not_checked"] == ["above_price"]
    [hidden] = explained(5)["rules_not_checked"]
    assert "out of reach" in hidden["reason"] and "49.9" not in str(hidden)
    with engine.connect() as connection:
        assert "49.9" not in str(connection.exec_driver_sql("SELECT * FROM log_facts").all())


def test_a_turn_that_a_rule_quotes_counts_as_shown(redis_server, context, store, explained, work):
    apply_policy(context, rule("run.previous_answer != ''", tools=()), "Ada")
    store(turn("a") | {"agent_result": {"answer": "Hello"}}, turn("b"))
    assert explained(2)["findings"][0]["values"] == {"run.previous_answer": "Hello"}
    work()
    with context.engine.connect() as connection:
        accesses = [one for _, some in read_access_records(connection) for one in some]
    assert any(first <= 1 <= last for one in accesses for first, last in one.logs)


def test_a_changed_policy_is_not_shown(runs, visit, engine):
    with engine.begin() as connection:
        connection.execute(records.update().values(content='{"text": "# forged", "by": "Ada"}'))
    for path in ("/audit/policy", "/audit/2/"):
        page = visit(path)
        assert "not what was sealed" in page.text and "forged" not in page.text


def test_without_the_library_no_rule_counts_as_kept(
    runs, store, analyse, work, explained, visit, monkeypatch, request
):
    monkeypatch.setitem(sys.modules, "cel_expr_python", None)
    environment.cache_clear()
    expression.cache_clear()
    request.addfinalizer(expression.cache_clear)  # one parsed now has no parts
    with pytest.raises(SetupError, match=r"agentaudit\[policy\]"):
        work()
    store(turn("new", ORDER, refund(5), conversation_id="other"))
    assert "agentaudit[policy]" in analyse().obstacle
    page = visit("/audit/policy")
    assert (figures(page)["kept"].text, "still to be checked: 1" in page.text) == ("1", True)
    assert explained(2)["not_checked"] == ["above_price"]


def test_the_page_says_how_to_begin(visit):
    assert "agentaudit policy apply" in visit("/audit/policy").text
