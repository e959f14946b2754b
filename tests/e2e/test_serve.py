"""`serve` as a process, and the examples in the docs."""

import gzip
import json
import os
import re
import select
import shutil
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, HTTPResponse, IncompleteRead
from pathlib import Path

import psutil
import pytest

from agentaudit.api.admission import MAX_DOWNLOADS
from agentaudit.api.app import create_app
from agentaudit.api.health import METRICS
from agentaudit.api.server import LARGE_BODIES, MAX_CONNECTIONS
from agentaudit.shared.system.settings import MIB, Settings
from agentaudit.stack.ports import is_listening
from tests.events import event, fake_key
from tests.servers import agentaudit, eventually, free_port

HTTP_DOC = (Path(__file__).parents[2] / "docs/http.md").read_text(encoding="utf-8")
JSON = {"Content-Type": "application/json"}
LIMIT = 4 * MIB


@pytest.fixture
def serve(spawn, monkeypatch):
    def serve():
        monkeypatch.setenv("AUDIT_MAX_BODY_BYTES", str(LIMIT))
        process = spawn("serve")
        eventually(lambda: "Serving" in process.output() or process.poll() is not None)
        assert process.poll() is None, process.output()
        return process

    return serve


def call(method, path, body=None, headers=JSON):
    with closing(HTTPConnection("127.0.0.1", Settings.load().port, timeout=60)) as connection:
        connection.request(method, path, body, headers)
        reply = connection.getresponse()
        reply.body = reply.read()
        return reply


def begin_post(length, extra="", path="/api/v1/events"):
    """A connection that has sent only the head of a request."""
    connection = socket.create_connection(("127.0.0.1", Settings.load().port), timeout=60)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    connection.sendall(f"{head}Content-Length: {length}\r\n{extra}\r\n".encode())
    return connection


def answer_to(connection):
    reply = HTTPResponse(connection)
    reply.begin()
    return reply.status, json.load(reply)


def test_a_body_past_the_limit_gets_our_413_however_it_is_sent(engine, serve):
    process = serve()
    for extra in ("", "Expect: 100-continue\r\n"):
        with begin_post(LIMIT + 1, extra) as connection:  # the body is never sent
            assert connection.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 413"
            assert answer_to(connection)[1]["reason"] == "too_large"
    # These clients read only after sending everything, with a length and in chunks.
    for body in (bytes(10 * LIMIT), (bytes(MIB) for _ in range(40))):
        reply = call("POST", "/api/v1/events", body)
        assert (reply.status, reply.headers["Content-Type"]) == (413, "application/problem+json")
    closing_after = JSON | {"Connection": "close"}  # as urllib sends it
    assert call("POST", "/api/v1/events", bytes(10 * LIMIT), closing_after).status == 413
    reply = call("POST", "/v1/traces", bytes(LIMIT + 1))
    assert (reply.status, json.loads(reply.body)["code"]) == (413, 8)
    for body in (b"{}".ljust(LIMIT), iter([b"{}", b" " * (LIMIT - 2)])):
        assert call("POST", "/api/v1/events", body).status == 202
    assert "Traceback" not in process.output()


def test_a_large_body_never_goes_to_a_temporary_file(engine, serve, tmp_path, monkeypatch):
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    descriptors = Path(f"/proc/{serve().pid}/fd")  # such a file has no name in its folder
    if not descriptors.exists():
        pytest.skip("needs /proc")
    with begin_post(LIMIT) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8192)
        connection.sendall(json.dumps(event(answer=fake_key())).encode().ljust(LIMIT - 1))
        for _ in range(40):  # each turn of the server's loop reads more of the body
            call("GET", "/healthz")
        for descriptor in descriptors.iterdir():
            with suppress(FileNotFoundError):
                assert not descriptor.readlink().is_relative_to(folder)
        connection.sendall(b" ")
        assert answer_to(connection)[0] == 202


def test_large_bodies_share_a_bounded_memory_and_small_ones_still_pass(engine, serve):
    serve()
    with ExitStack() as stack:
        senders = [stack.enter_context(begin_post(LIMIT)) for _ in range(LARGE_BODIES + 1)]
        for sender in senders:
            sender.sendall(b"{}".ljust(LIMIT - 1))
        (refused,), _, _ = select.select(senders, [], [], 60)
        status, problem = answer_to(refused)
        assert (status, problem["reason"]) == (503, "busy")
        assert call("POST", "/api/v1/events", b"{}".ljust(1000)).status == 202
        senders.remove(refused)
        for sender in senders:
            sender.sendall(b" ")
            assert answer_to(sender)[0] == 202


