"""The client over HTTP, against the real app and against servers that misbehave."""

import datetime
import hashlib
import io
import ipaddress
import json
import logging
import ssl
import threading
import time
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from click.testing import CliRunner
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from werkzeug import Request, Response
from werkzeug.serving import make_server

from agentaudit import AuditClient, AuditWriteError, SetupError
from agentaudit.cli import main
from agentaudit.shared.queue import keys, outbox
from agentaudit.shared.store.queries.exporting import FORMATS
from agentaudit.shared.store.records import read_notes, read_scores
from agentaudit.shared.store.tables import logs
from tests.events import event, fake_key
from tests.servers import eventually, free_port


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(outbox, "DRAIN_EVERY_SECONDS", 0.05)
    monkeypatch.setattr(outbox, "NEEDS_FIX_RETRY_SECONDS", 0.05)


@pytest.fixture
def serve():
    """Serve a WSGI app on loopback. The server's `requests` are all that it was sent."""
    servers = []

    def serve(app, port=0, tls=None):
        def recording(environ, start_response):
            request = Request(environ)
            environ["wsgi.input"] = io.BytesIO(request.get_data())
            server.requests.append(request)
            return server.inner(environ, start_response)

        server = make_server("127.0.0.1", port, recording, threaded=True, ssl_context=tls)
        server.requests, server.inner = [], app
        server.url = f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return server

    yield serve
    for server in servers:
        server.shutdown()


@pytest.fixture
def server(redis_server, web, serve):
    return serve(web.application)


@pytest.fixture
def token(make_token):
    return make_token("agent", "write")


@pytest.fixture
def agent_dir(tmp_path):
    return tmp_path / "agent"


@pytest.fixture
def connect(agent_dir):
    def connect(url, token, **settings):
        settings = {"redis_timeout_seconds": 5, "data_dir": agent_dir} | settings
        return AuditClient(server_url=url, token=token, **settings)

    return connect


def spooled(folder):
    return list(folder.rglob("*.job"))


def stored_ids(engine):
    with engine.connect() as connection:
        return sorted(connection.scalars(sa.select(logs.c.event_id)))


@pytest.mark.parametrize("event_id", ["e", "/a b/../?x#%2F\n订单", fake_key(3), "x" * 200, 7])
def test_a_run_is_redacted_sent_and_followed(server, token, connect, work, event_id):
    audit = connect(server.url, token)
    receipt = audit.record(**event(event_id, user_input=fake_key(), conversation_id=fake_key(2)))
    assert (receipt.state, audit.status(event_id).state) == ("queued", "queued")
    work()
    assert audit.wait(event_id).log_id == audit.wait(receipt.event_id).log_id == 1
    assert audit.poll_failures(fake_key(2)) == []
    assert audit.status("never sent").state == audit.status("").state == "unknown"
    sent = "".join(f"{request.url} {request.data}" for request in server.requests)
    assert [seed for seed in (0, 2, 3) if fake_key(seed) in sent] == []


@pytest.mark.parametrize("conversation", ["c", None])
def test_a_failure_is_polled_once(server, token, connect, work, conversation):
    audit = connect(server.url, token)
    for answer in ("yes", "no"):
        audit.record(**event("same", answer=answer, conversation_id=conversation))
    work()
    [failure] = audit.poll_failures(conversation)
    assert (failure.event_id, failure.will_retry) == ("same", False)
    assert audit.poll_failures(conversation) == audit.poll_failures("other") == []


@pytest.mark.parametrize("through_spool", [False, True])
def test_feedback_is_redacted_and_stored_once(
    server, token, connect, agent_dir, work, engine, through_spool
):
    app, audit = server.inner, connect(server.url, token)

    def lose_the_answer(environ, start_response):
        app(environ, lambda *_: None)
        return Response(status=504)(environ, start_response)

    if through_spool:
        server.inner = lose_the_answer
    receipt = audit.feedback("e", "down", f"不对 {fake_key()}")
    assert receipt.state == ("spooled" if through_spool else "queued")
    audit.record(**event("e"))
    server.inner = app
    eventually(lambda: not spooled(agent_dir))
    work()
    assert audit.wait(receipt.event_id).state == "stored"
    with engine.connect() as connection:
        [note] = read_notes(connection, [1])[1]
    assert (note.note_id, note.value, note.text[:2]) == (receipt.event_id, "down", "不对")
    assert not any(fake_key().encode() in request.data for request in server.requests)


