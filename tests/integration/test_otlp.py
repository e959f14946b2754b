"""POST /v1/traces through the real app, Redis, worker and database."""

import base64
import gzip
import json
import sys
import time
import zlib
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa
from click.testing import CliRunner
from google.protobuf.empty_pb2 import Empty
from google.protobuf.json_format import ParseDict
from google.protobuf.unknown_fields import UnknownFieldSet
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from agentaudit.api.app import create_app
from agentaudit.cli import main
from agentaudit.shared.formats import otlp
from agentaudit.shared.formats.otlp import assembly
from agentaudit.shared.queue import keys
from agentaudit.shared.queue.dead_letters import dead_letters, replay
from agentaudit.shared.queue.health import read_health, span_lag_seconds
from agentaudit.shared.queue.jobs import Job, Sender, enqueue
from agentaudit.shared.queue.leases import Leases
from agentaudit.shared.queue.payloads import EventPayload, SpansPayload, job_for
from agentaudit.shared.runs.ids import id_key
from agentaudit.shared.store import open_runs as tables
from agentaudit.shared.store.tables import logs
from agentaudit.shared.system.settings import MIB, Settings
from agentaudit.worker.batch import MAX_CRASHES, BatchHandler
from agentaudit.worker.traces import scheduling
from agentaudit.worker.traces.scheduling import TraceScheduler
from tests.events import fake_key
from tests.servers import agentaudit, eventually
from tests.trails import files_holding, settle_traces
from tests.unit.traces.otlp import (
    ANSWER,
    QUESTION,
    TRACE,
    agent_run,
    as_protobuf,
    log_request,
    request,
    span,
    tool,
)
from tests.unit.traces.test_coding_agents import logs as coding_logs

PROTOBUF, JSON = "application/x-protobuf", "application/json"
OTHER = "cd" * 16


@pytest.fixture(autouse=True)
def short_quiet(monkeypatch, data_dir):
    monkeypatch.setenv("AUDIT_TRACE_QUIET_SECONDS", "0.05")


@pytest.fixture
def post(engine, redis_server):
    def post(*spans, data=None, content_type=JSON, **headers):
        body = json.dumps(request(*spans)) if data is None else data
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        client = create_app().test_client()
        return client.post("/v1/traces", data=body, content_type=content_type, headers=headers)

    return post


def rows(engine, table=logs):
    with engine.connect() as connection:
        return connection.execute(sa.select(table)).all()


def bearer(*options):
    made = agentaudit("token", "create", options[-1], *options)
    assert made.returncode == 0, made.stderr
    return f"Bearer {made.stdout.strip()}"


def status_of(reply):
    """The code and message of a google.rpc.Status."""
    if reply.mimetype == JSON:
        return reply.json["code"], reply.json["message"]
    fields = {f.field_number: f.data for f in UnknownFieldSet(Empty.FromString(reply.data))}
    return fields[1], bytes(fields[2]).decode()


def test_each_encoding_gives_a_log(both_databases, engine, post, work):
    binary = as_protobuf(request(*agent_run()))
    reply = post(data=gzip.compress(binary), content_type=PROTOBUF, Content_Encoding="gzip")
    assert (reply.status_code, reply.mimetype, reply.data) == (200, PROTOBUF, b"")
    text = json.dumps(request(*agent_run(OTHER))).encode()
    reply = post(data=zlib.compress(text), Content_Encoding="deflate")
    assert (reply.status_code, reply.json) == (200, {})
    work()
    assert {(log.event_id, log.user_input, log.final_answer) for log in rows(engine)} == {
        (TRACE, QUESTION, ANSWER),
        (OTHER, QUESTION, ANSWER),
    }


def test_an_empty_request_succeeds(post, redis_server):
    assert post(data=b"", content_type=PROTOBUF).status_code == 200
    assert post(data="{}").status_code == 200
    assert read_health(redis_server.client).depth == 0


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ({"data": b"\x0a\x7f", "content_type": PROTOBUF}, 400, "ExportTraceServiceRequest"),
        ({"data": "{"}, 400, "line 1, column 2"),
        ({"data": "[]"}, 400, "must be an object"),
        ({"content_type": "application/grpc"}, 415, PROTOBUF),
        ({"Content_Encoding": "br"}, 415, "gzip"),
        ({"data": gzip.compress(b" " * 5000), "Content_Encoding": "gzip"}, 413, "MAX_BODY_BYTES"),
    ],
)
def test_an_error_is_a_status_in_the_requests_encoding(post, monkeypatch, options, status, cause):
    monkeypatch.setenv("AUDIT_MAX_BODY_BYTES", "4096")
    reply = post(**options)
    assert reply.status_code == status
    assert reply.mimetype == (PROTOBUF if options.get("content_type") == PROTOBUF else JSON)
    assert cause in status_of(reply)[1]


