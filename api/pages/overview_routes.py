"""The overview page: totals, charts and tables, and the addresses of the runs behind them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time, timedelta
from os.path import commonprefix
from typing import Any, NamedTuple, Self
from urllib.parse import urlencode

from flask import render_template, request, url_for
from flask.typing import ResponseReturnValue

from agentaudit.api.context import log_reader
from agentaudit.api.pages import preferences
from agentaudit.api.pages.blueprint import blueprint
from agentaudit.shared.checks.checks import gravity
from agentaudit.shared.store.facts import META, YES, label_value
from agentaudit.shared.store.queries import (
    Bucket,
    FilterError,
    Filters,
    Group,
    Groups,
    LogReader,
    TimeSeries,
    TotalsReader,
)
from agentaudit.shared.store.queries.totals_reader import can_group_by
from agentaudit.shared.store.rollups import DAY
from agentaudit.shared.values.text import clean_text

ROWS = 8
ALL_ROWS = 200
CHART_HEIGHT = 100
MIN_BAR_HEIGHT = 2  # so that a small count does not look like none

_EXCERPT_LENGTH = 160
_BEFORE_DIFFERENCE = 30  # characters
_DAILY_FROM = 3 * DAY  # a period this long is drawn by whole days
# Of a period beyond these, only the part that has runs is drawn.
_LONGEST_DRAWN = 3660 * DAY
_LATEST_DRAWN = 2**33
_TICK = timedelta(microseconds=1)

DEFAULT_DAYS = 14
PRESET_DAYS = (1, 7, 14, 30, 90)


@dataclass(frozen=True)
class Options:
    """The page's own parameters, which choose what is shown and not which runs are counted."""

    all_time: bool = False
    version: str = ""
    """What a version is: `instructions` or `meta.KEY`. If empty, the page chooses."""
    expanded: str = ""
    """The table that shows all its rows."""
    document_name: str = ""
    """Text that the names in the table of documents must contain."""

    @classmethod
    def from_query(cls, query: Mapping[str, str]) -> Self:
        version = query.get("version", "")
        is_meta = version.startswith(META) and can_group_by(version)
        if version not in ("", "instructions") and not is_meta:
            raise FilterError("version", "should be instructions or meta.KEY")
        name = clean_text(query.get("document_name", "")).strip()
        return cls(query.get("period") == "all", version, query.get("expand", ""), name)

    def rows(self, table: str) -> int:
        return ALL_ROWS if table == self.expanded else ROWS

    def to_query(self) -> dict[str, str]:
        period = "all" if self.all_time else ""
        return {"period": period, "version": self.version, "document_name": self.document_name}


class Links:
    """Makes addresses from the page's filters. A change replaces a filter, and "" removes it."""

    def __init__(self, query: Mapping[str, Any], filters: Filters, options: Options) -> None:
        self.query = query
        self._filters = filters
        self._options = options
        self._paths = {name: url_for(f"pages.{name}") for name in ("index", "overview", "actions")}

    def runs(self, *changes: Mapping[str, Any], **more: Any) -> str:
        """Return the list of the runs that meet the changed filters."""
        return self._address("index", self.query, *changes, more)

    def actions(self, **changes: Any) -> str:
        return self._address("actions", self.query, changes)

    def overview(self, *changes: Mapping[str, Any], **more: Any) -> str:
        return self._address("overview", self.query, self._options.to_query(), *changes, more)

    def within(self, bucket: Bucket) -> dict[str, str]:
        """Return the filters for the part of a bucket that lies in the page's period."""
        period = {}
        if not self._filters.since or self._filters.since < bucket.start:
            period["since"] = _written(bucket.start, time.min)
        last = (bucket.end.astimezone(UTC) - _TICK).astimezone(bucket.end.tzinfo)
        if not self._filters.until or last < self._filters.until:
            period["until"] = _written(last, time.max)
        return period

    @staticmethod
    def having(name: str, value: str) -> dict[str, str]:
        """Return the filter for one group of a table."""
        if value:
            return {name: value}
        return {"missing": name}

    def _address(self, page: str, *queries: Mapping[str, Any]) -> str:
        merged = {name: value for query in queries for name, value in query.items()}
        kept = {name: value for name, value in merged.items() if value}
        return f"{self._paths[page]}?{urlencode(kept, doseq=True)}"


