"""Finds the logs that meet the filters and lie within a scope, in order of position."""

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Self

import sqlalchemy as sa

from agentaudit.shared.access.scope import Scope
from agentaudit.shared.checks.checks import OBSTACLES, finding_names
from agentaudit.shared.runs.event import NEVER_FAILED, read_status
from agentaudit.shared.store.actions import action_key, action_keys
from agentaudit.shared.store.facts import (
    IS_FAILED,
    META,
    UNREVIEWED,
    YES,
    label_value,
    latest_note,
    log_facts,
    log_labels,
    rule_label,
)
from agentaudit.shared.store.policies import rule_names
from agentaudit.shared.store.queries.choices import MAX_CHOICES, distinct_values
from agentaudit.shared.store.queries.filters import LAST_POSITION, FilterError, Filters
from agentaudit.shared.store.search.documents import MAX_TOOL_NAME_LENGTH
from agentaudit.shared.store.search.index import log_tools
from agentaudit.shared.store.spellings import spellings
from agentaudit.shared.store.tables import ID_BITS, logs, position_of
from agentaudit.shared.values.text import clean_text

Condition = sa.ColumnElement[bool]

IDS = ("event_id", "conversation_id", "user_id", "scenario_id")
FAILED = "failed"
"""As a status, it means every run that counts as failed, like the filter of the same name."""
FLAGS = ("failed", "flagged", "unpriced")

_LABELS = ("finding", "document", "relied_on", "instructions", "feedback", "review")
_SAMPLE = 200  # index entries read to judge how common a value is
_STATUSES = distinct_values(logs.c.status)
_ALIASES: dict[sa.FromClause, sa.FromClause] = {
    table: table.alias() for table in (logs, log_tools, log_labels, action_keys)
}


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


@dataclass(frozen=True, eq=False)
class Lookup:
    """An index that lists, in order of position, the logs which have one of some values."""

    table: sa.FromClause
    column: str
    values: tuple[str | int, ...]
    dimension: str = ""
    """Of a label."""

    def chosen(self, table: sa.FromClause, values: tuple[str | int, ...]) -> list[Condition]:
        """Return the tests of a row of the index's table, or of an alias of it."""
        column = table.c[self.column]
        tests = [column == values[0] if len(values) == 1 else column.in_(values)]
        if self.dimension:
            tests.append(table.c.dimension == self.dimension)
        return tests

    def has(self, position: sa.ColumnElement[int]) -> Condition:
        """Return the test that the index lists this position."""
        alias = _ALIASES[self.table]
        return has_row(alias, position, *self.chosen(alias, self.values))

    def condition(self) -> Condition:
        """Return the test of a row of `logs`, written so that no planner uses an index for it."""
        if self.table is logs:
            return logs.c[self.column].concat("").in_(self.values)
        return self.has(logs.c.position)


@dataclass(frozen=True, eq=False)
class InConversation(Lookup):
    """The index of the logs that have a `conversation_id`."""

    table: sa.FromClause = logs
    column: str = "conversation_id"
    values: tuple[str, ...] = ("",)

    def chosen(self, table: sa.FromClause, values: tuple[str | int, ...]) -> list[Condition]:
        return [table.c.conversation_id != sa.literal_column("''")]  # as the index has it

    def condition(self) -> Condition:
        return ~super().condition()


