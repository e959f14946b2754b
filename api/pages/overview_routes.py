"""The overview page: totals, charts and tables, and the addresses of the runs behind them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime, time, timedelta
from os.path import commonprefix
from typing import Any, NamedTuple, Self
from urllib.parse import urlencode

from flask import render_template, request, url_for
from flask.typing import ResponseReturnValue

from agentaudit.api.context import log_reader
from agentaudit.api.pages import preferences
from agentaudit.api.pages.addresses import (
    Query,
    blueprint,
    given_query,
    last_days,
    read_query,
    written,
)
from agentaudit.api.pages.list_routes import queue_warnings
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
from agentaudit.shared.store.tables import ID_BITS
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
_LINKED = ("index", "overview", "actions")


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
    waits: bool = False
    """Whether the page waits for slow tables. If not, they arrive after it."""

    @classmethod
    def from_query(cls, query: Mapping[str, str]) -> Self:
        version = query.get("version", "")
        is_meta = version.startswith(META) and can_group_by(version)
        if version not in ("", "instructions") and not is_meta:
            raise FilterError("version", "should be instructions or meta.KEY")
        name = clean_text(query.get("document_name", "")).strip()
        return cls(
            query.get("period") == "all", version, query.get("expand", ""), name, "wait" in query
        )

    def rows(self, table: str) -> int:
        return ALL_ROWS if table == self.expanded else ROWS

    def to_query(self) -> dict[str, str]:
        period = "all" if self.all_time else ""
        return {"period": period, "version": self.version, "document_name": self.document_name}


class Links:
    """Makes addresses from the page's filters. A change replaces a filter, and "" removes it."""

    def __init__(self, query: Query, filters: Filters, options: Options) -> None:
        self.query = query
        self._filters = filters
        self._options = options
        self._paths = {name: url_for(f"pages.{name}", tz=None) for name in _LINKED}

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
            period["since"] = written(bucket.start, time.min)
        last = (bucket.end.astimezone(UTC) - _TICK).astimezone(bucket.end.tzinfo)
        if not self._filters.until or last < self._filters.until:
            period["until"] = written(last, time.max)
        return period

    def having(self, name: str, value: str) -> dict[str, Any]:
        """Return the filter for one group of a table, which may be the runs that name none."""
        missing = [one for one in self.query.get("missing", ()) if one != name]
        return {name: value, "missing": missing if value else [*missing, name]}

    def narrowed(self, name: str, value: str) -> str:
        """Return the list of the runs that have this label too, or "" if no address can say so.

        A repeated filter means any of its values, so none asks for one tool and also another.
        """
        given = _labels(self.query.get(name, ()))
        return self.runs({name: value}) if not given or value in given else ""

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
class Panels:
    """What the page shows below its charts."""

    findings: list[Group]
    """The gravest first."""
    unreviewed_flagged: int
    unreviewed_down: int
    actions: int
    runs_with_errors: dict[str, int]
    """By tool."""
    tables: dict[str, Groups]
    version: str
    versions_on_offer: list[str]
    first_seen: dict[str, datetime]
    """When each version's first run happened, in any period."""
    excerpts: dict[str, str]
    """By digest, the words at which each text of instructions differs from the others."""

    @property
    def complete(self) -> bool:
        return all(table.complete for table in self.tables.values())


