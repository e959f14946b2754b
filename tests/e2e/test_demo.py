import os
import pty
import socket
import subprocess
from datetime import UTC, datetime

import psutil
import pytest

from agentaudit import AuditClient
from agentaudit.demo.samples import record_samples
from agentaudit.testing import capture
from tests.e2e.visits import get, start_demo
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
    eventually(lambda: runs() == len(samples))
    assert "made-up sample runs" in get(f"{demo.url}/audit/overview")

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

    parts = psutil.Process(demo.pid).children()
    assert stop(demo) == 0
    assert len(parts) == 4 and not any(part.is_running() for part in parts)
    assert not opened.exists()  # there was no terminal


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