class LogFinder:
    """Applies every filter but the search. It walks one filter's index, and tests the others."""

    def __init__(self, connection: sa.Connection, scope: Scope, filters: Filters) -> None:
        refuse_unknown_names(connection, filters)
        self.connection = connection
        self.filters = filters
        self.values = _values_of(connection, filters, scope)
        """For each filter and each restriction of the scope, the stored values that meet it."""
        self._lookups: list[Lookup] = []
        self._checks: list[Condition] = []
        for name, values in self.values.items():
            self._add(name, values)
        if filters.since:  # a position has only the second
            self._checks.append(logs.c.created_at >= filters.since)
        if filters.until:
            self._checks.append(logs.c.created_at <= filters.until)

    def also(self, lookup: Lookup) -> Self:
        """Return a finder of those that another index lists too."""
        narrowed = copy(self)
        narrowed._lookups = [*self._lookups, lookup]
        narrowed._driver = narrowed._sparsest()
        return narrowed

    def bounds(self, beyond: int | None = None, ascending: bool = False) -> PositionRange:
        """Return the positions of the filters' period, beyond a position if one is given."""
        bounds = PositionRange(ascending=ascending)
        if self.filters.since:
            bounds = replace(bounds, low=position_of(self.filters.since, 0))
        if self.filters.until:
            bounds = replace(bounds, high=position_of(self.filters.until, 2**ID_BITS - 1))
        if beyond is None:
            return bounds
        return bounds.beyond(beyond)

    def conditions(self) -> list[Condition]:
        """Return tests of a row of `logs`, written so that no planner uses an index for them."""
        return [lookup.condition() for lookup in self._lookups] + self._checks

    def conditions_at(
        self, position: sa.ColumnElement[int], without: Lookup | None = None
    ) -> list[Condition]:
        """Return tests of the log at a position. An index is asked first, as its rows are small."""
        of_indexes, of_row = [], list(self._checks)
        for lookup in self._lookups:
            if lookup is without:
                continue
            if lookup.table is logs and len(lookup.values) > 1:  # the row is one read for all
                of_row.append(lookup.condition())
            else:
                of_indexes.append(lookup.has(position))
        if of_row and position is not logs.c.position:
            of_row = [has_row(logs, position, *of_row)]
        return of_indexes + of_row

    def positions(self, bounds: PositionRange, limit: int) -> list[int]:
        """Return the first positions within the bounds that meet the filters."""
        driver = self._driver
        table = driver.table if driver else logs
        return self._walk(driver, self.conditions_at(table.c.position, driver), bounds, limit)

    def _add(self, name: str, values: tuple[str, ...]) -> None:
        if name == "status" and FAILED in values:
            self._checks.append(IS_FAILED | logs.c.status.in_(values))
        elif name in logs.c and name != "instructions":
            self._lookups.append(Lookup(logs, name, values))
        elif name == "tool":
            self._lookups.append(Lookup(log_tools, "name", values))
        elif name == "about":
            self._lookups.append(Lookup(action_keys, "key", tuple(map(action_key, values))))
        elif name == "failed":
            self._add_failed(values == (YES,))
        elif name == UNREVIEWED.dimension and UNREVIEWED.value in values:  # no label says so
            verdict = sa.func.coalesce(latest_note("review"), UNREVIEWED.value)
            self._checks.append(verdict.in_(values))
        elif name in ("flagged", "unpriced") and values != (YES,):
            self._checks.append(has_row(log_facts, logs.c.position, log_facts.c[name] == 0))
        else:
            self._lookups.append(Lookup(log_labels, "value", values, dimension=name))

    def _add_failed(self, failed: bool) -> None:
        if not failed:
            self._checks.append(~IS_FAILED)
            return
        self._checks.append(IS_FAILED)
        statuses = self.connection.scalars(_STATUSES).all()
        if len(statuses) < MAX_CHOICES:  # then these are all, and their index can be walked
            suspects = tuple(status for status in statuses if status not in NEVER_FAILED)
            self._lookups.append(Lookup(logs, "status", suspects))

    @cached_property
    def _driver(self) -> Lookup | None:
        return self._sparsest()

    def _sparsest(self) -> Lookup | None:
        """Return the lookup whose logs lie furthest apart, so that the fewest are read in vain."""
        if len(self._lookups) < 2:
            return next(iter(self._lookups), None)

        def density(lookup: Lookup) -> tuple[int, int]:
            sample = self._walk(lookup, [], self.bounds(), _SAMPLE)
            return len(sample), min(sample, default=0)

        return min(self._lookups, key=density)

    def _walk(
        self, driver: Lookup | None, conditions: list[Condition], bounds: PositionRange, limit: int
    ) -> list[int]:
        table = driver.table if driver else logs
        position = table.c.position
        query = sa.select(position).where(bounds.holds(position), *conditions)
        query = query.order_by(bounds.order(position)).limit(limit)
        if driver is None:
            return list(self.connection.scalars(query).all())
        # One walk for each value: given `IN`, PostgreSQL would read all their logs and sort them.
        found: set[int] = set()
        for value in driver.values:
            one_value = query.where(*driver.chosen(table, (value,)))
            found.update(self.connection.scalars(one_value).all())
        return sorted(found, reverse=not bounds.ascending)[:limit]


def has_row(
    table: sa.FromClause, position: sa.ColumnElement[int], *conditions: Condition
) -> Condition:
    """Test for a row by one lookup. Given a join or EXISTS, a planner may scan the table."""
    found = sa.select(table.c.position).where(table.c.position == position, *conditions)
    return found.correlate_except(table).limit(1).scalar_subquery().is_not(None)


def refuse_unknown_names(connection: sa.Connection, filters: Filters) -> None:
    """Refuse a mistyped finding, which would select nothing, or give an alert that never fires."""
    if not filters.rule and set(filters.finding) <= set(finding_names()):
        return
    rules = rule_names(connection)
    if set(filters.finding) - {*rules, *finding_names()}:
        ours = ", ".join(map(repr, finding_names()))
        raise FilterError("finding", f"should be the name of a rule in the policy, or {ours}")
    states = ("kept", "not_checked", *OBSTACLES)
    if set(filters.rule) - {rule_label(*pair).value for pair in product(rules, states)}:
        raise FilterError("rule", f"should be a rule's name, a colon, and {' or '.join(states)}")


def _values_of(
    connection: sa.Connection, filters: Filters, scope: Scope
) -> dict[str, tuple[str, ...]]:
    given = _stored_spellings(connection, filters)
    values = {name: tuple(dict.fromkeys(found)) for name, found in given.items() if found}
    for name, allowed in scope.column_values().items():
        values[name] = tuple(value for value in values.get(name, allowed) if value in allowed)
    return values


def _stored_spellings(connection: sa.Connection, filters: Filters) -> dict[str, list[str]]:
    """Return each filter's values as the database spells them."""
    given: dict[str, list[str]] = {}
    for name in IDS:
        given[name] = list(spellings(connection, name, *getattr(filters, name)))
    for name in ("tool", "tool_error"):
        given[name] = [clean_text(text)[:MAX_TOOL_NAME_LENGTH] for text in getattr(filters, name)]
    given["about"] = [clean_text(text).strip() for text in filters.about]
    given["model_name"] = [clean_text(text) for text in filters.model_name]
    given["status"] = [read_status(clean_text(text), "") for text in filters.status]
    for name in _LABELS:
        given[name] = [label_value(clean_text(text)) for text in getattr(filters, name)]
    given["rule"] = [
        text.replace(":not_checked", f":{why}") for text in filters.rule for why in OBSTACLES
    ]
    for key, texts in filters.meta.items():
        given[META + clean_text(key)] = [label_value(clean_text(text)) for text in texts]
    for name in FLAGS:
        if getattr(filters, name) is not None:
            given[name] = [str(getattr(filters, name)).lower()]
    for name in filters.missing:
        given[name].append("")
    if given["status"] == [FAILED] and filters.failed is None:  # that has an index and rollups
        given["status"], given[FAILED] = [], [YES]
    return given
