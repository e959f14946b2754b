import re
from urllib.parse import urlsplit

import pytest

from agentaudit.shared.store.queries import counting
from tests.events import event
from tests.servers import eventually
from tests.shop_runs import RETURNS, shop_runs


@pytest.fixture
def shop(store, analyse, add_note):
    store(*shop_runs(), event("bare", usage={"input_tokens": 9}))
    for event_id, kind, value in [
        ("refund-0", "feedback", "down"),
        ("refund-1", "feedback", "down"),
        ("parcel-1", "feedback", "up"),
        ("refund-1", "review", "wrong"),
        ("refund-2", "review", "correct"),
        ("order-0", "review", "follow_up"),
    ]:
        add_note(event_id, kind, value)
    analyse()


@pytest.fixture
def listed(web):
    """The event ids of the runs that a link to the list shows."""

    def listed(link):
        address = urlsplit(link["href"])
        assert address.path == "/audit/"
        items = web.get(f"/api/v1/logs?{address.query}&limit=200").json["items"]
        return [item["event_id"] for item in items]

    return listed


@pytest.mark.parametrize(
    "query",
    [
        "tz=Asia/Kathmandu",
        "period=all&version=meta.release",
        "tool=pay&tool=find_order&tool_error=pay",
        "finding=unsourced_figure&finding=tool_error&review=none&review=wrong",
        "relied_on=returns.pdf&q=退款",
    ],
)
def test_every_count_leads_to_exactly_its_runs(shop, visit, listed, query):
    page = visit(f"/audit/overview?{query}")
    for panel in page.select("#by-action, #by-tool [href*=actions]"):  # these lead to actions
        panel.decompose()
    links = {link["href"]: link for link in page.select("a[data-figure]") if "%" not in link.text}
    links |= {link["href"]: link for link in page.select("a[data-figure]:has(.count)")}
    assert len(links) > 5
    for link in links.values():
        count = (link.select_one(".count") or link).text
        assert len(listed(link)) == int(re.search(r"\d+", count)[0]), link
    bars = page.select(".tile.runs svg a")
    assert [len(listed(bar)) for bar in bars] == [int(bar.title.text.split("·")[1]) for bar in bars]
    assert sum(len(listed(bar)) for bar in bars) == int(page.select_one(".tile.runs .figure").text)


def test_feedback_what_awaits_review_and_agreement(shop, visit, listed):
    page = visit("/audit/overview")
    assert listed(page.select_one("[data-figure=down_unreviewed]")) == ["refund-0"]
    assert len(listed(page.select_one("[data-figure=flagged_unreviewed]"))) == 3
    assert page.select_one("#agreement tbody tr").text.split()[-5:] == ["1", "50%", "1", "50%", "0"]


def test_a_cost_that_is_partly_unknown_says_so(shop, visit, listed):
    page = visit("/audit/overview")
    assert page.select_one(".tile.cost .figure").text == "$0.72+"
    assert listed(page.select_one("[data-figure=unpriced]")) == ["bare"]
    assert page.select("#by-model tbody td")[-1].text == "Unknown"


def test_versions_show_the_words_at_which_their_instructions_differ(store, analyse, visit):
    opening = "You are the assistant of a shop that sells furniture. "
    store(*(event(end, instructions=opening + end) for end in ("Quote prices.", "Guess prices.")))
    analyse()
    excerpts = {one.text for one in visit("/audit/overview").select("#by-version th a")}
    assert excerpts == {
        f"…a shop that sells furniture. {verb} prices." for verb in ("Quote", "Guess")
    }


def test_the_newest_version_comes_first_and_each_is_named(store, analyse, visit):
    runs = [(prompt, n) for prompt in range(10) for n in range(1 if prompt == 9 else 2)]
    store(*(event(f"{prompt}-{n}", instructions=f"Prompt {prompt}") for prompt, n in runs))
    analyse()
    for query, last in (("", 2), ("?expand=version", 0)):
        names = [a.text for a in visit(f"/audit/overview{query}").select("#by-version th a")]
        assert names == [f"Prompt {number}" for number in range(9, last - 1, -1)]