def test_a_score_is_sent_over_http(server, token, connect, work, store, engine):
    store(event())
    assert connect(server.url, token).score("e-1", "safe", False).state == "queued"
    work()
    with engine.connect() as connection:
        assert read_scores(connection, 1) == {"safe": False}


def test_the_environment_chooses_the_server_and_an_argument_overrides_it(
    server, token, redis_server, monkeypatch
):
    monkeypatch.setenv("AUDIT_SERVER_URL", server.url + "/")
    monkeypatch.setenv("AUDIT_TOKEN", token)
    assert AuditClient().record(**event("one")).state == "queued"
    assert AuditClient(redis_url=redis_server.url).record(**event("two")).state == "queued"
    assert (len(server.requests), redis_server.client.llen(keys.QUEUE)) == (1, 2)


def test_a_spool_goes_only_to_its_own_destination(
    server, serve, token, connect, agent_dir, redis_server, work, engine
):
    port = free_port()
    late = connect(f"http://127.0.0.1:{port}", token)
    assert late.record(**event("for-late")).state == "spooled"
    assert late.status("for-late").state == "spooled"
    redis_server.kill()
    AuditClient(data_dir=agent_dir).record(**event("for-redis"))

    connect(server.url, token)._outbox.drain()
    assert (len(spooled(agent_dir)), server.requests) == (2, [])
    redis_server.start()
    AuditClient(data_dir=agent_dir)._outbox.drain()
    work()
    assert stored_ids(engine) == ["for-redis"]

    serve(server.inner, port)
    eventually(lambda: not spooled(agent_dir))
    work()
    assert stored_ids(engine) == ["for-late", "for-redis"]


def test_a_revoked_token_is_reported_and_a_new_one_sends_what_waited(
    server, token, revoke, make_token, connect, agent_dir, caplog
):
    caplog.set_level(logging.DEBUG)
    revoke("agent")
    audit = connect(server.url, token)
    assert audit.record(**event("e", conversation_id="c")).state == "spooled"
    [failure] = audit.poll_failures("c")
    assert failure.will_retry and "revoked" in failure.error and "AUDIT_TOKEN" in caplog.text
    assert audit.status("e").error == failure.error
    assert audit.poll_failures("c") == []
    kept = "".join(f"{path} {path.read_text()}" for path in spooled(agent_dir))
    assert token not in kept + caplog.text + failure.error + repr(audit._settings)

    renewed = connect(server.url, make_token("renewed", "write"))
    eventually(lambda: renewed.status("e").state == "queued")


@pytest.mark.parametrize("through_spool", [False, True])
def test_a_refused_event_is_reported_kept_and_blocks_nothing(
    server, make_token, connect, agent_dir, work, engine, through_spool
):
    audit = connect(server.url, make_token("narrow", "write", "refunds"))
    app = server.inner
    if through_spool:
        server.inner = Response(status=503)
    for number in range(5):
        scenario = "other" if number == 1 else "refunds"
        audit.record(**event(f"e-{number}", scenario_id=scenario, conversation_id="c"))
    server.inner = app

    status = audit.wait("e-1", timeout=60)
    assert status.state == "failed" and "scenario" in status.error
    [failure] = audit.poll_failures("c")
    assert (failure.event_id, failure.will_retry) == ("e-1", False)
    assert audit.poll_failures("c") == []
    eventually(lambda: len(spooled(agent_dir)) == 1)
    work()
    assert stored_ids(engine) == ["e-0", "e-2", "e-3", "e-4"]

    wider = connect(server.url, make_token("wider", "write"))
    eventually(lambda: wider.status("e-1").state == "queued")
    eventually(lambda: audit.status("e-1").state == "unknown")  # it is outside this token's scope


