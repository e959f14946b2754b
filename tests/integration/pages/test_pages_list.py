import json
from urllib.parse import urlencode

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


def test_a_row_shows_its_verdict_thumb_and_cost(store, add_note, analyse, visit):
    used = {"model_name": "gpt-4o", "usage": {"input_tokens": 4000, "output_tokens": 1000}}
    store(event(conversation_id="c", tool_calls=[{"name": "cancel_order"}], **used))
    add_note("e-1", "review", "wrong")
    add_note("e-1", "feedback", "down")
    analyse()
    for path, expected in {
        "": ["Wrong", "Thumbs down", "$0.02"],
        "actions": ["Wrong", "Thumbs down"],
        "conversations": ["Wrong 1", "Thumbs down 1"],
    }.items():
        shown = visit(f"/audit/{path}").select("tbody :is([data-verdict], [data-rating], .cost)")
        assert [one.text for one in shown] == expected


def test_a_row_shows_the_cause_of_a_traceback(both_databases, store, visit):
    frames = '  File "agent.py", line 3, in run\n    run()\n' * 900
    store(event(error=f"Traceback (most recent call last):\n{frames}KeyError: 'order'"))
    assert visit("/audit/").select_one("td .error").text == "KeyError: 'order'"


def test_with_no_public_key_a_row_does_not_look_intact(store, visit, context):
    store(event())
    assert not visit("/audit/").select("td .label")
    context.settings.public_key_path.unlink()
    assert visit("/audit/").select_one("td .label").text == "Record cannot be checked"


def test_failed_has_one_meaning(both_databases, store, analyse, visit):
    ends = [("interrupted", ""), ("timeout", "Too slow"), ("skipped", ""), ("paused", "")]
    store(*(event(status, status=status, error=error) for status, error in ends))
    analyse()
    page = visit("/audit/")
    assert page.select_one(".figures a").text == "2 failed"
    assert len(page.select("td.status .bad")) == 2
    assert page.select_one("[name=status] [value=failed]")
    for query, found in (("", [2, 1]), ("&status=paused", [4, 2, 1]), ("&failed=false", [])):
        page = visit(f"/audit/?status=failed{query}")
        assert ids(page) == found
        assert [dd.text for dd in page.select(".figures dd")][:1] == [str(len(found))][: len(found)]


@pytest.mark.slow
def test_a_small_share_is_not_zero_and_an_estimate_says_so(store, analyse, visit):
    runs = (event(str(n), answer="", latency_ms=900, error="x" * (n == 0)) for n in range(2001))
    store(*runs)
    analyse()
    figures = [dd.text for dd in visit("/audit/").select(".figures dd")]
    assert figures[:3] == ["2,001", "<0.1% 1 failed", "≈920 ms"]
    assert not visit("/audit/?q=退款").select(".figures")
    assert "<0.1%" in visit("/audit/figures?q=退款").text


@pytest.mark.parametrize("page", ["", "actions", "conversations", "overview"])
def test_dates_in_the_wrong_order_are_named_as_the_cause(store, visit, page):
    store(event())
    assert "“From” is later" in visit(f"/audit/{page}?since=2026-03-02&until=2026-03-01").text


def test_a_named_zone_goes_on_to_the_run_and_back(store, visit):
    store(event(created_at="2026-03-01T17:00:00Z"))
    run = visit(visit("/audit/?tz=Asia/Shanghai").select_one("td.open a")["href"])
    assert run.select_one("time").text == "2026-03-02 01:00:00"
    assert visit(run.select_one(".brand")["href"]).select_one(".zone").text == "Asia/Shanghai"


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
    assert [dd.text for dd in page.select(".figures dd")] == [
        "4",
        "25% 1 failed",
        "250 ms",
        "400 ms",
    ]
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


def test_the_notice_counts_new_runs_that_match(store, visit, monkeypatch):
    store(event(status="failed"))
    ask = visit("/audit/?status=failed").select_one(".arrivals")["data-ask"]
    assert visit(ask).select_one("#arrivals").text == ""
    store(event("e-2", status="failed"), event("e-3"), event("e-4", status="failed"))
    assert visit(ask).select_one("#arrivals").text == "Show 2 new runs"
    monkeypatch.setattr("agentaudit.shared.store.queries.reader._LAST_ARRIVALS", 2)
    assert visit(ask).select_one("#arrivals").text == "Show new runs: 1 or more"


