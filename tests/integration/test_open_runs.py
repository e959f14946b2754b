"""Live calls on their way to one log, through a real Redis and both databases."""

import contextvars
import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa
from click.testing import CliRunner

from agentaudit import AuditClient
from agentaudit.api.app import create_app
from agentaudit.cli import main
from agentaudit.shared.queue import keys
from agentaudit.shared.queue.health import read_health
from agentaudit.shared.queue.leases import Leases
from agentaudit.shared.runs.ids import open_run_key
from agentaudit.shared.runs.run import Run
from agentaudit.shared.store import open_runs as tables
from agentaudit.shared.store.tables import logs
from agentaudit.worker.batch import BatchHandler
from agentaudit.worker.traces.scheduling import TraceScheduler
from tests.events import event, fake_key
from tests.servers import eventually
from tests.trails import files_holding, settle_traces

AGENT = """
import sys
from agentaudit import AuditClient
audit = AuditClient()

@audit.tool
def refund(order):
    print("paying", flush=True)
    return input()

with audit.run("shop", "Shop", "Refund A1", user_id="ann") as run:
    run.result = refund("A1")
"""


class Trail:
    def __init__(self, context, redis):
        self.context, self.redis = context, redis
        self.leases = Leases(context.settings, redis)

    def store(self, order=list):
        while jobs := self.leases.claim():
            for job in order(jobs):
                BatchHandler(self.context, self.leases).handle([job])

    def time_out(self):
        self.store()
        settle_traces(self.context, self.redis, datetime.now(UTC) + timedelta(hours=1))
        assert not read_health(self.redis).dead_letters

    def rows(self, table):
        with self.context.engine.connect() as connection:
            return (
                connection.execute(sa.select(table).order_by(*table.primary_key)).mappings().all()
            )

    def outcomes(self):
        runs = (Run(status=row["status"], tool_calls=row["tool_calls"]) for row in self.rows(logs))
        return [(run.status, [call.outcome for call in run.calls]) for run in runs]


@pytest.fixture
def trail(context, redis_server):
    return Trail(context, redis_server.client)


@pytest.fixture
def audit(redis_server):
    return AuditClient()


@pytest.fixture
def web(engine):
    return create_app().test_client()


def command(*arguments):
    return CliRunner().invoke(main, arguments)


def pay(run, order="A1"):
    with run.tool("refund", {"order": order}) as call:
        call.result = f"paid {order}"


def refunds_counted(analyse, web):
    analyse()
    return web.get("/api/v1/stats?group_by=tool").json["groups"][0]["calls"]


def test_a_block_sends_nothing_until_its_first_call(audit, trail):
    with audit.run("shop"):
        assert not read_health(trail.redis).depth
    assert read_health(trail.redis).depth == 1


@pytest.mark.parametrize("seed", range(4))
def test_pieces_in_any_order_give_one_log_and_leave_nothing(both_databases, audit, trail, seed):
    with audit.run("shop", "", "Hi") as run:
        pay(run), pay(run)
        run.result = "Done"
    trail.store(lambda jobs: random.Random(seed).sample(jobs * 2, 2 * len(jobs)))
    assert not trail.rows(tables.spans) and not trail.rows(tables.traces)
    assert trail.outcomes() == [("success", ["done", "done"])]


def test_silence_seals_a_run_and_its_late_end_is_kept(both_databases, audit, trail, analyse, web):
    with audit.run("shop", "", "word " * 2000, user_id="ann") as run:
        pay(run)
        with run.tool("refund", {"order": "A2"}):
            trail.store()
            assert json.loads(command("status", "--json").stdout)["open_runs"] == 1
            assert "1 run is still open" in web.get("/audit/").text
            trail.time_out()
            assert trail.outcomes() == [("interrupted", ["done", "unknown"])]
            assert refunds_counted(analyse, web) == 2
        pay(run)
        trail.store()
    trail.time_out()
    assert trail.outcomes()[1:] == [("success", ["done"] * 3)]
    assert {(row["user_id"], len(row["user_input"])) for row in trail.rows(logs)} == {
        ("ann", 10**4)
    }
    assert refunds_counted(analyse, web) == 3
    assert "still open" not in web.get("/audit/").text
    assert command("erase", "--id", "1", "--yes").exit_code == 0
    assert not trail.rows(logs)


