"""Reading logs, leaves, checkpoints and the tree as they are stored, even if they were edited."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from types import NoneType
from typing import Any, Self

import sqlalchemy as sa

from agentaudit.shared.ledger.checkpoint import Checkpoint
from agentaudit.shared.ledger.leaf import SEALED_FIELDS, RecordKind, log_hash, record_digest
from agentaudit.shared.ledger.merkle import HASH_BYTES, root_of, siblings, subtrees
from agentaudit.shared.store.rows import among, columns_named
from agentaudit.shared.store.tables import UtcDateTime, checkpoints, leaves, logs, records

NO_HASH = bytes(HASH_BYTES)

_TYPES: dict[str, tuple[type, ...]] = dict.fromkeys(SEALED_FIELDS, (str,)) | {
    "id": (int,),
    "position": (int,),
    "latency_ms": (float, NoneType),
    "instructions": (str, NoneType),
    "steps": (str, NoneType),
}
_RECORD_TYPES: dict[str, tuple[type, ...]] = {
    "id": (int,),
    "log_id": (int, NoneType),
    "key": (str, NoneType),
}


@dataclass(frozen=True, slots=True)
class Leaf:
    """A row of `ledger_leaf`. Only the index is sure to have its type."""

    index: int
    log_id: Any
    entry: Any
    erased_by: Any
    hashes: Any

    @classmethod
    def of(cls, row: Mapping[Any, Any]) -> Self:
        return cls(*(row[column.name] for column in leaves.c))

    @property
    def hash(self) -> bytes:
        whole = isinstance(self.hashes, bytes) and len(self.hashes) >= HASH_BYTES
        return self.hashes[:HASH_BYTES] if whole else NO_HASH


def _raw(column: sa.ColumnElement[Any], database: str = "") -> sa.Label[Any]:
    """Return the column without our conversions, which would fail on damage or hide it."""
    value = column
    if database == "postgresql" and isinstance(column.type, UtcDateTime):
        # Null for infinity, and for a year BC, which would print like the same year AD.
        utc = sa.func.timezone("UTC", column)
        text = sa.func.to_char(utc, "YYYY-MM-DD HH24:MI:SS.US")
        value = sa.case((utc >= sa.literal_column("'0001-01-01'"), text))
    return sa.type_coerce(value, sa.types.NULLTYPE).label(column.name)


LEAVES = sa.select(*map(_raw, leaves.c))
CHECKPOINTS = sa.select(*map(_raw, checkpoints.c))


@cache
def leaves_with_logs(database: str) -> sa.Select[Any]:
    return _both(database).select_from(leaves.outerjoin(logs, logs.c.id == leaves.c.log_id))


@cache
def logs_with_leaves(database: str) -> sa.Select[Any]:
    return _both(database).select_from(logs.outerjoin(leaves, logs.c.id == leaves.c.log_id))


def _both(database: str) -> sa.Select[Any]:
    return LEAVES.add_columns(*(_raw(one, database) for one in columns_named(SEALED_FIELDS)))


def stored_log(connection: sa.Connection, log_id: int) -> sa.RowMapping | None:
    """Return a log with its leaf, whose columns are null if it has none."""
    if not is_index(log_id):
        return None
    query = logs_with_leaves(connection.dialect.name).where(logs.c.id == log_id)
    return connection.execute(query).mappings().first()


def stored_record(connection: sa.Connection, record_id: int) -> sa.RowMapping | None:
    rows = connection.execute(_record(connection.dialect.name), {"id": record_id})
    return rows.mappings().first()


@cache
def _record(database: str) -> sa.Executable:
    columns = (_raw(column, database) for column in records.c)
    return sa.select(*columns).where(records.c.id == sa.bindparam("id"))


def records_unlike_their_entries(connection: sa.Connection, kind: RecordKind) -> Iterator[int]:
    """Yield the id of each such record that is gone, or lacks the digest that its leaf gives."""
    columns = [_raw(column, connection.dialect.name) for column in records.c]
    query = sa.select(_raw(leaves.c.leaf_index), _raw(leaves.c.entry), *columns)
    query = query.outerjoin_from(leaves, records, records.c.id == leaves.c.leaf_index)
    query = query.where(
        leaves.c.entry.startswith(f'{{"kind":"{kind}"'), leaves.c.erased_by.is_(None)
    )
    with connection.execute(query.execution_options(yield_per=100)) as rows:
        for index, entry, *values in rows:
            digest = stored_digest(dict(zip(records.c.keys(), values, strict=True)))
            if f'"digest":"{digest}"' not in str(entry):
                yield index


def stored_digest(row: Mapping[Any, Any]) -> str:
    """Return a record's digest as it is now, or none if a value has the wrong type."""
    if all(type(value) in _RECORD_TYPES.get(name, (str,)) for name, value in row.items()):
        return record_digest(row)
    return ""


