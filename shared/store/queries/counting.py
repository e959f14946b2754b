"""Decides which rollups and which single logs add up to the totals of a filter.

Rollups serve a period and scenarios, with at most one other filter. What they lack is counted log
by log: the ragged ends of the period, rare labels, and logs that wait for analysis. Other filters
are counted log by log throughout. There is one budget: how many matches are counted in that way.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from itertools import chain, starmap
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.store.backlog import Waiting, waiting_logs
from agentaudit.shared.store.facts import (
    ANY_RUN,
    KIND,
    YES,
    Facts,
    Label,
    count_rare,
    log_facts,
    log_labels,
    rare_dimensions,
    read_plain_facts,
)
from agentaudit.shared.store.queries.finder import (
    FAILED,
    FLAGS,
    IDS,
    Condition,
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
from agentaudit.shared.totals.sums import SUMS, Totals, unpack_histogram

EVERY_RUN = (rollups.c.dimension == ANY_RUN.dimension,)

MAX_COUNT = 200_000
QUICK_COUNT = 1000  # while the rest of a page waits
_SCAN_COST = 5  # a log that is read to be searched counts as so many of those

_ONE_PER_RUN = ("status", "model_name", "instructions", "feedback", "review")

_OLDEST_HAS_FACTS = sa.select(
    sa.exists().where(log_facts.c.log_id == sa.select(sa.func.min(logs.c.id)).scalar_subquery())
)


@dataclass(frozen=True)
class RollupReader:
    """Reads the rollups of a period and of some scenarios. Each method's `labels` choose which."""

    connection: sa.Connection
    period: Period
    """It starts and ends on a quarter."""
    scenario_ids: Sequence[str] | None

    @property
    def bounds(self) -> PositionRange:
        return PositionRange(self.period[0] << ID_BITS, (self.period[1] << ID_BITS) - 1)

    @cached_property
    def days(self) -> list[int]:
        """When each UTC day starts that touches the period and has a run, in any scenario."""
        start, end = self.period
        query = sa.select(rollups.c.start).distinct().order_by(rollups.c.start)
        query = query.where(*EVERY_RUN, rollups.c.width == DAY)
        query = query.where(rollups.c.start.between(round_down(start, DAY), end))
        return list(self.connection.scalars(query).all())

    def select(
        self, labels: Sequence[Condition], *columns: Any, cells: list[Condition] | None = None
    ) -> list[sa.Select[Any]]:
        """Select some cells' rollups, by default the period's, in one query for each width."""
        query = sa.select(*columns).where(*labels, *self._in_scope(rollups))
        return [query.where(one) for one in (self._whole_period if cells is None else cells)]

    def totals(self, labels: Sequence[Condition]) -> Totals:
        queries = self.select(labels, *map(sa.func.sum, TOTALS_COLUMNS))
        rows = self.connection.execute(sa.union_all(*queries)).all() if queries else []
        return Totals.sum(map(joined, rows))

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
        for query in self.select(labels, *columns, cells=cells):
            rows: Sequence[Sequence[Any]] = self.connection.execute(query).all()
            for row in rows:
                start = starts[bisect_right(starts, row[0]) - 1]
                histograms[start] += unpack_histogram(row[1])
                sums[start].append(row[2:])
        return [
            Subtotal(start, joined([*map(sum, zip(*rows, strict=True))]), histograms[start])
            for start, rows in sums.items()
        ]

    def lacking(self, dimension: str, values: Sequence[str]) -> Condition:
        """Return the test for facts, joined to their labels, that are too rare for rollups."""
        index: sa.FromClause = log_labels.alias() if values else rare_dimensions
        found = sa.select(index.c.position).where(index.c.dimension == dimension)
        if values:
            rare = _rare_values(self.connection, dimension, values)
            found = found.where(among(self.connection, index.c.value, rare))
        is_found = log_facts.c.position.in_(found.where(self.bounds.holds(index.c.position)))
        return sa.and_(is_found, log_labels.c.is_rare, *self._in_scope(log_facts))

    def _in_scope(self, table: sa.Table) -> list[Condition]:
        return [] if self.scenario_ids is None else [table.c.scenario_id.in_(self.scenario_ids)]

    @cached_property
    def _whole_period(self) -> list[Condition]:
        return self._cells([self.period])

    def _cells(self, periods: Iterable[Period]) -> list[Condition]:
        """Return the test for each width's cells. They are listed, so that the index can seek."""
        starts: dict[int, list[int]] = {width: [] for width in WIDTHS}
        for cells in chain.from_iterable(starmap(cover, periods)):
            if cells.step == DAY:  # a period may have no end
                days = self.days
                starts[DAY] += days[bisect_left(days, cells.start) : bisect_left(days, cells.stop)]
            else:
                starts[cells.step] += cells
        return [
            (rollups.c.width == width) & among(self.connection, rollups.c.start, listed)
            for width, listed in starts.items()
            if listed
        ]


