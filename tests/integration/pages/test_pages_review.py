"""Reviews from the detail page, and going through a list's unreviewed runs."""

import io

import pytest
import sqlalchemy as sa
from bs4 import BeautifulSoup

from agentaudit.api.pages import reviews
from agentaudit.shared.errors import AuditWriteError
from agentaudit.shared.queue.outbox import Outbox
from agentaudit.shared.redaction import Redactor
from agentaudit.shared.system.settings import Settings
from agentaudit.worker.tokens import create_token
from tests.browsers import CHROMIUM_HEADERS
from tests.events import event, fake_key


@pytest.fixture(autouse=True)
def runs(redis_server, store, monkeypatch):
    monkeypatch.setattr(reviews, "WAIT_SECONDS", 0)
    store(*(event(f"e-{n}", status="failed" if n != 3 else "success") for n in range(1, 5)))


@pytest.fixture
def review(web):
    def review(path="/audit/1/reviews", verdict="wrong", note="", **options):
        return web.post(path, data={"verdict": verdict, "note": note}, **options)

    return review


@pytest.fixture
def sign_in(engine):
    def sign_in(name, role):
        with engine.begin() as connection:
            token = create_token(connection, Redactor(Settings.load()), name, role, [])
        return {"headers": {"Authorization": f"Bearer {token}"}}

    return sign_in


def test_a_reviewer_sees_their_note_at_once_and_then_as_stored(review, visit, work):
    reply = review(note=f"<b>Not 30</b>\r\n天 {fake_key()}")
    assert (reply.status_code, reply.location) == (303, "/audit/1/#notes")
    waiting = visit("/audit/1/").select_one(".notes .pending")
    assert "Waiting to be stored" in waiting.text
    assert waiting.select_one(".prose").text.startswith("<b>Not 30</b>\n天 [REDACTED")
    work()
    page = visit("/audit/1/")
    [stored] = page.select(".notes li")
    assert stored.select_one(".prose").text == waiting.select_one(".prose").text
    assert "Your review was saved" in page.text
    assert "Your review was saved" not in visit("/audit/1/").text


def test_a_huge_form_is_refused_unread(review, web):
    assert review(note="a" * 600_000).status_code == 413
    with_file = {"verdict": "wrong", "file": (io.BytesIO(bytes(600_000)), "secrets.txt")}
    assert web.post("/audit/1/reviews", data=with_file).status_code == 413


def test_the_latest_verdict_counts_and_feedback_is_shown(review, visit, web, work):
    web.post("/api/v1/feedback", json={"event_id": "e-1", "rating": "down", "comment": "No help"})
    review(verdict="wrong")
    review(verdict="correct")
    work()
    page = visit("/audit/1/")
    assert [pill["data-verdict"] for pill in page.select(".glance [data-verdict]")] == [
        *("down", "correct")
    ]
    assert ["replaced" in note.text for note in page.select(".notes li")] == [False, True, False]
    assert "No help" in page.select_one(".notes").text


def test_an_edited_note_is_marked_and_does_not_count(review, visit, work, engine):
    review(verdict="wrong")
    work()
    with engine.begin() as connection:
        connection.execute(sa.text("UPDATE ledger_record SET value = 'correct'"))
    page = visit("/audit/1/")
    assert "Changed after it was stored" in page.select_one(".notes").text
    assert not page.select(".glance [data-verdict]")


def test_a_review_that_the_worker_refuses_is_told_on_any_run(review, visit, work, engine):
    review(note="Too vague")
    with engine.begin() as connection:
        connection.exec_driver_sql(
            "CREATE TRIGGER refuse BEFORE INSERT ON ledger_record WHEN NEW.kind = 'review'"
            " BEGIN SELECT RAISE(ABORT, 'refused'); END"
        )
    work()
    assert visit("/audit/2/").select_one(".fate[data-state=failed] a").text == "Run #1"
    page = visit("/audit/1/")
    assert "could not be kept" in page.select_one("#notes").text
    assert page.textarea.text == "Too vague"
    assert not visit("/audit/2/").select(".fate")


