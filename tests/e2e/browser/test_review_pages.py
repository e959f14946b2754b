"""Reviewing, and the conversation page, in a real browser."""

import pytest
from playwright.sync_api import expect

from agentaudit.api.pages import reviews
from tests.browsers import PHONE, READERS, axe_violations
from tests.events import event
from tests.policies import command

RETURNS = "Items can be returned within 30 days of delivery."


@pytest.fixture(autouse=True)
def runs(redis_server, store, monkeypatch):
    monkeypatch.setattr(reviews, "WAIT_SECONDS", 0)  # the worker runs only when a test says so
    answer = f"{RETURNS} Shipping costs $45."
    call = {"name": "find_order", "arguments": {"order": "A1001"}, "error": "Timed out"}
    fields = {"answer": answer, "references": [RETURNS], "tool_calls": [call]}
    store(*(event(f"e-{n}", conversation_id="c", user_id="u", **fields) for n in range(3)))


def test_a_review_needs_no_script(site, new_page, work):
    page = new_page(java_script_enabled=False)
    page.goto(f"{site}/audit/1/")
    page.get_by_label("Note").fill("运费说错了")
    page.get_by_role("button", name="Wrong").click()
    expect(page.locator(".notes .pending")).to_contain_text("运费说错了")
    work()
    page.reload()
    expect(page.locator(".notes li:not(.pending)")).to_contain_text("运费说错了")


def test_a_list_is_reviewed_by_keyboard(site, page, work):
    page.goto(f"{site}/audit/review?scenario_id=refunds")
    page.keyboard.press("n")
    page.keyboard.type("1 or 2 items")
    page.keyboard.press("Escape")
    page.keyboard.press("2")
    page.wait_for_url("**/audit/2/?*")
    page.keyboard.press("s")
    page.wait_for_url("**/audit/1/?*")
    page.keyboard.press("1")
    expect(page.locator("h1")).to_contain_text("end of this list")
    work()
    found = [page.request.get(f"{site}/api/v1/logs/{n}/notes").json()["items"] for n in (3, 2, 1)]
    assert [[(note["verdict"], note["note"]) for note in items] for items in found] == [
        *([("wrong", "1 or 2 items")], [], [("correct", "")])
    ]


def test_the_conversation_is_one_click_away_and_prints_whole(site, new_page):
    page = new_page(viewport=PHONE)
    page.goto(f"{site}/audit/3/")
    page.get_by_role("link", name="Whole conversation").click()
    expect(page.locator("#turn-3")).to_be_in_viewport()
    assert page.locator("html").evaluate("root => root.scrollWidth") == PHONE["width"]
    page.emulate_media(media="print")
    expect(page.locator(".turn:visible")).to_have_count(3)
    expect(page.locator("button:visible, .button:visible")).to_have_count(0)


def test_a_mark_in_the_transcript_opens_its_sentence_and_passage(site, page):
    page.goto(f"{site}/audit/conversation?id=c")
    page.locator("#turn-2 .sentence.close + .marks a").click()
    expect(page.locator(".sentence.active")).to_have_text(RETURNS)
    expect(page.locator(".passage.active")).to_have_text(RETURNS)
    expect(page.locator(".passage.active")).to_be_in_viewport()


def test_a_note_outlasts_the_sign_in_and_a_download_fails_as_a_page(site, page):
    token = command("token", "create", "li", "--role", "review").stdout.strip()

    def sign_in():
        page.get_by_label("Access token").fill(token)
        page.get_by_role("button", name="Sign in").click()

    page.goto(f"{site}/api/v1/logs/99/proof")
    sign_in()
    expect(page.locator("h1")).to_have_text("There is nothing here")
    page.goto(f"{site}/audit/1/")
    page.get_by_label("Note").fill("运费说错了")
    page.context.clear_cookies()
    page.get_by_role("button", name="Wrong").click()
    expect(page.get_by_role("alert")).to_contain_text("could not be kept")
    sign_in()
    expect(page.locator("#notes .notice")).to_contain_text("could not be kept")
    expect(page.get_by_label("Note")).to_have_value("运费说错了")


def test_leaving_a_note_that_was_not_sent_asks_first(site, page):
    page.goto(f"{site}/audit/2/")
    page.get_by_label("Note").press_sequentially("Half")
    page.on("dialog", lambda dialog: dialog.dismiss())
    with page.expect_event("dialog"):
        page.get_by_role("link", name="Previous turn").click(no_wait_after=True)
    expect(page.get_by_label("Note")).to_have_value("Half")


@pytest.mark.parametrize("options", READERS)
def test_axe_finds_no_fault(site, new_page, work, options):
    page = new_page(**options)
    page.request.post(f"{site}/api/v1/feedback", data={"event_id": "e-1", "rating": "down"})
    work()
    page.request.post(f"{site}/audit/3/reviews", form={"verdict": "follow_up", "note": "Ask"})
    for path in ("review", "conversation?id=c", "review?status=failed"):
        page.goto(f"{site}/audit/{path}")
        assert axe_violations(page) == [], path
