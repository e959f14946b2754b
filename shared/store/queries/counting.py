"""Decides which rollups and which single logs add up to the totals of a filter.

Rollups serve a period and scenarios, with at most one other filter. What they lack is counted log
by log: the ragged ends of the period, and logs that wait for analysis. Other filters are counted
log by log throughout, newest first and up to a limit, and the result says if it is not complete.
"""

import time
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.store.backlog import FEW, Waiting, waiting_logs
from agentaudit.shared.store.facts import (
    ANY_RUN,
    KIND,
    YES,
    Facts,
    log_facts,
    read_facts,
    read_plain_facts,
)
from agentaudit.shared.store.queries.finder import (
    FLAGS,
    IDS,
    Condition,
    LogFinder,
    PositionRange,
    has_row,
)
from agentaudit.shared.store.queries.searching import Matches
from agentaudit.shared.store.queries.series import Period, Subtotal
from agentaudit.shared.store.rollups import (
    DAY,
    QUARTER,
    TOTALS_COLUMNS,
    WIDTHS,
    cover,
    joined,
    rollups,
    round_down,
    round_up,
)
from agentaudit.shared.store.rows import among
from agentaudit.shared.store.tables import ID_BITS, logs
from agentaudit.shared.totals.sums import Totals, unpack_histogram

EVERY_RUN = (rollups.c.dimension == ANY_RUN.dimension,)

# Limits on the logs that are counted one by one.
MAX_COUNT = 200_000
COUNT_SECONDS = 3.0  # spent on finding more than `CHEAP_COUNT`
CHEAP_COUNT = 20_000
QUICK_COUNT = 1000  # for the list page, if the period holds more than `CHEAP_COUNT` runs
QUICK_SEARCH_COUNT = 200  # a search pays far more for each

_NOT_ROLLED_UP = (*IDS, "about")
_ONE_PER_RUN = ("status", "model_name", "instructions", "feedback", "review")

_OLDEST_HAS_FACTS = sa.select(
    sa.exists().where(log_facts.c.log_id == sa.select(sa.func.min(logs.c.id)).scalar_subquery())
)


