"""`demo`."""

import os
import signal
import sys
import threading
import time
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path

import click
import waitress

from agentaudit import AuditClient
from agentaudit.demo.chat import create_chat
from agentaudit.demo.model import Model
from agentaudit.demo.samples import record_refunds, record_samples
from agentaudit.shared.errors import SetupError
from agentaudit.shared.policy.expressions import environment
from agentaudit.shared.store.policies import policy_in_force
from agentaudit.shared.system.disk import create_once
from agentaudit.shared.system.settings import Settings
from agentaudit.stack.ports import is_listening, listen, pages_url_of, url_of
from agentaudit.stack.running import running_stack
from agentaudit.stack.supervisor import Program, our_command
from agentaudit.worker.context import open_context
from agentaudit.worker.policies import apply_policy

LAST_PORT = 65535
AUTHOR = "agentaudit demo"  # of its policy


@click.command()
@click.option("--chat-only", is_flag=True, help="Run only the chat, beside a stack that runs.")
@click.option(
    "--chat-host",
    default="127.0.0.1",
    metavar="ADDRESS",
    help="Where the chat listens. It has no sign-in: change this only in a container.",
)
@click.option("--pages-url", metavar="URL", help="The web app's address, as a browser reaches it.")
def demo(chat_only: bool, chat_host: str, pages_url: str | None) -> None:
    """`up`, plus sample runs and the demo chat."""
    settings = Settings.load()
    model = Model.from_environment()
    port = settings.demo_port or settings.port + 1
    if port > LAST_PORT or (port == settings.port and not chat_only):
        raise SetupError("The chat needs a port of its own. Set AUDIT_DEMO_PORT to a free one.")
    pages_url = (pages_url or pages_url_of(settings)).rstrip("/")
    if chat_only:
        _serve_chat(settings, model, chat_host, port, pages_url)
        return

    listen(settings.host, settings.port).close()
    listen(chat_host, port, "AUDIT_DEMO_PORT").close()
    chat = our_command("demo", "--chat-only", "--chat-host", chat_host, "--pages-url", pages_url)
    with running_stack(settings) as supervisor, _demo_policy(settings):
        supervisor.start(Program("The demo chat", chat, lambda: is_listening(chat_host, port)))
        click.echo(f"Demo chat:   {url_of(chat_host, port)}/")
        click.echo(f"Audit pages: {pages_url}/audit/")
        click.echo(f"Overview:    {pages_url}/audit/overview (with made-up sample runs)")
        click.echo(f"Data folder: {settings.data_dir}")
        click.echo("Ready. Ctrl-C stops everything.")
        if _someone_is_watching():  # in a thread, since some browsers return only when closed
            address = url_of(chat_host, port)
            threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
        supervisor.watch()


@contextmanager
def _demo_policy(settings: Settings) -> Iterator[None]:
    """Have the demo's policy in force for the length of the block, unless that could do harm."""
    try:
        environment()
        if settings.database_url:
            raise SetupError("AUDIT_DATABASE_URL is set, and others may use that database.")
    except SetupError as cause:
        click.echo(f"The demo runs without its policy. {cause}")
        yield
        return
    if not _replace_own_policy(files("agentaudit.demo").joinpath("policy.toml").read_text("utf-8")):
        click.echo("The demo runs without its policy, to keep yours. Try another AUDIT_DATA_DIR.")
    try:
        yield
    finally:
        _replace_own_policy("")


def _replace_own_policy(text: str) -> bool:
    """Apply a policy, unless that would replace a person's."""
    with open_context() as context:
        with context.engine.connect() as connection:
            before = policy_in_force(connection)
        if is_own := before.by == AUTHOR or not before.number:
            apply_policy(context, text, AUTHOR)
    return is_own


def _serve_chat(
    settings: Settings, model: Model | None, host: str, port: int, pages_url: str
) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    audit = AuditClient()
    _record_samples_once(audit, settings.data_dir)
    listener = listen(host, port, "AUDIT_DEMO_PORT")
    chat = create_chat(audit, pages_url, model)
    # Waitress would write a body of over 512 KiB to a temporary file, with any secret in it.
    waitress.serve(chat, sockets=[listener], threads=8, max_request_body_size=256 * 1024)


def _record_samples_once(audit: AuditClient, folder: Path) -> None:
    """Record the samples, unless this folder has them.

    Their end time decides their ids and content. It is saved first, so a start that was cut
    short is followed by the very same runs, which are stored once.
    """
    for name, record in {"demo-samples": record_samples, "demo-refunds": record_refunds}.items():
        pending, done = folder / f"{name}.pending", folder / name
        if not done.exists():
            end = int(create_once(pending, b"%d" % time.time()))
            last = record(audit, datetime.fromtimestamp(end, UTC))
            pending.replace(done)
            audit.wait(last.event_id)  # so that the list is not empty at first sight


def _someone_is_watching() -> bool:
    """Say whether to open a browser. With no display, a text browser would take the terminal."""
    display = sys.platform == "darwin" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
    return bool(display) and sys.stdout.isatty()
