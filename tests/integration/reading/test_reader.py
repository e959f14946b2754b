from datetime import UTC, datetime, timedelta

from agentaudit.shared.store.queries import Choices, Filters, counting
from agentaudit.shared.store.queries import reader as reader_module
from tests.events import event, fake_key

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)


def at(minutes):
    return (NOON + timedelta(minutes=minutes)).isoformat()


def test_each_filter_and_their_combinations(store, find):
    odd = {"scenario_id": "s", "conversation_id": "c", "user_id": "u", "model_name": "m"}
    store(
        event("all", **odd, status="failed", tool_calls=[{"name": "get user"}, {"name": "b"}]),
        *(event(name, **{name: value}) for name, value in odd.items()),
        event("status", error="broke"),
        event("tool", tool_calls=["b", {"name": "get user"}, {"name": "get user"}]),
        event("near", scenario_id="s2", model_name="M", tool_calls=[{"name": "get users"}]),
    )
    filters = odd | {"status": "ERROR", "tool": "get user"}
    for name, value in filters.items():
        assert find(**{name: value}) == [name, "all"]
        for other in filters.keys() - {name}:
            assert find(**{name: value, other: filters[other]}) == ["all"]
    assert find(**filters, event_id="all", q="退款") == ["all"]
    assert find(event_id="near", status="failed") == []
    assert [find(**{name: "a\0'%"}) for name in filters] == [[]] * len(filters)


def test_a_redacted_id_is_found_by_its_original(store, find):
    store(event("it", user_id=fake_key()), event("other", user_id=fake_key(1)))
    assert find(user_id=fake_key()) == ["it"]


def test_a_tool_with_a_huge_name_is_stored_and_found(store, find):
    name = "".join(chr(0x4E00 + number * 7) for number in range(2500))
    store(event("it", tool_calls=[{"name": name}]))
    assert find(tool=name) == ["it"]


def test_dates_follow_the_zone_and_include_their_ends(store, find):
    store(
        event("before", created_at="2026-03-01T15:59:59.900Z"),
        event("first", created_at="2026-03-01T16:00:00Z"),
        event("last", created_at="2026-03-02T15:59:59.999999Z"),
        event("after", created_at="2026-03-02T16:00:00Z"),
    )
    assert find(since="2026-03-02", until="2026-03-02", tz="Asia/Shanghai") == ["last", "first"]
    assert find(until="2026-03-01") == ["first", "before"]
    assert find(until="2026-03-02T00:00:00+08:00") == ["first", "before"]
    assert find(until="2026-03-01T15:59:59.5Z") == []
    assert find(since="2026-03-01T15:59:59.95Z") == ["after", "last", "first"]
    assert find(since="2026-03-03", until="2026-03-01") == []
    assert len(find(since="0001-01-01", until="9999-12-31", tz="America/Lima")) == 4
    assert len(find(since="0001-01-01", until="9999-12-31", tz="Asia/Tokyo")) == 4