class ChartBar(NamedTuple):
    number: int
    bucket: Bucket
    value: float | None
    height: float


class Chart(NamedTuple):
    bars: list[ChartBar]
    top: float
    """The value of the tallest bar."""


@dataclass(frozen=True)
class Overview:
    series: TimeSeries
    charts: dict[str, Chart]
    findings: list[Group]
    """The gravest first."""
    unreviewed_flagged: int
    unreviewed_down: int
    actions: int
    tables: dict[str, Groups]
    version: str
    versions_on_offer: list[str]
    first_seen: dict[str, datetime]
    """When each version's first run happened, in any period."""
    excerpts: dict[str, str]
    """By digest, the words at which each text of instructions differs from the others."""

    @property
    def complete(self) -> bool:
        return self.series.complete and all(table.complete for table in self.tables.values())


def build_overview(reader: LogReader, filters: Filters, options: Options) -> Overview:
    on_offer = reader.version_dimensions(filters)
    version = options.version or _usual_version(on_offer)
    with reader.totals(filters) as totals:
        series = _series(totals, filters)
        findings = totals.groups("finding", keys=filters.finding).items
        unreviewed_flagged = _unreviewed(totals, "flagged", YES)
        unreviewed_down = _unreviewed(totals, "feedback", "down")
        tables = _tables(totals, filters, options, version)
        actions, tables["action"] = _actions(totals, filters, options)
    first_seen, instructions = {}, {}
    for group in tables["version"].items[:ROWS]:
        having = Filters.from_query({version: group.key, "scenario_id": filters.scenario_id})
        if first := reader.first_time(having, newest=False):
            first_seen[group.key] = first
        if version == "instructions" and (found := reader.first_instructions(having)):
            instructions[group.key] = found[1]
    return Overview(
        series=series,
        charts={name: _chart(series.buckets, value) for name, value in _CHARTS.items()},
        findings=sorted(findings, key=lambda group: gravity(group.key)),
        unreviewed_flagged=unreviewed_flagged,
        unreviewed_down=unreviewed_down,
        actions=actions,
        tables=tables,
        version=version,
        versions_on_offer=list(dict.fromkeys(["instructions", *on_offer, version])),
        first_seen=first_seen,
        excerpts=_excerpts(instructions),
    )


def _excerpts(texts: dict[str, str]) -> dict[str, str]:
    excerpts = {}
    for digest, text in texts.items():
        others = (other for key, other in texts.items() if key != digest)
        shared = max((len(commonprefix([text, other])) for other in others), default=0)  # noqa: RUF071
        start = max(0, shared - _BEFORE_DIFFERENCE)
        if start and " " in text[start - 1 : shared]:  # so that no word is cut
            start = text.index(" ", start - 1) + 1
        excerpt = " ".join(text[start : start + _EXCERPT_LENGTH].split())
        excerpts[digest] = f"…{excerpt}" if start else excerpt
    return excerpts


def _unreviewed(totals: TotalsReader, dimension: str, value: str) -> int:
    groups = totals.groups(dimension, keys=[value]).items
    return sum(group.totals.runs - group.totals.reviewed for group in groups)


def _usual_version(on_offer: list[str]) -> str:
    if "instructions" in on_offer:
        return "instructions"
    return next((name for name in on_offer if "version" in name.lower()), "instructions")


def _series(totals: TotalsReader, filters: Filters) -> TimeSeries:
    if not (filters.since and filters.until and filters.since <= filters.until):
        return totals.series()
    start, end = int(filters.since.timestamp()), int(filters.until.timestamp()) + 1
    if start < 0 or end > _LATEST_DRAWN or end - start > _LONGEST_DRAWN:
        return totals.series()
    min_width = 1
    if end - start > _DAILY_FROM:
        min_width = DAY
    return totals.series((start, end), min_width)


