"""Every log is analysed after its commit, and found by what the analysis says."""

import json
from datetime import timedelta

import pytest
import sqlalchemy as sa
from click.testing import CliRunner

from agentaudit.cli import main
from agentaudit.shared.checks.checks import CHECKS, Check
from agentaudit.shared.store.conversations import AnalysisReader
from agentaudit.shared.store.facts import log_facts, log_labels
from agentaudit.shared.store.queries import Filters
from agentaudit.shared.store.rollups import rollups
from agentaudit.worker.derived import backlog, labels
from tests.events import event

POLICY = {"source": "policy.pdf", "content": "Refunds are allowed within 30 days."}
OTHER = {"title": "Shipping", "content": "Parcels leave our warehouse on weekdays."}


class Killed(BaseException):
    pass


def turn(event_id, minute, **fields):
    return event(event_id, conversation_id="c", created_at=f"2026-03-01T12:{minute:02}Z", **fields)


@pytest.fixture
def findings(reader):
    return lambda: {one.event_id: one.findings for one in reader.page(Filters()).items}


def test_findings_are_null_until_the_worker_has_been(store, work, reader, findings):
    store(
        event("good", references=[POLICY]),
        event("made up", references=[POLICY], answer="Shipping costs $45."),
    )
    assert findings() == {"good": None, "made up": None}
    assert reader.page_with_series(Filters())[1].pending == 2
    work()
    assert findings() == {"good": [], "made up": ["unsourced_figure"]}
    assert reader.page_with_series(Filters())[1].pending == 0


def test_the_filters_that_need_analysis(store, analyse, find):
    long = "https://example.com/" + "x" * 5000
    failing = {"name": "pay", "arguments": {}, "error": "Declined."}
    store(
        event("a", references=[POLICY, OTHER], metadata={"v": 1, "app": {"env": "生产"}}),
        event("b", references=[OTHER], metadata={"v": "2", "tags": ["x", "y"], "beta": True}),
        event("c", references=[POLICY | {"source": long}], tool_calls=[failing]),
        event("d", instructions="Be brief.", usage={"input_tokens": 5}, metadata={"v": 2}),
    )
    analyse()
    for query, expected in [
        ({"document": "Shipping"}, "ba"),
        ({"relied_on": "Shipping"}, ""),
        ({"relied_on": ["policy.pdf", long]}, "ca"),
        ({"document": ["policy.pdf", "Shipping"]}, "ba"),
        ({"document": long + "y"}, ""),
        ({"finding": "tool_error"}, "c"),
        ({"tool_error": "pay"}, "c"),
        ({"flagged": "false"}, "dca"),
        ({"unpriced": "true"}, "d"),
        ({"instructions": labels.digest_of("Be brief.")}, "d"),
        ({"meta.v": "2"}, "db"),
        ({"meta.v": ["1", "2"], "meta.app.env": "生产"}, "a"),
        ({"meta.tags": "y", "meta.beta": "true"}, "b"),
        ({"meta.v": "2", "q": "退款", "event_id": ["a", "d"]}, "d"),
        ({"meta.%'\0": "%"}, ""),
    ]:
        assert "".join(find(**query)) == expected, query


def test_the_latest_note_counts_whether_it_came_before_the_analysis_or_after(
    store, analyse, add_note, find, reader
):
    add_note("a", "feedback", "down")
    store(event("a"), event("b"), event("c"))
    add_note("b", "review", "wrong")
    assert find(review="none") == ["c", "a"]
    analyse()
    assert (find(feedback="down"), find(review="wrong")) == (["a"], ["b"])
    add_note("b", "review", "correct")
    assert (find(review="wrong"), find(review=["none", "correct"])) == ([], ["c", "b", "a"])
    totals = reader.page_with_series(Filters())[1].totals
    assert (totals.down, totals.wrong, totals.correct) == (1, 0, 1)
    assert reader.page_with_series(Filters(review="none"))[1].totals.runs == 2


