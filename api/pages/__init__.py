"""The list and detail pages. They are drawn on the server; a small script only adds comfort."""

from flask import Flask
from jinja2 import StrictUndefined

from agentaudit.api.pages import catalogs, formats, preferences
from agentaudit.api.pages.health import QueueWatch
from agentaudit.api.pages.marking import plain, with_matches
from agentaudit.api.pages.routes import blueprint

__all__ = ["init_app"]


def init_app(app: Flask) -> None:
    jinja = app.jinja_env
    jinja.trim_blocks = jinja.lstrip_blocks = True
    jinja.undefined = StrictUndefined
    jinja.add_extension("jinja2.ext.i18n")
    jinja.install_gettext_callables(  # type: ignore[attr-defined]  # the extension adds it
        lambda text: catalogs.translate(preferences.language(), text),
        lambda one, many, n: catalogs.translate_plural(preferences.language(), one, many, n),
        newstyle=True,
    )
    jinja.filters.update(formats.FILTERS, plain=plain, with_matches=with_matches)
    jinja.globals.update(preferences.GLOBALS)
    app.extensions["agentaudit.queue_watch"] = QueueWatch()
    app.after_request(preferences.remember)
    app.register_blueprint(blueprint)
