"""From a question in the demo chat to its highlighted source, with every part real."""

import re
import threading

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect
from werkzeug.serving import make_server

from agentaudit import AuditClient
from agentaudit.demo.chat import create_chat
from tests.e2e.visits import get, start_demo
from tests.servers import agentaudit, eventually

PATIENCE = {"timeout": 30_000}


@pytest.fixture
def demo(spawn, monkeypatch, data_dir):
    (data_dir / "demo-samples").write_text("0")  # these tests need no samples
    return start_demo(spawn, monkeypatch)


@pytest.fixture
def chat_url(redis_server, engine):
    """The chat alone. The worker runs only when a test says so, so each run is overdue."""
    chat = create_chat(AuditClient(overdue_seconds=0.1), "")
    server = make_server("127.0.0.1", 0, chat, threaded=True)
    thread = threading.Thread(target=server.serve_forever)
    thread.start()
    yield f"http://127.0.0.1:{server.port}"
    server.shutdown()
    thread.join()


def follow(link):
    with link.page.expect_popup() as popup:
        link.click()
    popup.value.wait_for_url(re.compile(r"/audit/\d+/"))
    return popup.value


def serious_faults(page):
    found = Axe().run(page).response["violations"]
    return [fault for fault in found if fault["impact"] in ("serious", "critical")]


@pytest.mark.parametrize(
    ("locale", "question", "link", "claim", "title", "failed"),
    [
        (
            "en-US",
            "Can I still return the unused tent from order A1042?",
            "See where this answer came from",
            "within 30 days",
            "Return window",
            "Audit failed. This event_id is stored already",
        ),
        (
            "zh-CN",
            "订单A1042的帐篷能退货吗？",
            "查看这条回答的出处",
            "30 天内",
            "退货期限",
            "审计失败。 这个事件 ID 已经存有",
        ),
    ],
    ids=["en", "zh"],
)
def test_a_question_leads_to_its_source_and_a_failure_to_a_notice(
    demo, new_page, locale, question, link, claim, title, failed
):
    chat, bystander = new_page(locale=locale), new_page(locale=locale)
    chat.goto(demo.chat_url)
    chat.get_by_role("textbox").fill(question)
    chat.keyboard.press("Enter")

    log = follow(chat.get_by_role("link", name=link))
    assert log.get_attribute("html", "lang")[:2] == locale[:2]
    expect(log.locator("#question")).to_contain_text(question)
    passage = log.locator(".card", has_text=title).locator(".passage", has_text=claim)

    def colour():
        return passage.evaluate("passage => getComputedStyle(passage).backgroundColor")

    at_rest = colour()
    log.locator(".answer [data-sentence]", has_text=claim).hover()
    expect(log.locator(".passage.active")).to_contain_text([claim], **PATIENCE)
    expect(passage).not_to_have_css("background-color", at_rest, **PATIENCE)
    expect(passage).to_be_in_viewport()

    bystander.goto(demo.chat_url)
    bystander.click("[name=refund]")
    chat.click("[name=audit_failure]")
    notice = chat.locator(".notice:not(.delayed)")
    expect(notice).to_contain_text(failed, **PATIENCE)
    expect(chat.get_by_role("link", name=link)).to_have_count(1)
    assert "stored already" in agentaudit("failures", "list").stdout
    with bystander.expect_response(re.compile("/failures")) as polled:
        pass
    assert polled.value.json() == [] and not bystander.locator(".notice").count()

    for scheme in ("light", "dark"):
        chat.emulate_media(color_scheme=scheme)
        assert serious_faults(chat) == []


def test_markup_stays_text_and_a_pasted_key_is_not_logged(demo, page):
    markup = '<img src="x" onerror="document.title = 1"> <b>warranty</b>'
    page.goto(demo.chat_url)
    page.get_by_role("textbox").fill(markup)
    page.keyboard.press("Enter")
    expect(page.locator(".you p")).to_have_text(markup)
    assert not page.locator("#thread :is(img, b)").count()

    page.click("[name=pasted_key]")
    link = page.locator(".audit a").nth(1)
    link.wait_for()
    [key] = re.findall(r"sk-\w+", page.inner_text("#thread"))
    log = follow(link)
    expect(log.locator("#question .redacted")).to_be_visible()
    assert key not in log.content()


def test_a_delay_is_shown_in_chinese_until_the_run_is_stored_or_fails(chat_url, new_page, work):
    page = new_page(locale="zh-CN")
    page.goto(chat_url)
    page.click("[name=refund]")
    page.click("[name=audit_failure]")
    expect(page.locator(".notice")).to_contain_text(["审计延迟", "审计延迟"])
    assert not re.search("[a-z]", "".join(page.locator(".notice").all_inner_texts()))
    work()
    expect(page.locator(".notice")).to_have_text([re.compile("^审计失败")])
    expect(page.get_by_role("button", name="没帮助")).to_have_count(1)  # only where there is a log


def test_questions_stay_in_view_and_in_order_while_the_first_is_pending(chat_url, page):
    held = []
    page.route("**/ask?*", lambda route: held.append(route), times=1)
    page.goto(chat_url)
    for question in ("How long is the warranty?", "Is shipping free?"):
        page.get_by_role("textbox").fill(question)
        page.keyboard.press("Enter")
    page.click("[name=guess]")
    expect(page.locator(".you p")).to_contain_text(["warranty", "shipping", "A1057"])
    expect(page.locator(".waiting")).to_have_count(3)
    held[0].abort()
    expect(page.locator("#thread > :not(.delayed)")).to_contain_text(
        ["Hello", "warranty", "did not answer", "shipping", "$60", "A1057", "48 hours"]
    )


def test_a_reload_keeps_the_chat_and_its_offer_but_no_pasted_key(demo, page):
    page.goto(demo.chat_url)
    page.click("[name=pasted_key]")
    page.get_by_role("button", name="Not helpful").click()
    page.click("[name=audit_failure]")
    page.click("[name=refund]")
    expect(page.locator(".notice")).to_contain_text("Audit failed", **PATIENCE)
    expect(page.locator(".agent > p").last).to_contain_text("Shall I refund $183")
    answers = page.locator(".agent > p").all_inner_texts()
    [key] = re.findall(r"sk-\w+", page.inner_text("#thread"))

    page.reload()
    expect(page.locator(".agent > p")).to_have_text(answers)
    expect(page.locator(".you p")).to_contain_text(["I pasted", "warranty", "A1042"])
    expect(page.locator("[aria-pressed=true]")).to_have_text("Not helpful")
    expect(page.locator(".notice")).to_contain_text("Audit failed")
    assert key not in page.evaluate("JSON.stringify(sessionStorage)")

    page.click("[name=confirm]")
    expect(page.locator(".agent > p").last).to_have_text("I have refunded $183 for order A1042.")
    [action] = eventually(lambda: get(f"{demo.url}/api/v1/actions?about=A1042")["items"])
    assert (action["amount"], action["outcome"], action["findings"]) == (183, "done", [])

    page.get_by_role("link", name="New chat").click()
    expect(page.locator(".message")).to_have_count(1)
    assert page.get_attribute("body", "data-conversation") != action["conversation_id"]


def test_the_reply_whose_audit_fails_has_no_thumb_even_before_it_fails(chat_url, page):
    page.goto(chat_url)
    page.click("[name=audit_failure]")
    expect(page.get_by_text("This reply has no log.")).to_be_visible()
    expect(page.get_by_role("button", name="helpful")).to_have_count(0)
    expect(page.locator(".audit a")).to_be_hidden()
