import json
import random

import pytest
import sqlalchemy as sa
from hypothesis import given, settings
from hypothesis import strategies as st

from agentaudit.shared.store.database import write_transaction
from agentaudit.shared.store.queries import Filters, Snippet, searching
from agentaudit.shared.store.search import index
from agentaudit.shared.store.tables import logs
from tests.events import event


def said(event_id, answer="", **fields):
    return event(event_id, answer=answer, **{"user_input": "", **fields})


NEWEST = said("newest")  # so that the logs before it are left to the index


def test_each_searched_field_is_found(store, find_both_ways):
    call = {"function": {"name": "get_weather", "arguments": json.dumps({"q": "你好\nthere"})}}
    store(
        said("question", user_input="alpha"),
        said("answer", "bravo"),
        said("error", error="charlie"),
        said("tool", tool_calls=[call]),
        said("chunk", references=[{"title": "delta", "source": "docs/echo.pdf", "text": "x"}]),
        NEWEST,
    )
    expected = {"alpha": "question", "bravo": "answer", "charlie": "error", "delta": "chunk"}
    expected |= dict.fromkeys(("get_weather", "weather", "你好", "there"), "tool")
    for q, event_id in (expected | {"echo.pdf": "chunk"}).items():
        assert find_both_ways(q=q) == [event_id], q


@pytest.mark.quick
def test_words_are_found_as_people_type_them(store, find_both_ways):
    long_word = "pneumono" * 6
    text = "订单A1001可以退款吗？Refunds: Straße ＧＰＴ ПРИВЕТ cafe\u0301 हिन्दी 환불정책 😀 "
    store(said("it", text + long_word), said("pieces", "可以，以退，退款 funds"), NEWEST)
    found = ("订", "吗", "订单", "可以退款", "a10", "单A1001可", "REF", "strasse", "gpt", "прив")
    for q in (*found, "café", "हिन्दी", "정책", "😀", "退款 refund", long_word, "“订单”"):
        assert find_both_ways(q=q) == ["it"], q
    for q in ("efund", "1001", "款退", "订单可以", "退款 absent", long_word + "x", "吗退"):
        assert find_both_ways(q=q) == [], q


def test_an_identifier_is_found_only_as_a_whole(store, find_both_ways):
    store(
        said("called", tool_calls=[{"name": "cancel_order"}]),
        said("named", "请调用Cancel_Order_v2。"),
        said("prose", "Cancel my order"),
        said("in a chunk", "Cancel my order", references=["cancel_order"]),
        NEWEST,
    )
    assert find_both_ways(q="cancel_order") == ["named", "called"]
    assert find_both_ways(q="调用cancel_ord") == ["named"]
    assert find_both_ways(q="order_cancel") == []
    assert len(find_both_ways(q="cancel order")) == 4


def test_quotes_mean_exactly_that(store, find_both_ways):
    def ran(event_id, command):
        return said(event_id, tool_calls=[{"name": "Bash", "arguments": {"command": command}}])

    store(
        ran("forced", "cd app &&\ngit  push --force origin"),
        ran("listed", ["git", "push", "--force"]),
        said("in a span", steps=[{"kind": "other", "extra": {"full_command": "git push --force"}}]),
        said(
            "apart", "Force nothing. Push with git.", tool_calls=[{"name": "t", "result": [21, 7]}]
        ),
        said("rate", "**Growth:** was 21.7% in Refunds. 七天内可以退款。"),
        said("near", "It was 121.7%, or 21.75, or 7% of 21 in a refund. 七天，可以退款，天内。"),
        NEWEST,
    )
    for deep in ("", "on"):
        for q in ('"git push --force"', "git push --force", "“GIT PUSH”"):
            assert find_both_ways(q=q, deep=deep) == ["in a span", "listed", "forced"], q
        for q in ('"21.7%"', "21.7%", '"growth: was" ref', "「七天内可以」", '"％ in refunds"'):
            assert find_both_ways(q=q, deep=deep) == ["rate"], q
        for q in ('"refund"', '"7%"', '"天，可以"', '"of 21" "it was"'):
            assert find_both_ways(q=q, deep=deep) == ["near"], q
        for q in ('"push git"', '"21.7%" absent', '"ush --force"'):
            assert find_both_ways(q=q, deep=deep) == [], q