def _tables(
    totals: TotalsReader, filters: Filters, options: Options, version: str
) -> dict[str, Groups]:
    """Return the tables. One whose dimension is filtered shows only the filter's own values.

    A run can have several tools, say, and no address could ask for one tool and also another.
    """

    rows = options.rows

    def values(*filters_given: tuple[str, ...]) -> list[str]:
        given = [{label_value(clean_text(one)) for one in some} for some in filters_given if some]
        if not given:
            return []
        return sorted(set.intersection(*given)) or [""]  # no label has that key

    tools = totals.groups("tool", ALL_ROWS, values(filters.tool, filters.tool_error))
    by_errors = sorted(tools.items, key=lambda group: -group.totals.errors)
    documents = values(filters.document, filters.relied_on)
    versions = []
    if version.startswith(META):
        versions = values(filters.meta.get(version.removeprefix(META), ()))
    return {
        "scenario": totals.groups("scenario", rows("scenario")),
        "model": totals.groups("model", rows("model")),
        "version": totals.groups(version, rows("version"), versions),
        "tool": replace(tools, items=by_errors[: rows("tool")], more=len(by_errors) > rows("tool")),
        "document": totals.groups("document", rows("document"), documents, options.document_name),
    }


def _actions(totals: TotalsReader, filters: Filters, options: Options) -> tuple[int, Groups]:
    """Return the number of actions, and the tools that made the most."""
    tools = totals.groups("tool", keys=[clean_text(name) for name in filters.tool])
    acting = [group for group in tools.items if group.totals.actions]
    acting.sort(key=lambda group: -group.totals.actions)
    rows = options.rows("action")
    table = Groups(acting[:rows], len(acting) > rows, tools.complete and not tools.more)
    return sum(group.totals.actions for group in acting), table


def _rate(count: int, runs: int) -> float | None:
    return count / runs if runs else None


_CHARTS: dict[str, Callable[[Bucket], float | None]] = {
    "runs": lambda bucket: bucket.runs,
    "failed": lambda bucket: _rate(bucket.failed, bucket.runs),
    "flagged": lambda bucket: _rate(bucket.totals.flagged, bucket.runs),
    "latency": lambda bucket: bucket.p95_ms,
    "tokens": lambda bucket: bucket.totals.tokens,
    "cost": lambda bucket: bucket.totals.cost_usd,
}


def _chart(buckets: list[Bucket], value_of: Callable[[Bucket], float | None]) -> Chart:
    values = [value_of(bucket) for bucket in buckets]
    top = max(filter(None, values), default=0)
    bars = []
    for number, (bucket, value) in enumerate(zip(buckets, values, strict=True)):
        height = max(value / top * CHART_HEIGHT, MIN_BAR_HEIGHT) if value else 0
        bars.append(ChartBar(number, bucket, value, round(height, 1)))
    return Chart(bars, top)


def _written(moment: datetime, time_of_a_date: time) -> str:
    """Return a time as a filter takes it: as a plain date, if that means the same."""
    if moment.time() == time_of_a_date:
        return moment.date().isoformat()
    return moment.isoformat()


@blueprint.get("/audit/overview")
def overview() -> ResponseReturnValue:
    reader = log_reader()
    today = datetime.now(preferences.zone()).date()
    choices = reader.choices()
    options = Options.from_query(request.args)
    others = {name: given for name, given in request.args.lists() if name not in options.to_query()}
    Filters.refuse_mistakes(others, is_form=True)
    query = _query(reader, options, today)
    filters = Filters.from_query(query)
    links = Links(query, filters, options)
    view = build_overview(reader, filters, options)
    return render_template(
        "overview.html", choices=choices, view=view, links=links, options=options
    )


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


@blueprint.app_template_global()
def periods() -> dict[int, dict[str, str]]:
    """Return the filters of the periods on offer, by their days."""
    today = datetime.now(preferences.zone()).date()
    return {days: _last_days(days, today) for days in PRESET_DAYS}


def _last_days(days: int, last_day: date) -> dict[str, str]:
    first_day = last_day - timedelta(days=days - 1)
    return {"since": first_day.isoformat(), "until": last_day.isoformat()}
