"""The index's tables, all keyed by a log's position, and the writing of them.

`log_search` holds each log's words, and `log_search_tool` its tools' names. `log_search_index`
is the inverted index of terms: FTS5 on SQLite, and `tsvector` rows under GIN on PostgreSQL.
"""

from collections.abc import Iterator, Mapping, Sequence

import sqlalchemy as sa

from agentaudit.shared.store.search.documents import IndexEntry
from agentaudit.shared.store.search.words import terms_of

log_words = sa.table("log_search", sa.column("position", sa.BigInteger), sa.column("words"))
log_tools = sa.table(
    "log_search_tool", sa.column("name", sa.Text), sa.column("position", sa.BigInteger)
)
log_terms = sa.table(
    "log_search_index",
    sa.column("rowid", sa.BigInteger),  # the position, on SQLite
    sa.column("position", sa.BigInteger),
    sa.column("terms"),
)

PART = "_"
"""The term that marks a row as holding only some of its log's terms. No word gives it."""

_PART_LENGTH = 100_000  # characters; a tsvector holds 1 MB
_LOGS_AT_ONCE = 200


def add(connection: sa.Connection, entries: Mapping[int, IndexEntry]) -> None:
    ordered = sorted(entries.items())  # FTS5 writes a new segment whenever a row id goes back
    words = [(position, found.words) for position, found in ordered]
    tools = [(position, name) for position, found in ordered for name in found.tools]
    _insert(connection, "log_search (position, words)", words)
    _insert(connection, "log_search_tool (position, name)", tools)
    if connection.dialect.name == "sqlite":
        terms = [(position, found.terms) for position, found in ordered]
        _insert(connection, "log_search_index (rowid, terms)", terms)
    else:
        terms = [(position, part) for position, found in ordered for part in _parts(found.terms)]
        _insert(connection, "log_search_index (position, terms)", terms, "tsvector")


def remove(connection: sa.Connection, positions: Sequence[int]) -> None:
    """Remove a batch of logs from the index. Their terms stay in its files until `scrub`."""
    if connection.dialect.name == "sqlite":
        _remove_from_fts(connection, positions)
    else:
        connection.execute(log_terms.delete().where(log_terms.c.position.in_(positions)))
    for table in (log_words, log_tools):
        connection.execute(table.delete().where(table.c.position.in_(positions)))


def _remove_from_fts(connection: sa.Connection, positions: Sequence[int]) -> None:
    """Tell FTS5 each log's terms again. It calls itself corrupt if told of a log that it lacks."""
    stored = sa.select(log_words).where(log_words.c.position.in_(positions))
    indexed = []
    for position, words in connection.execute(stored.order_by(log_words.c.position)).all():
        terms = terms_of(words.split())
        first_term = terms.partition(" ")[0]
        found = connection.exec_driver_sql(
            "SELECT 1 FROM log_search_index WHERE log_search_index MATCH ? AND rowid = ?",
            (f'"{first_term}"', position),
        )
        if found.first():
            indexed.append((position, terms))
    if indexed:
        connection.exec_driver_sql(
            "INSERT INTO log_search_index (log_search_index, rowid, terms) VALUES ('delete', ?, ?)",
            indexed,
        )


def scrub(connection: sa.Connection) -> None:
    """Build SQLite's index anew, without the removed terms. It takes time, so call it once, last.

    FTS5's own `optimize` is quicker, but may keep a removed term as a marker of its removal.
    On PostgreSQL this is the work of `VACUUM FULL`, which is left to the operator.
    """
    if connection.dialect.name != "sqlite":
        return
    connection.exec_driver_sql(
        "INSERT INTO log_search_index (log_search_index) VALUES ('delete-all')"
    )
    stored = connection.execute(sa.select(log_words).order_by(log_words.c.position))
    for some in stored.partitions(_LOGS_AT_ONCE):
        terms = [(position, terms_of(words.split())) for position, words in some]
        _insert(connection, "log_search_index (rowid, terms)", terms)


def _insert(
    connection: sa.Connection, target: str, rows: list[tuple[int, str]], kind: str = "text"
) -> None:
    if not rows:
        return
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql(f"INSERT INTO {target} VALUES (?, ?)", rows)
    else:  # one statement, with binary arrays, which need no quoting
        connection.exec_driver_sql(
            f"INSERT INTO {target} SELECT position, value::{kind}"
            " FROM unnest(%b::bigint[], %b::text[]) AS given (position, value)",
            tuple(map(list, zip(*rows, strict=True))),
        )


def _parts(terms: str) -> Iterator[str]:
    if len(terms) <= _PART_LENGTH:
        yield terms
        return
    rest, start = " ".join(set(terms.split())) + " ", 0
    while start < len(rest):
        end = rest.rindex(" ", start, start + _PART_LENGTH) + 1
        yield rest[start:end] + PART
        start = end
