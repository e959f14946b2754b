import json

import pytest

from agentaudit import AuditClient
from agentaudit.shared.queue import keys
from tests.events import event
from tests.servers import eventually


def ids(page):
    return [int(cell.text) for cell in page.select("td.id")]


def test_the_root_leads_to_the_list(web):
    assert web.get("/").location == "/audit/"


def test_a_row_has_its_columns_and_80_characters_of_the_input(both_databases, store, visit):
    fields = {"model_name": "gpt-4o", "latency_ms": 1500, "created_at": "2026-03-01T08:00:00Z"}
    store(event(user_input="问" * 80 + "多", answer="**Yes.**", **fields))
    page = visit("/audit/")
    assert [cell.text.strip() for cell in page.select("tbody td")] == [
        *("1", "Refund help", "问" * 80, "Yes.", "Success", "gpt-4o", "1.5 s"),
        *("2026-03-01 08:00:00", "Open"),
    ]
    assert page.select_one("tbody a")["href"] == "/audit/1/"
    assert "多" not in page.html


def test_pages_run_newest_first_and_keep_the_filter(store, visit):
    store(*(event(f"e-{n}", status="failed" if n % 2 else "ok") for n in range(10)))
    first = visit("/audit/?status=failed&limit=3")
    second = visit("/audit/" + first.select_one("[rel=next]")["href"])
    assert (ids(first), ids(second)) == ([10, 8, 6], [4, 2])
    assert ids(visit("/audit/" + second.select_one("[rel=prev]")["href"])) == [10, 8, 6]
    assert second.select_one("[name=status] [selected]")["value"] == "failed"


def test_matches_are_highlighted_wherever_they_lie(store, visit):
    store(event(tool_calls=[{"name": "track_parcel", "arguments": {}}]), event("e-2"))
    page = visit("/audit/?q=退款 parcel")
    assert ids(page) == [1]
    assert [mark.text for mark in page.select("tbody mark")] == ["退款", "parcel"]


def test_figures_and_chart(store, visit):
    store(*(event(f"e-{n}", latency_ms=n * 100, error="x" * (n == 1)) for n in range(1, 5)))
    page = visit("/audit/")
    assert [dd.text for dd in page.select(".figures dd")] == ["4", "25%", "250 ms", "400 ms"]
    assert len(page.select(".chart rect.failed")) == 1


def test_dates_and_exports_follow_the_readers_zone(store, visit, web):
    store(event(created_at="2026-03-01T17:00:00Z"), event("e-2", created_at="2026-03-02T17:00:00Z"))
    day = "/audit/?since=2026-03-02&until=2026-03-02"
    assert ids(visit(day)) == [2]
    web.set_cookie("audit_tz", "Asia%2FShanghai")
    page = visit(day)
    assert page.select_one("td.time").text == "2026-03-02 01:00:00"
    assert page.select_one(".zone").text == "Asia/Shanghai"
    export = web.get(page.select_one("a[href*=jsonl]")["href"])
    assert [json.loads(line)["event_id"] for line in export.text.splitlines()] == ["e-1"]
    assert ids(visit(f"{day}&tz=UTC")) == [2]


def test_a_zone_that_does_not_exist_falls_back_to_utc(store, visit, web):
    store(event())
    web.set_cookie("audit_tz", "Mars/Olympus")
    assert visit("/audit/").select_one(".zone").text == "UTC"


def test_a_bad_filter_is_named_and_the_form_keeps_the_rest(visit):
    page = visit("/audit/?since=someday&q=refund", 400)
    assert "The filter “From” cannot be read" in page.text
    assert page.select_one("[name=q]")["value"] == "refund"


def test_an_empty_list_shows_code_that_records_a_run(visit, work):
    exec(visit("/audit/").select_one("#first-python").text, {})
    work()
    assert visit("/audit/1/").select(".sentence.supported")
    assert "No run matches" in visit("/audit/?q=zebra").text


def test_the_notice_counts_new_runs_that_match(store, visit):
    store(event(status="failed"))
    ask = visit("/audit/?status=failed").select_one(".arrivals")["data-ask"]
    assert visit(ask).text == ""
    store(event("e-2", status="failed"), event("e-3"), event("e-4", status="failed"))
    assert visit(ask).text == "Show 2 new runs"


@pytest.mark.parametrize("fault", ["kill", "pause"])
def test_the_list_opens_while_redis_is_down_or_hangs(redis_server, store, visit, fault):
    store(event())
    getattr(redis_server, fault)()
    page = visit("/audit/")
    assert "The queue does not answer" in page.text
    assert ids(page) == [1]


def test_the_banner_tells_of_no_worker_and_of_a_queue_that_is_behind(redis_server, visit):
    def banner():
        return " ".join(strong.text for strong in visit("/audit/").select(".notice strong"))

    eventually(lambda: banner() == "No worker is running.")
    redis = redis_server.client
    redis.sadd(keys.WORKERS, "rq:worker:idle")
    redis.set("rq:worker:idle", 1)
    AuditClient().record("refunds", "Refund help", "Hello", "Hi")
    eventually(lambda: banner() == "")
    job = keys.JOB + redis.lindex(keys.QUEUE, 0).decode()
    redis.hset(job, "enqueued_at", "2020-01-01T00:00:00Z")
    eventually(lambda: banner() == "The queue is behind.")
