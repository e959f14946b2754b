"""A quality lead's questions, each answered within three clicks of the list."""

import pytest
from playwright.sync_api import expect

from tests.browsers import READERS, axe_violations
from tests.shop_runs import shop_runs


@pytest.fixture
def shop(store, analyse, add_note):
    """The id of each run's log, by its event id."""
    runs = list(shop_runs())
    ids = dict(zip((run["event_id"] for run in runs), store(*runs), strict=True))
    add_note("refund-1", "review", "wrong")
    analyse()
    return ids


def test_each_question_takes_at_most_three_clicks(shop, site, page):
    def open_overview():
        page.goto(f"{site}/audit/")
        page.get_by_role("link", name="Overview").click()

    def expect_runs(*event_ids):
        expect(page.locator("td.id")).to_have_text([str(shop[one]) for one in event_ids])

    def row(table, name):
        return page.locator(f"#by-{table} tbody tr", has_text=name)

    # Which answers had made-up figures last week? One from ten days ago is not among them.
    open_overview()
    page.get_by_role("link", name="7 days").click()
    expect(page.get_by_role("link", name="7 days")).to_have_attribute("aria-current", "true")
    page.locator("#attention").get_by_role("link", name="Figure with no source").click()
    expect_runs("refund-0", "refund-1", "refund-2", "refund-3")

    # Which relied on a document that turned out wrong? Every run retrieved it.
    open_overview()
    expect(row("document", "returns.pdf").locator("[data-figure=runs]")).to_have_text("36")
    row("document", "returns.pdf").locator("[data-figure=relied_on]").click()
    expect_runs(*(f"refund-{age}" for age in (4, 5, 6, 7, 8, 9, 11)))

    # Which tools fail?
    open_overview()
    expect(page.locator("#by-tool tbody th")).to_have_text(["pay", "find_order"])
    expect(page.locator("[data-figure=errors]")).to_have_text("2 16.7%")
    page.locator("[data-figure=errors]").click()
    expect_runs("order-0", "order-1")

    # What did it cost?
    open_overview()
    expect(page.locator(".tile.cost .figure")).to_have_text("$0.72")

    # Did the new prompt make things worse?
    flagged = page.locator("#by-version [data-figure=flagged]")
    expect(flagged).to_have_text(["1 4.2%", "6 50%"])
    flagged.last.click()
    expect_runs("order-0", "refund-0", "order-1", "refund-1", "refund-2", "refund-3")


@pytest.mark.parametrize("reader", READERS)
def test_it_is_accessible_and_fits_the_window(shop, site, new_page, reader):
    page = new_page(**reader)
    page.goto(f"{site}/audit/overview?meta.release=2.0")
    page.locator(".by-time summary").click()
    assert page.locator("#by-tool tbody th").first.bounding_box()["width"] > 100
    assert axe_violations(page) == []
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