def test_without_the_extra_json_works_and_protobuf_names_it(post, monkeypatch):
    monkeypatch.delattr(otlp, "protobuf_encoding", raising=False)
    monkeypatch.setitem(sys.modules, "agentaudit.shared.formats.otlp.protobuf_encoding", None)
    reply = post(data=b"", content_type=PROTOBUF)
    assert reply.status_code == 415
    assert "`otlp` extra" in status_of(reply)[1]
    assert post(*agent_run()).status_code == 200


def test_when_nothing_can_be_kept_the_sender_is_told_to_retry(post, redis_server, monkeypatch):
    monkeypatch.setenv("AUDIT_MAX_SPOOL_BYTES", "0")
    redis_server.kill()
    reply = post(*agent_run())
    assert (reply.status_code, status_of(reply)[0]) == (503, 14)
    assert int(reply.headers["Retry-After"]) > 0


def test_no_secret_waits_anywhere_and_ids_stay_ids(engine, post, work, redis_server, data_dir):
    key = "sk-" + "proj-" + "Zx81Qw7Lm3Pv9Rt5Yb2Nc6Hd4Jf0Kg7S"
    password = "hunter" + "2-Blue!7"
    *children, root = agent_run(question=f"my key is {key}", **{"user.id": key})
    post(*children, span(9, 1, tool("log_in", {"password": password}), error=f"bad key {key}"))
    work()
    assert rows(engine, tables.spans)
    post(root)
    work()
    [log] = rows(engine)
    assert log.user_id.startswith("redacted-id-")
    assert log.user_input.startswith("my key is [REDACTED:")
    files = [path for top in (data_dir, redis_server.folder) for path in top.rglob("*")]
    written = b"".join(path.read_bytes() for path in files if path.is_file())
    assert b"my key is" in written
    assert key.encode() not in written and password.encode() not in written


def test_a_span_id_that_looks_like_a_card_number_survives(engine, post, work, monkeypatch):
    monkeypatch.setenv("AUDIT_REDACT_PII", "true")
    post(span(1, 0, tool(), spanId="4" + "1" * 15))
    work()
    assert len(rows(engine)) == 1


def test_a_trace_without_an_agent_is_counted(engine, post, work, redis_server):
    post(span(1))
    work()
    assert not rows(engine)
    assert read_health(redis_server.client).counters["skipped_traces"] == 1


@pytest.mark.slow
def test_a_token_sends_only_within_its_scenarios(engine, post, work, redis_server):
    billing = bearer("--role", "write", "--scenario", "billing")
    assert status_of(post(*agent_run()))[0] == 16
    assert post(*agent_run(), Authorization=bearer("--role", "read")).status_code == 403

    outside = agent_run("ef" * 16, **{"agentaudit.scenario_id": "refunds"})
    inside = agent_run(OTHER, **{"agentaudit.scenario_id": "billing"})
    assert post(*outside, Authorization=billing).status_code == 403
    partial = post(*outside, *inside, Authorization=billing).json["partialSuccess"]
    assert partial["rejectedSpans"] == "4"
    assert post(*agent_run(), Authorization=billing).status_code == 200  # named by its agent
    work()
    assert [log.scenario_id for log in rows(engine)] == ["billing"]
    [letter] = dead_letters(redis_server.client)
    assert letter.sender.event_id.startswith(TRACE)
    assert "'refunds' is outside" in letter.error


def test_a_backlog_does_not_cut_a_trace(engine, context, post, work, redis_server):
    *children, root = agent_run()
    post(root, children[0])
    post(*children[1:])
    behind = redis_server.client.rpop(keys.QUEUE)
    with pytest.MonkeyPatch.context() as patch:  # a worker stages the first job, then stops
        patch.setattr(TraceScheduler, "schedule_traces", lambda self: False)
        patch.setattr(TraceScheduler, "is_expecting", lambda self: False)
        work()
    redis_server.client.rpush(keys.QUEUE, behind)
    quiet_at = datetime.now(UTC) + timedelta(seconds=Settings.load().trace_quiet_seconds)
    eventually(lambda: datetime.now(UTC) > quiet_at)

    TraceScheduler(context, redis_server.client).schedule_traces()
    assert not rows(engine)
    work()
    [log] = rows(engine)
    assert log.metadata["otel"]["span_count"] == 4


