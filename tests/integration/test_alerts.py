"""Alerts, sent by the real Apprise to a receiver on loopback."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from agentaudit import AuditClient, SetupError
from agentaudit.api.app import create_app
from agentaudit.shared.queue.dead_letters import dead_letters, discard
from agentaudit.shared.store.tables import alert_messages
from agentaudit.worker.alerts import sending
from agentaudit.worker.alerts.config import AlertConfig, load_config
from agentaudit.worker.alerts.watcher import Watcher
from agentaudit.worker.derived.builder import Builder
from agentaudit.worker.policies import apply_policy
from tests.events import days_ago, event, fake_key
from tests.servers import agentaudit, eventually, free_port
from tests.trails import files_holding

RULE = """
checkpoint = false
[[alert]]
name = "Refunds fail"
filter = "failed=true"
among = "scenario_id=refunds"
window = "1h"
"""


@pytest.fixture
def receiver():
    """Keeps what it is sent. It answers `status` after `delay`, and hangs under /hang."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status = 400 if server.refuses in str(body) else server.status
            server.tries += 1
            if self.path == "/hang":
                server.hanging.set()
                server.ended.wait()
            elif status == 200:
                server.received.append(body)
            server.ended.wait(server.delay)
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.received, server.status = [], 200
    server.refuses, server.delay, server.tries = "a banned word", 0, 0
    server.hanging, server.ended = threading.Event(), threading.Event()
    server.url = f"json://127.0.0.1:{server.server_port}"
    server.titles = lambda: [message["title"] for message in server.received]
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.ended.set()
    server.shutdown()
    server.server_close()


@pytest.fixture
def check(redis_server, context, receiver, tmp_path):
    """Run the alerts once, as a worker that has just started."""

    def check(text):
        path = tmp_path / f"alerts-{threading.get_ident()}.toml"
        path.write_text(f'notify = "{receiver.url}"\nevery = "1s"\n{text}', encoding="utf-8")
        Watcher(context, redis_server.client, load_config(path), "http://pages").run_once()
        return receiver.titles()

    return check


@pytest.fixture
def end_pauses(engine):
    def end_pauses():
        with engine.begin() as connection:
            connection.execute(alert_messages.update().values(due_at=alert_messages.c.created_at))

    return end_pauses


def metric(name):
    lines = create_app().test_client().get("/metrics").text.splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"agentaudit_{name} "))


def runs(prefix, count, **fields):
    return [event(f"{prefix}-{number}", **fields) for number in range(count)]


def test_a_rate_fires_once_and_says_when_it_is_over(both_databases, store, check, receiver):
    text = RULE + "rate = 0.5\nmin_runs = 4"
    store(*runs("old", 9, error="boom", created_at=days_ago(1)))
    store(*runs("other", 9, error="boom", scenario_id="sales"), *runs("bad", 3, error="quokka"))
    assert check(text) == []
    store(event("good"))
    with ThreadPoolExecutor(3) as workers:
        list(workers.map(check, [text] * 3))
    assert check(text) == ["Alert: Refunds fail"]
    counts, link = receiver.received[0]["message"].splitlines()
    assert counts.startswith("3 of 4 runs (75.0%)") and "quokka" not in str(receiver.received)
    listed = create_app().test_client().get(f"/api/v1/logs?{urlsplit(link).query}").json["items"]
    assert link.startswith("http://pages/audit/?") and len(listed) == 3
    store(*runs("better", 3))
    check(text)
    assert check(text) == ["Alert: Refunds fail", "Resolved: Refunds fail"]


def test_an_alert_names_a_finding_of_ours_or_a_rule(check, context, store, analyse):
    text = RULE.replace("failed=true", "finding=always") + "count = 1"
    with pytest.raises(SetupError, match="finding: should be"):
        check(text)
    apply_policy(context, '[[rule]]\nname = "always"\nwhen = "true"', "me")
    store(event(scenario_id="refunds"))
    analyse()
    assert check(text) == ["Alert: Refunds fail"]


def test_a_count_of_findings_in_chinese(check, work):
    text = 'language = "zh"' + RULE.replace("failed=true", "finding=tool_error") + "count = 2"
    for number in range(2):
        assert check(text) == []
        AuditClient().record(**event(number, tool_calls=[{"name": "refund", "error": "no"}]))
        work()
    assert check(text) == ["告警：Refunds fail"]


def test_what_a_receiver_missed_reaches_it_later_and_in_order(store, check, receiver, caplog):
    text = RULE + "rate = 0.5\nmin_runs = 1"
    receiver.status = 500
    store(event("bad", error="boom"))
    check(text)
    store(*runs("good", 2))
    assert check(text) == [] and "Receiver 1 did not take an alert" in caplog.text
    receiver.status = 200
    assert eventually(lambda: check(text)) == ["Alert: Refunds fail", "Resolved: Refunds fail"]


