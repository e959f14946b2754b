"""How the page draws what the analysis found: degrees, sums, arguments and findings."""

from dataclasses import replace
from typing import get_args

import pytest

from agentaudit.shared.checks import analysis
from agentaudit.shared.checks.checks import finding_names
from agentaudit.shared.explain import explain_run
from agentaudit.shared.explain.results import Why
from agentaudit.shared.runs import conversation
from tests.events import event

RETURNS = "Items can be returned within 30 days of delivery."


def words(tag):
    return " ".join(tag.get_text(" ").split())


def call(name, arguments, result="ok"):
    return {"name": name, "arguments": arguments, "result": result}


@pytest.fixture
def judged(monkeypatch):
    """Override fields of each sentence, so that a test does not depend on the fitted scorer."""

    def judged(**fields):
        def overridden(*given):
            found = explain_run(*given)
            return replace(found, sentences=[replace(one, **fields) for one in found.sentences])

        monkeypatch.setattr(analysis, "explain_run", overridden)

    return judged


def test_a_loose_match_is_drawn_quietly_and_counted_apart(show, judged):
    judged(match="loose", why="reworded")
    page = show(event(answer=RETURNS, references=[RETURNS]))
    assert page.select(".sentence.loose") and page.select(".mark.loose")
    assert not page.select(".sentence.close, .sentence.flag")
    assert "1 only loosely" in page.select_one(".score-line").text
    assert "paraphrase" in page.select_one(".reasons").text


def test_every_reason_has_its_own_words(store, visit, judged):
    store(event(answer=RETURNS, references=[RETURNS]))
    told = set()
    for why in get_args(Why):
        judged(why=why)
        told.add(words(visit("/audit/1/").select_one(".reasons span")))
    assert len(told - {""}) == len(get_args(Why))


def test_every_finding_has_a_plain_name(web):
    with web.application.test_request_context():
        name_of = web.application.jinja_env.get_template("widgets.html").module.finding_name
        assert not {str(name_of(name)) for name in finding_names()} & set(finding_names())


def test_nothing_to_compare_against_is_said_once(show):
    page = show(event(answer=f"{RETURNS} Shipping costs $45. The warranty lasts 2 years."))
    assert page.text.count("nothing to compare against") == 1
    assert not page.select(".sentence, .mark, .figure, .tally, [data-finding]")


def test_the_instructions_are_a_source(show):
    page = show(event(answer=RETURNS, instructions=f"You help shoppers. {RETURNS}"))
    mark = page.select_one(".answer a.mark")
    assert mark.text == "§"
    assert page.select_one(f"#instructions[open] {mark['href']}").text == RETURNS


def test_a_sum_is_shown_with_each_figure_linked(show):
    flights = [{"flight": "HAT001", "price": 122}, {"flight": "HAT002", "price": 121}]
    answer = "HAT001 costs $122. HAT002 costs $121. The total price is $243."
    page = show(event(answer=answer, tool_calls=[call("search", {}, flights)]))
    calculation = page.select_one(".calculation")
    assert "122 + 121" in calculation.text
    assert [page.find(id=a["href"][1:]).text for a in calculation.select("a")] == ["122", "121"]


def test_a_call_says_where_each_id_came_from(show):
    calls = [
        call("find_order", {"order": "A1001"}, {"card": "card_7447"}),
        call("refund", {"card": "card_7447", "desk": "D5521", "coupon": "ZX9876"}),
    ]
    page = show(event(tool_calls=calls, instructions="Refunds go through desk D5521."))
    assert [words(origin) for origin in page.select(".origins li")] == [
        "A1001 from the user",
        "ZX9876 from nowhere: nothing before this call gave it",
        "card_7447 from the result of find_order",
        "D5521 from the instructions",
    ]
    targets = [page.find(id=link["href"][1:]).text for link in page.select(".origins a")]
    assert targets == ["A1001", "card_7447", "D5521"]


def test_when_earlier_turns_were_not_read_the_page_accuses_nobody(store, show, monkeypatch):
    monkeypatch.setattr(conversation, "MAX_BYTES", 10)
    store(
        event("e-8", conversation_id="c", user_input="My coupon ZX9876 is worth $45."),
        event("e-9", conversation_id="c"),
    )
    calls = [call("redeem", {"coupon": "ZX9876"})]
    page = show(event(conversation_id="c", answer="You saved $45.", tool_calls=calls))
    assert "some earlier turns were not read" in page.text
    assert page.select_one(".mark.doubt").text == "not fully checked"
    assert words(page.select_one(".origins")) == "ZX9876 not found in the text that was read"


def test_a_finding_leads_to_its_sentence_or_call(store, visit):
    failed = {"name": "cancel_order", "arguments": {"order": "A1001"}, "error": "Timed out"}
    store(event(answer="Order A1001 has been cancelled.", tool_calls=[failed]))
    page = visit("/audit/1/")
    places = {a["data-finding"]: a["href"][1:] for a in page.select(".findings a")}
    assert (places["false_success"], places["tool_error"]) == ("sentence-0", "source-1")
    assert page.select_one("#sentence-0").text == "the call failed"
    for name, place in places.items():
        assert visit(f"/audit/1/?finding={name}").select_one("[autofocus]")["id"] == place
    assert not visit("/audit/1/?finding=other").select("[autofocus]")


def test_a_statement_that_may_rest_on_a_linked_page_is_not_checked(show):
    references = [RETURNS, {"url": "https://shop.example/fees", "title": "Fees"}]
    text = words(show(event(answer="Shipping costs 12 euros [2].", references=references)))
    assert "Not checked:" in text and "sources whose text was not sent" in text
    assert "very large" not in text