@pytest.mark.parametrize("fault", ["kill", "pause"])
def test_the_list_opens_while_redis_is_down_or_hangs(redis_server, store, visit, fault):
    store(event())
    getattr(redis_server, fault)()
    page = visit("/audit/")
    assert "The queue does not answer" in page.text
    assert ids(page) == [1]


def test_the_banner_tells_of_no_worker_and_of_a_queue_that_is_behind(redis_server, visit):
    def banner():
        return " ".join(strong.text for strong in visit("/audit/").select("#banners strong"))

    eventually(lambda: banner() == "No worker is running.")
    redis = redis_server.client
    redis.sadd(keys.WORKERS, "rq:worker:idle")
    redis.set("rq:worker:idle", 1)
    AuditClient().record("refunds", "Refund help", "Hello", "Hi")
    eventually(lambda: banner() == "")
    job = keys.JOB + redis.lindex(keys.QUEUE, 0).decode()
    redis.hset(job, "enqueued_at", "2020-01-01T00:00:00Z")
    eventually(lambda: banner() == "The queue is behind.")


def test_dead_letters_get_a_banner(redis_server, work, visit):
    for answer in ("yes", "no"):
        AuditClient().record(**event(answer=answer))
    work()
    eventually(lambda: "1 item could not be stored." in visit("/audit/arrivals").text)


def test_a_row_shows_its_findings_and_its_error_beside_its_answer(redis_server, work, visit):
    calls = [{"name": "refund", "error": "no"}]
    AuditClient().record(**event(answer="Sorry.", error="Timed out", tool_calls=calls))
    work()
    page = visit("/audit/?finding=tool_error")
    assert [div.text for div in page.select("td.reply div")] == ["Sorry.", "Timed out"]
    assert page.select_one("td [data-finding]")["href"] == "/audit/1/?finding=tool_error"
    assert page.select_one("[name=finding] [selected]").text == "Tool call failed"


def test_the_form_keeps_the_filters_that_it_has_no_control_for(store, visit):
    store(event(status="failed", metadata={"v": "2"}))
    query = [("meta.v", "2"), ("status", "failed"), ("status", "paused"), ("failed", "true")]
    page = visit(f"/audit/?{urlencode(query)}")
    assert [(i["name"], i["value"]) for i in page.select("form [type=hidden]")] == query
    assert page.select_one("select[name=status]").has_attr("disabled")
    assert page.select(".applied a")[1]["href"] == "?meta.v=2&failed=true"


@pytest.mark.parametrize(
    ("typed", "link"),
    [
        ("cancel_reservation", "?tool=cancel_reservation"),
        ("GPT-4", "?model_name=gpt-4o"),
        ("refund help", "?scenario_id=refunds"),
        ("u-77", "?user_id=u-77"),
        ("chat/9", "?conversation_id=chat%2F9"),
        ("e-1", "?event_id=e-1"),
        ("#1", "/audit/1/"),
    ],
)
def test_a_search_for_a_name_or_an_id_points_to_its_filter(store, visit, typed, link):
    calls = [{"name": "cancel_reservation"}]
    store(event(tool_calls=calls, model_name="gpt-4o", user_id="u-77", conversation_id="chat/9"))
    page = visit(f"/audit/?{urlencode({'q': typed})}")
    assert [a["href"] for a in page.select(".suggestions a")] == [link]


def test_a_search_for_a_tool_shows_its_call(store, visit):
    calls = [{"name": "look"}, {"name": "cancel_reservation", "arguments": {"id": "Z7"}}]
    store(event(user_input="Cancel my reservation", tool_calls=calls))
    reply = visit("/audit/?q=cancel_reservation").select_one("td.reply")
    assert "cancel_reservation id Z7" in reply.text


def test_scenarios_of_one_name_are_told_apart(store, visit):
    store(
        event(),
        event("e-2", scenario_id="refunds-eu"),
        event("e-3", scenario_id="hr", scenario_name="HR"),
    )
    page = visit("/audit/")
    names = ["HR", "Refund help (refunds)", "Refund help (refunds-eu)"]
    assert [option.text for option in page.select("[name=scenario_id] option")][1:] == names
    assert sorted(cell.text for cell in page.select("td.scenario")) == names


def test_the_csv_has_the_readers_time(store, visit, web):
    store(event(created_at="2026-03-01T17:00:00Z"))
    link = visit("/audit/?tz=Asia/Shanghai").select_one("a[href*=csv]")["href"]
    assert web.get(link).text.strip().endswith(",2026-03-02 01:00:00")