def test_pages_run_both_ways_and_hold_still_as_logs_arrive(store, reader):
    store(*(event(str(n), created_at=at(n // 2)) for n in (5, 6, 0, 1, 2, 3, 4)))

    def page(cursor=""):
        found = reader.page(Filters(limit=3, cursor=cursor))
        return "".join(one.event_id for one in found.items), found

    ids, first = page()
    assert (ids, first.previous_cursor) == ("645", None)
    store(event("7", created_at=at(9)))
    ids, second = page(first.next_cursor)
    assert ids == "321"
    ids, third = page(second.next_cursor)
    assert (ids, third.next_cursor) == ("0", None)
    ids, second = page(third.previous_cursor)
    assert (ids, page(second.next_cursor)[0]) == ("321", "0")
    ids, first = page(second.previous_cursor)
    assert (ids, page(first.previous_cursor)[0]) == ("645", "7")
    assert page(first.previous_cursor)[1].previous_cursor is None
    assert page(f"newer-{2**63 - 1}")[0] == page("older-0")[0] == ""


def test_a_scope_holds_on_every_query(store, reader_for):
    def run(number, scenario):
        marks = {"model_name": scenario, "tool_calls": [scenario], "status": scenario}
        return event(str(number), scenario_id=scenario, conversation_id="c", **marks)

    store(*(run(number, scenario) for number, scenario in enumerate("xaxbxax", 1)))
    reader = reader_for(("a", "b", "unused"))
    for filters in (Filters(), Filters(q="退款"), Filters(q="退款", deep=True), Filters(q="？")):
        assert [one.id for one in reader.page(filters).items] == [6, 4, 2]
        assert [log.id for log in reader.stream(filters)] == [2, 4, 6]
        assert reader.page_with_series(filters)[1].totals.runs == 3
    for filters in (Filters(scenario_id="x"), Filters(tool="x"), Filters(event_id="1")):
        assert reader.page(filters).items == []
    assert reader.get(3) is None
    assert reader.neighbours(reader.get(4)) == (6, 2)
    assert reader.neighbours(reader.get(6)) == (None, 4)
    assert [one.id for one in reader.turns_around(reader.get(4))] == [2, 4, 6]
    names = dict.fromkeys("ab", "Refund help")
    assert reader.choices() == Choices(names, *[["a", "b"]] * 3)
    assert (reader.latest_id(), reader.count_newer(2, Filters())[0]) == (6, 2)

    nobody = reader_for(())
    assert (nobody.page(Filters()).items, nobody.get(1), nobody.latest_id()) == ([], None, 0)
    assert nobody.choices() == Choices({}, [], [], [])


def test_a_scope_holds_in_the_index(store, reader_for, monkeypatch):
    monkeypatch.setattr("agentaudit.shared.store.queries.searching._SAMPLE", 1)
    store(event("mine"), event("theirs", scenario_id="x"), event("newest", answer=""))
    found = reader_for(("refunds",)).page(Filters(q="allowed"))
    assert [one.event_id for one in found.items] == ["mine"]


def test_a_long_conversation_is_bounded(store, reader):
    turns = [event(str(n), conversation_id="c") for n in range(80)]
    ids = store(*turns, event("alone"), event("also alone"))
    log = reader.get(ids[40])
    assert [one.id for one in reader.turns_around(log)] == ids[15:66]
    alone = reader.get(ids[-1])
    assert reader.turns_around(alone) == []


def test_stats(store, reader, monkeypatch):
    assert reader.page_with_series(Filters())[1].buckets == []
    store(
        *(event(str(n), latency_ms=n, created_at=at(0)) for n in range(1, 21)),
        *(event(f"f{n}", error="broke", created_at=at(30 * 24 * 60 + 300)) for n in range(5)),
    )
    stats = reader.page_with_series(Filters(tz="Asia/Shanghai", limit=1))[1]
    assert (stats.totals.runs, stats.totals.failed, stats.complete) == (25, 5, True)
    assert (stats.median_ms, stats.p95_ms, stats.bucket_seconds) == (10.5, 19, 86400)
    assert [(one.totals.runs, one.totals.failed) for one in stats.buckets] == [
        (20, 0),
        *[(0, 0)] * 30,
        (5, 5),
    ]
    assert stats.buckets[-1].start.isoformat() == "2026-04-01T00:00:00+08:00"
    assert reader.page_with_series(Filters(status="failed"))[1].median_ms is None

    monkeypatch.setattr(counting, "QUICK_COUNT", 10)
    stats = reader.page_with_series(Filters(q="退款"))[1]
    assert (stats.totals.runs, stats.totals.failed, stats.complete) == (0, 0, False)


def test_a_busy_period_limits_the_lists_count_but_not_its_rows(store, reader, monkeypatch):
    store(*(event(str(n), user_id=f"u{n % 2}", model_name="m") for n in range(8)))
    monkeypatch.setattr(counting, "QUICK_COUNT", 4)

    def counts(**query):
        page, stats = reader.page_with_series(Filters(**query))
        return len(page.items), stats.totals.runs, stats.complete

    assert counts(status="success", model_name="m") == (8, 0, False)
    assert counts(status="success", model_name="m", limit=1) == (1, 0, False)
    assert counts(status="success", user_id="u0") == (4, 4, True)


def test_stats_of_the_furthest_dates(store, reader):
    store(
        event("old", created_at="1971-01-01T00:00Z"), event("new", created_at="2200-01-01T00:00Z")
    )
    buckets = reader.page_with_series(Filters())[1].buckets
    assert (buckets[0].totals.runs, buckets[-1].totals.runs, len(buckets) < 50) == (1, 1, True)


def test_choices_name_a_scenario_as_its_newest_log_does(store, reader):
    store(
        event("1", scenario_id="b", scenario_name="新", model_name="m2", created_at=at(1)),
        event("2", scenario_id="b", scenario_name="旧", model_name="m1", created_at=at(0)),
        event("3", scenario_id="a", error="broke", tool_calls=["t2", "t1"]),
    )
    assert reader.choices() == Choices(
        {"a": "Refund help", "b": "新"}, ["m1", "m2"], ["failed", "success"], ["t1", "t2"]
    )


def test_new_runs_are_counted_by_arrival(store, reader):
    assert reader.latest_id() == 0
    store(event("seen"))
    seen = reader.latest_id()
    store(event("late", created_at=at(0), answer="other"), event("failed", error="broke"))
    assert reader.count_newer(seen, Filters())[0] == 2
    assert reader.count_newer(seen, Filters(status="failed"))[0] == 1
    assert reader.count_newer(seen, Filters(q="oth 退款"))[0] == 1
    assert reader.count_newer(2**70, Filters())[0] == 0


def test_a_stream_holds_no_transaction_and_ends(store, reader_for, monkeypatch):
    monkeypatch.setattr(reader_module, "_EXPORT_STEP", 2)
    ids = store(*(event(str(n)) for n in range(5)))
    reader, streamed = reader_for(None), []
    for log in reader.stream(Filters(limit=1)):
        assert not reader._connection.in_transaction()
        streamed.append(log.id)
        store(event(f"during {log.id}"))
    assert streamed == ids