@pytest.mark.parametrize("created_at", [None, "2026-01-01T00:00:00Z"])
def test_a_second_try_does_not_hide_the_first_ones_call(audit, trail, analyse, web, created_at):
    names = {"event_id": "order-1", "created_at": created_at}
    pay(contextvars.Context().run(audit.run("shop", **names).__enter__))  # and it never ends
    with audit.run("shop", **names) as run:
        pay(run)
    trail.time_out()
    assert [status for status, _ in trail.outcomes()] == ["success", "interrupted"]
    assert refunds_counted(analyse, web) == 2


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize("answer", ["Done", "Done again"])
def test_a_retry_with_a_finished_runs_id_keeps_its_ending(
    audit, trail, analyse, web, order, answer
):
    for said in ("Done", answer):
        with audit.run("shop", event_id="order-1") as run:
            pay(run)
            run.result = said
    trail.store(lambda jobs: order(jobs * 2))
    trail.time_out()
    assert trail.outcomes() == [("success", ["done"])] * 2
    assert refunds_counted(analyse, web) == 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_childs_call_counts_once_and_interrupts_nothing(audit, trail, analyse, web):
    with audit.run("shop") as run:
        pay(run)
        if not (child := os.fork()):
            try:
                pay(run, "A2")
            finally:
                os._exit(0)
        os.waitpid(child, 0)
    trail.time_out()
    assert {status for status, _ in trail.outcomes()} == {"success"}
    assert refunds_counted(analyse, web) == 2


@pytest.mark.parametrize(
    ("scope", "shown"),
    [
        (["--scenario", "shop"], ["2 runs are"]),
        (["--conversation", "c-1"], ["1 run is"]),
        (["--scenario", "other"], []),
    ],
)
def test_a_reader_is_told_of_the_open_runs_in_their_scope(audit, trail, web, scope, shown):
    token = command("token", "create", "reader", "--role", "read", *scope).stdout.strip()
    with (
        audit.run("shop", conversation_id="c-1") as first,
        audit.run("shop") as second,
        audit.run("billing") as third,
    ):
        pay(first), pay(second), pay(third)
        trail.store()
        page = web.get("/audit/", headers={"Authorization": f"Bearer {token}"})
    assert page.status_code == 200
    assert re.findall(r"(\d+ runs? \w+) still open", page.text) == shown


def test_a_call_that_outlasts_its_block_counts_once(audit, trail, analyse, web):
    with audit.run("shop") as run:
        call = run.tool("refund", {"order": "A1"}).__enter__()
    call.__exit__(None, None, None)
    trail.time_out()
    assert trail.outcomes() == [("success", ["unknown"]), ("success", ["done"])]
    assert refunds_counted(analyse, web) == 1


def test_a_piece_that_waits_in_the_queue_calls_the_seal_off(audit, trail):
    with audit.run("shop") as run:
        pay(run)
        trail.store()
        pay(run)
        scheduler = TraceScheduler(trail.context, trail.redis)
        scheduler.schedule_at(datetime.now(UTC) + timedelta(hours=1))
        trail.store()
        assert not trail.outcomes()


def test_no_piece_holds_a_secret(audit, trail, redis_server, data_dir):
    with audit.run("shop", "", fake_key(1), metadata={"note": fake_key(1)}) as run:
        pay(run, fake_key(1))
        redis_server.kill()
        pay(run, fake_key(1))
        for folder in (redis_server.folder, data_dir / "spool"):
            assert files_holding(folder, "paid ") and not files_holding(folder, fake_key(1))


