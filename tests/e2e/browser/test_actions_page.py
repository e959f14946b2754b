"""The questions of an agent's owner, each answered within three clicks of the first page.

To ask them of real runs, set REAL_RUNS to JSON Lines files of events, separated as in PATH.
"""

import csv
import os
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from agentaudit.shared.runs.calls import read_tool_calls
from agentaudit.shared.store.queries import counting
from agentaudit.worker.policies import apply_policy
from tests.browsers import READERS, axe_violations
from tests.events import days_ago, event
from tests.real_runs import read_runs

WRITES = ("book_", "cancel_", "update_", "send_")
POLICY = """
[tools."cancel_*"]
confirm = true

[tools."update_*"]
confirm = true

[[rule]]
name = "changed_flights"
tools = ["update_reservation_flights"]
when = 'call.outcome == "done"'
"""


def made_up_runs():
    tools = ["get_reservation_details", "update_reservation_flights", "cancel_reservation"]
    for number in range(12):
        given = {"reservation_id": f"ZFA04{number % 2}", "url": f"https://a.example/{'x' * 200}"}
        call = {"name": tools[number % 3], "arguments": given | {"amount": 9.5}, "result": "ok"}
        who = {"conversation_id": f"c-{number // 3}", "user_id": f"u-{number // 3}"}
        yield event(f"e-{number}", created_at=days_ago(11 - number), tool_calls=[call], **who)


@pytest.fixture
def runs(store, analyse):
    """Store the runs, and give each call with its run, newest first."""
    paths = filter(None, os.environ.get("REAL_RUNS", "").split(os.pathsep))
    runs = [run for path in paths for run in read_runs(path)] or list(made_up_runs())
    store(*runs)
    analyse()
    runs.sort(key=lambda run: run["created_at"])
    lists = ((run, read_tool_calls(run["agent_result"].get("tool_calls", []))) for run in runs)
    return [(run, call) for run, calls in lists for call in calls][::-1]


def tools_listed(page):
    """Return the tool of each row, on this page and those after it, and stay on this one."""
    here, tools = page.url, page.locator("tbody .name").all_inner_texts()
    while (older := page.locator("a[rel=next]")).count():
        page.goto(older.evaluate("link => link.href"))
        tools += page.locator("tbody .name").all_inner_texts()
    page.goto(here)
    return tools


def test_last_weeks_changes_and_one_reservation_take_three_clicks(runs, site, page):
    week_start = str(datetime.now(UTC).date() - timedelta(days=6))
    changes = [c for run, c in runs if c.name.startswith(WRITES) and run["created_at"] > week_start]
    page.goto(site)
    page.get_by_role("link", name="Actions").click()
    page.get_by_role("link", name="7 days").click()
    expect(page.get_by_role("link", name="7 days")).to_have_attribute("aria-current", "true")
    assert tools_listed(page) == [call.name for call in changes]
    with page.expect_download() as download:
        page.get_by_role("link", name="Export for Excel").click()
    with download.value.path().open(encoding="utf-8-sig") as file:
        assert [row["tool"] for row in csv.DictReader(file)] == [call.name for call in changes]

    wanted = next(filter(None, (call.arguments.get("reservation_id") for call in changes)))
    page.get_by_role("link", name=wanted).first.click()
    expect(page.locator("h1")).to_have_text(f"History of {wanted}")
    history = [(run, call) for run, call in runs if call.arguments.get("reservation_id") == wanted]
    assert tools_listed(page) == [call.name for _, call in history]

    page.get_by_role("link", name="Its conversations").click()
    expect(page.locator("h1")).to_have_text("Conversations")
    assert tools_listed(page) == list(dict.fromkeys(run["conversation_id"] for run, _ in history))


@pytest.mark.parametrize("finding", ["unconfirmed_action", "changed_flights"])
def test_an_unasked_action_and_a_broken_rule_take_three_clicks(
    runs, context, analyse, site, page, finding
):
    apply_policy(context, POLICY, "Ada")
    analyse()
    page.goto(site)
    page.get_by_role("link", name="Overview").click()
    page.locator(f"a[href*='finding={finding}']").first.click()
    page.locator(f"a[data-finding={finding}]").first.click()
    action = page.locator(".action:focus")
    expect(action).to_be_in_viewport()
    expect(action.locator(f"[data-finding={finding}], [data-rule={finding}]")).to_be_visible()


def test_a_slow_count_arrives_after_its_rows(store, site, page, monkeypatch):
    monkeypatch.setattr(counting, "QUICK_COUNT", 2)
    store(*(event(f"e-{number}") for number in range(5)))
    address = f"{site}/audit/?q=refunds"
    assert 'class="figures"' not in page.request.get(address).text()
    page.goto(address)
    expect(page.locator(".figures dd").first).to_have_text("5")
    monkeypatch.setattr(counting, "MAX_COUNT", 3)
    page.reload()
    expect(page.locator(".heading")).to_contain_text("More runs match than could be counted")
    expect(page.locator(".figures")).to_have_count(0)


@pytest.mark.parametrize("reader", READERS)
def test_the_lists_are_accessible_and_fit_the_window(runs, site, new_page, reader):
    page = new_page(**reader)
    for path in ("actions?about=ZFA040&effect=all", "conversations"):
        page.goto(f"{site}/audit/{path}")
        assert axe_violations(page) == []
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
