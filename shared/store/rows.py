"""Reading the rows at known positions, without holding many large ones at once."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, reduce
from operator import add
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.runs.run import COLUMNS
from agentaudit.shared.store.tables import INSTRUCTIONS, AgentAuditLog, JsonText, logs

_BATCH_BYTES = 2 * 1024 * 1024
_EACH_VALUE = sa.text("SELECT value FROM json_each(:listed)")  # as text, it is quick to build


def as_text(column: sa.Column[Any]) -> sa.ColumnElement[Any]:
    """Return a column with its JSON as the very text that was hashed."""
    is_json = isinstance(column.type, JsonText)
    return sa.type_coerce(column, sa.Text).label(column.name) if is_json else column


def columns_named(names: Iterable[str]) -> list[sa.ColumnElement[Any]]:
    """Return columns of `logs` as `Run.from_row` takes them: whole, and with JSON as text."""
    return [
        INSTRUCTIONS.label(name) if name == "instructions" else as_text(logs.c[name])
        for name in names
    ]


LOG_COLUMNS = columns_named(COLUMNS)


def log_of(row: Sequence[Any]) -> AgentAuditLog:
    """Return the log in a row that begins with `LOG_COLUMNS`."""
    return AgentAuditLog.from_row(dict(zip(COLUMNS, row, strict=False)))


def among(
    connection: sa.Connection, column: sa.ColumnElement[Any], values: Sequence[int] | Sequence[str]
) -> sa.ColumnElement[bool]:
    """Return an `IN` test with a single parameter. Binding each value would be slower."""
    listed = json.dumps(values, ensure_ascii=False)
    if connection.dialect.name == "sqlite":
        return column.in_(_EACH_VALUE.bindparams(sa.bindparam("listed", listed, unique=True)))
    array: sa.ColumnElement[Any]
    if isinstance(column.type, sa.Text):
        array = sa.literal(values, sa.ARRAY(sa.Text))
    else:
        array = sa.literal(f"{{{listed[1:-1]}}}").cast(sa.ARRAY(sa.BigInteger))
    # As a subquery, so that the planner does not weigh each value, nor give up on the index.
    return column == sa.func.any(sa.select(array).scalar_subquery().cast(array.type))


def among_listed(database: str, column: sa.ColumnElement[Any]) -> sa.ColumnElement[bool]:
    """Return `among` for a statement that is built once. Run it with the parameters of `listed`."""
    values = sa.select(each_listed(database).c.value.cast(column.type))
    if database == "sqlite":
        return column.in_(values)
    return column == sa.func.any(sa.func.array(values.scalar_subquery()))


def each_listed(database: str) -> sa.TableValuedAlias:
    """Return a table whose column `value` has the text of each of the values of `listed`."""
    given = sa.bindparam("listed", type_=sa.Text)
    if database == "sqlite":
        return sa.func.json_each(given).table_valued("value")
    return sa.func.json_array_elements_text(given.cast(sa.JSON)).table_valued("value")


def listed_rows(database: str, *like: sa.ColumnElement[Any]) -> sa.Subquery:
    """Return a table of the tuples of `listed`, whose columns are like these."""
    value = each_listed(database).c.value
    row = sa.type_coerce(value, sa.JSON) if database == "sqlite" else value.cast(sa.JSON)
    fields = (row[n].as_string().cast(one.type).label(one.name) for n, one in enumerate(like))
    return sa.select(*fields).subquery()


def listed(values: Iterable[Any]) -> dict[str, str]:
    return {"listed": json.dumps(list(values), ensure_ascii=False)}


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
