"""Scores, from a program to the sealed row, the page and the rules."""

import json
import zipfile
from decimal import Decimal

import pytest
from bs4 import BeautifulSoup
from click.testing import CliRunner

from agentaudit import AuditClient, AuditError
from agentaudit.cli import main
from agentaudit.shared.checks import analysis as tracing
from agentaudit.shared.store.tables import records
from agentaudit.testing import capture
from tests.events import event, fake_key
from tests.trails import files_holding, findings

pytestmark = pytest.mark.usefixtures("redis_server")
both = pytest.mark.usefixtures("both_databases")

POLICY = "[[rule]]\nname = 'unhelpful'\nwhen = 'run.scores.helpful < 0.5'\n"


def run(*arguments, **options):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == 0, result.output
    return result


def post(web, headers=None, **fields):
    body = {"event_id": "e-1", "name": "helpful", "value": 0.2, **fields}
    return web.post("/api/v1/scores", json=body, headers=headers)


@pytest.fixture
def scores(work, web):
    def scores(log_id=1, **options):
        work()
        notes = web.get(f"/api/v1/logs/{log_id}/notes", **options).json["items"]
        return [(note["name"], note["value"]) for note in notes if note["kind"] == "score"]

    return scores


@both
def test_a_score_keeps_its_type_and_replaces_no_verdict(store, web, work, scores, add_note, engine):
    audit = AuditClient()
    audit.score("e-1", "helpful", Decimal("0.25"), "before its run")
    work()
    store(event())
    add_note("e-1", "review", "wrong")
    for name, value in [("ok", True), ("ok", 1), ("review", "correct"), ("ok", 1), ("语气", "1")]:
        receipt = audit.score("e-1", name, value)
    assert json.dumps(scores(), ensure_ascii=False) == (
        '[["helpful", 0.25], ["ok", true], ["ok", 1], ["review", "correct"], ["语气", "1"]]'
    )
    assert audit.status(receipt.event_id).state == "stored"
    assert len(web.get("/api/v1/logs?review=wrong").json["items"]) == 1
    assert findings(engine) == []


@pytest.mark.parametrize(
    "fields",
    [{"name": ""}, {"name": 7}, {"name": "n" * 257}]
    + [{"value": value} for value in (None, [1], {}, "v" * 257, float("nan"), 10**400)],
)
def test_a_bad_score_is_refused_with_its_cause(web, fields):
    [field] = fields
    reply = post(web, **fields)
    assert reply.status_code == 400, reply.text
    with pytest.raises(AuditError, match=field):
        AuditClient().score("e-1", **{"name": "n", "value": 1} | fields)


def test_a_score_is_redacted_scoped_and_erased(store, web, scores, bearer, data_dir, redis_server):
    store(event(user_id="u-7"), event("e-2", scenario_id="hr"))
    judge, reader = bearer("judge", "write", "refunds"), bearer()
    key = fake_key()
    assert post(web, reader).status_code == 403
    assert post(web, judge, name=key, value=key, comment=f"zebra {key}").status_code == 202
    assert post(web, judge, event_id="e-2").status_code == 202
    assert (len(scores(headers=reader)), scores(2, headers=reader)) == (1, [])
    assert files_holding(data_dir, key) == set()
    assert files_holding(data_dir, "zebra")
    run("erase", "--user", "u-7", "--yes")
    assert files_holding(data_dir, "zebra") == set()


def test_the_page_and_the_evidence_show_scores_as_text(store, web, work, engine, tmp_path):
    store(event(conversation_id="c"))
    for name, value in [("<b>tone", "<i>rude"), ("helpful", 0.2), ("helpful", 0)]:
        post(web, name=name, value=value)
    work()
    page = BeautifulSoup(web.get("/audit/1/").text, "html.parser")
    lines = [" ".join(one.text.split()) for one in page.select("#notes .byline")]
    assert [line.partition(" Score from")[0] for line in lines] == [
        *("<b>tone: <i>rude", "helpful: 0.2", "helpful: 0")
    ]
    assert ["replaced" in line for line in lines] == [False, True, False]
    run("evidence", "--conversation", "c", "--output", tmp_path / "c.zip")
    with zipfile.ZipFile(tmp_path / "c.zip") as archive:
        transcript = BeautifulSoup(archive.read("transcript.html"), "html.parser")
    assert [one.text for one in transcript.select(".note b")] == ["<b>tone: <i>rude", "helpful: 0"]

    with engine.begin() as connection:
        connection.execute(records.delete().where(records.c.value == "<b>tone"))
    assert [one.record.kind for one in findings(engine)] == ["score"]
    assert BeautifulSoup(web.get("/audit/1/").text, "html.parser").select("#notes .gap")


@both
def test_a_new_score_runs_only_the_rules_again(store, web, work, tmp_path, monkeypatch):
    (tmp_path / "policy.toml").write_text(POLICY)
    run("policy", "apply", tmp_path / "policy.toml")
    store(event(references=["Shipping is free."]))
    work()
    before = web.get("/api/v1/logs").json["items"][0]["findings"]
    assert before
    monkeypatch.setattr(tracing, "explain_run", None)
    for values, found in [([0.9, 0.2], ["unhelpful"]), ([0.7], [])]:
        for value in values:
            post(web, value=value)
        work()
        assert web.get("/api/v1/logs").json["items"][0]["findings"] == found + before


@pytest.mark.parametrize("format_name", ["jsonl", "csv"])
def test_an_export_brings_its_scores_once(store, web, scores, format_name):
    store(event())
    post(web, comment="why")
    post(web, value=0.9)
    expected = scores()
    exported = web.get(f"/api/v1/export?format={format_name}").data
    for text in (exported, exported.replace(b"e-1", b"e-2")) * 2:
        run("send", "-", input=text)
    assert scores() == scores(2) == expected == [("helpful", 0.2), ("helpful", 0.9)]
    assert web.get("/api/v1/logs/2").json["metadata"] == {}


def test_capture_gives_each_run_its_scores():
    audit = AuditClient()
    with capture() as events:
        audit.score("e-1", "early", True)
        audit.record(**event())
        audit.score("e-1", "late", "good", fake_key())
    [notes] = [one["notes"] for one in events]
    assert [(one["name"], one["value"]) for one in notes] == [("early", True), ("late", "good")]
    assert fake_key() not in json.dumps(events)
