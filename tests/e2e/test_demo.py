import os
import pty
import socket
import subprocess
from datetime import UTC, datetime

import psutil
import pytest

from agentaudit import AuditClient
from agentaudit.demo.samples import record_refunds, record_samples
from agentaudit.testing import capture
from tests.e2e.visits import get, start_demo
from tests.policies import ABOVE_PRICE
from tests.servers import AGENTAUDIT, agentaudit, eventually, free_port, stop


@pytest.fixture
def opened(tmp_path, monkeypatch):
    """The file in which a stand-in for the user's browser writes the address that it is given."""
    browser = tmp_path / "browser"
    browser.write_text('#!/bin/sh\necho "$1" > "$0.new" && mv "$0.new" "$0.opened"\n')
    browser.chmod(0o755)
    monkeypatch.setenv("BROWSER", str(browser))
    monkeypatch.setenv("DISPLAY", "none")
    return tmp_path / "browser.opened"


def test_samples_are_made_once_and_the_chat_is_supervised(spawn, monkeypatch, opened):
    demo = start_demo(spawn, monkeypatch)
    assert demo.chat_url in demo.output()

    def runs():
        return get(f"{demo.url}/api/v1/stats")["total"]["runs"]

    with capture() as samples:
        record_samples(AuditClient(), datetime.now(UTC))
        record_refunds(AuditClient(), datetime.now(UTC))
    eventually(lambda: runs() == len(samples))
    assert "made-up sample runs" in get(f"{demo.url}/audit/overview")

    def refunds(tool):
        actions = get(f"{demo.url}/api/v1/actions?tool={tool}")["items"][::-1]
        return [(one["about"][0][-1], one["outcome"], one["findings"]) for one in actions]

    story = [
        ("1", "done", []),
        ("2", "done", []),
        ("3", "done", ["unconfirmed_action"]),
        ("4", "done", ["refund_above_price", "unconfirmed_action"]),
        ("5", "done", ["untrusted_destination"]),
        ("6", "unknown", []),
        ("6", "done", []),
    ]
    eventually(lambda: refunds("juniper_refund_usd") == refunds("juniper_refund_cny") == story)
    total = get(f"{demo.url}/api/v1/stats")["total"]
    assert total["cost_usd"] > 0 and not total["unpriced"]

    def chats():
        return [p for p in psutil.Process(demo.pid).children() if "--chat-only" in p.cmdline()]

    def chat_answers():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(os.environ["AUDIT_DEMO_PORT"]))) == 0

    [first] = chats()
    first.kill()
    eventually(lambda: "The demo chat ended" in demo.output() and chat_answers())
    reply = get(f"{demo.chat_url}/ask", body={"question": "Is shipping free?"})
    assert "Is shipping free?" in get(f"{demo.chat_url}/log/{reply['event_id']}")
    assert runs() == len(samples) + 1
    with socket.create_connection(("127.0.0.1", int(os.environ["AUDIT_DEMO_PORT"])), 60) as sender:
        sender.sendall(b"POST /ask HTTP/1.1\r\nHost: localhost\r\nContent-Length: 600000\r\n\r\n")
        assert sender.recv(12) == b"HTTP/1.1 413"  # before any of it could reach a temporary file

    parts = psutil.Process(demo.pid).children()
    assert stop(demo) == 0
    assert len(parts) == 4 and not any(part.is_running() for part in parts)
    assert not opened.exists()  # there was no terminal
    assert agentaudit("policy", "show").stdout == ""


@pytest.fixture
def no_samples(data_dir):
    (data_dir / "demo-samples").write_text("0")


def test_a_teams_policy_is_kept_whenever_it_was_applied(spawn, monkeypatch, no_samples, tmp_path):
    (tmp_path / "ours.toml").write_text(ABOVE_PRICE)
    demo = start_demo(spawn, monkeypatch)
    assert agentaudit("policy", "apply", str(tmp_path / "ours.toml")).returncode == 0
    assert stop(demo) == 0
    before = agentaudit("policy", "show")

    demo = start_demo(spawn, monkeypatch)
    assert "without its policy, to keep yours" in demo.output()
    assert stop(demo) == 0
    after = agentaudit("policy", "show")
    assert (after.stdout, after.stderr) == (ABOVE_PRICE, before.stderr)


def test_a_named_database_gets_no_policy(spawn, monkeypatch, no_samples, tmp_path):
    monkeypatch.setenv("AUDIT_DATABASE_URL", f"sqlite:///{tmp_path}/shared.db")
    demo = start_demo(spawn, monkeypatch)
    assert "without its policy. AUDIT_DATABASE_URL is set" in demo.output()
    assert "No policy is in force" in agentaudit("policy", "show").stderr


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux ends the parts with their parent")
def test_the_base_install_runs_where_a_demo_was_killed(spawn, monkeypatch, no_samples, tmp_path):
    killed = start_demo(spawn, monkeypatch)
    parts = psutil.Process(killed.pid).children()
    killed.kill()
    eventually(lambda: not any(map(is_alive, parts)))
    assert "juniper_refund" in agentaudit("policy", "show").stdout

    (tmp_path / "cel_expr_python.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    (tmp_path / "none.toml").write_text("# No rules")
    assert agentaudit("policy", "apply", tmp_path / "none.toml").returncode == 0

    demo = start_demo(spawn, monkeypatch)
    [line] = [line for line in demo.output().splitlines() if "without its policy" in line]
    assert "agentaudit[policy]" in line
    eventually(lambda: get(f"{demo.url}/api/v1/actions?finding=untrusted_destination")["items"])


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_in_a_terminal_with_a_display_it_opens_the_chat(monkeypatch, opened):
    port = free_port()
    monkeypatch.setenv("AUDIT_DEMO_PORT", str(port))
    screen, terminal = pty.openpty()
    demo = subprocess.Popen([*AGENTAUDIT, "demo"], stdout=terminal)
    try:
        eventually(opened.exists)
    finally:
        stop(demo)
        os.close(screen)
        os.close(terminal)
    assert opened.read_text() == f"http://127.0.0.1:{port}\n"


def test_a_chat_port_in_use_gets_one_line_and_starts_nothing(monkeypatch, data_dir):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("AUDIT_DEMO_PORT", str(taken.getsockname()[1]))
        done = agentaudit("demo")
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and "in use" in line and "AUDIT_DEMO_PORT" in line
    assert not list(data_dir.iterdir())
