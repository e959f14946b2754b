"""The values that the list's controls offer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.access.scope import Scope
from agentaudit.shared.store.facts import META, log_labels
from agentaudit.shared.store.rows import among, each_listed, listed
from agentaudit.shared.store.search.index import log_tools
from agentaudit.shared.store.tables import logs

MAX_CHOICES = 200
_MAX_VERSIONS = 50
_MAX_NAME_LENGTH = 200
_COLUMNS = (logs.c.model_name, logs.c.status, log_tools.c.name)


@dataclass(frozen=True)
class Choices:
    """Values for the list's controls, sorted."""

    scenarios: dict[str, str]
    """Each id, with the name that its newest log gives it."""
    models: list[str]
    statuses: list[str]
    tools: list[str]


def all_choices(connection: sa.Connection) -> Choices:
    values = (list(connection.scalars(query)) for query in _ALL_VALUES)
    return Choices({row[0]: row[1] for row in connection.execute(_ALL_SCENARIOS)}, *values)


def scoped_choices(connection: sa.Connection, scope: Scope, positions: Sequence[int]) -> Choices:
    """Return the values of the logs given, since no index lists the values within a scope."""

    def values(column: sa.ColumnClause[Any]) -> list[str]:
        assert column.table is not None
        found = among(connection, column.table.c.position, positions)
        return sorted(connection.scalars(sa.select(column).where(found, column != "").distinct()))

    if scope.conversation_id is None:
        scenarios = sorted(scope.column_values()["scenario_id"])
        names = {one: connection.scalar(_name_of(one)) for one in scenarios}
    else:  # a scenario's latest name may come from another conversation
        name = sa.func.substr(logs.c.scenario_name, 1, _MAX_NAME_LENGTH)
        query = sa.select(logs.c.scenario_id, name).order_by(logs.c.scenario_id, logs.c.position)
        rows = connection.execute(query.where(among(connection, logs.c.position, positions)))
        names = {row[0]: row[1] for row in rows}
    used = {one: name for one, name in names.items() if one and name is not None}
    return Choices(used, *(values(column)[:MAX_CHOICES] for column in _COLUMNS))


def logs_named(
    connection: sa.Connection, names: Choices, conditions: Sequence[sa.ColumnElement[bool]]
) -> set[int]:
    """Return the ids of the logs whose own text these names are, if they meet the conditions.

    A name that the logs of different users share, such as a model's, tells nothing about either.
    So only the first and the last log with each name are compared.
    """
    scenarios = _first_and_last(connection, logs.c.scenario_id, list(names.scenarios))
    pairs = list(scenarios)
    for column, values in zip(_COLUMNS, (names.models, names.statuses, names.tools), strict=True):
        pairs += _first_and_last(connection, column, values)
    query = sa.select(logs.c.position, logs.c.id, logs.c.user_id, logs.c.conversation_id)
    query = query.add_columns(sa.func.substr(logs.c.scenario_name, 1, _MAX_NAME_LENGTH))
    query = query.where(among(connection, logs.c.position, [*chain(*pairs)]), *conditions)
    ids, owners, titles = {}, {}, {}
    for row in connection.execute(query):
        ids[row.position], titles[row.position] = row.id, row[-1]
        owners[row.position] = row.user_id or row.conversation_id or row.id
    own = {end for pair in pairs if owners.get(pair[0]) == owners.get(pair[1]) for end in pair}
    own.update(last for first, last in scenarios if titles.get(first) != titles.get(last))
    return {ids[position] for position in own if position in ids}


def _first_and_last(
    connection: sa.Connection, column: sa.ColumnClause[Any], values: list[str]
) -> list[tuple[int, ...]]:
    """Return the positions of the first and the last log with each value, from its index."""
    texts = listed(value for value in values if isinstance(value, str))
    rows = connection.execute(_ends_of(connection.dialect.name, column), texts)
    return [tuple(row) for row in rows if row[0] is not None]


@cache
def _ends_of(database: str, column: sa.ColumnClause[Any]) -> sa.Select[Any]:
    values = each_listed(database)
    assert column.table is not None
    position = column.table.c.position
    same = sa.select(position).where(column.between(values.c.value, values.c.value)).limit(1)
    ends = (same.order_by(order(column), order(position)) for order in (sa.asc, sa.desc))
    return sa.select(*(end.scalar_subquery() for end in ends)).select_from(values)


def version_dimensions(connection: sa.Connection, positions: Sequence[int]) -> list[str]:
    """Return `instructions` and each `meta.KEY` that these logs have, with the fewest values first.

    A key that differs in nearly every log, such as a request's id, is left out.
    """
    dimension = log_labels.c.dimension.concat("")  # so that the index on position is used
    values = sa.func.count(log_labels.c.value.distinct())
    query = sa.select(log_labels.c.dimension).group_by(log_labels.c.dimension)
    query = query.where(among(connection, log_labels.c.position, positions))
    query = query.where((dimension == "instructions") | dimension.startswith(META))
    query = query.having(values <= _MAX_VERSIONS).order_by(values, log_labels.c.dimension)
    return list(connection.scalars(query.limit(MAX_CHOICES)))


def distinct_values(column: sa.ColumnClause[Any]) -> sa.Select[Any]:
    """Select a column's distinct values by a skip scan. DISTINCT would read its whole index."""

    def after(value: Any) -> sa.ScalarSelect[Any]:
        return sa.select(column).where(column > value).order_by(column).limit(1).scalar_subquery()

    hops = sa.select(after("").label("value")).cte(recursive=True)
    hops = hops.union_all(sa.select(after(hops.c.value)).where(hops.c.value.is_not(None)))
    return sa.select(hops.c.value).where(hops.c.value.is_not(None)).limit(MAX_CHOICES)


def _name_of(scenario_id: Any) -> sa.Select[Any]:
    # As a range, or PostgreSQL may walk all positions in search of a scenario long unused.
    same = logs.c.scenario_id.between(scenario_id, scenario_id)
    name = sa.select(sa.func.substr(logs.c.scenario_name, 1, _MAX_NAME_LENGTH)).where(same)
    return name.order_by(logs.c.scenario_id.desc(), logs.c.position.desc()).limit(1)


_ALL_VALUES = [distinct_values(column) for column in _COLUMNS]
_IDS = distinct_values(logs.c.scenario_id).subquery()
_ALL_SCENARIOS = sa.select(_IDS.c.value, _name_of(_IDS.c.value).scalar_subquery())
