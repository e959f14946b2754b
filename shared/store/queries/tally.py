"""Totals of the logs that meet the filters: overall, by group and over time.

Rollups serve a period and scenarios, with at most one other filter. What they lack is counted log
by log: the ragged ends of the period, and logs that wait for analysis. Other filters are counted
log by log throughout, newest first and up to a limit, and the result says if it is not complete.
"""

import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import sqlalchemy as sa

from agentaudit.shared.store.backlog import FEW, Waiting, waiting_logs
from agentaudit.shared.store.facts import (
    ANY_RUN,
    KIND,
    MAX_META_KEY_LENGTH,
    META,
    YES,
    Facts,
    log_facts,
    log_labels,
    read_facts,
    read_plain_facts,
)
from agentaudit.shared.store.queries.finder import Condition, LogFinder, PositionRange, has_row
from agentaudit.shared.store.queries.searching import Found
from agentaudit.shared.store.queries.stats import (
    Bucket,
    Part,
    Stats,
    bucket_edges,
    bucket_width,
    percentiles,
)
from agentaudit.shared.store.rollups import (
    DAY,
    QUARTER,
    TOTALS_COLUMNS,
    WIDTHS,
    cover,
    rollups,
    round_down,
    round_up,
)
from agentaudit.shared.store.rows import among
from agentaudit.shared.store.tables import ID_BITS, logs
from agentaudit.shared.totals import SUMS, Totals, unpack_histogram

GROUP_BY = ("day", "scenario", "model", "tool", "document", "instructions", "status", "finding")
"""What totals can be grouped by, besides `meta.KEY`."""

MAX_GROUPS = 10_000
_KEYS_AT_ONCE = 1000

# Limits on the logs that are counted one by one.
MAX_COUNT = 200_000
COUNT_SECONDS = 3.0  # spent on finding more than `CHEAP_COUNT`
CHEAP_COUNT = 20_000
QUICK_COUNT = 1000  # for the list page, if the period holds more and no one index finds them
QUICK_SEARCH_COUNT = 200  # a search pays far more for each
EXACT_PERCENTILES = 1000  # up to so many runs, a chart is drawn from the logs themselves

_COLUMN_OF = {"scenario": "scenario_id", "model": "model_name", "status": "status"}
_IDS = ("scenario_id", "conversation_id", "user_id", "event_id")
_ONE_PER_RUN = ("status", "model_name", "instructions", "feedback", "review")
_FLAGS = ("failed", "flagged", "unpriced")

_OLDEST_HAS_FACTS = sa.select(
    sa.exists().where(log_facts.c.log_id == sa.select(sa.func.min(logs.c.id)).scalar_subquery())
)

Period = tuple[int, int]
"""Seconds since 1970: the first, and the one after the last."""


class Group(NamedTuple):
    key: str
    totals: Totals
    relied_on: int = 0
    """For a document: the runs with a sentence that rests on it."""


@dataclass(frozen=True)
class Groups:
    items: list[Group]
    """Those with the most runs first or, by day, in order of time."""
    more: bool
    """Whether the limit left some groups out."""
    complete: bool
    """Whether every matching log was counted, and not only the newest."""


@dataclass(frozen=True)
class _Source:
    """What is added up: the rollups of a period, and single logs by their position."""

    period: Period
    analysed: dict[int, Facts]
    unanalysed: dict[int, Facts]
    complete: bool

    @cached_property
    def parts(self) -> list[Part]:
        singles = self.analysed | self.unanalysed
        return [Part(position >> ID_BITS, facts.totals) for position, facts in singles.items()]


class _KeyTest(NamedTuple):
    keys: Sequence[str]
    containing: str

    def allows(self, key: str) -> bool:
        return (not self.keys or key in self.keys) and self.containing.lower() in key.lower()

    def conditions(self, key: sa.ColumnElement[str]) -> list[Condition]:
        conditions: list[Condition] = []
        if self.keys:
            conditions.append(key.in_(self.keys))
        if self.containing:
            conditions.append(key.icontains(self.containing, autoescape=True))
        return conditions


def can_group_by(name: str) -> bool:
    if name.startswith(META):
        return 0 < len(name) - len(META) <= MAX_META_KEY_LENGTH and name.isprintable()
    return name in GROUP_BY