def test_a_status_of_ones_own_is_a_failure_if_it_has_an_error(store, analyse, reader, find):
    statuses = ("failed", "timeout", "paused", "blocked", "success")
    store(
        *(event(one, status=one, error="Stopped.") for one in statuses), event("x", status="slow")
    )
    for _ in ("before analysis", "after"):
        assert find(failed="true") == ["timeout", "failed"]
        assert len(find(failed="false")) == 4
        assert reader.page_with_series(Filters())[1].totals.failed == 2
        analyse()


def test_a_turn_is_redone_when_an_earlier_one_comes_late_or_goes(
    store, analyse, erase, find, findings, engine
):
    store(turn("later", 5, references=[OTHER]))
    analyse()
    assert findings()["later"] == ["unsourced_figure"]
    [earlier] = store(turn("earlier", 0, references=[POLICY], metadata={"v": "private"}))
    analyse()
    assert (findings()["later"], find(relied_on="policy.pdf")) == ([], ["later", "earlier"])

    erase(earlier)
    with engine.connect() as connection:
        kept = str([connection.execute(t.select()).all() for t in (log_facts, log_labels, rollups)])
    assert "policy.pdf" not in kept
    assert "private" not in kept
    assert findings() == {"later": None}
    analyse()
    assert findings() == {"later": []}, "its source was erased, so it is not checked"


def test_a_result_is_void_if_an_earlier_turn_comes_meanwhile(store, analyse, findings, monkeypatch):
    analysis_of = AnalysisReader.analysis_of

    def overtaken(reader, run):
        monkeypatch.setattr(AnalysisReader, "analysis_of", analysis_of)
        found = analysis_of(reader, run)
        store(turn("earlier", 0, references=[POLICY]))
        analyse()  # by a second worker
        return found

    store(turn("later", 5, references=[OTHER]))
    monkeypatch.setattr(AnalysisReader, "analysis_of", overtaken)
    analyse()
    assert findings() == {"later": [], "earlier": []}


def test_a_scope_is_not_shown_another_scenarios_document(store, analyse, reader_for):
    store(turn("theirs", 0, references=[POLICY], scenario_id="x"), turn("mine", 5))
    analyse()
    with reader_for(("refunds",)).totals(Filters()) as tally:
        assert (tally.total.runs, tally.groups("relied_on").items) == (1, [])


@pytest.mark.parametrize("fault", [ZeroDivisionError, Killed])
def test_a_log_that_breaks_the_analysis_is_marked(store, analyse, findings, monkeypatch, fault):
    def fragile(found):
        if found.run.event_id == "bad":
            raise fault
        return []

    monkeypatch.setattr(
        "agentaudit.shared.checks.checks.CHECKS", [*CHECKS, Check("fragile", 1, fragile, ())]
    )
    monkeypatch.setattr(backlog, "LEASE", timedelta(0))
    store(event("before"), event("bad"), event("after"))
    for _ in range(3 if fault is Killed else 0):
        with pytest.raises(Killed):
            analyse()
    assert not analyse().is_pending()
    assert findings() == {"before": [], "bad": ["unread"], "after": []}


def test_text_that_an_edit_broke_does_not_stop_the_analysis(store, analyse, engine):
    store(turn("1", 0), turn("2", 1), event("fine"))
    with engine.begin() as connection:
        broken = "conversation_id = CAST(x'ff' AS TEXT), scenario_id = CAST(x'fe' AS TEXT)"
        connection.exec_driver_sql(f"UPDATE agent_audit_log SET {broken} WHERE id < 3")
    assert not analyse().is_pending()
    with engine.connect() as connection:
        assert 3 in connection.scalars(sa.select(log_facts.c.log_id)).all()


def test_totals_say_when_too_many_wait_to_be_counted(store, analyse, reader, monkeypatch):
    def figures():
        stats = reader.page_with_series(Filters())[1]
        return stats.totals.runs, stats.complete, stats.pending

    monkeypatch.setattr("agentaudit.shared.store.backlog.FEW", 3)
    monkeypatch.setattr("agentaudit.shared.store.queries.counting.QUICK_COUNT", 3)
    store(*(event(str(n)) for n in range(5)))
    assert figures() == (0, False, 5)
    analyse().start_rebuilds(everything=True)
    assert figures() == (5, True, 5)


