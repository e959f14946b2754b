"""Finding the positions of the logs that hold a query's words.

Both databases read all of a prefix's entries before they give the first, so the index is slow for
just those words that the nearest logs are full of. A search therefore reads the stored words of
the nearest logs for as long as that pays, and asks the index for the rest. What the index
does not hold, such as chunk text, is found by a scan of the logs themselves.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from operator import add
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import TSQUERY

from agentaudit.shared.runs.run import Run
from agentaudit.shared.store.queries.finder import Condition, LogFinder, PositionRange, has_row
from agentaudit.shared.store.queries.search_query import SearchQuery
from agentaudit.shared.store.records import read_comments
from agentaudit.shared.store.rows import among, columns_named, read_batches
from agentaudit.shared.store.search.documents import FIELDS, SearchedField, texts_of
from agentaudit.shared.store.search.index import PART, log_terms, log_words
from agentaudit.shared.store.search.words import MAX_TERM_LENGTH, fold, is_unspaced
from agentaudit.shared.store.tables import logs

_SAMPLE = 500  # logs whose words are read before the index is asked
_MAX_READ = 4000  # if those promise a full page within so many
_COMMON = 0.1  # the share of logs from which a word is not worth asking the index for
_MAX_TERMS = 24

SCAN_SECONDS = 3.0
_SCAN_STEP = 200
_AS_STORED = [*columns_named(FIELDS), logs.c.id]


class Found(NamedTuple):
    positions: list[int]
    stopped_at: int | None = None
    """The last position read, if time ran out."""


class Matches:
    """The logs that meet the filters and the search. It is for one snapshot, since it remembers."""

    def __init__(self, finder: LogFinder) -> None:
        self.finder = finder
        self.query = SearchQuery(finder.filters.q)
        self._found: dict[PositionRange, tuple[int, Found]] = {}

    def find(self, bounds: PositionRange, limit: int) -> Found:
        """Return the first matches within the bounds."""
        asked, found = self._found.get(bounds, (0, Found([])))
        if asked < limit:
            found = self._search(bounds, limit)
            self._found[bounds] = limit, found
        if len(found.positions) >= limit:
            return Found(found.positions[:limit])
        return found

    def among(self, positions: list[int]) -> Found:
        """Return those of the positions that meet the search, in the same order."""
        if self._uses_index:
            positions = _holding_words(self.finder.connection, self.query, positions)
        return self._scan([positions], len(positions)) if self.needs_scan else Found(positions)

    @property
    def _uses_index(self) -> bool:
        return bool(self.query.words) and not self.finder.filters.deep

    @property
    def needs_scan(self) -> bool:
        """The index has a phrase's words, but not their order."""
        return bool(self.query.pieces) and not (self._uses_index and self.query.is_plain)

    def _search(self, bounds: PositionRange, limit: int) -> Found:
        candidates: Callable[[PositionRange, int], list[int]] = self.finder.positions
        if self._uses_index:
            candidates = partial(_search_index, self.finder, self.query)
        if self.needs_scan:
            return self._scan(_in_steps(candidates, bounds), limit)
        return Found(candidates(bounds, limit))

    def _scan(self, candidates: Iterable[list[int]], limit: int) -> Found:
        """Search by reading the candidates themselves, for a limited time."""
        connection, deadline = self.finder.connection, time.monotonic() + SCAN_SECONDS
        found: list[int] = []
        for batch in (
            one for some in candidates for one in read_batches(connection, _AS_STORED, some)
        ):
            comments = read_comments(connection, [row[-2] for row in batch])
            for *stored, log_id, position in batch:
                if self._is_match(stored, comments[log_id]):
                    found.append(position)
                    if len(found) == limit:
                        return Found(found)
            if batch and time.monotonic() > deadline:
                return Found(found, batch[-1][-1])
        return Found(found)

    def _is_match(self, stored: list[str | None], comments: list[str]) -> bool:
        # Most logs are ruled out with no parsing. An escape may hide a word, though.
        raw = list(map(str, stored + comments))
        if not any("\\u" in text for text in raw):
            folded = "\n".join(map(fold, raw))
            if not all(clue in folded for clue in self.query.clues):
                return False
        missing = self.query.pieces
        for _, text in searched_texts(stored, comments, self.finder.filters.deep):
            if not (missing := self.query.missing(text, missing)):
                return True
        return False


def _in_steps(
    candidates: Callable[[PositionRange, int], list[int]], bounds: PositionRange
) -> Iterator[list[int]]:
    while len(nearest := candidates(bounds, _SCAN_STEP)) == _SCAN_STEP:
        yield nearest
        bounds = bounds.beyond(nearest[-1])
    yield nearest