def test_escaped_chinese_is_found_wherever_it_stands(store, find_both_ways, reader):
    escaped = json.dumps({"topic": "发票抬头 😀"})
    store(
        said("question", user_input=escaped),
        said("error", error=f"Error 400: {escaped} \\u0000 \\ud83d"),
        said("result", tool_calls=[{"name": "t", "result": f"Found {escaped}"}]),
        NEWEST,
    )
    for query in ({"q": "发票"}, {"q": '"发票抬头 😀"'}, {"q": "发票", "deep": "on"}):
        assert find_both_ways(**query) == ["result", "error", "question"]
    assert all("发票" in one.snippet.text for one in reader.page(Filters(q="发票")).items)


def test_comments_are_found_until_their_run_is_erased(
    store, add_note, analyse, find_both_ways, reader, engine, request
):
    gone, *_ = store(said("gone", "parcel"), said("kept"), NEWEST)
    add_note("gone", "feedback", "down", "态度很差, quokka said")
    add_note("kept", "review", "wrong", "Said the quokka")
    analyse().start_rebuilds(everything=True)
    assert find_both_ways(q="parcel 态度") == ["gone"]
    analyse()
    assert find_both_ways(q="quokka") == find_both_ways(q="quokka", deep="on") == ["kept", "gone"]
    [found] = reader.page(Filters(q='"the quokka"')).items
    assert found.snippet == Snippet("notes", "Said the quokka")
    request.getfixturevalue("erase")(gone)
    assert find_both_ways(q="态度") == []
    with engine.connect() as connection:
        assert "态度" not in "".join(connection.scalars(sa.text("SELECT words FROM log_search")))


def test_new_runs_are_counted_for_any_search(store, reader):
    [seen] = store(said("old", "issue_refund"))
    store(said("new", "issue_refund", references=["wombat"]), said("other", "refund issue"))
    for query in ({"q": "issue_refund"}, {"q": '"refund issue"'}, {"q": "wombat", "deep": True}):
        assert reader.count_newer(seen, Filters(**query)) == (1, True)


def test_any_text_is_a_query(store, find_both_ways):
    store(said("it", "50% off, or near_enough"), said("other", "plain"), NEWEST)
    for q in ("%", "_", '"or', "OR", "NEAR(", "off*", "-off", "off:*", "!off & 50", "'off\\"):
        assert find_both_ways(q=q) == ["it"], q
    for q in ('"', "'", "\\", "*", "()", "\0", "x" * 5000, "退" * 5000):
        assert find_both_ways(q=q) == [], q
    assert len(find_both_ways(q=" \t")) == 3


def test_a_pasted_text_finds_its_log(store, find_both_ways):
    text = " ".join(f"w{number}x" for number in range(1500))
    store(said("it", text), said("nearly", text.replace("w7x", "")), NEWEST)
    assert find_both_ways(q=text) == ["it"]


def test_the_whole_of_a_huge_answer_is_found(store, find_both_ways, reader):
    text = " ".join(f"word{number}x" for number in range(130_000))  # more than a tsvector holds
    store(said("huge", f"first {'z' * 9000} {text} 最后一句"), NEWEST)
    for q in ("first 最后一句", "word77777x word5x word129999x", "z" * 9000):
        assert find_both_ways(q=q) == ["huge"]
    assert find_both_ways(q="first absent") == []
    assert len(reader.page(Filters()).items[1].final_answer) == 201


def test_search_agrees_with_a_plain_reading(store, reader, monkeypatch):
    chance = random.Random(0)
    runs = [
        (
            ["".join(chance.choices(chance.choice(("abc", "甲乙丙")), k=4)) for _ in range(3)],
            chance.choice(("success", "failed")),
        )
        for _ in range(120)
    ]
    store(*(said(str(n), " ".join(words), status=s) for n, (words, s) in enumerate(runs)))
    monkeypatch.setattr(searching, "_SAMPLE", 8)
    monkeypatch.setattr(searching, "_MAX_READ", 30)
    piece = st.text("abc", min_size=1, max_size=4) | st.text("甲乙丙", min_size=1, max_size=4)

    @settings(derandomize=True, deadline=None, database=None, max_examples=40)
    @given(st.lists(piece, min_size=1, max_size=2), st.sampled_from(("", "failed")), st.booleans())
    def check(pieces, status, deep):
        expected = [
            str(number)
            for number, (words, its_status) in enumerate(runs)
            if status in ("", its_status)
            and all(any(w.startswith(p) if p.isascii() else p in w for w in words) for p in pieces)
        ]
        filters = Filters(q=" ".join(pieces).upper(), status=status, deep=deep, limit=15)
        assert [log.event_id for log in reader.stream(filters)] == expected
        assert pages_of(reader, filters) == expected[::-1]

    check()