def test_an_event_that_breaks_the_server_blocks_nothing(server, token, connect, redis_server):
    app = server.inner
    server.inner = Response(status=502)
    audit = connect(server.url, token)
    for name in ("poison", "a", "b"):
        audit.record(**event(name))

    def fragile(environ, start_response):
        breaks = b"poison" in environ["wsgi.input"].getvalue()
        return (Response(status=500) if breaks else app)(environ, start_response)

    server.inner = fragile
    eventually(lambda: redis_server.client.llen(keys.QUEUE) == 2)
    assert audit.status("poison").state == "spooled"


def test_send_names_each_refused_line_and_spools_nothing(
    server, make_token, work, engine, data_dir, monkeypatch
):
    monkeypatch.setenv("AUDIT_SERVER_URL", server.url)
    monkeypatch.setenv("AUDIT_TOKEN", make_token("narrow", "write", "refunds"))
    events = [event("a"), event("b", scenario_id="other"), event("c")]
    lines = "\n".join(map(json.dumps, events))
    result = CliRunner().invoke(main, ["send", "-"], lines)
    assert (result.exit_code, result.stdout) == (1, "Events: 2 queued, 1 refused.\n")
    assert "line 2: The audit server refused it" in result.stderr
    work()
    assert stored_ids(engine) == ["a", "c"]

    monkeypatch.setenv("AUDIT_TOKEN", fake_key())
    result = CliRunner().invoke(main, ["send", "-"], lines)
    assert result.exit_code == 1 and "Stopped at line 1" in result.stderr
    assert "AUDIT_TOKEN" in result.stderr and spooled(data_dir) == []


def test_with_no_spool_a_refusal_is_raised(server, make_token, connect):
    audit = connect(server.url, make_token("narrow", "write", "other"), max_spool_bytes=0)
    with pytest.raises(AuditWriteError, match=r"was not recorded.*HTTP 403"):
        audit.record(**event())


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_a_redirect_is_not_followed(serve, connect, status):
    elsewhere = serve(Response(status=202))
    server = serve(Response(status=status, headers={"Location": elsewhere.url}))
    audit = connect(server.url, fake_key())
    assert audit.record(**event()).state == "spooled"
    assert "redirect" in audit.poll_failures()[0].error
    assert elsewhere.requests == []


@pytest.mark.parametrize(
    ("body", "status"),
    [("<html>Sign in</html>", 200), ("", 202), ("{}", 202), ('{"event_ids": 1}', 202), ("[]", 404)],
)
def test_another_servers_answer_is_no_receipt(serve, connect, agent_dir, body, status):
    audit = connect(serve(Response(body, status)).url, "")
    assert audit.record(**event("e")).state == "spooled"
    audit._outbox.drain()
    assert "AUDIT_SERVER_URL" in audit.status("e").error
    assert len(spooled(agent_dir)) == 1


def test_a_server_that_echoes_the_token_does_not_get_it_logged(serve, connect, caplog):
    token = "plainword"
    audit = connect(serve(Response(f'{{"detail": "no {token}\\n here"}}', 401)).url, token)
    audit.record(**event())
    assert "no … here" in caplog.text and token not in caplog.text


@pytest.mark.parametrize(
    ("status", "wait"), [(429, "60"), (503, "60"), (503, "Fri, 01 Jan 2100 00:00:00 GMT")]
)
def test_retry_after_is_obeyed(server, token, connect, monkeypatch, status, wait):
    app, server.inner = server.inner, Response(status=status, headers={"Retry-After": wait})
    audit = connect(server.url, token)
    assert audit.record(**event("e")).state == "spooled"
    server.inner = app
    audit._outbox.drain()
    assert (audit.status("e").state, len(server.requests)) == ("spooled", 1)

    later = SimpleNamespace(monotonic=lambda: time.monotonic() + 3600)
    monkeypatch.setattr("agentaudit.client.http_transport.time", later)
    eventually(lambda: audit.status("e").state == "queued")