class RollupReader:
    """Reads the rollups of a period and of some scenarios.

    `period` starts and ends on a quarter. Each method's `labels` choose which rollups count.
    """

    def __init__(
        self, connection: sa.Connection, period: Period, scenario_ids: Sequence[str] | None
    ) -> None:
        self.period = period
        self._connection = connection
        self._in_scope = []
        if scenario_ids is not None:
            self._in_scope.append(rollups.c.scenario_id.in_(scenario_ids))

    @cached_property
    def days(self) -> list[int]:
        """When each UTC day starts that touches the period and has a run, in any scenario."""
        start, end = self.period
        query = sa.select(rollups.c.start).distinct().order_by(rollups.c.start)
        query = query.where(*EVERY_RUN, rollups.c.width == DAY)
        query = query.where(rollups.c.start.between(round_down(start, DAY), end))
        return list(self._connection.scalars(query).all())

    def select(self, labels: Sequence[Condition], *columns: Any) -> list[sa.Select[Any]]:
        """Select the rollups that make up the period, in one query for each width of cell."""
        return self._select(self._whole_period, labels, columns)

    def count_runs(self) -> int:
        return sum(self._sums(EVERY_RUN, [rollups.c.runs]))

    def totals(self, labels: Sequence[Condition]) -> Totals:
        return joined(self._sums(labels, TOTALS_COLUMNS))

    def parts(self, labels: Sequence[Condition], periods: Sequence[Period]) -> list[Subtotal]:
        """Return one part for each of the periods that has runs. The periods are in order."""
        low, high = self.period
        cells = self._cells(
            (round_up(max(start, low), QUARTER), round_up(min(end, high), QUARTER))
            for start, end in periods
        )
        starts = [start for start, _ in periods]
        sums: dict[int, list[Any]] = defaultdict(list)
        histograms: dict[int, int] = defaultdict(int)
        columns = (rollups.c.start, rollups.c.histogram, *TOTALS_COLUMNS)
        for query in self._select(cells, labels, columns):
            rows: Sequence[Sequence[Any]] = self._connection.execute(query).all()
            for row in rows:
                start = starts[bisect_right(starts, row[0]) - 1]
                histograms[start] += unpack_histogram(row[1])
                sums[start].append(row[2:])
        return [
            Subtotal(start, joined([*map(sum, zip(*rows, strict=True))]), histograms[start])
            for start, rows in sums.items()
        ]

    @cached_property
    def _whole_period(self) -> list[Condition]:
        return self._cells([self.period])

    def _cells(self, periods: Iterable[Period]) -> list[Condition]:
        """Return the test for each width's cells. They are listed, so that the index can seek."""
        starts: dict[int, list[int]] = {width: [] for width in WIDTHS}
        for period in periods:
            for width, start, end in cover(*period):
                if width == DAY:  # a period may have no end
                    days = self.days
                    starts[DAY] += days[bisect_left(days, start) : bisect_left(days, end)]
                else:
                    starts[width] += range(start, end, width)
        return [
            (rollups.c.width == width) & among(self._connection, rollups.c.start, listed)
            for width, listed in starts.items()
            if listed
        ]

    def _select(
        self, cells: list[Condition], labels: Sequence[Condition], columns: Sequence[Any]
    ) -> list[sa.Select[Any]]:
        query = sa.select(*columns).where(*labels, *self._in_scope)
        return [query.where(of_one_width) for of_one_width in cells]

    def _sums(self, labels: Sequence[Condition], columns: Sequence[Any]) -> list[int]:
        queries = self.select(labels, *map(sa.func.sum, columns))
        if not queries:
            return []
        rows = self._connection.execute(sa.union_all(*queries)).all()
        # A sum is null for no rows, and a decimal on PostgreSQL.
        return [int(sum(filter(None, column))) for column in zip(*rows, strict=True)]


@dataclass(frozen=True)
class CountPlan:
    """What is added up: rollups, if they serve, and the single logs at some positions."""

    connection: sa.Connection
    rollups: RollupReader | None
    positions: list[int]
    complete: bool

    @cached_property
    def parts(self) -> list[Subtotal]:
        """A subtotal for each single log."""
        if not self.positions:
            return []
        facts = read_facts(self.connection, self.in_facts)
        facts |= self._plain_facts(without=facts)
        return [Subtotal(position >> ID_BITS, one.totals) for position, one in facts.items()]

    @cached_property
    def unanalysed(self) -> list[Facts]:
        """What is known of the single logs that have no stored facts."""
        if not self.positions:
            return []
        analysed = self.connection.scalars(sa.select(log_facts.c.position).where(self.in_facts))
        return list(self._plain_facts(without=set(analysed.all())).values())

    @cached_property
    def in_facts(self) -> Condition:
        """The test for the single logs' rows of `log_facts`."""
        return among(self.connection, log_facts.c.position, self.positions)

    def _plain_facts(self, without: Container[int]) -> dict[int, Facts]:
        others = [position for position in self.positions if position not in without]
        return read_plain_facts(self.connection, others)