def test_dead_letters_and_the_days_checkpoint_are_built_in(
    check, work, receiver, redis_server, tmp_path
):
    assert check("") == []
    for answer in ("yes", "no"):
        AuditClient().record(**event(answer=answer))
    work()
    check("")
    discard(redis_server.client, next(dead_letters(redis_server.client)))
    checkpoint, *others = check("")
    assert others == ["Alert: Dead letters", "Resolved: Dead letters"]
    assert checkpoint.startswith("Audit checkpoint of ")
    (tmp_path / "saved.json").write_text(receiver.received[0]["message"])
    assert agentaudit("verify", "--checkpoint", tmp_path / "saved.json").returncode == 0


@pytest.mark.slow
def test_a_hanging_receiver_delays_neither_storing_nor_another_receiver(
    redis_server, engine, receiver, spawn, tmp_path, data_dir, monkeypatch
):
    dead = f"json://user:{fake_key()}@127.0.0.1:{free_port()}"
    addresses = [f"{receiver.url}/hang?rto=600", "${DEAD_RECEIVER}", receiver.url]
    (tmp_path / "alerts.toml").write_text(f'notify = {addresses}\nevery = "1s"\n{RULE}count = 1')
    monkeypatch.setenv("AUDIT_ALERTS", str(tmp_path / "alerts.toml"))
    monkeypatch.setenv("DEAD_RECEIVER", dead)
    workers, audit = [spawn("worker") for _ in range(2)], AuditClient()
    audit.record(**event(error="boom"))
    eventually(receiver.hanging.is_set)
    assert audit.wait(audit.record(**event("later")).event_id, timeout=60).state == "stored"
    assert eventually(receiver.titles) == ["Alert: Refunds fail"]
    eventually(lambda: any("Receiver 2 did not" in worker.output() for worker in workers))
    assert not files_holding(tmp_path, fake_key()) | files_holding(data_dir, fake_key())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (RULE, "alert 1: should have either a count or a rate"),
        (RULE + "rate = 20", "alert 1 rate: "),
        (RULE.replace("failed=", "fails=") + "count = 1", "'fails' is not a filter"),
        (RULE.replace('"1h"', "60") + "count = 1", "alert 1 window: should be a length of time"),
        ("[[alerts]]", "alerts: "),
        ("name = ", "not TOML"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "alerts.toml").write_text(f'notify = "json://{fake_key()}"\n{text}')
    with pytest.raises(SetupError) as raised:
        load_config(tmp_path / "alerts.toml")
    assert cause in str(raised.value) and fake_key() not in str(raised.value)


def test_runs_that_wait_for_analysis_do_not_end_an_alert(store, analyse, check):
    text = RULE.replace("failed=true", "finding=tool_error") + "rate = 0.5\nmin_runs = 1"
    failing = {"tool_calls": [{"name": "refund", "error": "no"}]}
    store(*runs("first", 1, **failing))
    analyse()
    assert check(text) == ["Alert: Refunds fail"]
    store(*runs("later", 3, **failing), *runs("good", 5))
    assert check(text) == ["Alert: Refunds fail"]
    analyse()
    assert check(text) == ["Alert: Refunds fail", "Resolved: Refunds fail"]


@pytest.mark.parametrize(
    "address", ["${NOT_SET}", "${EMPTY}", "json://127.0.0.1:1, json://127.0.0.1:2"]
)
def test_an_address_must_name_one_receiver(context, monkeypatch, address):
    monkeypatch.setenv("EMPTY", "")
    with pytest.raises(SetupError, match="Address 1 of `notify`"):
        Watcher(context, None, AlertConfig(notify=address), "")


def test_a_refused_message_backs_off_lets_others_pass_and_is_given_up(
    both_databases, store, check, receiver, end_pauses, engine, monkeypatch
):
    monkeypatch.setattr(sending, "MAX_TRIES", 4)
    text = f'{RULE}count = 1\n[[alert]]\nname = "Any"\nfilter = ""\nwindow = "1h"\ncount = 1'
    receiver.refuses = "Refunds fail"
    store(event(error="boom"))
    assert check(text) == ["Alert: Any"]
    with engine.begin() as connection:
        connection.execute(alert_messages.update().values(created_at=ago(600), due_at=ago(0)))
    check(text)
    with engine.connect() as connection:
        assert connection.execute(alert_messages.select()).one().due_at > ago(-500)
    check(text)
    assert (receiver.tries, metric("alert_failures_total")) == (3, 2)
    for _ in range(4):
        end_pauses()
        check(text)
    assert (receiver.tries, metric("alerts_dropped_total")) == (5, 1)