class Tally:
    """Made by `LogReader.tally`, which keeps all its reads in one snapshot."""

    def __init__(
        self, finder: LogFinder, find: Callable[[PositionRange, int], Found], quick: bool
    ) -> None:
        self._connection = finder.connection
        self._finder = finder
        self._filters = finder.filters
        self._find = find
        self._quick = quick
        self._narrowing = {k: v for k, v in finder.values.items() if k != "scenario_id"}
        self._searches = bool(self._filters.q.strip())

    @cached_property
    def total(self) -> Totals:
        source = self._source()
        rolled_up = self._sum_rollups(source.period, self._filter_labels())
        return Totals.sum([rolled_up, *(part.totals for part in source.parts)])

    @property
    def complete(self) -> bool:
        """Whether `total` counts every matching log, and not only the newest."""
        return self._source().complete

    @cached_property
    def pending(self) -> int:
        """How many logs of the period and scope wait for analysis, whether or not they match."""
        counting = sa.select(sa.func.count()).select_from(logs)
        count = 0
        for waiting in self._waiting:
            chosen = self._within_scope(waiting, self._finder.bounds())
            count += self._connection.scalar(counting.where(*chosen)) or 0
        return count

    def groups(
        self, by: str, limit: int = MAX_GROUPS, keys: Sequence[str] = (), containing: str = ""
    ) -> Groups:
        """Return totals by one of `GROUP_BY`, or by any label's dimension.

        A few `keys`, or a text that a key must contain, restrict which groups are returned.
        """
        if by == "day":
            days = self._days()
            return Groups(days[-limit:], len(days) > limit, self.complete)
        source, wanted = self._source(by), _KeyTest(keys, containing)
        found: dict[str, Totals] = defaultdict(Totals)
        for facts in source.unanalysed.values():
            for key in filter(wanted.allows, _keys_of(facts, by)):
                found[key] = found[key].plus(facts.totals)
        query = self._select_groups(source, by, wanted)
        if not found:  # or else one of those could belong to a group that the limit cuts off
            query = query.limit(limit + 1)
        for row in self._connection.execute(query).all():
            found[row[0]] = found[row[0]].plus(_as_totals(row[1:]))
        largest = sorted(found, key=lambda key: (-found[key].runs, key))[:limit]
        relied_on = self._relied_on(largest) if by == "document" else {}
        items = [Group(key, found[key], relied_on.get(key, 0)) for key in largest]
        return Groups(items, len(found) > limit, source.complete)

    def stats(self, period: Period | None = None, min_width: int = 1) -> Stats:
        """Return the total and its course over a period, by default from first run to last."""
        source = self._source()
        if source.complete and self.total.runs <= EXACT_PERCENTILES:
            source = self._scanned
        if source.period[0] < source.period[1]:
            min_width = max(min_width, QUARTER)
        period = period or self._extent(source)
        width, edges = min_width, []
        if period:
            width = bucket_width(period[1] - 1 - period[0], min_width)
            edges = bucket_edges(period[0], period[1] - 1, width, self._filters.zone)
        buckets, all_parts = [], []
        periods = list(pairwise(edges))
        for (start, end), parts in zip(periods, self._parts(source, periods), strict=True):
            totals = Totals.sum(part.totals for part in parts)
            buckets.append(Bucket(self._time(start), self._time(end), totals, *percentiles(parts)))
            all_parts += parts
        return Stats(
            self.total, self.complete, self.pending, *percentiles(all_parts), buckets, width
        )

    # Which rollups and which single logs make up the answer.

    def _source(self, by: str = "scenario") -> _Source:
        """Return the rollups' source if they hold the answer, and else every matching log."""
        if self._searches or len(self._narrowing) > 1:
            return self._scanned
        for name, values in self._narrowing.items():
            if by != "scenario" or name in _IDS or (name in _FLAGS and values != (YES,)):
                return self._scanned
            if len(values) > 1 and name not in _ONE_PER_RUN:  # a run would be counted twice
                return self._scanned
        start, end = self._whole_quarters
        if start >= end:
            return self._scanned
        return self._rolled_up

    @cached_property
    def _whole_quarters(self) -> Period:
        """The part of the filters' period that rollups can serve."""
        bounds, since, until = self._finder.bounds(), self._filters.since, self._filters.until
        start, end = bounds.low >> ID_BITS, (bounds.high >> ID_BITS) + 1
        if since and since.microsecond:
            start += 1
        if until and until.microsecond < timedelta.max.microseconds:
            end -= 1
        return round_up(start, QUARTER), round_down(end, QUARTER)

    @cached_property
    def _rolled_up(self) -> _Source:
        start, end = self._whole_quarters
        bounds, inner = self._finder.bounds(), PositionRange(start << ID_BITS, (end << ID_BITS) - 1)
        after, before = PositionRange(inner.high + 1, bounds.high), bounds.beyond(inner.low)
        positions, complete = self._unanalysed(inner)
        for ragged_end in filter(None, (after, before)):
            found, found_all = self._find_all(ragged_end, MAX_COUNT)
            positions += found
            complete &= found_all
        return self._read_source((start, end), positions, complete)

    @cached_property
    def _scanned(self) -> _Source:
        return self._read_source((0, 0), *self._find_all(self._finder.bounds(), self._max_count()))

    def _max_count(self) -> int:
        if not self._quick:
            return MAX_COUNT
        if not self._searches and len(self._finder.values) < 2:
            return CHEAP_COUNT
        everything = [rollups.c.dimension == ANY_RUN.dimension]
        if self._sum_rollups(self._whole_quarters, everything).runs + self.pending <= CHEAP_COUNT:
            return CHEAP_COUNT
        return QUICK_SEARCH_COUNT if self._searches else QUICK_COUNT

    def _find_all(self, bounds: PositionRange, limit: int) -> tuple[list[int], bool]:
        """Return the newest matches that the limits allow, and whether those are all."""
        deadline = time.monotonic() + COUNT_SECONDS
        positions: list[int] = []
        while True:
            step = min(CHEAP_COUNT, limit - len(positions)) + 1
            found, stopped_at = self._find(bounds, step)
            positions += found
            if len(found) < step:
                return positions, stopped_at is None
            if len(positions) > limit or time.monotonic() > deadline:
                return positions[:-1], False
            bounds = bounds.beyond(found[-1])

    @cached_property
    def _waiting(self) -> list[Waiting]:
        return waiting_logs(self._connection, KIND)

    def _within_scope(self, waiting: Waiting, bounds: PositionRange) -> list[Condition]:
        """Return the tests for these logs, written so that the right index drives."""
        position = logs.c.position if waiting.many else logs.c.position + 0
        conditions = [waiting.condition, bounds.holds(position)]
        for name in _IDS:
            if name in self._finder.values:
                column = logs.c[name] if waiting.many else logs.c[name].concat("")
                conditions.append(column.in_(self._finder.values[name]))
        return conditions

    def _unanalysed(self, bounds: PositionRange) -> tuple[list[int], bool]:
        """Return the matches that are in no rollup yet, and whether those are all."""
        positions: list[int] = []
        complete = True
        for waiting in self._waiting if self.pending else []:
            if waiting.many and waiting.is_rebuild and self._connection.scalar(_OLDEST_HAS_FACTS):
                continue  # the oldest comes last, so all of these still have their earlier facts
            query = sa.select(logs.c.position).where(*self._within_scope(waiting, bounds))
            if waiting.many:
                newest = query.order_by(logs.c.position.desc()).offset(FEW).limit(1)
                if (cut_at := self._connection.scalar(newest)) is not None:
                    query, complete = query.where(logs.c.position > cut_at), False
            query = query.where(~has_row(log_facts, logs.c.position), *self._finder.conditions())
            positions += self._connection.scalars(query).all()
        return positions, complete

    def _read_source(self, period: Period, positions: list[int], complete: bool) -> _Source:
        analysed = {}
        if positions:
            chosen = among(self._connection, log_facts.c.position, positions)
            analysed = read_facts(self._connection, chosen)
        others = [position for position in positions if position not in analysed]
        return _Source(period, analysed, read_plain_facts(self._connection, others), complete)

    # Reading the rollups.

    def _filter_labels(self) -> list[Condition]:
        """Return the test for the rollups of the one narrowing filter, or else of any run."""
        for name, values in self._narrowing.items():
            return [rollups.c.dimension == name, rollups.c.value.in_(values)]
        return [rollups.c.dimension == ANY_RUN.dimension]

    @cached_property
    def _days_with_rollups(self) -> list[int]:
        start, end = self._whole_quarters
        query = sa.select(rollups.c.start).distinct().order_by(rollups.c.start)
        query = query.where(rollups.c.dimension == ANY_RUN.dimension, rollups.c.width == DAY)
        query = query.where(rollups.c.start.between(round_down(start, DAY), end))
        return list(self._connection.scalars(query).all())

    def _select_rollups(
        self, periods: Iterable[Period], labels: list[Condition], *columns: Any
    ) -> list[sa.Select[Any]]:
        """Select the rollups that make up the periods, in one query for each width of cell."""
        starts: dict[int, list[int]] = {width: [] for width in WIDTHS}
        for period in periods:
            for width, start, end in cover(*period):
                if width == DAY:  # a period may have no end
                    days = self._days_with_rollups
                    starts[DAY] += days[bisect_right(days, start - 1) : bisect_right(days, end - 1)]
                else:
                    starts[width] += range(start, end, width)
        query = sa.select(*columns, *TOTALS_COLUMNS).where(*labels)
        if "scenario_id" in self._finder.values:
            query = query.where(rollups.c.scenario_id.in_(self._finder.values["scenario_id"]))
        return [
            query.where(rollups.c.width == width, among(self._connection, rollups.c.start, cells))
            for width, cells in starts.items()
            if cells
        ]

    def _sum_rollups(self, period: Period, labels: list[Condition]) -> Totals:
        queries = self._select_rollups([period], labels)
        if not queries:
            return Totals()
        rows = sa.union_all(*queries).subquery()
        return _as_totals(self._connection.execute(sa.select(*map(sa.func.sum, rows.c))).one())

    # Groups and buckets.

    def _select_groups(self, source: _Source, by: str, wanted: _KeyTest) -> sa.Select[Any]:
        if by == "scenario":
            labels, key = self._filter_labels(), rollups.c.scenario_id
        else:
            labels, key = [rollups.c.dimension == _COLUMN_OF.get(by, by)], rollups.c.value
        labels += wanted.conditions(key)
        rolled_up = self._select_rollups([source.period], labels, key.label("key"))
        rows = sa.union_all(self._select_single_logs(source, by, wanted), *rolled_up).subquery()
        sums = [sa.func.sum(rows.c[name]) for name in Totals._fields]
        query = sa.select(rows.c.key, *sums).group_by(rows.c.key)
        return query.order_by(sa.func.sum(rows.c.runs).desc(), rows.c.key)

    def _select_single_logs(self, source: _Source, by: str, wanted: _KeyTest) -> sa.Select[Any]:
        sums = [log_facts.c[name] for name in SUMS]
        if by in _COLUMN_OF:
            key = log_facts.c[_COLUMN_OF[by]]
            no_calls = [sa.literal_column("0", sa.Integer).label(n) for n in ("calls", "errors")]
            query = sa.select(key.label("key"), *sums, *no_calls)
        else:
            key = log_labels.c.value
            query = sa.select(key.label("key"), *sums, log_labels.c.calls, log_labels.c.errors)
            query = query.join_from(
                log_facts, log_labels, log_labels.c.position == log_facts.c.position
            )
            query = query.where(log_labels.c.dimension.concat("") == by)  # positions are to drive
        query = query.where(*wanted.conditions(key))
        return query.where(among(self._connection, log_facts.c.position, list(source.analysed)))

    def _relied_on(self, documents: list[str]) -> dict[str, int]:
        counts = {}
        for start in range(0, len(documents), _KEYS_AT_ONCE):
            some = self.groups("relied_on", keys=documents[start : start + _KEYS_AT_ONCE])
            counts.update({group.key: group.totals.runs for group in some.items})
        return counts

    def _days(self) -> list[Group]:
        source, zone = self._source(), self._filters.zone
        utc_days = {round_down(part.second, DAY) for part in source.parts}
        if source.period[0] < source.period[1]:
            utc_days.update(self._days_with_rollups)
        days: set[Period] = set()
        for start in utc_days:
            days.update(pairwise(bucket_edges(start, start + DAY - 1, DAY, zone)))
        periods = sorted(days)
        return [
            Group(self._time(start).date().isoformat(), Totals.sum(part.totals for part in parts))
            for (start, _), parts in zip(periods, self._parts(source, periods), strict=True)
            if parts
        ]

    def _extent(self, source: _Source) -> Period | None:
        """Return the period from the first run that is counted to the last."""
        seconds = [part.second for part in source.parts]
        if source.period[0] < source.period[1]:
            for ascending in (True, False):
                found = self._finder.positions(self._finder.bounds(ascending=ascending), 1)
                seconds += (position >> ID_BITS for position in found)
        if not seconds:
            return None
        return min(seconds), max(seconds) + 1

    def _parts(self, source: _Source, periods: list[Period]) -> list[list[Part]]:
        """Return what there is to add up in each period. The periods are in order."""
        low, high = source.period
        inner = [
            (round_up(max(start, low), QUARTER), round_up(min(end, high), QUARTER))
            for start, end in periods
        ]
        columns = (rollups.c.start, rollups.c.histogram)
        parts = list(source.parts)
        for query in self._select_rollups(inner, self._filter_labels(), *columns):
            rows: Sequence[Sequence[Any]] = self._connection.execute(query).all()
            for start, packed, *sums in rows:
                parts.append(Part(start, Totals(*sums), unpack_histogram(packed)))
        starts = [start for start, _ in periods]
        by_period: list[list[Part]] = [[] for _ in periods]
        for part in parts:
            index = bisect_right(starts, part.second) - 1
            if index >= 0 and part.second < periods[index][1]:
                by_period[index].append(part)
        return by_period

    def _time(self, second: int) -> datetime:
        return datetime.fromtimestamp(second, self._filters.zone)


def _keys_of(facts: Facts, by: str) -> list[str]:
    if by in _COLUMN_OF:
        return [getattr(facts, _COLUMN_OF[by])]
    return [label.value for label in facts.labels if label.dimension == by]


def _as_totals(sums: Iterable[Any]) -> Totals:
    """Read SQL's sums, which are null for no rows, and decimals on PostgreSQL."""
    return Totals(*(int(value or 0) for value in sums))
