"""The app, wired in one place."""

from flask import Flask

from agentaudit.api import downloads, health, ingest, logs, notes, openapi, otlp, pages
from agentaudit.api.access import sign_in
from agentaudit.api.access.access_log import log_request, record_access
from agentaudit.api.access.guard import Guard
from agentaudit.api.access.origins import BehindProxy
from agentaudit.api.admission import Admission
from agentaudit.api.context import Services, close_database
from agentaudit.api.problems import error_response
from agentaudit.api.replies import add_headers
from agentaudit.shared.intake.intake import Intake
from agentaudit.shared.queue.outbox import Outbox
from agentaudit.shared.redaction import Redactor
from agentaudit.shared.store.database import open_database
from agentaudit.shared.system.settings import Settings


def create_app(settings: Settings | None = None) -> Flask:
    settings = settings or Settings.load()
    redactor = Redactor(settings)
    app = Flask(__name__, static_folder=None)
    app.extensions["agentaudit"] = services = Services(
        settings=settings,
        engine=open_database(settings, readonly=True),
        redactor=redactor,
        intake=Intake(settings, redactor),
        outbox=Outbox(settings, min_timeout=2),
    )
    app.teardown_appcontext(close_database)
    app.wsgi_app = BehindProxy(app, settings)  # type: ignore[method-assign]
    Guard(app, services)
    app.after_request(log_request)
    app.after_request(add_headers)
    app.after_request(record_access)  # it runs before those two, and may replace the reply
    Admission(app)
    app.before_request(openapi.read_arguments)
    app.register_error_handler(Exception, error_response)

    app.register_blueprint(sign_in.blueprint)
    app.register_blueprint(downloads.evidence)
    app.register_blueprint(downloads.integrity)
    app.register_blueprint(health.blueprint)
    app.register_blueprint(ingest.blueprint)
    app.register_blueprint(logs.blueprint)
    app.register_blueprint(notes.blueprint)
    app.register_blueprint(openapi.blueprint)
    app.register_blueprint(otlp.blueprint)
    pages.init_app(app)
    return app