def pages_of(reader, filters):
    page = reader.page(filters)
    rest = page.next_cursor and filters.model_copy(update={"cursor": page.next_cursor})
    return [one.event_id for one in page.items] + (pages_of(reader, rest) if rest else [])


def test_the_deep_search_reads_chunks_and_results(store, find):
    call = {"name": "t", "args": {}, "result": json.dumps({"city": "北京", "note": "a\nÉclair"})}
    store(
        said("chunk", "asked", references=[{"page_content": 'line\nSecond "quoted" 条款'}]),
        said("result", tool_calls=[call]),
        said("long", tool_calls=[{"name": "t", "result": "line " * 5000 + "ending"}]),
        said("step", steps=[{"kind": "other", "extra": {"name": "hook"}}]),
        said("unknown", references=[{"odd": "first\nstrange"}]),
    )
    expected = {"second": "chunk", "asked 条款": "chunk", "quoted": "chunk", "strange": "unknown"}
    for q in ("北京", "éCLAIR"):
        assert find(q=q) == ["result"]
    for q, event_id in (expected | {"city": "result", "ending": "long", "hook": "step"}).items():
        assert find(q=q) == []
        assert find(q=q, deep="on") == [event_id], q
    for q in ("nsecond", "page_content", "u5317", "econd"):
        assert find(q=q, deep="on") == [], q


def test_a_deep_search_out_of_time_carries_on(store, reader, monkeypatch):
    store(*(said(str(n), references=["needle" if n % 4 == 0 else "hay"]) for n in range(10)))
    monkeypatch.setattr(searching, "SCAN_SECONDS", -1)
    monkeypatch.setattr(searching, "_SCAN_STEP", 1)
    filters = Filters(q="needle", deep=True)
    first = reader.page(filters)
    assert (first.items, first.partial) == ([], True)
    assert not reader.page_with_series(filters)[1].complete
    assert pages_of(reader, filters) == ["8", "4", "0"]
    assert [log.event_id for log in reader.stream(filters)] == ["0", "4", "8"]


def test_a_snippet_shows_a_match_that_the_summary_does_not(store, reader):
    store(
        said("early", "needle first"),
        said("late", "hay… " * 500 + "a Needle here"),
        said("tool", tool_calls=[{"name": "look", "args": {"for": "needle"}}]),
    )
    tool, late, early = (one.snippet for one in reader.page(Filters(q="needle")).items)
    assert early is None
    assert late == Snippet("final_answer", "…hay… hay… hay… a Needle here")
    assert tool == Snippet("tool_calls", "look for needle")


def test_chinese_fills_a_summary_twice_as_fast(store, reader):
    store(said("late", "草" * 40 + "北京"))
    [one] = reader.page(Filters(q="北京")).items
    assert one.snippet.text.endswith("北京")


def erase(engine, *log_ids):
    with write_transaction(engine) as connection:
        gone = logs.delete().where(logs.c.id.in_(log_ids)).returning(logs.c.position)
        index.remove(connection, connection.scalars(gone).all())
        index.scrub(connection)


def test_a_removed_log_leaves_nothing_in_the_index(store, engine, find_both_ways, reader):
    gone, *_ = store(
        said("gone", "shared 秘密", tool_calls=["spy"]), said("kept", "shared"), NEWEST
    )
    erase(engine, gone)
    assert find_both_ways(q="shared") == ["kept"]
    assert reader.choices().tools == []
    with engine.connect() as connection:
        assert connection.scalar(sa.text("SELECT count(*) FROM log_search")) == 2
        holding = "log_search_index MATCH '秘密'" if engine.name == "sqlite" else "terms @@ '秘密'"
        assert not connection.scalar(
            sa.text(f"SELECT count(*) FROM log_search_index WHERE {holding}")
        )


def test_scrubbing_leaves_no_word_in_sqlites_files(store, engine, data_dir):
    def files():
        with engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
        return b"".join(path.read_bytes() for path in data_dir.glob("audit.db*"))

    def private(batch):  # the index drops the start that a term shares with the one before
        return [f"{batch}p{number}zyxwvut{batch}q" for number in range(300)]

    ids = []
    for batch in range(20):  # enough for segments to merge, and for many pages
        ids += store(said(f"gone{batch}", " ".join(private(batch))))
        store(said(f"kept{batch}", " ".join(f"{batch}p{n}kept" for n in range(300))))
    for batch in (3, 19, 0, 7):
        assert f"zyxwvut{batch}q".encode() in files()
        erase(engine, ids[batch])
        assert f"zyxwvut{batch}q".encode() not in files()
    erase(engine, *ids)
    assert b"zyxwvut" not in files()
