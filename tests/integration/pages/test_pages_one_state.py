"""For random filters, each number equals the count behind its link, and in that page's file."""

import csv
import io
import random
import re
from functools import cache
from urllib.parse import urlencode, urljoin, urlsplit

import pytest
import sqlalchemy as sa

from tests.events import event
from tests.policies import ABOVE_PRICE, ORDER, command, refund

CHROMIUM = {
    "Accept": "text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,"
    "image/apng,*/*;q=0.8,application/signed-exchange;v=b3;q=0.7",
    "Accept-Language": "en-US,en;q=0.9",
    "Sec-Fetch-Dest": "document",
    "Sec-Fetch-Mode": "navigate",
    "Sec-Fetch-Site": "same-origin",
}
DOCUMENTS = ["returns.pdf", "Two\nlines & more"]
FILTERS = {
    "q": ["refunds", '"within 30 days"', "退款", "49.9", "rude"],
    "scenario_id": ["a", "b"],
    "missing": ["scenario_id", "model_name"],
    "model_name": ["gpt-4o"],
    "status": ["failed", "success", "timeout"],
    "tool": ["refund", "get_order"],
    "tool_error": ["refund"],
    "document": DOCUMENTS,
    "relied_on": DOCUMENTS,
    "finding": ["tool_error", "above_price"],
    "review": ["none", "wrong"],
    "flagged": ["true", "false"],
    "about": ["A1"],
    "meta.version": ["1", "2"],
    "since": ["2026/03/07", "2026-03-07T20:00:00Z", "2026-03-08"],
    "until": ["2026.3.8", "2026-03-09 05:10"],
    "tz": ["Asia/Kathmandu", "America/New_York"],
}


@pytest.fixture
def runs(both_databases, store, add_note, analyse, tmp_path):
    chance = random.Random(0)
    for number in range(36):
        calls = [ORDER, refund(20), refund(80), refund(5, "B2", error="Declined")]
        chunk = {
            "source": chance.choice(DOCUMENTS),
            "content": "Refunds are allowed within 30 days.",
        }
        run = event(
            str(number),
            created_at=f"2026-03-0{6 + number // 9}T{chance.randrange(24):02}:20:00Z",
            scenario_id=["a", "b", ""][number % 3],
            conversation_id=f"c{number % 6}",
            metadata={"version": chance.choice([1, 2, [1, 2]])},
            model_name=chance.choice(["gpt-4o", ""]),
            status=chance.choice(["success", "success", "failed", "timeout", "interrupted"]),
            error=chance.choice(["", "Broke"]),
            tool_calls=chance.sample(calls, chance.randrange(4)),
            references=[chunk] * chance.randrange(2),
        )
        store(run)
        if number % 4 == 0:
            add_note(
                str(number), *chance.choice([("review", "wrong"), ("feedback", "down")]), "Rude"
            )
    (tmp_path / "policy.toml").write_text(ABOVE_PRICE, encoding="utf-8")
    assert command("policy", "apply", str(tmp_path / "policy.toml")).exit_code == 0
    analyse()


def submitted(page):
    """The address that the page's form leads to, as a browser makes it."""
    form, pairs = page.select_one("form.filters, form.narrow"), []
    for field in form.select("[name]:not([disabled], [type=checkbox]:not([checked]))"):
        value = (field.select_one("[selected]") or field).get("value", "")
        if field.get("type") == "date" and not re.fullmatch(r"\d{4}-\d\d-\d\d", value):
            value = ""
        pairs.append((field["name"], value.replace("\n", "\r\n")))
    return f"{form['action'].partition('?')[0]}?{urlencode(pairs)}"


def numbers(page):
    """Each count that is a link, with its address."""
    notes = "a[data-verdict][href*=review], a[data-rating][href*=feedback]"
    for link in page.select(f"a[data-figure], {notes}, .figures a, .tile.runs svg a"):
        text = (link.select_one(".count") or link).text
        is_count = link.get("data-figure") != "amount" and "%" not in text
        if is_count and (found := re.findall(r"\d+", text)):
            yield int(found[-1]), link["href"]


@pytest.mark.slow
def test_every_number_is_the_count_behind_its_link(runs, visit, web, both_databases):
    web.set_cookie("audit_tz", "Pacific%2FChatham")

    @cache
    def count(address):
        page = visit(f"{address}&limit=200", headers=CHROMIUM)
        rows = len(page.select("tbody tr"))
        if rows:
            file = web.get(page.select_one("a[href*=csv]")["href"], headers=CHROMIUM).text
            times = [line[-1] for line in csv.reader(io.StringIO(file, newline=""))][1:]
            assert sorted(times) == sorted(one.text for one in page.select("td.time")), address
            if urlsplit(address).path == "/audit/":
                assert page.select_one(".figures dd").text == str(rows), address
        return rows

    chance, checked = random.Random(both_databases), 0
    queries = [{"missing": "model_name"}, {"tool": "get_order", "tool_error": "refund"}]
    for _ in range(10):
        names = chance.sample(sorted(FILTERS), chance.randint(1, 3))
        queries.append({n: chance.choices(FILTERS[n], k=chance.choice([1, 1, 2])) for n in names})
    queries.append({"document": DOCUMENTS[1], "since": "2026/03/07"})
    addresses = ["/audit/policy?"]
    for query in (urlencode(one, doseq=True) for one in queries):
        for path in ("", "actions"):
            count(f"/audit/{path}?{query}")
        addresses += (f"/audit/{one}{query}" for one in ("?", "actions?", "conversations?"))
        addresses.append(f"/audit/overview?period=all&{query}")
    for address in addresses:
        page = visit(address, headers=CHROMIUM)
        found = list(numbers(page))
        for number, link in chance.sample(
            found, min(len(found), 8 if "overview" in address else 3)
        ):
            assert count(urljoin(address, link)) == number, (address, link)
            checked += 1
        if "policy" not in address:
            again = visit(submitted(page), headers=CHROMIUM)
            assert [row.text for row in again.select("tbody tr")] == [
                row.text for row in page.select("tbody tr")
            ], address
    assert checked > 80


def test_one_missing_field_does_not_replace_another(store, analyse, visit):
    store(event("neither", scenario_id=""), event("a", scenario_id="", model_name="m"), event("b"))
    analyse()
    link = visit("/audit/overview?missing=model_name").select("#by-scenario [data-figure=runs]")[0]
    assert (link.text, len(visit(link["href"]).select("tbody tr"))) == ("1", 1)


def test_the_conversations_page_takes_no_statement_for_each_row(store, visit, web):
    statements = []
    engine = web.application.extensions["agentaudit"].engine
    sa.event.listen(engine, "before_cursor_execute", lambda *given: statements.append(given[2]))
    store(*(event(str(n), conversation_id=f"c{n % 50}", user_id=f"u{n % 50}") for n in range(150)))
    assert len(visit("/audit/conversations").select("tbody tr")) == 50
    assert len(statements) < 50