def test_an_exporter_is_told_in_its_own_format_that_memory_is_full(engine, serve):
    serve()
    with ExitStack() as stack:
        count = LARGE_BODIES + 1
        senders = [stack.enter_context(begin_post(LIMIT, path="/v1/traces")) for _ in range(count)]
        for sender in senders:
            sender.sendall(b"{}".ljust(LIMIT - 1))
        (refused,), _, _ = select.select(senders, [], [], 60)
        status, reply = answer_to(refused)
        assert (status, reply["code"]) == (503, 14)
    assert call("POST", "/v1/traces", b"{}", JSON | {"no_room": "1", "no-room": "1"}).status == 200


def test_what_follows_a_refused_head_is_never_read_as_a_request(engine, serve):
    serve()
    with begin_post(LIMIT + 1) as connection:
        assert answer_to(connection)[0] == 413
        connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert connection.recv(100) == b""


def test_sigterm_finishes_the_request_that_has_begun(engine, serve):
    process = serve()
    with begin_post(2, "Expect: 100-continue\r\n") as connection:
        assert connection.recv(25) == b"HTTP/1.1 100 Continue\r\n\r\n"
        process.terminate()
        server = psutil.Process(process.pid)
        eventually(lambda: all(found.status != "LISTEN" for found in server.net_connections()))
        connection.sendall(b"{}")
        assert answer_to(connection)[0] == 202
    assert process.wait(30) == 0
    assert "Traceback" not in process.output()


def test_it_starts_before_the_database_and_without_redis_and_sees_proxies(serve):
    process = serve()
    assert "agentaudit migrate" in process.output() and "Redis" in process.output()
    assert call("GET", "/readyz").status == 503
    agentaudit("migrate", check=True)
    eventually(lambda: call("GET", "/audit/").status == 200)
    for name in ("X-Forwarded-For", "X-Forwarded-Proto", "Forwarded", "Host"):
        assert call("GET", "/audit/", headers={name: "192.0.2.1"}).status == 403


@pytest.mark.parametrize(
    ("name", "value", "cure"),
    [
        ("AUDIT_HOST", "0.0.0.0", "agentaudit token create"),
        ("AUDIT_REDIS_URL", "localhost:6379", "AUDIT_REDIS_URL"),
        ("AUDIT_DATABASE_URL", "audit.db", "AUDIT_DATABASE_URL"),
        ("AUDIT_DATABASE_URL", "postgresql://li:{key}@127.0.0.1:{port}/a", "AUDIT_DATABASE_URL"),
    ],
)
def test_a_wrong_setting_gets_one_line(monkeypatch, name, value, cure):
    monkeypatch.setenv(name, value.format(key=fake_key(), port=free_port()))
    done = agentaudit("serve")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and cure in line and fake_key() not in line


def test_an_answer_that_breaks_off_is_seen_to_and_logs_no_text(engine, spawn):
    program = """
from agentaudit.api.app import create_app
from agentaudit.api.server import run_server
from agentaudit.shared.system.settings import Settings
from agentaudit.stack.ports import listen

def rows(text):
    yield "first row"
    raise ValueError(text)

app, settings = create_app(), Settings.load()
app.add_url_rule("/rows/<text>", view_func=rows)
run_server(app, settings, listen(settings.host, settings.port))
"""
    process = spawn("-c", program, command=[sys.executable])
    eventually(lambda: is_listening("127.0.0.1", Settings.load().port))
    with pytest.raises(IncompleteRead):
        call("GET", f"/rows/{fake_key()}")
    assert "ValueError" in process.output() and fake_key() not in process.output()


def example(language, holding):
    blocks = re.findall(rf"```{language}\n(.*?)```", HTTP_DOC, re.DOTALL)
    return next(block for block in blocks if holding in block)


