"""The detail page in a real browser."""

import pytest
from playwright.sync_api import expect

from tests.browsers import PHONE, READERS, axe_violations
from tests.events import event, fake_key
from tests.policies import command

RETURNS = "Items can be returned within 30 days of delivery."
REFUNDS = "退款会在 5 个工作日内到账。"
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
    instructions="Be brief, and never promise a date.",
    steps=[
        {"kind": "model", "agent": "Shop", "model": "m-1", "reasoning": "Look the order up."},
        {"kind": "tool", "tool_call": 0},
        {"kind": "tool", "tool_call": 1},
    ],
    structured_output={"intent": "return"},
    conversation_id="c-1",
    created_at="2026-03-01T17:00:00Z",
)


@pytest.fixture(autouse=True)
def runs(store):
    store(RUN, event("e-2", conversation_id="c-1", error="Timed out", answer=""))


@pytest.mark.quick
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
    page = new_page(viewport=PHONE, has_touch=True)
    page.goto(f"{site}/audit/1/")
    assert page.locator("html").evaluate("root => root.scrollWidth") == PHONE["width"]
    page.locator("a.mark").nth(1).tap()
    expect(page.locator(".passage.active")).to_be_in_viewport()
    page.locator(".passage.active").tap()
    expect(page.locator(".sentence.active")).to_be_in_viewport()


def test_marks_work_without_javascript(site, new_page):
    page = new_page(java_script_enabled=False)
    page.goto(f"{site}/audit/1/")
    page.locator("a.mark").nth(1).click()
    expect(page.locator(":target")).to_have_text(REFUNDS)
    expect(page.locator(":target")).to_be_in_viewport()
    expect(page.locator("button:not(form *):visible")).to_have_count(0)


def test_copy_takes_the_answer_as_stored(site, new_page):
    page = new_page(permissions=["clipboard-read", "clipboard-write"])
    page.clock.install()
    page.goto(f"{site}/audit/1/")
    page.clock.pause_at("2100-01-01")  # so that the button's reply stays
    page.locator("#answer").get_by_role("button").click()
    expect(page.locator("#answer").get_by_role("button")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == RUN["agent_result"]["answer"]


def test_copy_works_over_plain_http_from_another_host(site, page):
    token = command("token", "create", "li", "--role", "review").stdout.strip()
    page.goto(f"{site}/audit/1/".replace("127.0.0.1", "audit.test"))
    page.get_by_label("Access token").fill(token)
    page.get_by_role("button", name="Sign in").click()
    page.locator("#answer").get_by_role("button").click()
    page.wait_for_selector("#answer span:text-is('Copied')")
    assert page.evaluate("navigator.clipboard") is None
    page.get_by_label("Note").press("ControlOrMeta+V")
    expect(page.get_by_label("Note")).to_have_value(RUN["agent_result"]["answer"])


def test_each_origin_lights_its_text(site, page, store):
    cards = {"card_7447": {"brand": "visa"}}
    wallet = {"name": "get_user", "result": {"cards": cards, "order": "W5521", "bio": "x " * 99}}
    given = {"order_id": "W5521", "card_id": "card_7447", "user_id": "U8812", "desk_id": "D3301"}
    calls = [wallet, {"name": "refund", "arguments": given, "result": "ok"}]
    store(event("e-3", user_input="I am U8812.", instructions="Use D3301.", tool_calls=calls))
    page.goto(f"{site}/audit/3/")
    page.get_by_text("Where its arguments came from").click()
    origins = page.locator(":is(.origins, .came-from) li").all()
    assert len(origins) == 8
    for origin in origins:
        origin.locator("a").focus()
        lit = page.locator(".passage.active")
        expect(lit).to_have_text(origin.locator("b").inner_text())
        expect(lit).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")


def test_tab_reaches_a_flag_that_has_no_link(site, page, store):
    store(event("e-3", answer="Penguins may board for free on Sundays.", references=[RETURNS]))
    page.goto(f"{site}/audit/3/")
    page.locator("#answer").get_by_role("button").press("Tab")
    expect(page.locator("span.mark.doubt")).to_be_focused()


def test_print_shows_every_source_and_no_control(site, page):
    page.goto(f"{site}/audit/1/")
    page.emulate_media(media="print")
    assert page.locator(".sources").evaluate("pane => pane.scrollHeight - pane.clientHeight") == 0
    expect(page.get_by_role("button")).to_have_count(0)


@pytest.mark.parametrize("options", READERS)
def test_axe_finds_no_fault(site, new_page, options):
    page = new_page(**options)
    for path in ("/audit/9/", "/audit/2/", "/audit/1/"):
        page.goto(site + path)
        if path == "/audit/1/":
            page.locator("details").evaluate_all("all => all.forEach(one => one.open = true)")
            page.locator("a.mark").first.focus()
        assert axe_violations(page) == [], path


def test_a_held_pair_stays_while_the_pointer_crosses_other_sentences(site, page):
    page.goto(f"{site}/audit/1/")
    page.locator(".sentence", has_text=REFUNDS).click()
    page.locator(".sentence").first.hover()
    expect(page.locator(".passage.active")).to_have_text(REFUNDS)
    expect(page.locator(".passage.active")).to_be_in_viewport()


def test_on_a_phone_back_undoes_a_jump_to_a_source(site, new_page):
    page = new_page(viewport=PHONE, has_touch=True)
    page.goto(f"{site}/audit/1/")
    mark = page.locator(".answer a.mark").nth(1)
    mark.tap()
    expect(mark).not_to_be_in_viewport()
    page.evaluate("history.back()")
    expect(mark).to_be_in_viewport()


@pytest.mark.parametrize("script", [True, False])
def test_a_finding_opens_the_page_at_its_call_or_sentence(site, new_page, store, script):
    answer = f"{RETURNS}\n\n" * 40 + RETURNS.replace("30", "45")
    calls = RUN["agent_result"]["tool_calls"]
    store(event("e-3", answer=answer, references=[RETURNS] * 12, tool_calls=calls))
    page = new_page(java_script_enabled=script)
    page.goto(f"{site}/audit/3/")
    name = page.locator(".findings a").first.get_attribute("data-finding")
    page.goto(f"{site}/audit/3/?finding={name}")
    expect(page.locator(".sentence.flag").last).to_be_in_viewport()
    page.goto(f"{site}/audit/3/?finding=tool_error")
    expect(page.locator(".card.failed")).to_be_in_viewport()


def test_print_keeps_every_column_of_a_wide_table(site, new_page, store):
    rows = ["|Destination" * 16, "|-" * 16, "|Nonrefundable" * 15 + "|$999"]
    store(event("e-3", answer="\n".join(rows)))
    page = new_page(viewport={"width": 680, "height": 900})  # an A4 page, less its margins
    page.goto(f"{site}/audit/3/")
    page.emulate_media(media="print")
    last = page.locator(".answer td").last.bounding_box()
    assert last["x"] + last["width"] <= 680
