"""Finds the logs that meet the filters and lie within a scope, in order of position."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import sqlalchemy as sa

from agentaudit.shared.event import Intake
from agentaudit.shared.event.coerce import read_status
from agentaudit.shared.event.text import clean_text
from agentaudit.shared.scope import Scope
from agentaudit.shared.store.queries.filters import LAST_POSITION, Filters
from agentaudit.shared.store.search.documents import MAX_TOOL_NAME_LENGTH
from agentaudit.shared.store.search.index import log_tools
from agentaudit.shared.store.tables import ID_BITS, logs, position_of

Condition = sa.ColumnElement[bool]

_IDS = ("event_id", "conversation_id", "user_id", "scenario_id")
_SAMPLE = 200  # index entries read to judge how common a value is


@dataclass(frozen=True)
class PositionRange:
    """The positions from `low` to `high`, both included, and the direction to walk them in."""

    low: int = 0
    high: int = LAST_POSITION
    ascending: bool = False

    def __bool__(self) -> bool:
        return self.low <= self.high

    def beyond(self, position: int) -> Self:
        if self.ascending:
            return replace(self, low=max(self.low, position + 1))
        return replace(self, high=min(self.high, position - 1))

    def up_to(self, position: int) -> Self:
        if self.ascending:
            return replace(self, high=min(self.high, position))
        return replace(self, low=max(self.low, position))

    def holds(self, position: sa.ColumnElement[int]) -> Condition:
        return position.between(self.low, self.high) if self else sa.false()

    def order(self, position: sa.ColumnElement[int]) -> sa.ColumnElement[int]:
        return position.asc() if self.ascending else position.desc()


class LogFinder:
    """Applies every filter but the search. One drives, by its index; the others are checked."""

    def __init__(
        self,
        connection: sa.Connection,
        intake: Intake,
        scope: Scope,
        filters: Filters,
    ) -> None:
        self.connection = connection
        self._filters = filters
        self._values = _values_of(filters, intake, scope)

    @property
    def is_everything(self) -> bool:
        return not (self._values or self._filters.since or self._filters.until)

    def bounds(self, beyond: int | None = None, ascending: bool = False) -> PositionRange:
        since, until = self._filters.since, self._filters.until
        whole = PositionRange(
            position_of(since, 0) if since else 0,
            position_of(until, 2**ID_BITS - 1) if until else LAST_POSITION,
            ascending,
        )
        return whole if beyond is None else whole.beyond(beyond)

    def conditions(self, without: str | None = None) -> list[Condition]:
        """Return tests of a row of `logs`, written so that no planner uses an index for them."""
        found: list[Condition] = []
        for name, values in self._values.items():
            if name == without:
                continue
            if name == "tool":
                found.append(has_row(log_tools, logs.c.position, log_tools.c.name == values[0]))
            else:
                found.append(logs.c[name].concat("").in_(values))
        if since := self._filters.since:
            found.append(logs.c.created_at >= since)
        if until := self._filters.until:
            found.append(logs.c.created_at <= until)
        return found

    def positions(self, bounds: PositionRange, limit: int) -> list[int]:
        """Return the first positions within the bounds that meet the filters."""
        return self._walk(
            self._driving_filter, self.conditions(without=self._driving_filter), bounds, limit
        )

    @cached_property
    def _driving_filter(self) -> str | None:
        """The filter whose logs lie furthest apart, so that the fewest are read in vain."""
        if len(self._values) < 2:
            return next(iter(self._values), None)

        def density(name: str) -> tuple[int, int]:
            sample = self._walk(name, [], self.bounds(), _SAMPLE)
            return len(sample), sample[-1] if sample else 0

        return min(self._values, key=density)

    def _walk(
        self, driver: str | None, conditions: list[Condition], bounds: PositionRange, limit: int
    ) -> list[int]:
        position = (log_tools if driver == "tool" else logs).c.position
        if driver == "tool" and conditions:
            conditions = [has_row(logs, position, *conditions)]
        query = sa.select(position).where(bounds.holds(position), *conditions)
        query = query.order_by(bounds.order(position)).limit(limit)
        if driver is None:
            return list(self.connection.scalars(query))
        column: sa.ColumnElement[Any] = log_tools.c.name if driver == "tool" else logs.c[driver]
        # One walk for each value: given `IN`, PostgreSQL would read all their logs and sort them.
        found = [
            position
            for value in self._values[driver]
            for position in self.connection.scalars(query.where(column == value)).all()
        ]
        return sorted(found, reverse=not bounds.ascending)[:limit]


def has_row(
    table: sa.TableClause, position: sa.ColumnElement[int], *conditions: Condition
) -> Condition:
    """Test for a row by one lookup. Given a join or EXISTS, a planner may scan the table."""
    found = sa.select(table.c.position).where(table.c.position == position, *conditions)
    return found.limit(1).scalar_subquery().is_not(None)


def _values_of(filters: Filters, intake: Intake, scope: Scope) -> Mapping[str, tuple[str, ...]]:
    """Return the stored values that meet each filter given."""
    values = {name: intake.lookup_ids(text) for name in _IDS if (text := getattr(filters, name))}
    for name, allowed in scope.column_values().items():
        values[name] = tuple(value for value in values.get(name, allowed) if value in allowed)
    if filters.tool:
        values["tool"] = (clean_text(filters.tool)[:MAX_TOOL_NAME_LENGTH],)
    if filters.model_name:
        values["model_name"] = (clean_text(filters.model_name),)
    if filters.status:
        values["status"] = (read_status(clean_text(filters.status), ""),)
    return values