@pytest.mark.parametrize("stuck", ["trace", "event"])
def test_a_job_whose_worker_died_does_not_delay_other_traces(
    engine, context, post, redis_server, monkeypatch, stuck
):
    redis = redis_server.client
    leases, scheduler = Leases(context.settings, redis), TraceScheduler(context, redis)
    monkeypatch.setattr(scheduling, "BATCH_JOBS", 1)  # so that it is as if a whole batch were held
    if stuck == "trace":
        post(*agent_run())
        BatchHandler(context, leases).handle(leases.claim())
        scheduler.schedule_at(datetime.now(UTC) + timedelta(seconds=1))
    else:
        enqueue(redis, [job_for(EventPayload(context.intake.from_agent({"user_input": "Hi"})))])
    [held] = leases.claim()
    redis.zadd(keys.LEASES, {held.id: time.time() + 3600})
    post(*agent_run(OTHER))

    def stored():
        scheduler.schedule_traces()
        BatchHandler(context, leases).handle(leases.claim())
        return rows(engine)

    assert [log.event_id for log in eventually(stored)] == [OTHER]


@pytest.mark.parametrize("runs_ahead", [0, 220, 550])
def test_spans_count_as_lag_behind_any_number_of_runs(context, redis_server, runs_ahead):
    hour_ago = (datetime.now(UTC) - timedelta(hours=1)).isoformat()
    runs = [Job(b"", Sender("run", "shop", "")) for _ in range(runs_ahead)]
    jobs = [replace(job, created_at=hour_ago) for job in (*runs, job_for(SpansPayload([], None)))]
    enqueue(redis_server.client, jobs)
    assert span_lag_seconds(redis_server.client) >= 3600
    while Leases(context.settings, redis_server.client).claim():
        assert span_lag_seconds(redis_server.client) >= 3600


def test_erasure_reaches_spans_that_wait_and_those_still_to_come(engine, post, work):
    first, *rest = agent_run()
    post(first, span(9, 1, {"user.id": "u-7"}))
    work()
    assert rows(engine, tables.spans)
    assert agentaudit("erase", "--user", "u-7", "--yes").returncode == 0
    assert not rows(engine, tables.spans)
    post(*rest)
    work()
    assert not rows(engine) and not rows(engine, tables.spans)


@pytest.mark.slow
def test_a_killed_worker_leaves_the_same_log(engine, post, spawn):
    *children, root = agent_run()
    worker = spawn("worker")
    post(*children)
    eventually(lambda: rows(engine, tables.spans))
    worker.kill()
    worker.wait()
    post(root, *children)
    spawn("worker")
    [log] = eventually(lambda: rows(engine))
    assert (log.final_answer, log.usage["total_tokens"]) == (ANSWER, 240)
    assert log.metadata["otel"]["span_count"] == 4


def test_a_trace_that_cannot_be_drafted_is_a_dead_letter(post, work, redis_server, monkeypatch):
    post(*agent_run())
    monkeypatch.setattr("agentaudit.worker.derived.search.entry_of", lambda event: 1 / 0)
    work()
    work()
    [letter] = dead_letters(redis_server.client)
    assert "ZeroDivisionError" in letter.error


@pytest.mark.parametrize("owner", [("--user", "u-7"), ("--conversation", "c-1")])
@pytest.mark.parametrize("last_part", ["stored", "staged", "queued", "not yet sent"])
@pytest.mark.slow
def test_erasure_takes_every_part_when_only_the_last_names_the_owner(
    both_databases, engine, context, redis_server, post, work, owner, last_part
):
    def store_all():
        settle_traces(context, redis_server.client, datetime.now(UTC) + timedelta(hours=1))

    day_ago = str(time.time_ns() - 86_400 * 10**9)
    *children, root = (one | {"startTimeUnixNano": day_ago} for one in agent_run())
    for part in (children[:2], children[2:], [span(2, 1, tool(), traceId=OTHER)]):
        post(*part)
        store_all()  # which stages it
        store_all()
    assert [log.user_id for log in rows(engine)] == [""] * 3

    if last_part != "not yet sent":
        post(root)
    for _ in range({"stored": 2, "staged": 1}.get(last_part, 0)):
        store_all()
    assert CliRunner().invoke(main, ["erase", *owner, "--yes"]).exit_code == 0
    post(root)
    work()
    assert [log.event_id for log in rows(engine)] == [OTHER]


