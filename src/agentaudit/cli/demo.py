"""`demo`."""

import os
import signal
import sys
import threading
import webbrowser

import click
import waitress

from agentaudit import AuditClient
from agentaudit.demo.chat import create_chat
from agentaudit.demo.desk import record_samples
from agentaudit.demo.model import Model
from agentaudit.shared.disk import create_once
from agentaudit.shared.errors import AuditWriteError, SetupError
from agentaudit.shared.settings import Settings
from agentaudit.stack.ports import is_listening, listen, url_of
from agentaudit.stack.running import running_stack
from agentaudit.stack.supervisor import Part, our_command

LAST_PORT = 65535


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
    prefix = f"/{settings.url_prefix.strip('/')}"
    pages_url = (pages_url or url_of(settings.host, settings.port) + prefix).rstrip("/")
    if chat_only:
        _serve_chat(settings, model, chat_host, port, pages_url)
        return

    listen(settings.host, settings.port).close()
    listen(chat_host, port, "AUDIT_DEMO_PORT").close()
    chat = our_command("demo", "--chat-only", "--chat-host", chat_host, "--pages-url", pages_url)
    with running_stack(settings) as supervisor:
        supervisor.start(Part("The demo chat", chat, lambda: is_listening(chat_host, port)))
        click.echo(f"Demo chat:   {url_of(chat_host, port)}/")
        click.echo(f"Audit pages: {pages_url}/audit/")
        click.echo(f"Data folder: {settings.data_dir}")
        click.echo("Ready. Ctrl-C stops everything.")
        if _someone_is_watching():  # in a thread, since some browsers return only when closed
            address = url_of(chat_host, port)
            threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
        supervisor.watch()


def _serve_chat(
    settings: Settings, model: Model | None, host: str, port: int, pages_url: str
) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    audit = AuditClient()
    done = settings.data_dir / "demo-samples"
    if not done.exists():
        replies = record_samples(audit)
        if error := next((reply.audit_error for reply in replies if reply.audit_error), ""):
            raise AuditWriteError(error)
        create_once(done, b"The demo's sample runs were recorded. Delete this for another set.\n")
        audit.wait(replies[-1].event_id)  # so that the list is not empty at first sight
    listener = listen(host, port, "AUDIT_DEMO_PORT")
    waitress.serve(create_chat(audit, pages_url, model), sockets=[listener], threads=8)


def _someone_is_watching() -> bool:
    """Without a display, `webbrowser` would take over the terminal with a text browser."""
    display = sys.platform == "darwin" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
    return bool(display) and sys.stdout.isatty()
