"""The list, the notice of new runs, and one run."""

from flask import Blueprint, abort, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from agentaudit.api.access.decorators import monitors
from agentaudit.api.context import caller, database, log_reader, services
from agentaudit.api.integrity import check_log, erasure_of
from agentaudit.api.pages import preferences
from agentaudit.api.pages.detail import build_detail_view
from agentaudit.api.pages.health import queue_trouble
from agentaudit.api.pages.traces import trace_of
from agentaudit.api.problems import Problem
from agentaudit.shared.store.queries import FilterError, Filters

blueprint = Blueprint(
    "pages",
    __name__,
    template_folder="templates",
    static_folder="static",
    static_url_path="/audit/static",
)

_NOT_NARROWING = ("deep", "tz", "limit", "cursor")


@blueprint.get("/")
def home() -> ResponseReturnValue:
    return redirect(url_for("pages.index"))


@blueprint.get("/audit/")
def index() -> ResponseReturnValue:
    reader, query = log_reader(), _query()
    frame = {
        "query": query,
        "narrowed": any(name not in _NOT_NARROWING for name in query),
        "choices": reader.choices(),
        "trouble": queue_trouble(),
    }
    try:
        filters = Filters.from_query(query)
    except FilterError as error:
        return render_template("list.html", **frame, error=error), 400
    latest_id = reader.latest_id()  # first, so that no run slips between the page and the notice
    found = {"page": reader.page(filters), "stats": reader.stats(filters), "latest_id": latest_id}
    return render_template("list.html", **frame, **found, filters=filters, error=None)


@blueprint.get("/audit/arrivals")
@monitors
def arrivals() -> ResponseReturnValue:
    """The words of the notice, or nothing."""
    try:
        filters = Filters.from_query(_query())
    except FilterError as error:
        abort(400, str(error))
    count = log_reader().count_newer(request.args.get("after", 0, type=int), filters)
    return render_template("arrivals.html", count=count)


@blueprint.get("/audit/<int:log_id>/")
def detail(log_id: int) -> ResponseReturnValue:
    reader = log_reader()
    log = reader.get(log_id)
    if log is None:
        # Its scenario went with it, so a scoped token cannot be told that it ever was.
        erased_at = erasure_of(database(), log_id) if caller().scope.is_everything else None
        if erased_at is None:
            raise Problem(404, "not_found", "There is no such log.")
        return render_template("erased.html", log_id=log_id, erased_at=erased_at), 410
    view = build_detail_view(log, reader)
    return render_template(
        "detail.html",
        view=view,
        integrity=check_log(database(), services().settings, log_id),
        neighbours=reader.neighbours(view.log),
        turns=reader.conversation(view.log),
        trace=trace_of(view.log, reader, database()),
    )


def _query() -> dict[str, str]:
    """The filters in the URL. Its dates are in the reader's zone, unless it names another."""
    given = {name: value for name in Filters.model_fields if (value := request.args.get(name))}
    return {"tz": preferences.zone().key} | given