def test_an_alert_never_follows_its_end(store, check, receiver, end_pauses):
    text = RULE + "rate = 0.5\nmin_runs = 1"
    receiver.refuses = "Alert:"
    store(event(error="boom"))
    check(text)
    store(*runs("good", 2))
    for _ in range(sending.TRIES_IN_ORDER):
        end_pauses()
        check(text)
    receiver.status, receiver.refuses = 200, "nothing at all"
    end_pauses()
    assert check(text) == ["Resolved: Refunds fail"]


def test_only_the_recipient_that_failed_is_tried_again(store, check, receiver, end_pauses):
    receiver.url = f"ntfy://127.0.0.1:{receiver.server_port}/ann/bob/eve?mode=private"
    receiver.refuses = "bob"
    store(event(error="boom"))
    for _ in range(3):
        end_pauses()
        check(RULE + "count = 1")
    assert sorted(message["topic"] for message in receiver.received) == ["ann", "eve"]
    receiver.refuses = "nobody"
    end_pauses()
    check(RULE + "count = 1")
    assert [message["topic"] for message in receiver.received[2:]] == ["bob"]


@pytest.mark.slow
def test_a_slow_answer_is_waited_for(store, check, receiver, end_pauses):
    receiver.delay = 4.5
    store(event(error="boom"))
    check(RULE + "count = 1")
    end_pauses()
    assert check(RULE + "count = 1") == ["Alert: Refunds fail"]


def test_a_message_that_gets_no_answer_is_sent_three_times(store, check, receiver, end_pauses):
    receiver.url += "/hang?rto=0.1"
    store(event(error="boom"))
    for _ in range(5):
        end_pauses()
        check(RULE + "count = 1")
    assert eventually(lambda: receiver.tries >= 3) and metric("alert_failures_total") == 3


def test_an_apprise_that_hides_refusals_is_refused(context, monkeypatch):
    monkeypatch.setattr("apprise.__version__", "1.9.4")
    with pytest.raises(SetupError, match=r"Apprise 2\.5"):
        Watcher(context, None, AlertConfig(notify="json://127.0.0.1:1"), "")


def ago(seconds):
    return datetime.now(UTC) - timedelta(seconds=seconds)


FAILING = {"tool_calls": [{"name": "refund", "error": "no"}]}
BRIEF = RULE.replace("failed=true", "finding=tool_error").replace("1h", "1s") + "count = 1"


@pytest.mark.slow
@pytest.mark.parametrize("waits_in", ["queue", "backlog"])
def test_a_finding_that_comes_after_its_window_alerts_once(
    both_databases, store, work, check, waits_in
):
    assert check(BRIEF) == []
    if waits_in == "queue":
        AuditClient().record(**event(**FAILING))
    else:
        store(event(**FAILING))
    time.sleep(2.1)
    assert check(BRIEF) == []
    work()
    assert check(BRIEF) == ["Alert: Refunds fail"]
    check(BRIEF)
    time.sleep(1.1)
    assert check(BRIEF) == ["Alert: Refunds fail", "Resolved: Refunds fail"]


def test_a_score_that_comes_after_its_window_alerts_once(
    both_databases, context, store, work, check
):
    text = RULE.replace("failed=true", "finding=poor") + "count = 1"
    apply_policy(context, "[[rule]]\nname = 'poor'\nwhen = 'run.scores.helpful < 0.5'", "me")
    assert check(text) == []
    imported = [{"kind": "score", "name": "helpful", "value": 0, "at": days_ago(1)}]
    store(*runs("old", 2, created_at=days_ago(2)))
    store(event("imported", created_at=days_ago(2)) | {"notes": imported})
    for event_id, value, titles in [
        ("old-0", 0.9, []),
        ("old-1", 0.1, ["Alert: Refunds fail"]),
        ("old-0", 0.8, ["Alert: Refunds fail", "Resolved: Refunds fail"]),
    ]:
        AuditClient().score(event_id, "helpful", value)
        work()
        assert check(text) == titles


@pytest.mark.slow
def test_an_import_fires_no_alert_for_the_past(store, analyse, check):
    check(BRIEF)
    store(*(event(str(n), **FAILING, created_at=ago(n).isoformat()) for n in (5, 60, 90_000)))
    analyse()
    time.sleep(1.1)
    assert check(BRIEF) == []


@pytest.mark.parametrize("times", [{"created_at": days_ago(30)}, {}])
def test_a_live_run_is_analysed_before_an_import(both_databases, context, store, check, times):
    store(*runs("imported", 250, **times))
    store(event("live", **FAILING))
    if times:
        store(*runs("more", 150, **times))
    Builder(context.settings, context.engine).build_some()
    assert check(BRIEF.replace("1s", "1h")) == ["Alert: Refunds fail"]