@dataclass(frozen=True)
class CountPlan:
    """What is added up: rollups, if they serve, and the single logs at some positions."""

    connection: sa.Connection
    positions: list[int]
    rollups: RollupReader | None = None
    complete: bool = True
    """If not, the positions are those of the newest matches, and no page shows their totals."""

    @cached_property
    def parts(self) -> list[Subtotal]:
        """A subtotal for each single log."""
        totals = self._analysed | {at: facts.totals for at, facts in self.unanalysed.items()}
        return [Subtotal(position >> ID_BITS, one) for position, one in totals.items()]

    @cached_property
    def unanalysed(self) -> dict[int, Facts]:
        """What is known of the single logs that have no stored facts."""
        return read_plain_facts(self.connection, list(set(self.positions) - self._analysed.keys()))

    @cached_property
    def _analysed(self) -> dict[int, Totals]:
        query = sa.select(*log_facts.c["position", *SUMS]).where(self.in_facts)
        rows = self.connection.execute(query).all() if self.positions else []
        return {row[0]: Totals(*row[1:]) for row in rows}

    @cached_property
    def in_facts(self) -> Condition:
        """The test for the single logs' rows of `log_facts`."""
        return among(self.connection, log_facts.c.position, self.positions)


class CountPlanner:
    """Decides how the matches are counted. With `quick`, few are counted log by log."""

    def __init__(self, matches: Matches, quick: bool) -> None:
        self._finder = finder = matches.finder
        self._connection = finder.connection
        self._matches = matches
        self._budget = MAX_COUNT
        if quick:
            self._budget = QUICK_COUNT // (_SCAN_COST if matches.needs_scan else 1)
        self._narrowing = {k: v for k, v in finder.values.items() if k != "scenario_id"}

    @property
    def complete(self) -> bool:
        """Whether the total counts every matching log, and not only the newest."""
        return self.plan().complete

    @cached_property
    def total(self) -> Totals:
        plan = self.plan()
        total = Totals.sum(part.totals for part in plan.parts)
        return total.plus(plan.rollups.totals(self.labels)) if plan.rollups else total

    @property
    def has_slow_groups(self) -> bool:
        """Whether rollups have the total, while its groups must be counted from many logs."""
        return bool(self._narrowing and self.plan().rollups) and self.total.runs > QUICK_COUNT

    @property
    def is_rebuilding(self) -> bool:
        """Whether some logs' findings are still those of an earlier policy or release."""
        return any(waiting.is_rebuild for waiting in self.waiting)

    @property
    def labels(self) -> list[Condition]:
        """The test for the rollups of the one narrowing filter, or else of every run."""
        for name, values in self._narrowing.items():
            return [rollups.c.dimension == name, rollups.c.value.in_(values)]
        return list(EVERY_RUN)

    def plan(self, by: str = "scenario") -> CountPlan:
        """Return rollups if they hold the totals by this dimension, and else every matching log."""
        # A rollup has one label, which is either the filter's or the group's.
        if len(self._narrowing) + (by != "scenario") <= 1 and self._rolled_up:
            return self._rolled_up
        return self.log_by_log

    @cached_property
    def log_by_log(self) -> CountPlan:
        positions, stopped_at = self._matches.find(self._finder.bounds(), self._budget + 1)
        complete = stopped_at is None and len(positions) <= self._budget
        return CountPlan(self._connection, positions[: self._budget], complete=complete)

    @cached_property
    def waiting(self) -> list[Waiting]:
        return waiting_logs(self._connection, KIND)

    @cached_property
    def pending(self) -> int:
        """How many logs of the period and scope wait for analysis, whether or not they match."""
        queries = (
            self._select(one, self._finder.bounds(), sa.func.count()) for one in self.waiting
        )
        return sum(self._connection.scalar(query) or 0 for query in queries)

    @cached_property
    def _rolled_up(self) -> CountPlan | None:
        """Return None if no rollups serve the filters, or they lack too many logs."""
        finder = self._finder
        reader = RollupReader(
            self._connection, self._whole_quarters(), finder.values.get("scenario_id")
        )
        bounds, inner = finder.bounds(), reader.bounds
        has_rollups = starmap(self._has_rollups, self._narrowing.items())
        if not inner or finder.filters.q.strip() or not all(has_rollups):
            return None
        positions = self._unanalysed(inner)
        for ragged_end in (PositionRange(inner.high + 1, bounds.high), bounds.beyond(inner.low)):
            positions += finder.positions(ragged_end, self._budget + 1) if ragged_end else []
        if len(positions) > self._budget:
            return None
        return CountPlan(self._connection, positions, reader)

    def _has_rollups(self, name: str, values: tuple[str, ...]) -> bool:
        """Say whether rollups count each run that meets this filter, and count it once."""
        if name in FLAGS:
            return values == (YES,)
        if name in (*IDS, "about") or (name == "status" and FAILED in values):
            return False
        is_counted_once = len(values) < 2 or name in _ONE_PER_RUN
        return is_counted_once and not _rare_values(self._connection, name, values)

    def _unanalysed(self, bounds: PositionRange) -> list[int]:
        """Return the matches that are in no rollup yet, or else more than the budget of them."""
        positions: list[int] = []
        for waiting in self.waiting if self.pending else []:
            if waiting.many and waiting.is_rebuild and self._connection.scalar(_OLDEST_HAS_FACTS):
                continue  # a rebuild ends with the oldest log, so all have facts, old or new
            query = self._select(waiting, bounds, logs.c.position).limit(self._budget + 1)
            query = query.where(~has_row(log_facts, logs.c.position), *self._finder.conditions())
            positions += self._connection.scalars(query).all()
        return positions

    def _select(self, waiting: Waiting, bounds: PositionRange, column: Any) -> sa.Select[int]:
        """Select among these logs. If few wait, `+ 0` and `concat` hide other indexes."""
        position = logs.c.position if waiting.many else logs.c.position + 0
        query = sa.select(column).select_from(logs).where(waiting.condition, bounds.holds(position))
        for name in self._finder.values.keys() & IDS:
            ids = logs.c[name] if waiting.many else logs.c[name].concat("")
            query = query.where(ids.in_(self._finder.values[name]))
        return query

    def _whole_quarters(self) -> Period:
        """Return the part of the filters' period that rollups can serve."""
        bounds, filters = self._finder.bounds(), self._finder.filters
        start, end = bounds.low >> ID_BITS, (bounds.high >> ID_BITS) + 1
        if filters.since and filters.since.microsecond:
            start += 1
        if filters.until and filters.until.microsecond < timedelta.max.microseconds:
            end -= 1
        return round_up(start, QUARTER), round_down(end, QUARTER)


def _rare_values(connection: sa.Connection, dimension: str, values: Sequence[str]) -> list[str]:
    counts = count_rare(connection, (Label(dimension, value) for value in values))
    return [label.value for label, count in counts.items() if count]