def test_a_review_that_cannot_be_enqueued_comes_back_in_its_form(review, monkeypatch):
    def refuse(self, jobs):
        raise AuditWriteError("The spool is full.")

    assert review(verdict="maybe").status_code == 400
    monkeypatch.setattr(Outbox, "send", refuse)
    reply = review(note="Keep me")
    page = BeautifulSoup(reply.text, "html.parser")
    assert (reply.status_code, page.textarea.text) == (503, "Keep me")
    assert "could not be kept" in page.text and "spool is full" not in page.text


def test_long_notes_never_outgrow_a_cookie(review, visit):
    for _ in range(6):
        assert len(review(note="😀" * 5000).headers["Set-Cookie"]) < 4000
    assert "😀…" in visit("/audit/1/").select(".pending")[-1].text


@pytest.mark.parametrize(
    "headers", [{"Origin": "https://other.example"}, {"Sec-Fetch-Site": "same-site"}]
)
def test_another_sites_form_is_refused(review, web, work, headers):
    assert review(headers=headers).status_code == 403
    work()
    assert web.get("/api/v1/logs/1/notes").json["items"] == []


def test_only_a_reviewer_gets_the_form_and_only_they_see_their_waiting_note(review, visit, sign_in):
    reader, li, bo = sign_in("ann", "read"), sign_in("li", "review"), sign_in("bo", "review")
    assert not visit("/audit/1/", **reader).select("form.review")
    assert review(**reader).status_code == 403
    review(**li)
    assert visit("/audit/1/", **li).select(".pending")
    assert not visit("/audit/1/", **bo).select(".pending")


def test_a_review_sent_after_the_sign_in_ended_is_told_of(review, visit, web, sign_in):
    token = sign_in("li", "review")["headers"]["Authorization"].split()[1]
    headers = CHROMIUM_HEADERS | {"Referer": "http://localhost/audit/1/?queue=tz%3DUTC"}
    asked = review("/audit/1/reviews?queue=tz%3DUTC", headers=headers).location
    assert "could not be kept" in visit(asked).text
    page = visit(web.post(asked, data={"token": token}).location, follow_redirects=True)
    assert "could not be kept" in page.select_one("#notes").text and page.select(".queue")


def test_a_review_that_is_refused_gives_its_note_back(review, sign_in):
    replies = [review("/audit/99/reviews", note="Long work", headers=CHROMIUM_HEADERS)]
    replies.append(review(note="Long work", **sign_in("ann", "read")))
    for reply in replies:
        assert BeautifulSoup(reply.text, "html.parser").textarea.text == "Long work"


def test_another_turn_keeps_the_review_bar_and_leads_back(store, visit, review, work):
    store(*(event(f"t-{n}", conversation_id="c") for n in range(3)))
    page = visit("/audit/review", follow_redirects=True)
    assert "Esc" in page.select_one(".queue").text
    for _ in range(2):
        page = visit(page.select_one("[rel=prev]")["href"])
    assert page.h1.text.endswith("#5") and page.select(".queue")
    page = visit(review(page.select_one("form.review")["action"]).location)
    assert page.h1.text.endswith("#7")
    work()
    assert visit("/audit/7/").select_one(".turns li [data-verdict=wrong]")


def test_one_who_may_only_read_gets_no_review_bar(visit, sign_in):
    page = visit("/audit/1/?queue=tz%3DUTC", **sign_in("ann", "read"))
    assert not page.select(".queue, [data-key]")


def test_review_these_goes_through_the_unreviewed_runs_of_a_list(review, visit, work):
    def follow(path):
        return visit(path, follow_redirects=True)

    review("/audit/2/reviews")
    work()
    page = follow("/audit/review?status=failed")
    assert page.h1.text.endswith("#4")
    page = follow(review(page.select_one("form.review")["action"]).location)
    assert page.h1.text.endswith("#1")
    page = follow(page.select_one("[data-key=s]")["href"])
    assert "end of this list" in page.h1.text
    assert "status=failed" in page.select_one(".primary")["href"]
    # The review of run 4 still waits in the queue, and counts all the same.
    assert follow("/audit/review?status=failed").h1.text.endswith("#1")
    visit("/audit/review?since=soon", 400)
