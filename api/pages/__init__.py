"""The pages. They are rendered on the server, and work without their small scripts."""

from flask import Flask
from jinja2 import StrictUndefined

from agentaudit.api.context import LANGUAGES
from agentaudit.api.pages import (  # noqa: F401 (importing a routes module registers it)
    conversation_routes,
    detail_routes,
    humanize,
    list_routes,
    overview_routes,
    policy_routes,
    preferences,
)
from agentaudit.api.pages.addresses import blueprint
from agentaudit.api.pages.markdown import preview
from agentaudit.api.pages.marking import plain, split_at, with_matches
from agentaudit.shared.checks.conduct import gist_of
from agentaudit.shared.store.facts import label_value
from agentaudit.shared.values.aliases import display
from agentaudit.shared.values.tracebacks import error_causes


def init_app(app: Flask) -> None:
    jinja = app.jinja_env
    jinja.trim_blocks = jinja.lstrip_blocks = True
    jinja.undefined = StrictUndefined
    jinja.add_extension("jinja2.ext.i18n")
    jinja.install_gettext_callables(  # type: ignore[attr-defined]  # the extension adds it
        preferences.translate, preferences.translate_plural, newstyle=True
    )
    jinja.filters.update(humanize.FILTERS, plain=plain, with_matches=with_matches, unmarked=preview)
    jinja.filters.update(error_causes=error_causes, label_value=label_value)
    jinja.filters.update(gist=gist_of, split_at=split_at, display=display)
    jinja.globals.update(preferences.GLOBALS, **policy_routes.GLOBALS, LANGUAGES=LANGUAGES)
    jinja.globals["N_"] = str  # marks a message that is translated later, as in gettext
    app.extensions["agentaudit.queue_monitor"] = list_routes.QueueMonitor()
    app.after_request(preferences.remember)
    app.register_blueprint(blueprint)
