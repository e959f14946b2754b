"""The pages in a real browser, served by a real server in this process."""

import threading

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect
from werkzeug.serving import make_server

from agentaudit.api.app import create_app
from tests.events import event, fake_key

RETURNS = "Items can be returned within 30 days of delivery."
REFUNDS = "退款会在 5 个工作日内到账。"
PHONE = {"width": 360, "height": 740}
RUN = event(
    user_input=f"Can I return order A1042? My key is {fake_key()}",
    answer=(
        f"{RETURNS[:-1]} [1].\n\n- {REFUNDS}\n- Order A1042 costs $129.\n- You get a $20 voucher."
        "\n\n| Order | Status |\n|-|-|\n| A1042 | delivered |"
    ),
    references=[
        {"title": "Returns", "source": "returns.md", "score": 0.9, "content": RETURNS},
        *({"title": f"Other {n}", "content": "Nothing of note. " * 12} for n in range(12)),
        {"title": "退款", "content": REFUNDS},
    ],
    tool_calls=[
        {
            "name": "find_order",
            "arguments": {"order": "A1042"},
            "result": {"order": "A1042", "cost": 129, "status": "delivered"},
            "offset_ms": 10,
            "duration_ms": 40,
        },
        {"name": "check_stock", "arguments": {"sku": "H" * 200}, "error": "Timed out"},
    ],
    structured_output={"intent": "return"},
    conversation_id="c-1",
    created_at="2026-03-01T17:00:00Z",
)

pytestmark = pytest.mark.flaky(reruns=1)  # a pointer can race a smooth scroll on a busy machine
expect.set_options(timeout=60_000)  # it ends a hang, and claims no speed


@pytest.fixture
def site(store):
    store(RUN, event("e-2", conversation_id="c-1", error="Timed out", answer=""))
    app = create_app()
    server = make_server("127.0.0.1", 0, app, threaded=True)
    thread = threading.Thread(target=server.serve_forever)
    thread.start()
    yield f"http://127.0.0.1:{server.port}"
    server.shutdown()
    thread.join()
    app.extensions["agentaudit"].engine.dispose()


def test_pointing_at_either_side_lights_up_the_other(site, page):
    page.goto(f"{site}/audit/1/")
    sentence, passage = (page.locator(f"{kind}.active") for kind in (".sentence", ".passage"))
    page.locator(".sentence", has_text=REFUNDS).hover()
    expect(passage).to_have_text(REFUNDS)
    expect(passage).to_be_in_viewport()
    expect(sentence).to_be_in_viewport()
    expect(page.locator(".thread-line")).to_be_visible()
    page.locator("h1").hover()
    expect(passage).to_have_count(0)
    page.locator(".passage", has_text=REFUNDS).hover()
    expect(sentence).to_have_text(REFUNDS)


def test_a_passage_just_below_the_window_is_brought_into_sight(site, page, store):
    others = ["Nothing of note."] * 7
    [log_id] = store(event("e-3", answer=RETURNS, references=[*others, RETURNS]))
    page.goto(f"{site}/audit/{log_id}/")
    expect(page.locator(".passage")).not_to_be_in_viewport()
    page.locator(".sentence").hover()
    expect(page.locator(".passage")).to_be_in_viewport(ratio=1)


def test_the_keyboard_reaches_each_source_and_enter_holds_it(site, page):
    page.goto(f"{site}/audit/1/")
    passage = page.locator(".passage.active")
    page.locator("a.mark").first.focus()
    page.locator("h1").dispatch_event("mouseover")  # as a resting pointer does after a scroll
    expect(passage).to_have_text(RETURNS)
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.locator("h1").hover()
    expect(passage).to_have_text(REFUNDS)
    page.keyboard.press("Escape")
    expect(passage).to_have_count(0)


def test_on_a_phone_a_tap_leads_to_the_source_and_back(site, new_page):
    page = new_page(viewport=PHONE, has_touch=True, reduced_motion="reduce")
    for path in ("/audit/", "/audit/1/"):
        page.goto(site + path)
        assert page.locator("html").evaluate("root => root.scrollWidth") == PHONE["width"]
    page.locator("a.mark").nth(1).tap()
    expect(page.locator(".passage.active")).to_be_in_viewport()
    page.locator(".passage.active").tap()
    expect(page.locator(".sentence.active")).to_be_in_viewport()


def test_search_and_marks_work_without_javascript(site, new_page):
    page = new_page(java_script_enabled=False)
    page.goto(f"{site}/audit/")
    page.get_by_role("searchbox").fill("到账")
    page.get_by_role("button", name="Search").click()
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("link", name="Open run 1").click()
    page.locator("a.mark").nth(1).click()
    expect(page.locator(":target")).to_have_text(REFUNDS)
    expect(page.locator(":target")).to_be_in_viewport()
    expect(page.get_by_role("button")).to_have_count(0)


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


def test_copy_takes_the_answer_as_stored(site, new_page):
    page = new_page(permissions=["clipboard-read", "clipboard-write"])
    page.goto(f"{site}/audit/1/")
    page.locator("#answer").get_by_role("button").click()
    assert page.evaluate("navigator.clipboard.readText()") == RUN["agent_result"]["answer"]


def test_print_shows_every_source_and_no_control(site, page):
    page.goto(f"{site}/audit/1/")
    page.emulate_media(media="print")
    assert page.locator(".sources").evaluate("pane => pane.scrollHeight - pane.clientHeight") == 0
    expect(page.get_by_role("button")).to_have_count(0)


@pytest.mark.parametrize(
    "options",
    [
        {"locale": "en-US", "color_scheme": "light"},
        pytest.param({"locale": "zh-CN", "color_scheme": "dark"}, marks=pytest.mark.slow),
        pytest.param({"locale": "zh-CN", "viewport": PHONE}, marks=pytest.mark.slow),
    ],
)
def test_axe_finds_no_fault(site, new_page, options):
    page = new_page(**options)
    for path in ("/audit/", "/audit/?since=x", "/audit/9/", "/audit/2/", "/audit/1/"):
        page.goto(site + path)
        if path == "/audit/1/":
            page.locator("a.mark").first.focus()
        found = Axe().run(page).response["violations"]
        assert [(fault["id"], fault["nodes"][0]["html"]) for fault in found] == [], path
