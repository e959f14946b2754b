"""The pages' blueprint, and a page's one state: the filters and the zone in its address."""

from contextlib import suppress
from datetime import datetime, time, timedelta
from typing import Any, TypeVar

from flask import Blueprint, request

from agentaudit.api.pages import preferences
from agentaudit.shared.store.queries import Filters
from agentaudit.shared.store.queries.filters import SINGLE

blueprint = Blueprint(
    "pages",
    __name__,
    template_folder="templates",
    static_folder="static",
    static_url_path="/audit/static",
)

PRESET_DAYS = (1, 7, 14, 30, 90)

Query = dict[str, tuple[str, ...]]
SomeFilters = TypeVar("SomeFilters", bound=Filters)


def given_query(kind: type[Filters] = Filters) -> Query:
    """Return the address's filters. Its dates are in the reader's zone, unless it names another."""
    query: Query = {"tz": (preferences.zone().key,)}
    for name in filter(kind.accepts, request.args):
        if values := tuple(dict.fromkeys(filter(None, request.args.getlist(name)))):
            query[name] = values[:1] if name in SINGLE else values
    return query


def read_query(kind: type[SomeFilters], query: Query) -> tuple[SomeFilters, Query]:
    """Return the filters, and the query with its times as a form's fields can hold them."""
    filters, query = kind.from_query(query), dict(query)
    for name, time_of_a_date in (("since", time.min), ("until", time.max)):
        if moment := getattr(filters, name):
            with suppress(OverflowError):  # the first and last hours of the calendar
                query[name] = (written(moment.astimezone(filters.zone), time_of_a_date),)
    return filters, query


def written(moment: datetime, time_of_a_date: time) -> str:
    """Return a time as a filter takes it: as a plain date, if that means the same."""
    if moment.time() == time_of_a_date and not moment.fold:
        return moment.date().isoformat()
    return moment.isoformat()


def last_days(days: int, last: datetime) -> dict[str, str]:
    return {"since": str(last.date() - timedelta(days=days - 1)), "until": str(last.date())}


@blueprint.app_template_global()
def periods() -> dict[int, dict[str, str]]:
    """Return the filters of the periods on offer, by their days."""
    return {days: last_days(days, datetime.now(preferences.zone())) for days in PRESET_DAYS}


@blueprint.url_defaults
def keep_zone(endpoint: str, values: dict[str, Any]) -> None:
    """Hand a zone that is not the reader's usual one on to every page that this one links to."""
    is_page = request and endpoint not in ("pages.static", "pages.home")
    if is_page and (zone := preferences.zone().key) != preferences.usual_zone():
        values.setdefault("tz", zone)
