import json

import pytest
import sqlalchemy as sa

from agentaudit.shared.redaction import Redactor
from agentaudit.shared.store.tables import logs
from agentaudit.shared.system.settings import Settings
from agentaudit.worker.tokens import create_token
from tests.events import event, fake_key
from tests.servers import agentaudit


def test_every_part_is_there_as_formatted_json_with_chinese_unescaped(both_databases, show):
    parts = {
        "structured_output": {"意图": "退款", "n": 2**70},
        "references": [{"content": "退款政策"}],
        "tool_calls": [{"name": "查询", "arguments": {"q": "你好"}}],
        "raw_output": {"角色": "助手"},
        "usage": {"prompt_tokens": 1200, "completion_tokens": 34},
    }
    page = show(event(**parts, error="超时了", model_name="qwen-max", latency_ms=1234))
    blocks = [pre.text for pre in page.select("pre")]
    for value in parts.values():
        formatted = json.dumps(value, indent=2, ensure_ascii=False)
        assert formatted in blocks
        assert formatted in page.html
    for text in ("订单 A1001 可以退款吗？", "超时了", "qwen-max", "1234 ms", "1,234 tokens"):
        assert text in page.html
    assert "Record intact" in page.text


def test_stored_text_never_becomes_markup(store, visit):
    text = "\"'><x-evil onx=1></pre>{{7*7}}%(a)s"
    names = ("scenario_id", "scenario_name", "user_input", "conversation_id", "user_id")
    chunk = {"title": text, "source": f"{text}!", "content": text}
    call = {"name": text, "arguments": {text: text}, "error": text, "offset_ms": 1}
    fields = dict.fromkeys((*names, "answer", "model_name", "status", "error", "raw_output"), text)
    fields |= {"references": [chunk, {text: 1}], "tool_calls": [call]}
    fields["metadata"] = {"otel": {"content_missing": text, "addition_to": text}}
    store(event(text, **fields), event(**fields))
    searched = dict.fromkeys(("q", "tool", "model_name", "user_id"), text)
    pages = [visit("/audit/1/"), visit("/audit/"), visit("/audit/", query_string=searched)]
    for page in (*pages, visit("/audit/", 400, query_string={"since": text, "tz": text})):
        assert not page.select("x-evil, [onx], [style], style, script:not([src])")
    assert all(text in page.text for page in pages)


@pytest.mark.parametrize("path", ["/audit/7/", f"/audit/{2**70}/", "/audit/x/"])
def test_an_unknown_run_is_a_404(visit, path):
    assert "There is nothing here" in visit(path, 404).text


def test_previous_and_next_stop_at_the_ends(store, visit):
    store(*(event(f"e-{n}") for n in range(3)))

    def links(log_id):
        return {a["rel"][0]: a["href"] for a in visit(f"/audit/{log_id}/").select("nav [rel]")}

    assert links(1) == {"next": "/audit/2/"}
    assert links(2) == {"prev": "/audit/1/", "next": "/audit/3/"}


@pytest.mark.parametrize(
    "starts",
    [
        [{"offset_ms": 100}, {"offset_ms": 500}],
        [{"started_at": "2026-01-01T00:00:00.1Z"}, {"started_at": "2026-01-01T00:00:00.5Z"}],
    ],
)
def test_steps_with_times_make_a_timeline(show, starts):
    calls = [{"name": "find", "result": "ok", "duration_ms": 200} | start for start in starts]
    page = show(event(tool_calls=calls, latency_ms=1000, created_at="2026-01-01T00:00:00Z"))
    bars = [(bar["x"], bar["width"]) for bar in page.select(".timeline rect")]
    assert bars == [("10.0%", "20.0%"), ("50.0%", "20.0%")]


def test_a_step_shows_its_fields_and_an_unknown_shape_shows_json(show):
    call = {"name": "find", "arguments": json.dumps({"q": '你好 "x"'}), "error": "Timed out"}
    page = show(event(tool_calls=[call, {"odd": [1]}]))
    assert page.select_one("#source-1.failed .arguments .row").text == 'q 你好 "x"'
    assert page.select_one("#source-1 .error dd").text.strip() == "Timed out"
    assert json.loads(page.select_one("#source-2 pre").text) == {"odd": [1]}
    assert not page.select(".timeline")


