"""The search that no index serves: it reads the logs themselves, for a limited time."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa

from agentaudit.shared.formats import read_chunks, read_tool_calls
from agentaudit.shared.formats.values import decoded
from agentaudit.shared.store.queries.results import SearchedField
from agentaudit.shared.store.queries.rows import read_batches
from agentaudit.shared.store.queries.search_query import SearchQuery
from agentaudit.shared.store.queries.selection import PositionRange, Selection
from agentaudit.shared.store.search.documents import chunk_texts, tool_texts
from agentaudit.shared.store.search.words import fold
from agentaudit.shared.store.tables import logs

SCAN_SECONDS = 3.0

FIELDS: tuple[SearchedField, ...] = (
    "user_input",
    "final_answer",
    "error_message",
    "tool_calls",
    "retrieved_chunks",
)

_AS_STORED = [sa.type_coerce(logs.c[name], sa.Text) for name in FIELDS]
_STEP = 200


class Found(NamedTuple):
    positions: list[int]
    stopped_at: int | None = None
    """The last position read, if time ran out."""


def scan(
    selection: Selection, search_query: SearchQuery, deep: bool, bounds: PositionRange, limit: int
) -> Found:
    deadline = time.monotonic() + SCAN_SECONDS
    found: list[int] = []
    while nearest := selection.positions(bounds, _STEP):
        for batch in read_batches(selection.connection, _AS_STORED, nearest):
            for *stored, position in batch:
                if _matches(stored, search_query, deep):
                    found.append(position)
                    if len(found) == limit:
                        return Found(found)
            if batch and time.monotonic() > deadline:
                return Found(found, batch[-1][-1])
        bounds = bounds.beyond(nearest[-1])
    return Found(found)


def searched_texts(stored: list[Any], deep: bool) -> Iterator[tuple[SearchedField, str]]:
    """What a search looks at, given the stored text of each of `FIELDS`."""
    for field, text in zip(FIELDS, stored, strict=True):
        if field == "tool_calls":
            yield from ((field, part) for part in tool_texts(read_tool_calls(_items(text)), deep))
        elif field == "retrieved_chunks":
            yield from ((field, part) for part in chunk_texts(read_chunks(_items(text)), deep))
        else:
            yield field, text


def _items(text: str) -> list[Any]:
    items = decoded(text)
    return items if isinstance(items, list) else []


def _matches(stored: list[str], search_query: SearchQuery, deep: bool) -> bool:
    # Most logs are ruled out with no parsing. An escape may hide a word, so it rules out nothing.
    if not any("\\u" in text for text in stored):
        folded = "\n".join(map(fold, stored))
        if not all(word in folded for word in search_query.words):
            return False
    missing = search_query.pieces
    return any(
        not (missing := search_query.missing(text, missing))
        for _, text in searched_texts(stored, deep)
    )