def test_narrowing_keeps_the_runs_of_a_row(store, analyse, visit, listed):
    calls = [{"name": "find", "result": "Found."}, {"name": "pay", "error": "Declined"}]
    store(
        event("first", conversation_id="c", answer="Hello.", references=[RETURNS]),
        *(event(f"then-{n}", conversation_id="c", tool_calls=calls) for n in range(3)),
    )
    analyse()
    for query in ("", "document=returns.pdf", "relied_on=returns.pdf", "tool=pay"):
        link = visit(f"/audit/overview?{query}").select_one("[data-figure=relied_on]")
        assert (link.text, len(listed(link))) == ("3", 3)
    rows = visit("/audit/overview?tool=find&tool_error=pay").select("#by-tool tbody tr")
    assert [row.text.split()[:3] for row in rows] == [["pay", "3", "3"], ["find", "3", "0"]]


def test_what_has_no_data_is_left_out_and_a_stopped_worker_is_told(
    redis_server, store, analyse, visit
):
    store(event())
    analyse()
    page = visit("/audit/overview")
    assert [one.text for one in page.select(".tile h2")] == ["Runs", "Failed", "Flagged"]
    assert [one["id"] for one in page.select(".panels > *")] == [
        *("attention", "by-scenario", "by-model")
    ]
    eventually(lambda: "No worker is running." in visit("/audit/overview").text)


def test_amounts_in_several_currencies_have_no_sum(both_databases, store, analyse, visit, web):
    paid = [
        ("refund", "usd", "a"),
        ("refund", "JPY", "b"),
        ("tip", "EUR", "a"),
        ("tip", "eur", "a"),
    ]
    paid += [("pay", "EUR", "a"), ("pay", None, "b")]
    for number, (tool, currency, user) in enumerate(paid):
        call = {"name": tool, "arguments": {"amount": 5, "currency": currency}, "result": "Done"}
        store(event(str(number), user_id=user, tool_calls=[call]))
    analyse()

    def amounts(query):
        rows = visit(f"/audit/overview?{query}").select("#by-action tbody tr")
        groups = web.get(f"/api/v1/stats?group_by=tool&{query}").json["groups"]
        sums = {group["key"]: group["amount"] for group in groups}
        return {row.th.text: (row.select("td")[-1].text, sums[row.th.text]) for row in rows}

    none, tips = ("Several currencies", None), ("10.00 EUR", 10)
    assert amounts("") == amounts("q=refunds") == {"refund": none, "pay": none, "tip": tips}
    assert amounts("user_id=a") == {"refund": ("5.00 USD", 5), "pay": ("5.00 EUR", 5), "tip": tips}
    assert visit("/audit/actions?tool=refund").select_one("td.amount").text == "5.00 JPY"


def test_a_document_is_found_by_a_part_of_its_name(shop, visit):
    page = visit("/audit/overview?document_name=G+<20")
    assert [cell.text for cell in page.select("#by-document tbody th")] == ["Shipping <2019>"]
    assert not visit("/audit/overview?document_name=%25").select("#by-document tbody th")


def test_it_says_what_waits_and_what_was_not_counted(store, visit, monkeypatch):
    assert "No runs in this period" in visit("/audit/overview").text
    store(*(event(str(n)) for n in range(3)))
    assert "3 runs wait for analysis" in visit("/audit/overview").text
    monkeypatch.setattr(counting, "MAX_COUNT", 2)
    page = visit("/audit/overview?q=退款")
    assert "than could be counted in time" in page.text
    assert page.select("[data-figure]") == []


def test_it_opens_at_the_newest_runs_if_none_is_recent(store, visit):
    store(event(created_at="2020-05-14T08:00:00Z"))
    page = visit("/audit/overview")
    assert [one["value"] for one in page.select("[type=date]")] == ["2020-05-01", "2020-05-14"]


@pytest.mark.parametrize(
    ("query", "status"),
    [
        ("since=0001-01-01&until=9999-12-31&tz=Asia/Tokyo", 200),
        ("since=9999-12-30&until=9999-12-31&tz=America/Lima", 200),
        ("since=2020-01-02&until=2020-01-01", 200),
        ("until=1969-01-01", 200),
        ("meta.a%00=%00&expand=x&document_name=%00&model_name=a&model_name=b", 200),
        ("since=soon", 400),
        ("version=day", 400),
        ("tz=Mars/Base", 400),
    ],
)
def test_odd_addresses(store, analyse, visit, query, status):
    store(event())
    analyse()
    visit(f"/audit/overview?{query}", status)
