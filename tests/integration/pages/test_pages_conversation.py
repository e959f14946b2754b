"""The conversation page, and the way from one turn to another."""

import pytest
import sqlalchemy as sa

from agentaudit.api.pages import conversation_routes
from agentaudit.shared.redaction import Redactor
from agentaudit.shared.system.settings import Settings
from agentaudit.worker.tokens import create_token
from tests.events import event
from tests.servers import agentaudit

RETURNS = "Items can be returned within 30 days of delivery."


def turn(number, user_id="ann", **fields):
    return event(f"e-{number}", conversation_id="c/1 &", user_id=user_id, **fields)


@pytest.fixture
def transcript(visit):
    def transcript(status=200, headers=None, **query):
        query = {"id": "c/1 &"} | query
        return visit("/audit/conversation", status, query_string=query, headers=headers)

    return transcript


def ids(page):
    return [int(one["id"].removeprefix("turn-")) for one in page.select(".turn")]


def test_each_turn_has_its_marks_findings_and_notes(both_databases, work, store, visit, web):
    failed = {"name": "refund", "arguments": {}, "error": "Declined"}
    store(turn(1, answer=RETURNS, references=[RETURNS]), turn(2, answer="", tool_calls=[failed]))
    web.post("/api/v1/feedback", json={"event_id": "e-2", "rating": "down", "comment": "Useless"})
    work()
    link = visit("/audit/2/").find("a", string="Whole conversation")["href"]
    first, second = visit(link.partition("#")[0]).select(".turn")
    assert link.endswith(f"#{second['id']}")
    assert first.select_one("a.mark")["href"] == "/audit/1/#sentence-0"
    assert second.select_one("[data-finding]")["href"] == "/audit/2/?finding=tool_error"
    assert "Useless" in second.select_one(".notes").text


def test_users_who_share_an_id_are_kept_apart(store, visit, transcript):
    store(turn(1), turn(2, "bob", user_input="Bob's secret"), turn(3))
    choice = transcript()
    assert not choice.select(".turn")
    anns, bobs = (visit(f"/audit/conversation{a['href']}") for a in choice.select("main .button"))
    assert (ids(anns), ids(bobs)) == ([1, 3], [2])
    assert "user_id=ann" in anns.select_one("a[href*=evidence]")["href"]
    detail = visit("/audit/1/")
    assert detail.select_one("[rel=next]")["href"] == "/audit/3/"
    assert "Bob's secret" not in detail.text


def test_a_turn_with_no_user_is_in_the_only_users_conversation(store, transcript):
    store(turn(1, ""), turn(2))
    assert ids(transcript()) == ids(transcript(turn=2)) == [1, 2]


def test_next_stays_within_the_conversation(store, visit):
    store(turn(1), event("other"), turn(3), event("another"))
    assert visit("/audit/1/").select_one("[rel=next]")["href"] == "/audit/3/"
    assert not visit("/audit/3/").select("[rel=next]")


@pytest.mark.parametrize(("limit", "value"), [("MAX_TURNS", 3), ("MAX_TEXT_BYTES", 200)])
def test_a_long_conversation_is_paged(store, visit, transcript, monkeypatch, limit, value):
    monkeypatch.setattr(conversation_routes, limit, value)
    store(*(turn(n) for n in range(1, 8)))

    def follow(page, rel):
        return visit(page.select_one(f"[rel={rel}]")["href"].partition("#")[0])

    first = transcript(turn=2)
    second = follow(first, "next")
    last = follow(second, "next")
    assert [ids(page) for page in (first, second, last)] == [[1, 2, 3], [4, 5, 6], [7]]
    assert ids(follow(last, "prev")) == [4, 5, 6]
    assert not first.select("[rel=prev]") + last.select("[rel=next]")


@pytest.mark.slow
@pytest.mark.parametrize(("start", "rel"), [(250, "prev"), (1, "next")])
def test_paging_either_way_meets_every_turn_once(store, visit, transcript, start, rel):
    store(*(turn(n) for n in range(1, 251)))
    page = transcript(turn=start)
    seen = ids(page)
    while link := page.select_one(f"[rel={rel}]"):
        page = visit(link["href"].partition("#")[0])
        seen += ids(page)
    assert sorted(seen) == list(range(1, 251))


def test_turns_that_there_was_no_time_to_compare_say_so(store, transcript, monkeypatch):
    monkeypatch.setattr(conversation_routes, "MAX_ANALYSIS_SECONDS", -1)
    store(*(turn(n, answer=RETURNS, references=[RETURNS]) for n in (1, 2)))
    skipped, wanted = transcript(turn=2).select(".turn")
    assert RETURNS in skipped.text
    assert "was not compared" in skipped.text
    assert wanted.select(".mark")


def test_a_token_sees_only_its_scenarios_turns(store, engine, transcript):
    store(turn(1, scenario_id="hr"), turn(2, "bob"), event(conversation_id="d", scenario_id="hr"))
    with engine.begin() as connection:
        token = create_token(connection, Redactor(Settings.load()), "li", "read", ["refunds"])
    headers = {"Authorization": f"Bearer {token}"}
    page = transcript(headers=headers, turn=1)
    assert ids(page) == [2]
    assert "Other users" not in page.text
    transcript(404, headers, id="d")
    transcript(400, headers, id="")


def test_a_changed_turn_is_marked_and_is_no_good_source(store, engine, visit, transcript):
    store(turn(1, references=["Nothing."]), turn(2, answer=RETURNS))
    with engine.begin() as connection:
        edit = sa.text("UPDATE agent_audit_log SET retrieved_chunks = :chunks WHERE id = 1")
        connection.execute(edit, {"chunks": f'["{RETURNS}"]'})
    assert ["Record changed" in one.text for one in transcript().select(".turn")] == [True, False]
    assert transcript().select_one("#turn-2 .mark").text == "source was changed"
    page = visit("/audit/2/")
    assert "An earlier turn of this conversation was changed" in page.text
    assert [mark.text for mark in page.select(".answer .mark")] == ["source was changed"]
    assert "Record changed" in page.select_one("#source-1").text


@pytest.mark.slow
def test_a_hold_shows_on_both_pages_and_an_erased_turn_is_told(
    redis_server, store, visit, transcript
):
    store(turn(1), turn(2))
    assert agentaudit("erase", "--id", 1, "--yes").returncode == 0
    number = agentaudit("hold", "add", "--user", "ann", "--reason", "Case <7>").stdout.strip()
    for page in (visit("/audit/2/"), transcript()):
        assert "Case <7>" in page.select_one(".hold").text
        assert f"hold {number} is released" in page.text
        assert "was erased" in page.text
