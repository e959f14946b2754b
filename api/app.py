"""The app, wired in one place."""

from flask import Flask, g

from agentaudit.api import pages
from agentaudit.api.context import Caller, Services, close_database
from agentaudit.client.outbox import Outbox
from agentaudit.shared.database import open_database
from agentaudit.shared.event import Intake
from agentaudit.shared.redaction import Redactor
from agentaudit.shared.settings import Settings


def create_app(settings: Settings | None = None) -> Flask:
    settings = settings or Settings.load()
    redactor = Redactor(settings)
    app = Flask(__name__, static_folder=None)
    app.extensions["agentaudit"] = Services(
        settings=settings,
        engine=open_database(settings, readonly=True),
        redactor=redactor,
        intake=Intake(settings, redactor),
        outbox=Outbox(settings, patience=2),
    )
    app.teardown_appcontext(close_database)

    @app.before_request
    def guard() -> None:
        g.caller = Caller(None, None)

    # routes
    pages.init_app(app)
    return app