def test_a_tool_runs_though_nothing_can_keep_its_call(caplog):
    audit = AuditClient(max_spool_bytes=0)
    assert audit.tool(lambda order: order)("A1") == "A1"
    assert "is not on a disk" in caplog.text


@pytest.mark.parametrize("is_held", [False, True])
def test_erasure_and_holds_reach_an_open_run(both_databases, audit, trail, is_held):
    with audit.run("shop", user_id="ann", conversation_id="c-1") as run:
        pay(run)
        trail.store()
        pay(run)
        if is_held:
            assert command("hold", "add", "--conversation", "c-1", "--reason", "x").exit_code == 0
        assert command("erase", "--user", "ann", "--yes").exit_code == is_held
        assert bool(trail.redis.llen(keys.QUEUE)) == is_held
        pay(run)
        trail.store()
        assert bool(trail.rows(tables.spans)) == is_held
    trail.time_out()
    assert trail.outcomes() == [("success", ["done"] * 3)] * is_held


def test_a_token_cannot_touch_another_scopes_open_run(trail, web):
    def post(scenario, pieces=(), alive=()):
        body = {"pieces": pieces, "alive": alive, "beat_seconds": 1, "scenarios": ["refunds"]}
        reply = web.post("/api/v1/pieces", json=body, headers=headers[scenario])
        trail.store()
        return reply.status_code

    headers = {}
    for name in ("refunds", "billing"):
        token = command("token", "create", name, "--role", "write", "--scenario", name).stdout
        headers[name] = {"Authorization": f"Bearer {token.strip()}"}
    piece = event(tool_calls=["refund"], conversation_id="", created_at="2026-01-01T00:00:00+00:00")
    assert post("refunds", [piece]) == 202
    [before] = trail.rows(tables.traces)
    assert before["key"] == open_run_key(piece)
    assert post("billing", [piece]) == 403
    assert post("billing", alive=[before["key"]]) == 202
    assert post("billing", ["x"]) == post("billing", None) == 400
    assert trail.rows(tables.traces) == [before]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["redis", "http"])
def test_a_live_run_outlasts_an_outage_and_a_killed_one_is_sealed(trail, redis_server, spawn, way):
    """The worker's timeout is shorter than the time between two heartbeats."""

    spawn("worker", env=os.environ | {"AUDIT_TRACE_TIMEOUT_SECONDS": "0.1"})
    variables = {"AUDIT_TRACE_TIMEOUT_SECONDS": "1"}
    if way == "http":
        variables["AUDIT_TOKEN"] = command("token", "create", "a", "--role", "write").stdout.strip()
        variables["AUDIT_SERVER_URL"] = f"http://127.0.0.1:{os.environ['AUDIT_PORT']}"
    relay = spawn("serve") if way == "http" else redis_server.process
    options = {"env": os.environ | variables, "stdin": subprocess.PIPE}
    alive, killed = (spawn("-c", AGENT, command=[sys.executable], **options) for _ in "ab")
    eventually(lambda: len(trail.rows(tables.traces)) == 2)
    relay.send_signal(signal.SIGSTOP)
    killed.kill()
    time.sleep(5)  # longer than the worker waits for a heartbeat
    relay.send_signal(signal.SIGCONT)
    assert eventually(trail.outcomes) == [("interrupted", ["unknown"])]
    alive.communicate(b"paid\n"), killed.stdin.close()
    eventually(lambda: trail.outcomes()[1:])
    assert trail.outcomes()[1:] == [("success", ["done"])]
    assert not any("-late-" in row["event_id"] for row in trail.rows(logs))


def test_a_call_over_the_limit_is_cut_and_kept(redis_server, trail):
    with AuditClient(max_event_bytes=4096).run("shop") as run:
        pay(run, "word " * 5000)
    trail.time_out()
    assert trail.outcomes() == [("success", ["done"])]
