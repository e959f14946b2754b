"""`serve`."""

import click
import waitress

from agentaudit.api.app import create_app
from agentaudit.shared.settings import Settings
from agentaudit.stack.ports import listen


@click.command()
def serve() -> None:
    """Serve the pages and the JSON routes."""
    settings = Settings.load()
    app = create_app(settings)
    waitress.serve(app, sockets=[listen(settings.host, settings.port)])
