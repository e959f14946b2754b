"""The list page, and its notice of new runs."""

from typing import Any

from flask import abort, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from agentaudit.api.access.access_log import note_shown
from agentaudit.api.access.decorators import monitors
from agentaudit.api.context import log_reader
from agentaudit.api.pages import preferences
from agentaudit.api.pages.blueprint import blueprint
from agentaudit.api.pages.queue_banner import queue_warning
from agentaudit.shared.store.queries import FilterError, Filters

_NOT_NARROWING = ("deep", "tz", "limit", "cursor")


@blueprint.get("/")
def home() -> ResponseReturnValue:
    return redirect(url_for("pages.index"))


@blueprint.get("/audit/")
def index() -> ResponseReturnValue:
    reader, query = log_reader(), _query()
    common = {
        "query": query,
        "narrowed": any(name not in _NOT_NARROWING for name in query),
        "choices": reader.choices(),
        "warning": queue_warning(),
    }
    try:
        filters = Filters.from_query(query)
    except FilterError as error:
        return render_template("list.html", **common, error=error), 400
    latest_id = reader.latest_id()  # first, so that no run slips between the page and the notice
    page = reader.page(filters)
    note_shown([item.id for item in page.items], "list")
    found = {"page": page, "stats": reader.stats(filters), "latest_id": latest_id}
    return render_template("list.html", **common, **found, filters=filters, error=None)


@blueprint.get("/audit/arrivals")
@monitors
def arrivals() -> ResponseReturnValue:
    """Return the text of the notice, which is empty if no run has arrived."""
    try:
        filters = Filters.from_query(_query())
    except FilterError as error:
        abort(400, str(error))
    count = log_reader().count_newer(request.args.get("after", 0, type=int), filters)
    return render_template("arrivals.html", count=count)


def _query() -> dict[str, Any]:
    """Return the URL's filters. Its dates are in the reader's zone, unless it names another."""
    query: dict[str, Any] = {"tz": preferences.zone().key}
    for name in filter(Filters.accepts, request.args):
        if values := tuple(filter(None, request.args.getlist(name))):
            query[name] = values[0] if len(values) == 1 else values
    return query
