"""Totals of the logs that meet the filters: overall, by group and over time."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from typing import Any, NamedTuple

import sqlalchemy as sa

from agentaudit.shared.store.actions import CURRENCY, totals_by_tool
from agentaudit.shared.store.facts import (
    COMMON,
    MAX_META_KEY_LENGTH,
    META,
    Facts,
    has_label,
    log_facts,
    log_labels,
    may_be_rare,
)
from agentaudit.shared.store.queries.actions import rows_meant
from agentaudit.shared.store.queries.counting import CountPlan, CountPlanner
from agentaudit.shared.store.queries.finder import Condition
from agentaudit.shared.store.queries.series import (
    Bucket,
    Period,
    Subtotal,
    TimeSeries,
    bucket_edges,
    bucket_width,
    percentiles,
)
from agentaudit.shared.store.rollups import DAY, QUARTER, joined, rollups, round_down, summands
from agentaudit.shared.store.rows import among
from agentaudit.shared.store.tables import ID_BITS
from agentaudit.shared.totals.sums import Totals

GROUP_BY = ("day", "scenario", "model", "tool", "document", "instructions", "status", "finding")
"""What totals can be grouped by, besides `meta.KEY`."""

MAX_GROUPS = 10_000
EXACT_PERCENTILES = 1000  # up to so many runs, a chart is drawn from the logs themselves

_COLUMN_OF = {"scenario": "scenario_id", "model": "model_name", "status": "status"}


class Group(NamedTuple):
    key: str
    totals: Totals
    relied_on: int = 0
    """For a document: the runs with a sentence that rests on it."""
    currency: str | None = ""
    """For a tool: that of its amounts. If they have several it is None, and they have no sum."""


@dataclass(frozen=True)
class Groups:
    items: list[Group]
    """Those with the most runs first or, by day, in order of time."""
    more: bool
    """Whether the limit left some groups out."""
    complete: bool
    """Whether every matching log was counted, and not only the newest."""


class _KeyTest(NamedTuple):
    keys: Sequence[str] = ()
    containing: str = ""

    def allows(self, key: str) -> bool:
        return (not self.keys or key in self.keys) and self.containing.lower() in key.lower()

    def conditions(self, connection: sa.Connection, key: sa.ColumnElement[str]) -> list[Condition]:
        conditions: list[Condition] = []
        if self.keys:
            conditions.append(among(connection, key, self.keys))
        if self.containing:
            conditions.append(key.icontains(self.containing, autoescape=True))
        return conditions


def can_group_by(name: str) -> bool:
    if name.startswith(META):
        return 0 < len(name) - len(META) <= MAX_META_KEY_LENGTH and name.isprintable()
    return name in GROUP_BY


class TotalsReader(CountPlanner):
    """Adds up the matches. It is made by `LogReader`, which keeps its reads in one snapshot."""

    def groups(
        self, by: str, limit: int = MAX_GROUPS, keys: Sequence[str] = (), containing: str = ""
    ) -> Groups:
        """Return totals by one of `GROUP_BY`, or by any label's dimension.

        A few `keys`, or a text that a key must contain, restrict which groups are returned.
        """
        if by == "day":
            days = self._days()
            return Groups(days[-limit:], len(days) > limit, self.complete)
        plan, wanted = self.plan(by), _KeyTest(keys, containing)
        if plan.rollups and may_be_rare(by) and not keys and limit < MAX_GROUPS:
            if not (ranked := self._largest(plan, by, wanted, limit + 1)):
                return Groups([], more=False, complete=plan.complete)
            wanted = _KeyTest(ranked)
        found: dict[str, Totals] = defaultdict(Totals)
        for facts in plan.unanalysed.values():
            for key in filter(wanted.allows, _keys_of(facts, by)):
                found[key] = found[key].plus(facts.totals)
        # A log that waits for analysis could belong to a group that a limit would cut off.
        cut_off = None if found else limit + 1
        for key, totals in self._sum_groups(plan, by, wanted, cut_off).items():
            found[key] = found[key].plus(totals)
        largest = sorted(found, key=lambda key: (-found[key].runs, key))[:limit]
        items = [Group(key, found[key]) for key in largest]
        if by == "tool":
            items = list(self._with_actions(plan, items))
        elif by == "document":
            relied_on = self._sum_groups(plan, "relied_on", _KeyTest(largest), None, ("runs",))
            items = [one._replace(relied_on=relied_on[one.key].runs) for one in items]
        return Groups(items, len(found) > limit, plan.complete)

    def series(self, period: Period | None = None, min_width: int = 1) -> TimeSeries:
        """Return the total and its course over a period, by default from first run to last."""
        plan = self.plan()
        if not plan.complete:
            return TimeSeries(Totals(), False, self.pending, None, None, [], min_width)
        if self.total.runs <= EXACT_PERCENTILES and self.log_by_log.complete:
            plan = self.log_by_log
        if plan.rollups:
            min_width = max(min_width, QUARTER)
        period = period or self._extent(plan)
        width, edges = min_width, []
        if period:
            width = bucket_width(period[1] - 1 - period[0], min_width)
            edges = bucket_edges(period[0], period[1] - 1, width, self._finder.filters.zone)
        buckets, all_parts = [], []
        periods = list(pairwise(edges))
        for (start, end), parts in zip(periods, self._parts(plan, periods), strict=True):
            totals = Totals.sum(part.totals for part in parts)
            buckets.append(Bucket(self._time(start), self._time(end), totals, *percentiles(parts)))
            all_parts += parts
        latencies, is_estimate = percentiles(all_parts), plan.rollups is not None
        return TimeSeries(self.total, True, self.pending, *latencies, buckets, width, is_estimate)

    def _largest(self, plan: CountPlan, by: str, wanted: _KeyTest, count: int) -> list[str]:
        """Rank the groups, which takes only one of the sums. Rare labels are read if need be."""
        ranked = self._sum_groups(plan, by, wanted, count, ("runs",), with_rare=False)
        if sum(totals.runs >= COMMON for totals in ranked.values()) < count:
            ranked = self._sum_groups(plan, by, wanted, count, ("runs",))
        return list(ranked)

    def _with_actions(self, plan: CountPlan, tools: list[Group]) -> Iterator[Group]:
        of_single_logs = totals_by_tool(rows_meant(self._finder, plan.positions))
        named = self._sum_groups(plan, CURRENCY, _KeyTest(), None, ("runs", "calls"))
        for tool in tools:
            totals = tool.totals.plus(of_single_logs.get(tool.key, Totals()))
            own = [key for key in named if key.partition(" ")[2] == tool.key]
            # An amount that names no currency may be in any.
            if own and (own[1:] or named[own[0]].calls < totals.amounts):
                yield Group(tool.key, totals._replace(amounts=0), currency=None)
            else:
                yield Group(tool.key, totals, currency="".join(own).partition(" ")[0])

    def _sum_groups(
        self,
        plan: CountPlan,
        by: str,
        wanted: _KeyTest,
        limit: int | None,
        names: Sequence[str] = Totals._fields,
        with_rare: bool = True,
    ) -> defaultdict[str, Totals]:
        """Return the named sums of the largest groups, from rollups and analysed logs."""
        queries, found = [], defaultdict[str, Totals](Totals)
        if plan.positions:
            queries.append(self._select_logs(by, wanted, names).where(plan.in_facts))
        if plan.rollups and with_rare and may_be_rare(by):
            is_rare = plan.rollups.lacking(by, wanted.keys)
            queries.append(self._select_logs(by, wanted, names).where(is_rare))
        if plan.rollups:
            labels, key = [rollups.c.dimension == _COLUMN_OF.get(by, by)], rollups.c.value
            if by == "scenario":
                labels, key = self.labels, rollups.c.scenario_id
            columns = [key.label("key"), *summands(rollups.c, names)]
            queries += plan.rollups.select(
                [*labels, *wanted.conditions(self._connection, key)], *columns
            )
        if not queries:
            return found
        rows = sa.union_all(*queries).subquery()
        query = sa.select(rows.c.key, *map(sa.func.sum, list(rows.c)[1:]))
        query = query.group_by(rows.c.key).order_by(sa.func.sum(rows.c.runs).desc(), rows.c.key)
        for group, *sums in self._connection.execute(query.limit(limit)).all():
            found[group] = joined(sums, names)
        return found

    def _select_logs(self, by: str, wanted: _KeyTest, names: Sequence[str]) -> sa.Select[Any]:
        """Select what each log adds to each of its groups."""
        zero = sa.literal_column("0", sa.Integer)
        columns: dict[str, Any] = {name: log_facts.c.get(name, zero) for name in Totals._fields}
        source: sa.FromClause = log_facts
        if by in _COLUMN_OF:
            key = log_facts.c[_COLUMN_OF[by]]
        else:
            key, source = log_labels.c.value, log_facts.join(log_labels, has_label(by))
            columns.update(calls=log_labels.c.calls, errors=log_labels.c.errors)
        query = sa.select(key.label("key"), *summands(columns, names)).select_from(source)
        return query.where(*wanted.conditions(self._connection, key))

    def _days(self) -> list[Group]:
        plan = self.plan()
        utc_days = {round_down(part.second, DAY) for part in plan.parts}
        if plan.rollups:
            utc_days.update(plan.rollups.days)
        days: set[Period] = set()
        zone = self._finder.filters.zone
        for start in utc_days:
            days.update(pairwise(bucket_edges(start, start + DAY - 1, DAY, zone)))
        periods = sorted(days)
        return [
            Group(self._time(start).date().isoformat(), Totals.sum(part.totals for part in parts))
            for (start, _), parts in zip(periods, self._parts(plan, periods), strict=True)
            if parts
        ]

    def _extent(self, plan: CountPlan) -> Period | None:
        """Return the period from the first run that is counted to the last."""
        seconds = [part.second for part in plan.parts]
        if plan.rollups:
            for ascending in (True, False):
                found = self._finder.positions(self._finder.bounds(ascending=ascending), 1)
                seconds += (position >> ID_BITS for position in found)
        if not seconds:
            return None
        return min(seconds), max(seconds) + 1

    def _parts(self, plan: CountPlan, periods: list[Period]) -> list[list[Subtotal]]:
        """Return what there is to add up in each period. The periods are in order."""
        parts = list(plan.parts)
        if plan.rollups:
            parts += plan.rollups.parts(self.labels, periods)
        starts = [start for start, _ in periods]
        by_period: list[list[Subtotal]] = [[] for _ in periods]
        for part in parts:
            index = bisect_right(starts, part.second) - 1
            if index >= 0 and part.second < periods[index][1]:
                by_period[index].append(part)
        return by_period

    def _time(self, second: int) -> datetime:
        return datetime.fromtimestamp(second, self._finder.filters.zone)


def _keys_of(facts: Facts, by: str) -> list[str]:
    if by in _COLUMN_OF:
        return [getattr(facts, _COLUMN_OF[by])]
    return [label.value for label in facts.labels if label.dimension == by]