class CountPlanner:
    def __init__(self, matches: Matches, quick: bool) -> None:
        finder = matches.finder
        self._connection = finder.connection
        self._finder = finder
        self._matches = matches
        self._quick = quick
        self._narrowing = {k: v for k, v in finder.values.items() if k != "scenario_id"}
        self._searches = bool(finder.filters.q.strip())
        scenario_ids = finder.values.get("scenario_id")
        self._rollups = RollupReader(self._connection, _whole_quarters(finder), scenario_ids)

    @property
    def labels(self) -> list[Condition]:
        """The test for the rollups of the one narrowing filter, or else of every run."""
        for name, values in self._narrowing.items():
            return [rollups.c.dimension == name, rollups.c.value.in_(values)]
        return list(EVERY_RUN)

    def plan(self, by: str = "scenario") -> CountPlan:
        """Return rollups if they hold the totals by this dimension, and else every matching log."""
        start, end = self._rollups.period
        if self._searches or len(self._narrowing) > 1 or start >= end:
            return self.log_by_log
        for name, values in self._narrowing.items():
            if by != "scenario" or name in _NOT_ROLLED_UP or (name in FLAGS and values != (YES,)):
                return self.log_by_log
            if len(values) > 1 and name not in _ONE_PER_RUN:  # a run would be counted twice
                return self.log_by_log
        return self._rolled_up

    @cached_property
    def log_by_log(self) -> CountPlan:
        positions, complete = self._find_all(self._finder.bounds(), self._max_count())
        return CountPlan(self._connection, None, positions, complete)

    @cached_property
    def pending(self) -> int:
        """How many logs of the period and scope wait for analysis, whether or not they match."""
        counting = sa.select(sa.func.count()).select_from(logs)
        count = 0
        for waiting in self._waiting:
            chosen = self._within_scope(waiting, self._finder.bounds())
            count += self._connection.scalar(counting.where(*chosen)) or 0
        return count

    @cached_property
    def _rolled_up(self) -> CountPlan:
        start, end = self._rollups.period
        bounds, inner = self._finder.bounds(), PositionRange(start << ID_BITS, (end << ID_BITS) - 1)
        after, before = PositionRange(inner.high + 1, bounds.high), bounds.beyond(inner.low)
        positions, complete = self._unanalysed(inner)
        for ragged_end in filter(None, (after, before)):
            found, found_all = self._find_all(ragged_end, MAX_COUNT)
            positions += found
            complete &= found_all
        return CountPlan(self._connection, self._rollups, positions, complete)

    def _max_count(self) -> int:
        if not self._quick:
            return MAX_COUNT
        if not self._searches and any(name in _NOT_ROLLED_UP for name in self._narrowing):
            return CHEAP_COUNT  # one user's runs do not grow with the database
        if self._rollups.count_runs() + self.pending <= CHEAP_COUNT:
            return CHEAP_COUNT
        return QUICK_SEARCH_COUNT if self._searches else QUICK_COUNT

    def _find_all(self, bounds: PositionRange, limit: int) -> tuple[list[int], bool]:
        """Return the newest matches that the limits allow, and whether those are all."""
        deadline = time.monotonic() + COUNT_SECONDS
        positions: list[int] = []
        while True:
            step = min(CHEAP_COUNT, limit - len(positions)) + 1
            found, stopped_at = self._matches.find(bounds, step)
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
        """Return the tests for these logs. If few wait, `+ 0` and `concat` hide other indexes."""
        position = logs.c.position if waiting.many else logs.c.position + 0
        conditions = [waiting.condition, bounds.holds(position)]
        for name in IDS:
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
                continue  # a rebuild ends with the oldest log, so all have facts, old or new
            query = sa.select(logs.c.position).where(*self._within_scope(waiting, bounds))
            if waiting.many:
                newest = query.order_by(logs.c.position.desc()).offset(FEW).limit(1)
                if (cut_at := self._connection.scalar(newest)) is not None:
                    query, complete = query.where(logs.c.position > cut_at), False
            query = query.where(~has_row(log_facts, logs.c.position), *self._finder.conditions())
            positions += self._connection.scalars(query).all()
        return positions, complete


def _whole_quarters(finder: LogFinder) -> Period:
    """Return the part of the filters' period that rollups can serve."""
    bounds, since, until = finder.bounds(), finder.filters.since, finder.filters.until
    start, end = bounds.low >> ID_BITS, (bounds.high >> ID_BITS) + 1
    if since and since.microsecond:
        start += 1
    if until and until.microsecond < timedelta.max.microseconds:
        end -= 1
    return round_up(start, QUARTER), round_down(end, QUARTER)