def test_a_trace_that_kills_workers_is_a_dead_letter_and_can_be_replayed(
    engine, context, post, work, redis_server, monkeypatch
):
    redis, read_tree = redis_server.client, assembly.read_tree

    def deadly(spans):
        if spans[0]["trace_id"] == TRACE:
            raise SystemExit
        return read_tree(spans)

    post(*agent_run(), *agent_run(OTHER))
    with monkeypatch.context() as patch:
        patch.setattr(assembly, "read_tree", deadly)
        for _ in range(MAX_CRASHES):
            with pytest.raises(SystemExit):
                work()
            redis.zadd(keys.LEASES, dict.fromkeys(redis.zrange(keys.LEASES, 0, -1), 0))
        work()
    assert [log.event_id for log in rows(engine)] == [OTHER]
    [letter] = dead_letters(redis)
    assert (letter.sender.event_id, letter.sender.conversation_key) == (TRACE, id_key("c-1"))
    assert "died 3 times" in letter.error

    replay(redis, letter)
    work()
    assert {log.final_answer for log in rows(engine)} == {ANSWER} and len(rows(engine)) == 2


def test_a_large_trace_is_staged_in_small_jobs(post, redis_server, monkeypatch):
    monkeypatch.setattr("agentaudit.api.otlp.BATCH_BYTES", 5000)
    post(*(span(n, 0, {"text": "word " * 600}) for n in range(1, 4)))
    assert read_health(redis_server.client).depth == 3


@pytest.mark.slow
def test_a_batch_of_almost_64_mib_is_taken(post):
    body = json.dumps(request(*agent_run())).encode().ljust(64 * MIB)
    assert post(data=gzip.compress(body, 1), Content_Encoding="gzip").status_code == 200
    assert post(data=gzip.compress(body + b" ", 1), Content_Encoding="gzip").status_code == 413


def test_refusals_are_logged_and_counted(engine, redis_server, caplog):
    client = create_app().test_client()
    client.post("/v1/traces", data="{", content_type=JSON)
    client.post("/v1/traces", json=request(span(1, spanId="ff"), span(2)))
    assert "refused with 400: 'not valid JSON" in caplog.text
    assert "1 spans were refused" in caplog.text
    metrics = client.get("/metrics").text.splitlines()
    assert "agentaudit_otlp_refused_requests_total 1" in metrics
    assert "agentaudit_otlp_refused_spans_total 1" in metrics


def test_a_request_with_no_span_is_told_so(post):
    assert "No span" in post().json["partialSuccess"]["errorMessage"]
    assert b"No span" in post(data=b"", content_type=PROTOBUF).data
    reply = post(data=json.dumps({"data": [{"spans": []}]}))
    assert reply.status_code == 400 and "no resourceSpans" in status_of(reply)[1]


@pytest.mark.parametrize("content_type", [JSON, PROTOBUF])
def test_genai_log_records_are_taken_redacted_and_others_are_declined(
    engine, post, work, redis_server, content_type
):
    key = fake_key()
    body = log_request(
        1,
        ("gen_ai.user.message", {"content": f"my key is {key}"}),
        ("", "the cache is warm"),
        ("gen_ai.choice", {"message": {"content": ANSWER}}),
    )
    data = json.dumps(body)
    if content_type == PROTOBUF:
        for record in body["resourceLogs"][0]["scopeLogs"][0]["logRecords"]:
            for name in ("traceId", "spanId"):
                record[name] = base64.b64encode(bytes.fromhex(record[name])).decode()
        data = ParseDict(body, ExportLogsServiceRequest()).SerializeToString()
    reply = create_app().test_client().post("/v1/logs", data=data, content_type=content_type)
    assert reply.status_code == 200 and b"[1]: only GenAI events" in reply.data
    assert not files_holding(redis_server.folder, key)
    post(span(1, 0, {"gen_ai.operation.name": "chat"}))
    work()
    [log] = rows(engine)
    assert log.user_input.startswith("my key is [REDACTED:") and log.final_answer == ANSWER


def test_each_prompt_to_codex_is_a_turn_though_its_words_are_withheld(
    monkeypatch, engine, redis_server, request
):
    monkeypatch.setenv("AUDIT_TRACE_TIMEOUT_SECONDS", "0.1")
    work = request.getfixturevalue("work")
    for count in (1, 2):
        done = {"event.kind": "response.completed", "input_token_count": count}
        events = [("codex.user_prompt", {"prompt": "[REDACTED]", "prompt_length": count})]
        body = coding_logs([*events, ("codex.sse_event", done)], {"conversation.id": "c"})
        assert create_app().test_client().post("/v1/logs", json=body).json == {}
        eventually(lambda count=count: (work(), len(rows(engine)) == count)[1])
    first, second = rows(engine)
    assert (first.status, second.status) == ("success", "success")
    assert second.event_id.startswith(f"{first.event_id}-turn-")
