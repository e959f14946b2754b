"""The overview page: totals, charts and tables for a period and filters."""

from datetime import date, datetime, timedelta
from typing import Any

from flask import render_template, request
from flask.typing import ResponseReturnValue

from agentaudit.api.context import log_reader
from agentaudit.api.pages import preferences
from agentaudit.api.pages.blueprint import blueprint
from agentaudit.api.pages.overview import Links, Options, build_overview
from agentaudit.api.problems import Problem
from agentaudit.shared.store.queries import FilterError, Filters, LogReader

DEFAULT_DAYS = 14
PRESET_DAYS = (1, 7, 14, 30, 90)


@blueprint.get("/audit/overview")
def overview() -> ResponseReturnValue:
    reader = log_reader()
    today = datetime.now(preferences.zone()).date()
    presets = {days: _last_days(days, today) for days in PRESET_DAYS}
    context: dict[str, Any] = {"choices": reader.choices(), "presets": presets}
    try:
        options = Options.from_query(request.args)
        query = _query(reader, options, today)
        filters = Filters.from_query(query)
    except FilterError as error:
        raise Problem(400, "bad_request", str(error), place=error.parameter) from None
    links = Links(query, filters, options)
    view = build_overview(reader, filters, options)
    return render_template("overview.html", **context, view=view, links=links, options=options)


def _query(reader: LogReader, options: Options, today: date) -> dict[str, Any]:
    """Return the URL's filters, with the reader's zone and the default period if it names none."""
    query: dict[str, Any] = {"tz": (preferences.zone().key,)} | Filters.parameters_of(request.args)
    for name in ("cursor", "limit"):
        query.pop(name, None)
    if options.all_time or "since" in query or "until" in query:
        return query
    last_day = today
    newest = reader.first_time(Filters.from_query(query | {"until": str(today)}), newest=True)
    if newest and newest.date() <= today - timedelta(days=DEFAULT_DAYS):
        last_day = newest.date()  # or else old runs that were just imported would show nothing
    return query | {name: (day,) for name, day in _last_days(DEFAULT_DAYS, last_day).items()}


def _last_days(days: int, last_day: date) -> dict[str, str]:
    first_day = last_day - timedelta(days=days - 1)
    return {"since": first_day.isoformat(), "until": last_day.isoformat()}
