"""The list page in a real browser."""

import pytest
from playwright.sync_api import expect

from tests.browsers import PHONE, READERS, axe_violations
from tests.events import event


@pytest.fixture(autouse=True)
def runs(store):
    store(
        event(answer="退款会在 5 个工作日内到账。", created_at="2026-03-01T17:00:00Z"),
        event("e-2", error="Timed out", answer=""),
    )


def test_search_works_without_javascript(site, new_page):
    page = new_page(java_script_enabled=False)
    page.goto(f"{site}/audit/")
    page.get_by_role("searchbox").fill("到账")
    page.get_by_role("button", name="Search").click()
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("link", name="Open run 1").click()
    expect(page).to_have_url(f"{site}/audit/1/")


def test_it_fits_a_phone(site, new_page):
    page = new_page(viewport=PHONE)
    page.goto(f"{site}/audit/")
    assert page.locator("html").evaluate("root => root.scrollWidth") == PHONE["width"]


@pytest.mark.parametrize("query", ["", "?since=2026-03-02&until=2026-03-02"])
def test_times_and_dates_are_the_readers_from_the_first_visit(site, new_page, query):
    page = new_page(timezone_id="Asia/Shanghai")
    page.goto(f"{site}/audit/{query}", wait_until="commit")
    for _ in range(2):
        expect(page.locator("td.time").last).to_have_text("2026-03-02 01:00:00")
        expect(page.locator(".zone")).to_have_text("Asia/Shanghai")
        page.reload()


def test_filters_live_in_the_url_and_new_runs_are_announced(site, page, store):
    page.clock.install()
    page.goto(f"{site}/audit/")
    page.get_by_label("Status").select_option("failed")
    page.wait_for_url(f"{site}/audit/?status=failed")
    store(event("e-3", status="failed"))
    page.clock.fast_forward(6000)
    page.get_by_role("link", name="Show 1 new run").click()
    expect(page.locator("td.id")).to_have_text(["3", "2"])


@pytest.mark.parametrize("options", READERS)
def test_axe_finds_no_fault(site, new_page, options):
    page = new_page(**options)
    for path in ("/audit/", "/audit/?since=x"):
        page.goto(site + path)
        assert axe_violations(page) == [], path