@pytest.mark.parametrize("program", ["curl", "node"])
def test_the_docs_examples_store_a_run(serve, work, program):
    if not shutil.which(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    serve()
    token = agentaudit("token", "create", "bot", "--role", "write").stdout.strip()
    command = {
        "curl": ["sh", "-c", example("sh", "curl")],
        "node": ["node", "--input-type=module", "-e", example("js", "fetch")],
    }[program]
    url = f"http://127.0.0.1:{Settings.load().port}"
    variables = {"PATH": os.environ["PATH"], "AUDIT_URL": url, "AUDIT_TOKEN": token}
    printed = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    work()
    reader = agentaudit("token", "create", "li", "--role", "read").stdout.strip()
    log = json.loads(
        call("GET", "/api/v1/logs/1", headers={"Authorization": f"Bearer {reader}"}).body
    )
    assert "30" in log["final_answer"] and log["retrieved_chunks"]
    shown = example("json", "event_ids") if program == "curl" else f"{log['event_id']} queued"
    assert printed.stdout.strip() == shown.strip()


@pytest.mark.quick
def test_the_docs_list_every_route_for_programs_and_every_metric():
    routes = {
        f"{method} {re.sub(r'<[a-z]+:', '<', rule.rule)}"
        for rule in create_app().url_map.iter_rules()
        for method in rule.methods - {"HEAD", "OPTIONS"}
        if not rule.endpoint.startswith(("pages.", "access."))
    }
    assert routes == set(re.findall(r"^\| `((?:GET|POST) .*?)`", HTTP_DOC, re.MULTILINE))
    assert [name for name in METRICS if f"`{name}`" not in HTTP_DOC] == []


def begin_get(path):
    """A connection that asks for something, and reads nothing of the answer."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", Settings.load().port))
    connection.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
    return connection


def test_paused_downloads_and_idle_connections_do_not_hold_up_senders(store, serve):
    store(*(event(f"e-{number}", raw_output="word " * 200_000) for number in range(12)))
    serve()
    with ExitStack() as stack:
        paused = [stack.enter_context(begin_get("/api/v1/export")) for _ in range(80)]
        statuses = Counter(connection.recv(12) for connection in paused)
        assert statuses == {b"HTTP/1.1 200": MAX_DOWNLOADS, b"HTTP/1.1 503": 80 - MAX_DOWNLOADS}
        for number in range(MAX_CONNECTIONS + 50):
            idle = stack.enter_context(
                socket.create_connection(("127.0.0.1", Settings.load().port))
            )
            idle.sendall(b"GET /hea" * (number % 2))
        assert call("POST", "/api/v1/events", json.dumps(event("new"))).status == 202
        assert [call("GET", path).status for path in ("/healthz", "/audit/")] == [200, 200]
    eventually(lambda: call("GET", "/api/v1/export?event_id=e-1").status == 200)


def test_refused_bodies_do_not_add_up_in_memory(engine, spawn):
    process = spawn("serve")
    eventually(lambda: "Serving" in process.output())
    packed = gzip.compress(b"[" + b"[1,2]," * (5 * MIB), 1)
    before = psutil.Process(process.pid).memory_info().rss

    def post(_):
        return call("POST", "/api/v1/events", packed, JSON | {"Content-Encoding": "gzip"}).status

    with ThreadPoolExecutor(10) as pool:
        assert set(pool.map(post, range(10))) == {413}
    assert psutil.Process(process.pid).memory_info().rss - before < 256 * MIB


def test_a_refused_sender_and_a_stalled_reader_are_cut_off_in_the_end(store, spawn):
    store(*(event(f"e-{number}", raw_output="word " * 200_000) for number in range(12)))
    program = """
from agentaudit.api import server
from agentaudit.cli import main

server.LINGER_SECONDS = server.STALL_SECONDS = 1
main(["serve"])
"""
    process = spawn("-c", program, command=[sys.executable])
    eventually(lambda: "Serving" in process.output())
    server = psutil.Process(process.pid)
    with begin_post(1024 * MIB) as refused, begin_get("/api/v1/export") as stalled:
        assert (refused.recv(12), stalled.recv(12)) == (b"HTTP/1.1 413", b"HTTP/1.1 200")
        ports = {one.getsockname()[1] for one in (refused, stalled)}
        eventually(lambda: not ports & {c.raddr.port for c in server.net_connections() if c.raddr})
