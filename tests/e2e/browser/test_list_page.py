"""The list page in a real browser."""

import re

import pytest
from playwright.sync_api import expect

from tests.browsers import PHONE, READERS, axe_violations
from tests.events import event
from tests.servers import eventually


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


@pytest.mark.parametrize("locale", ["en-US", "zh-CN"])
def test_it_fits_a_phone_even_with_large_text(site, new_page, analyse, locale):
    analyse()
    page = new_page(viewport=PHONE, locale=locale)
    for size in (16, 24, 32):
        sizes = {"fontSizes": {"standard": size}}
        page.context.new_cdp_session(page).send("Page.setFontSizes", sizes)
        for path in ("overview", "actions", "conversations", "policy", "?failed=true&q=timed"):
            page.goto(f"{site}/audit/{path}")
            assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"], path
        assert page.locator("main").evaluate("e => getComputedStyle(e).fontSize") == f"{size}px"
        assert page.get_by_role("searchbox").bounding_box()["width"] > 200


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


def test_keys_choose_without_applying_and_back_shows_the_filters_of_the_rows(site, page):
    page.goto(f"{site}/audit/")
    status = page.get_by_label("Status")
    status.focus()
    for _ in range(2):
        page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    page.wait_for_url(f"{site}/audit/?status=success")
    page.go_back()
    expect(page).to_have_url(f"{site}/audit/")
    expect(status).to_have_value("")


def test_picked_dates_change_the_rows_and_the_export(site, page):
    page.goto(f"{site}/audit/?since=2026/02/28")
    expect(page.get_by_label("From")).to_have_value("2026-02-28")
    page.get_by_label("To", exact=True).fill("2026-03-01")
    expect(page.locator("td.id")).to_have_text(["1"])
    page.get_by_role("searchbox").fill("not yet applied")
    with page.expect_download() as download:
        page.get_by_role("link", name="JSON Lines").click()
    assert len(download.value.path().read_bytes().splitlines()) == 1


def test_a_first_visit_to_the_overview_has_the_days_of_the_zone_it_names(site, new_page):
    page = new_page(timezone_id="Asia/Shanghai")
    page.goto(f"{site}/audit/overview?period=all", wait_until="commit")
    expect(page.locator(".zone")).to_have_text("Asia/Shanghai")
    assert "tz=Asia%2FShanghai" in page.locator(".tile.runs .figure a").get_attribute("href")


def test_the_overview_keeps_its_scenario(site, page):
    page.goto(f"{site}/audit/overview")
    scenario = page.locator("[name=scenario_id]")
    scenario.select_option("refunds")
    page.wait_for_url(re.compile("scenario_id=refunds"))
    page.get_by_role("link", name="7 days").click()
    expect(scenario).to_have_value("refunds")
    page.go_back()
    expect(scenario).to_have_value("refunds")
    page.go_back()
    expect(scenario).to_have_value("")


def test_an_open_list_learns_of_an_outage_and_of_its_end(redis_server, site, page):
    def shows(text):
        page.clock.fast_forward(6000)
        return text in page.locator("main").inner_text()

    page.clock.install()
    page.goto(f"{site}/audit/")
    redis_server.kill()
    eventually(lambda: shows("The queue does not answer."))
    redis_server.start()
    eventually(lambda: not shows("The queue does not answer."))
    page.route("**/arrivals*", lambda route: route.abort())
    eventually(lambda: shows("no longer kept up to date"))


def test_a_chinese_match_is_in_view(site, new_page, store):
    store(
        *(event(f"zh-{n}", answer="这是很长的回答" * n + "袋鼠" + "后文" * 90) for n in range(12))
    )
    page = new_page(viewport={"width": 1280, "height": 800}, locale="zh-CN")
    page.goto(f"{site}/audit/?q=袋鼠")
    in_view = """marks => marks.map(mark => mark.getBoundingClientRect().bottom
        <= mark.closest("div").getBoundingClientRect().bottom + 1)"""
    assert page.locator("td.reply mark").evaluate_all(in_view) == [True] * 12


@pytest.mark.parametrize("options", READERS)
def test_axe_finds_no_fault(site, new_page, options):
    page = new_page(**options)
    for path in ("/audit/", "/audit/?since=x", "/audit/?q=e-1&failed=false"):
        page.goto(site + path)
        assert axe_violations(page) == [], path