def last_checkpoint(connection: sa.Connection) -> Checkpoint | None:
    """Return the newest checkpoint. Its signature is not checked."""
    query = CHECKPOINTS.order_by(checkpoints.c.size.desc()).limit(1)
    with any_text(connection):
        row = connection.execute(query).mappings().first()
    return Checkpoint(**row) if row else None


def stored_hash(row: Mapping[Any, Any]) -> bytes:
    """Hash a log as it is now. A value of the wrong type gives a hash that matches nothing."""
    if all(type(row[name]) in types for name, types in _TYPES.items()):
        return log_hash(row)
    return b"\xff" * HASH_BYTES


def is_index(value: object) -> bool:
    """Say whether both databases take the value as a 64-bit integer."""
    return type(value) is int and -(2**63) <= value < 2**63


@contextmanager
def any_text(connection: sa.Connection) -> Iterator[None]:
    """Read text that is not UTF-8, which SQLite will store, instead of raising."""
    if connection.dialect.name != "sqlite":
        yield
        return
    driver: Any = connection.connection.dbapi_connection
    before = driver.text_factory
    driver.text_factory = partial(str, encoding="utf-8", errors="surrogateescape")
    try:
        yield
    finally:
        driver.text_factory = before


def subtree_hashes(connection: sa.Connection, parts: Sequence[tuple[int, int]]) -> list[bytes]:
    """Return the stored hash of each of `merkle.subtrees`.

    A missing or damaged one reads as zeros. Then proofs fail, as they should, but new logs are
    still stored.
    """
    wanted = among(connection, leaves.c.leaf_index, list({last for last, _ in parts}))
    query = sa.select(leaves.c.leaf_index, leaves.c.hashes).where(wanted)
    with any_text(connection):
        rows = connection.execute(query).all()
    stored = {index: hashes for index, hashes in rows if isinstance(hashes, bytes)}
    return [
        stored.get(last, b"")[height * HASH_BYTES :][:HASH_BYTES].ljust(HASH_BYTES, b"\0")
        for last, height in parts
    ]


def inclusion_path(connection: sa.Connection, index: int, size: int) -> list[bytes]:
    """Return the proof that a leaf is in the tree of `size` leaves."""
    return inclusion_paths(connection, {index: size})[index]


def inclusion_paths(connection: sa.Connection, sizes: Mapping[int, int]) -> dict[int, list[bytes]]:
    """Return several leaves' proofs by one query. `sizes` gives each leaf's size of tree."""
    ranges = {index: siblings(index, size) for index, size in sizes.items()}
    groups = {one: subtrees(*one) for one in set(chain.from_iterable(ranges.values()))}
    hashes = iter(subtree_hashes(connection, list(chain.from_iterable(groups.values()))))
    roots = {one: root_of([next(hashes) for _ in group]) for one, group in groups.items()}
    return {index: [roots[one] for one in path] for index, path in ranges.items()}
