"""A quality lead's questions, each answered within three clicks of the list.

To ask them of real runs, set REAL_RUNS to JSON Lines files of events, separated as in PATH.
"""

import os
import re

import pytest
from playwright.sync_api import expect

from agentaudit.shared.store.queries import counting
from tests.browsers import READERS, axe_violations
from tests.real_runs import Answers, plain_answers, read_runs
from tests.shop_runs import shop_runs


@pytest.fixture
def shop(store, analyse, add_note):
    """The id of each run's log, by its event id."""
    runs = list(shop_runs())
    ids = dict(zip((run["event_id"] for run in runs), store(*runs), strict=True))
    add_note("refund-1", "review", "wrong")
    analyse()
    return ids


@pytest.fixture
def answers(request, engine, store, analyse):
    """Store the runs, and give what the pages should say of them."""
    if paths := os.environ.get("REAL_RUNS"):
        for path in paths.split(os.pathsep):
            store(*read_runs(path))
        analyse()
        return plain_answers(engine)
    shop = request.getfixturevalue("shop")

    def runs(*event_ids):
        return {shop[one] for one in event_ids}

    made_up = runs("refund-0", "refund-1", "refund-2", "refund-3")  # and not that of 10 days ago
    return Answers(
        made_up=made_up,
        document="returns.pdf",
        retrieved=36,
        relied=runs(*(f"refund-{age}" for age in (4, 5, 6, 7, 8, 9, 11))),
        tool="pay",
        errors=2,
        with_errors=runs("order-0", "order-1"),
        cost="$0.72",
        flagged_by_prompt=[runs("refund-10"), made_up],
    )


def test_each_question_takes_at_most_three_clicks(answers, site, page):
    def open_overview():
        page.goto(f"{site}/audit/")
        page.get_by_role("link", name="Overview").click()
        expect(page.locator("h1")).to_have_text("Overview")

    def expect_runs(ids):
        expect(page.locator(".figures dd").first).to_have_text(f"{len(ids):,}")
        shown = page.locator("td.id").all_inner_texts()
        while (older := page.locator("a[rel=next]")).count():
            page.goto(f"{site}/audit/{older.get_attribute('href')}")
            shown += page.locator("td.id").all_inner_texts()
        assert sorted(map(int, shown)) == sorted(ids)

    def figure(table, row_name, name):
        row = page.locator(f"#by-{table} tbody tr", has_text=row_name)
        return row.locator(f"[data-figure={name}]")

    # Which answers had made-up figures last week?
    open_overview()
    page.get_by_role("link", name="7 days").click()
    expect(page.get_by_role("link", name="7 days")).to_have_attribute("aria-current", "true")
    page.locator("#attention").get_by_role("link", name="Figure with no source").click()
    expect_runs(answers.made_up)

    # Which relied on a document that turned out wrong? A long table has a search box.
    open_overview()
    if (box := page.get_by_label("Find a document")).count():
        box.fill(answers.document[:30])
        page.get_by_role("button", name="Find").click()
        page.wait_for_url(re.compile("document_name"))
    expect(figure("document", answers.document, "runs")).to_have_text(f"{answers.retrieved:,}")
    figure("document", answers.document, "relied_on").click()
    expect_runs(answers.relied)

    # The same, from an answer that shows the document.
    page.locator("td.open a").first.click()
    chunk = page.locator(".card", has_text=answers.document[:30])
    chunk.get_by_role("link", name="Answers that relied on this document").first.click()
    expect_runs(answers.relied)

    # Which tools fail? The worst comes first.
    open_overview()
    expect(page.locator("#by-tool tbody th").first).to_have_text(answers.tool)
    errors = figure("tool", answers.tool, "errors")
    expect(errors.locator(".count")).to_have_text(f"{len(answers.with_errors):,}")
    calls = figure("tool", answers.tool, "failed_calls")
    expect(calls).to_have_text(f"{answers.errors:,}")
    errors.click()
    expect_runs(answers.with_errors)

    # What did it cost?
    open_overview()
    costs = [] if answers.cost == "Unknown" else [answers.cost]
    expect(page.locator(".tile.cost .figure")).to_have_text(costs)

    # Did the new prompt make things worse? It comes first.
    flagged = page.locator("#by-version [data-figure=flagged] .count")
    expect(flagged).to_have_text([f"{len(ids):,}" for ids in answers.flagged_by_prompt[::-1]])
    flagged.first.click()
    expect_runs(answers.flagged_by_prompt[-1])


@pytest.mark.parametrize("reader", READERS)
def test_it_is_accessible_and_fits_the_window(shop, site, new_page, reader):
    page = new_page(**reader)
    page.goto(f"{site}/audit/overview?meta.release=2.0")
    page.locator(".by-time summary").click()
    assert page.locator("#by-tool tbody th").first.bounding_box()["width"] > 100
    assert axe_violations(page) == []
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_slow_tables_arrive_after_the_charts(shop, site, page, monkeypatch):
    address = f"{site}/audit/overview?model_name=gpt-4o&expand=document"
    page.goto(address)
    at_once = page.locator("#counted").inner_text()
    monkeypatch.setattr(counting, "QUICK_COUNT", 2)
    first = page.request.get(address).text()
    assert ('class="tiles"' in first, 'class="panels"' in first) == (True, False)
    page.goto("about:blank")
    page.goto(f"{address}#by-document")
    expect(page.locator("#by-document")).to_be_in_viewport()
    assert page.locator("#counted").inner_text() == at_once