def test_a_spool_that_1_1_named_after_localhost_is_sent(server, token, connect, agent_dir):
    app, server.inner = server.inner, Response(status=502)
    connect(server.url, token).record(**event("e"))
    digest = hashlib.sha256(f"localhost {server.server_port} ".encode()).hexdigest()[:12]
    folder = spooled(agent_dir)[0].parent
    folder.rename(folder.with_name(f"localhost-{server.server_port}-{digest}"))
    server.inner = app
    audit = connect(server.url, token)
    eventually(lambda: audit.status("e").state == "queued")


def test_a_hanging_server_is_waited_for_once(serve, connect):
    release = threading.Event()
    server = serve(lambda *arguments: release.wait(60) and Response(status=503)(*arguments))
    audit = connect(server.url, "", redis_timeout_seconds=0.1)
    assert {audit.record(**event(name)).state for name in "abc"} == {"spooled"}
    assert audit.poll_failures() == []
    eventually(lambda: server.requests)
    assert sum(b"event_id" in request.data for request in server.requests) == 1
    release.set()


@pytest.fixture
def certificate(tmp_path):
    key = ec.generate_private_key(ec.SECP256R1())
    name, now = x509.Name.from_rfc4514_string("CN=test"), datetime.datetime.now(datetime.UTC)
    day = datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    address = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    builder = builder.add_extension(x509.SubjectAlternativeName([address]), critical=False)
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    path = tmp_path / "server.pem"
    path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem) + private)
    return path


def test_https_needs_a_trusted_certificate(server, serve, token, connect, certificate, monkeypatch):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate)
    secure = serve(server.inner, tls=tls)
    doubting = connect(secure.url, token)
    assert doubting.record(**event("e")).state == "spooled"
    assert "certificate" in doubting.status("e").error and secure.requests == []

    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert connect(secure.url, token).record(**event()).state == "queued"


@pytest.mark.parametrize(
    "url",
    ["127.0.0.1:1", "ftp://127.0.0.1", "http://", "http://127.0.0.1:x", "http://a:b@127.0.0.1:1"],
)
def test_a_wrong_url_is_refused_at_once(url):
    with pytest.raises(SetupError, match="AUDIT_SERVER_URL"):
        AuditClient(server_url=url)


def test_a_token_cannot_add_a_header():
    with pytest.raises(SetupError, match="AUDIT_TOKEN") as caught:
        AuditClient(server_url=f"http://127.0.0.1:{free_port()}", token=f"{fake_key()}\r\nX: y")
    assert fake_key() not in str(caught.value)


def test_export_asks_the_server(server, make_token, store, analyse, monkeypatch, tmp_path):
    store(event("a", metadata={"k": "值"}), event("b"), event("c", scenario_id="hr"))
    analyse()
    reader, writer = make_token("li", "read", "refunds"), make_token("agent", "write")
    monkeypatch.setenv("AUDIT_SERVER_URL", server.url)
    monkeypatch.setenv("AUDIT_DATA_DIR", str(tmp_path / "laptop"))
    monkeypatch.delenv("AUDIT_REDIS_URL")

    def export(token, *options):
        return CliRunner().invoke(main, ["export", *map(str, options)], env={"AUDIT_TOKEN": token})

    for options, ids in [([], "ab"), (["--meta", "k=值", "--not-failed"], "a"), (["--failed"], "")]:
        result = export(reader, *options)
        found = "".join(json.loads(line)["event_id"] for line in result.stdout.splitlines())
        assert (result.exit_code, found) == (0, ids)
    assert export(reader, "--format", "csv").stdout.count("\n") == 3
    for token, cause in [(writer, "HTTP 403"), ("wrong", "Check AUDIT_TOKEN")]:
        result = export(token, "-o", tmp_path / "logs.jsonl")
        assert (result.exit_code, cause in result.stderr) == (1, True)

    def breaks_off(logs, zone):
        yield b"x" * 200_000
        raise ConnectionError

    monkeypatch.setitem(FORMATS, "jsonl", FORMATS["jsonl"]._replace(write=breaks_off))
    assert "broke off" in export(reader, "-o", tmp_path / "logs.jsonl").stderr
    assert list(tmp_path.glob("l[oa]*")) == []