def test_each_model_call_has_its_own_price(store, analyse, reader, monkeypatch, tmp_path):
    def call(model, **usage):
        return {"kind": "model", "model": model, "usage": usage}

    steps = [
        call("gpt-4o", input_tokens=1000, cache_read_tokens=400, output_tokens=100),
        call("own", input_tokens=2000),
    ]
    store(event(model_name="gpt-4o", steps=steps, usage={"input_tokens": 3000}))
    analyse()
    totals = reader.page_with_series(Filters())[1].totals
    assert (totals.tokens, totals.cost_usd, totals.unpriced) == (3100, 0.003, 1)

    (tmp_path / "prices.toml").write_text("[models.own]\ninput = 1\noutput = 1")
    monkeypatch.setenv("AUDIT_PRICES", str(tmp_path / "prices.toml"))
    analyse()
    totals = reader.page_with_series(Filters())[1].totals
    assert (totals.cost_usd, totals.unpriced) == (0.005, 0)


@pytest.mark.parametrize(
    "edit",
    [
        *(
            f"DELETE FROM {one}"
            for one in ("rollup", "log_facts", "log_label", "log_rare_dimension")
        ),
        "UPDATE rollup SET scenario_id = 'another'",
        None,
    ],
)
def test_reindex_fixes_damaged_totals(store, analyse, engine, reader, edit, caplog):
    store(event("1", references=[POLICY]), event("2", references=[POLICY], error="Broke."))
    analyse()
    if edit:
        with engine.begin() as connection:
            connection.exec_driver_sql(edit)
    assert CliRunner().invoke(main, ["reindex"]).exit_code == 0
    assert ("does not add up" in caplog.text) == bool(edit)
    with reader.totals(Filters()) as tally:
        [document] = tally.groups("document").items
        assert (tally.total.runs, document.totals.runs, document.totals.failed) == (2, 2, 1)


def test_the_export_command_takes_the_new_filters(store, analyse):
    store(*(event(str(n), metadata={"v": n}, references=[POLICY]) for n in range(4)))
    analyse()

    def export(*options):
        done = CliRunner().invoke(main, ["export", *options])
        if done.exit_code:
            return done.stderr
        return [json.loads(line)["event_id"] for line in done.stdout.splitlines()]

    assert export("--meta", "v=1", "--meta", "v=3", "--relied-on", "policy.pdf") == ["1", "3"]
    assert (export("--flagged"), len(export("--not-flagged"))) == ([], 4)
    assert "--meta: is empty" in export("--meta", "v=")
    assert "finding: should be the name of a rule" in export("--finding", "wrong")


def asks(call_id, tokens):
    call = {"id": call_id, "name": "refund", "args": {}}
    return {"type": "ai", "content": "", "tool_calls": [call], "usage": {"input_tokens": tokens}}


def replies(call_id, text):
    return {"type": "tool", "tool_call_id": call_id, "content": text}


BEFORE_PAUSE = [asks("a", 100), replies("a", "Error: down"), asks("b", 200)]
DONE = {"type": "ai", "content": "Sorry.", "usage": {"input_tokens": 400}}


@pytest.mark.parametrize(
    ("later", "tokens", "calls", "errors"),
    [
        ({"messages": [*BEFORE_PAUSE, replies("b", "Error: no"), DONE]}, 700, 2, 2),
        (
            {"messages": [*BEFORE_PAUSE, replies("b", "ok"), DONE], "new_message_index": 3},
            700,
            2,
            1,
        ),
        ({"messages": [asks("c", 100), replies("c", "ok"), asks("d", 200), DONE]}, 1000, 3, 1),
    ],
    ids=["resumed with the whole turn", "resumed with what is new", "begun again"],
)
def test_work_before_a_pause_is_counted_once(store, analyse, reader, later, tokens, calls, errors):
    paused = {"messages": BEFORE_PAUSE, "__interrupt__": [{"value": "Sure?"}]}
    store(turn("paused", 0) | {"agent_result": paused}, turn("later", 5) | {"agent_result": later})
    analyse()
    with reader.totals(Filters()) as tally:
        (tool,) = tally.groups("tool").items
        assert (tally.total.tokens, tool.totals.calls, tool.totals.errors) == (
            tokens,
            calls,
            errors,
        )