def _search_index(
    finder: LogFinder, search_query: SearchQuery, bounds: PositionRange, limit: int
) -> list[int]:
    """Return the first positions within the bounds that meet the filters and hold every word."""
    connection = finder.connection
    found: list[int] = []
    read: list[int] = []
    size = _SAMPLE
    while len(read) + size <= _MAX_READ:
        nearest = finder.positions(bounds, size)
        found += _holding_words(connection, search_query, nearest)
        if len(found) >= limit or len(nearest) < size:
            return found[:limit]
        read += nearest
        bounds = bounds.beyond(read[-1])
        if not found:
            break
        size = max(_SAMPLE, (limit - len(found)) * len(read) // len(found))

    words = _selective_words(connection, search_query, read[-_SAMPLE:])
    if found and connection.dialect.name == "postgresql":
        # GIN gives matches in no order, so ask first for twice as far as they are likely to reach.
        reach = read[-1] + 2 * (read[-1] - read[0]) * limit // len(found)
        found += _ask_index(finder, search_query, words, bounds.up_to(reach), limit - len(found))
        bounds = bounds.beyond(reach)
    if bounds and len(found) < limit:
        found += _ask_index(finder, search_query, words, bounds, limit - len(found))
    return found


def _holding_words(
    connection: sa.Connection, search_query: SearchQuery, positions: Sequence[int]
) -> list[int]:
    query = sa.select(log_words.c.position).where(_holds(connection, *search_query.words))
    found = set(connection.scalars(query.where(among(connection, log_words.c.position, positions))))
    return [position for position in positions if position in found]


def _holds(connection: sa.Connection, *words: str) -> Condition:
    """Return the exact test of a row of `log_words`, which has a space before each word."""
    find = sa.func.instr if connection.dialect.name == "sqlite" else sa.func.strpos
    needles = (word if is_unspaced(word) else f" {word}" for word in words)
    return sa.and_(*(find(log_words.c.words, needle) > 0 for needle in needles))


def _selective_words(
    connection: sa.Connection, search_query: SearchQuery, sample: list[int]
) -> list[str]:
    """Return the words worth asking the index for: the uncommon ones, if there are any."""
    words = search_query.words
    if len(words) == 1:
        return words
    counting = sa.select(*(sa.func.count().filter(_holds(connection, word)) for word in words))
    counting = counting.where(among(connection, log_words.c.position, sample))
    counts = zip(words, connection.execute(counting).one(), strict=True)
    return [word for word, count in counts if count < len(sample) * _COMMON] or words


def _ask_index(
    finder: LogFinder,
    search_query: SearchQuery,
    words: list[str],
    bounds: PositionRange,
    limit: int,
) -> list[int]:
    connection = finder.connection
    position: sa.ColumnElement[int]
    if connection.dialect.name == "sqlite":
        position = log_terms.c.rowid
        query = sa.select(position).where(
            sa.literal_column(log_terms.name).match(" AND ".join(_terms(words, '"{}"', "*"))),
            bounds.holds(position),
        )
    else:
        wanted, *others = _terms(words, "'{}'", ":*")
        if others:  # a long log has them in its other rows
            wanted += f" & ({' & '.join(others)} | '{PART}')"
        asked = sa.literal(wanted).cast(TSQUERY)
        unindexed = log_terms.c.position + sa.literal_column("0")  # or all are walked in order
        candidates = (
            sa.select(unindexed.label("position"))
            .where(log_terms.c.terms.bool_op("@@")(asked), bounds.holds(log_terms.c.position))
            .distinct()
            .order_by(bounds.order(unindexed))
        )
        position = candidates.subquery().c.position
        query = sa.select(position)
    query = query.where(*finder.conditions_at(position))
    query = query.where(has_row(log_words, position, _holds(connection, *search_query.words)))
    return list(connection.scalars(query.order_by(bounds.order(position)).limit(limit)))


def _terms(words: list[str], quoted: str, prefix_mark: str) -> list[str]:
    """Return the index terms. Words hold no ASCII punctuation, so quoting makes them literal."""
    terms: list[str] = []
    for word in words:
        if len(word) > 1 and is_unspaced(word):
            terms += map(quoted.format, map(add, word, word[1:]))
        else:
            terms.append(quoted.format(word[:MAX_TERM_LENGTH]) + prefix_mark)
    return list(dict.fromkeys(terms))[:_MAX_TERMS]


def searched_texts(
    stored: list[Any], comments: list[str], deep: bool
) -> Iterator[tuple[SearchedField, str]]:
    """Yield the texts that a search looks at, given the stored text of each of `FIELDS`."""
    return texts_of(Run.from_row(dict(zip(FIELDS, stored, strict=True))), comments, deep)
