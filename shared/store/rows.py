"""Reading the rows at known positions, without holding many large ones at once."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from functools import lru_cache, reduce
from operator import add
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.store.tables import AgentAuditLog, logs

LOG_COLUMNS = [logs.c[field.name] for field in fields(AgentAuditLog) if field.name in logs.c]

_BATCH_BYTES = 2 * 1024 * 1024


def among(
    connection: sa.Connection, position: sa.ColumnElement[int], positions: Sequence[int]
) -> sa.ColumnElement[bool]:
    """Return an `IN` test with a single parameter. Binding each position would be slower."""
    listed = json.dumps(positions)
    if connection.dialect.name == "sqlite":
        return position.in_(sa.select(sa.func.json_each(listed).table_valued("value").c.value))
    array = sa.literal(f"{{{listed[1:-1]}}}").cast(sa.ARRAY(sa.BigInteger))
    # As a subquery, so that the planner does not weigh each position, nor give up on the index.
    return position == sa.func.any(sa.select(array).scalar_subquery().cast(array.type))


def readable(name: str, value: Any) -> Any:
    """Return a column's value in a form that can be shown, whatever an edit has left there."""
    if name == "latency_ms" and not (isinstance(value, int | float) and math.isfinite(value)):
        return None
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value


def log_values(row: Sequence[Any]) -> dict[str, Any]:
    """Return the fields of a log, from a row that begins with `LOG_COLUMNS`."""
    pairs = zip(LOG_COLUMNS, row, strict=False)
    return {column.name: readable(column.name, value) for column, value in pairs}


def read_rows(
    connection: sa.Connection, columns: Iterable[sa.ColumnElement[Any]], positions: Sequence[int]
) -> list[Sequence[Any]]:
    """Return the rows that still exist, in the order given, each with its position last."""
    query = sa.select(*columns, logs.c.position).where(
        among(connection, logs.c.position, positions)
    )
    rows = {row[-1]: row for row in connection.execute(query).all()}
    return [rows[position] for position in positions if position in rows]


def read_sizes(
    connection: sa.Connection, columns: Iterable[sa.ColumnElement[Any]], positions: Sequence[int]
) -> list[Sequence[Any]]:
    """Return each log's bytes of text in those columns, and its position."""
    return read_rows(connection, [size_of(connection.dialect.name, *columns)], positions)


@lru_cache(16)  # building it takes longer than running it
def size_of(database: str, *columns: sa.ColumnElement[Any]) -> sa.ColumnElement[int]:
    texts = [c for c in columns if isinstance(getattr(c.type, "impl", c.type), sa.Text)]
    if database == "sqlite":
        sizes = [sa.func.length(text.cast(sa.LargeBinary)) for text in texts]
    else:
        sizes = [sa.func.octet_length(text) for text in texts]
    return reduce(add, (sa.func.coalesce(size, sa.literal_column("0")) for size in sizes))


def read_batches(
    connection: sa.Connection, columns: Sequence[sa.ColumnElement[Any]], positions: Sequence[int]
) -> Iterator[list[Sequence[Any]]]:
    """Yield what `read_rows` would return, a few megabytes at a time."""
    batch: list[int] = []
    held = 0
    for size, position in read_sizes(connection, columns, positions):
        if batch and held + size > _BATCH_BYTES:
            yield read_rows(connection, columns, batch)
            batch, held = [], 0
        batch.append(position)
        held += size
    if batch:
        yield read_rows(connection, columns, batch)
