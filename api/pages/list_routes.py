"""The list page, and the news that an open one asks for."""

from flask import abort, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from agentaudit.api.access.access_log import note_shown
from agentaudit.api.access.decorators import monitors
from agentaudit.api.context import log_reader
from agentaudit.api.pages import preferences
from agentaudit.api.pages.blueprint import blueprint
from agentaudit.api.pages.queue_banner import queue_warnings
from agentaudit.shared.store.queries import Choices, FilterError, Filters, LogReader

MAX_SUGGESTIONS = 6

_NOT_NARROWING = ("deep", "tz", "limit", "cursor")


@blueprint.get("/")
def home() -> ResponseReturnValue:
    return redirect(url_for("pages.index"))


@blueprint.get("/audit/")
def index() -> ResponseReturnValue:
    reader, query = log_reader(), _query()
    choices = reader.choices()
    common = {
        "query": query,
        "narrowed": any(name not in _NOT_NARROWING for name in query),
        "choices": choices,
        "warnings": queue_warnings(),
    }
    try:
        filters = Filters.from_query(query)
    except FilterError as error:
        return render_template("list.html", **common, error=error), 400
    latest_id = reader.latest_id()  # first, so that no run slips between the page and the notice
    page, stats = reader.page_with_stats(filters)
    note_shown([item.id for item in page.items], "list")
    return render_template(
        "list.html",
        **common,
        error=None,
        filters=filters,
        page=page,
        stats=stats,
        latest_id=latest_id,
        suggestions=_suggestions(reader, choices, filters.q.strip()),
    )


@blueprint.get("/audit/arrivals")
@monitors
def arrivals() -> ResponseReturnValue:
    """Return the queue's banners as they are now, and the notice of new runs if there are any."""
    try:
        filters = Filters.from_query(_query())
    except FilterError as error:
        abort(400, str(error))
    count, is_all = log_reader().count_newer(request.args.get("after", 0, type=int), filters)
    return render_template("arrivals.html", count=count, is_all=is_all, warnings=queue_warnings())


def _query() -> dict[str, list[str]]:
    """Return the URL's filters. Its dates are in the reader's zone, unless it names another."""
    query = {"tz": [preferences.zone().key]}
    for name in filter(Filters.accepts, request.args):
        if values := list(dict.fromkeys(filter(None, request.args.getlist(name)))):
            query[name] = values
    return query


def _suggestions(reader: LogReader, choices: Choices, text: str) -> list[tuple[str, str]]:
    """Return the filters, as name and value, that someone who searched for this may have meant."""
    if not text:
        return []
    found = []
    number = text.removeprefix("#")
    if number.isascii() and number.isdigit() and len(number) < 19 and reader.has_log(int(number)):
        found.append(("id", number))
    for name in ("event_id", "conversation_id", "user_id"):
        if reader.first_time(Filters.from_query({name: text}), newest=True):
            found.append((name, text))
    named = [("tool", tool, tool) for tool in choices.tools]
    named += [("model_name", model, model) for model in choices.models]
    for scenario_id, title in choices.scenarios.items():
        named += [("scenario_id", scenario_id, scenario_id), ("scenario_id", scenario_id, title)]
    for name, value, label in sorted(named, key=lambda choice: len(str(choice[2]))):
        if text.casefold() in str(label).casefold():
            found.append((name, value))
    return list(dict.fromkeys(found))[:MAX_SUGGESTIONS]