def _panels(reader: LogReader, totals: TotalsReader, filters: Filters, options: Options) -> Panels:
    """A table whose dimension is filtered shows only the filter's own values."""
    on_offer, rows = reader.version_dimensions(filters), options.rows
    version = options.version or _usual_version(on_offer)
    versions = _labels(filters.meta.get(version.removeprefix(META), ())) if META in version else []
    documents, tools = _labels(filters.document + filters.relied_on), totals.groups("tool")
    tables = {
        "scenario": totals.groups("scenario", rows("scenario")),
        "model": totals.groups("model", rows("model")),
        "version": totals.groups(version, ALL_ROWS, versions),
        "document": totals.groups("document", rows("document"), documents, options.document_name),
    }
    tables["tool"] = _top(
        _only(tools, filters.tool + filters.tool_error), rows("tool"), lambda g: g.totals.errors
    )
    acting = [group for group in _only(tools, filters.tool).items if group.totals.actions]
    tables["action"] = _top(
        replace(tools, items=acting), rows("action"), lambda g: g.totals.actions
    )
    first_seen, instructions = {}, {}
    having = {
        group.key: Filters.from_query({version: group.key, "scenario_id": filters.scenario_id})
        for group in tables["version"].items
    }
    firsts = {key: reader.first_position(having[key], newest=False) or 0 for key in having}
    tables["version"] = _top(tables["version"], rows("version"), lambda g: firsts[g.key])
    for key in (group.key for group in tables["version"].items):
        first_seen[key] = datetime.fromtimestamp(firsts[key] >> ID_BITS, UTC)
        if version == "instructions" and (found := reader.first_instructions(having[key])):
            instructions[key] = found[1]
    findings = totals.groups("finding", keys=filters.finding).items
    return Panels(
        findings=sorted(findings, key=lambda group: gravity(group.key)),
        unreviewed_flagged=_unreviewed(totals, "flagged", YES),
        unreviewed_down=_unreviewed(totals, "feedback", "down"),
        actions=sum(group.totals.actions for group in acting),
        runs_with_errors={one.key: one.totals.runs for one in totals.groups("tool_error").items},
        tables=tables,
        version=version,
        versions_on_offer=list(dict.fromkeys(["instructions", *on_offer, version])),
        first_seen=first_seen,
        excerpts=_excerpts(instructions),
    )


def _excerpts(texts: dict[str, str]) -> dict[str, str]:
    excerpts, ordered = {}, sorted(texts, key=texts.__getitem__)
    for place, digest in enumerate(ordered):
        text, neighbours = texts[digest], ordered[max(place - 1, 0) : place + 2]
        others = (texts[key] for key in neighbours if key != digest)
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
    return totals.series((start, end), DAY if end - start > _DAILY_FROM else 1)


def _labels(values: tuple[str, ...]) -> list[str]:
    return [label_value(clean_text(value)) for value in values]


def _only(groups: Groups, keys: tuple[str, ...]) -> Groups:
    return replace(groups, items=[one for one in groups.items if not keys or one.key in keys])


def _top(groups: Groups, rows: int, rank: Callable[[Group], int]) -> Groups:
    items = sorted(groups.items, key=rank, reverse=True)
    return replace(groups, items=items[:rows], more=groups.more or len(items) > rows)


def _rate(count: int, runs: int) -> float | None:
    return count / runs if runs else None


_CHARTS: dict[str, Callable[[Bucket], float | None]] = {
    "runs": lambda bucket: bucket.totals.runs,
    "failed": lambda bucket: _rate(bucket.totals.failed, bucket.totals.runs),
    "flagged": lambda bucket: _rate(bucket.totals.flagged, bucket.totals.runs),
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


@blueprint.get("/audit/overview")
def overview() -> ResponseReturnValue:
    reader = log_reader()
    options = Options.from_query(request.args)
    others = {name: given for name, given in request.args.lists() if name not in options.to_query()}
    Filters.refuse_mistakes(others, is_form=True)
    filters, query = read_query(Filters, _query(reader, options))
    with reader.totals(filters) as totals:
        series, panels = _series(totals, filters), None
        if series.complete and (options.waits or not totals.has_slow_groups):
            panels = _panels(reader, totals, filters, options)
    return render_template(
        "overview.html",
        choices=reader.choices(),
        series=series,
        charts={name: _chart(series.buckets, value) for name, value in _CHARTS.items()},
        view=panels,
        filters=filters,
        links=Links(query, filters, options),
        options=options,
        warnings=queue_warnings(),
    )


def _query(reader: LogReader, options: Options) -> Query:
    """Return the address's filters, with the default period if it names none."""
    query = {name: one for name, one in given_query().items() if name not in ("cursor", "limit")}
    if options.all_time or "since" in query or "until" in query:
        return query
    last = datetime.now(preferences.zone())
    newest = reader.first_time(Filters.from_query(query | {"until": str(last.date())}), newest=True)
    if newest and (last.date() - newest.date()).days >= DEFAULT_DAYS:
        last = newest  # or else old runs that were just imported would show nothing
    return query | {name: (day,) for name, day in last_days(DEFAULT_DAYS, last).items()}