def test_what_was_redacted_is_counted_and_marked(show):
    page = show(event(user_input=f"Try {fake_key()} or {fake_key(1)}"))
    assert "2 private details removed" in page.text
    assert len(page.select("#question .redacted")) == 2
    assert page.select_one("#redactions dt").text == "Question"


def test_a_data_url_shows_its_kind_and_size(show):
    url = "data:image/png;base64," + "QUJD" * 100_000
    page = show(event(user_input=url, answer=f"![a cat]({url})", raw_output={"image": url}))
    for part in ("#question", ".answer", "#raw_output"):
        assert page.select_one(f"{part} .attachment").text == "image/png · 300 kB"
    assert "QUJD" not in page.html
    assert not page.select(".figure")


def test_a_huge_log_is_cut_but_keeps_what_the_answer_points_to(show, web):
    chunks = [f"Parcel P{n:05} weighs {n} grams." for n in range(2000)]
    huge = "Nothing of note stands here. " * 20_000
    page = show(
        event(
            answer=chunks[1500],
            references=chunks,
            raw_output=huge,
            tool_calls=[{"name": "read", "result": {"text": huge}}],
        )
    )
    assert len(page.html) < 300_000
    assert page.select_one("#source-1501 .passage").text == chunks[1500]
    assert "Not shown: 1,899 more" in page.text
    assert web.get(page.select_one("#raw_output .left-out a")["href"]).json["raw_output"] == huge


def test_an_intact_log_offers_its_proof(show, web):
    link = show(event()).select_one("a[href$=proof]")
    assert web.get(link["href"]).json["log"]["event_id"] == "e-1"


def test_without_the_public_key_a_log_is_not_called_intact(store, visit):
    store(event())
    Settings.load().public_key_path.unlink()
    page = visit("/audit/1/")
    assert "Record cannot be checked" in page.text
    assert "intact" not in page.text.lower()


@pytest.mark.parametrize(
    "column",
    [
        pytest.param(name, marks=[] if name in ("tool_calls", "created_at") else pytest.mark.slow)
        for name in (column.name for column in logs.c)
        if name not in ("id", "position", "instructions_hash")  # see test_shared_texts.py
    ],
)
def test_a_row_edited_behind_our_back_opens_and_says_so(store, engine, visit, column):
    store(event(conversation_id="c"), event("e-2", conversation_id="c", answer="It is 45 days."))
    for value in ("not json", "7", "null", '[[1], {"a": null}]', '{"a": {"b": "c"}}', b"\xff\x00"):
        with engine.begin() as connection:
            edit = sa.text(f"UPDATE agent_audit_log SET {column} = :value WHERE id = 1")
            connection.execute(edit, {"value": value})
        page = visit("/audit/1/")
        assert "Do not rely on this record" in page.text, value
        assert "/proof" not in page.html
        assert "Record intact" in visit("/audit/2/").text
        assert visit("/audit/").select("tbody tr")


def test_an_erased_log_says_when_but_not_to_a_scoped_token(store, engine, visit, redis_server):
    store(event())
    assert agentaudit("erase", "--id", 1, "--yes").returncode == 0
    page = visit("/audit/1/", 410)
    assert "This run was erased" in page.text
    assert page.select("main time")
    with engine.begin() as connection:
        token = create_token(connection, Redactor(Settings.load()), "ann", "read", ["refunds"])
    page = visit("/audit/1/", 404, headers={"Authorization": f"Bearer {token}"})
    assert "erased" not in page.text


def test_notes_on_a_trace_and_its_late_addition_link_both_ways(both_databases, store, visit):
    otel = {"incomplete": True, "content_missing": "TRACE_CONTENT=true"}
    addition = {"otel": {"addition_to": "otel-ab"}}
    store(
        event("otel-ab", metadata={"otel": otel}),
        event("otel-ab-late-" + "f" * 16, metadata=addition),
        event("otel-ab-late-" + "0" * 16, scenario_id="another", metadata=addition),
    )
    first, late = visit("/audit/1/"), visit("/audit/2/")
    assert "This run is incomplete" in first.text
    assert first.select_one(".notice code").text == "TRACE_CONTENT=true"
    assert [a["href"] for a in first.select(".notice a")] == ["/audit/2/"]
    assert [a["href"] for a in late.select(".notice a")] == ["/audit/1/"]
