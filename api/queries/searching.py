"""Finding the positions of the logs that hold a query's words.

Both databases read all of a prefix's entries before they give the first, so the index is slow for
just those words that the nearest logs are full of. A search therefore reads the stored words of
the nearest logs for as long as that pays, and asks the index for the rest.
"""

import json
from operator import add

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import TSQUERY

from agentaudit.api.queries.rows import among
from agentaudit.api.queries.selection import Condition, Selection, Stretch, has_row
from agentaudit.api.queries.wanted import Wanted
from agentaudit.shared.search.index import PART, log_terms, log_words
from agentaudit.shared.search.words import LONGEST_TERM, is_unspaced
from agentaudit.shared.tables import logs

_SAMPLE = 500  # logs whose words are read before the index is asked
_MOST_READ = 4000  # if those promise a full page within so many
_COMMON = 0.1  # the share of logs from which a word is not worth asking the index for
_MOST_WORDS = 8  # of those given to the index; all are checked against the stored words
_MOST_TERMS = 24


def search(selection: Selection, wanted: Wanted, stretch: Stretch, limit: int) -> list[int]:
    """The first positions of the stretch that meet the filters and hold every word."""
    connection = selection.connection
    found: list[int] = []
    read: list[int] = []
    size = _SAMPLE
    while len(read) + size <= _MOST_READ:
        nearest = selection.positions(stretch, size)
        matching = sa.select(log_words.c.position).where(
            among(connection, log_words.c.position, nearest), holds_words(connection, wanted)
        )
        found += sorted(connection.scalars(matching).all(), reverse=not stretch.ascending)
        if len(found) >= limit or len(nearest) < size:
            return found[:limit]
        read += nearest
        stretch = stretch.beyond(read[-1])
        if not found:
            break
        size = max(_SAMPLE, (limit - len(found)) * len(read) // len(found))

    words = _telling_words(connection, wanted, read[-_SAMPLE:])
    if found and connection.dialect.name == "postgresql":
        # GIN gives matches in no order, so ask first for twice as far as they are likely to reach.
        reach = read[-1] + 2 * (read[-1] - read[0]) * limit // len(found)
        found += _ask_index(selection, wanted, words, stretch.up_to(reach), limit - len(found))
        stretch = stretch.beyond(reach)
    if stretch and len(found) < limit:
        found += _ask_index(selection, wanted, words, stretch, limit - len(found))
    return found


def holds_words(connection: sa.Connection, wanted: Wanted) -> Condition:
    """The exact test, of a row of `log_words`. A query may have more words than SQL has room."""
    needles = list(wanted.needles.values())
    if len(needles) <= _MOST_WORDS:
        return sa.and_(*(_holds(connection, needle) for needle in needles))
    each = (
        sa.func.json_each(json.dumps(needles))
        if connection.dialect.name == "sqlite"
        else sa.func.json_array_elements_text(sa.cast(needles, sa.JSON))
    ).table_valued("value")
    return ~sa.exists().select_from(each).where(~_holds(connection, each.c.value)).correlate(
        log_words
    )


def _holds(connection: sa.Connection, needle: str | sa.ColumnElement[str]) -> Condition:
    find = sa.func.instr if connection.dialect.name == "sqlite" else sa.func.strpos
    return find(log_words.c.words, needle) > 0


def _telling_words(connection: sa.Connection, wanted: Wanted, sample: list[int]) -> list[str]:
    """The words worth asking the index for: the uncommon ones, if there are any."""
    words = sorted(wanted.words, key=len, reverse=True)[:_MOST_WORDS]
    if len(words) == 1:
        return words
    counting = sa.select(
        *(sa.func.count().filter(_holds(connection, wanted.needles[word])) for word in words)
    ).where(among(connection, log_words.c.position, sample))
    counts = zip(words, connection.execute(counting).one(), strict=True)
    return [word for word, count in counts if count < len(sample) * _COMMON] or words


def _ask_index(
    selection: Selection, wanted: Wanted, words: list[str], stretch: Stretch, limit: int
) -> list[int]:
    connection = selection.connection
    position: sa.ColumnElement[int]
    if connection.dialect.name == "sqlite":
        position = log_terms.c.rowid
        query = sa.select(position).where(
            sa.literal_column(log_terms.name).match(" AND ".join(_terms(words, '"{}"', "*"))),
            stretch.holds(position),
        )
    else:
        terms = _terms(words, "'{}'", ":*")
        asked = sa.literal(f"{' & '.join(terms)} | '{PART}' & {terms[0]}").cast(TSQUERY)
        candidates = (
            sa.select(log_terms.c.position)
            .where(log_terms.c.terms.bool_op("@@")(asked), stretch.holds(log_terms.c.position))
            .cte()
            .prefix_with("MATERIALIZED")  # or the planner walks all positions, hoping for a match
        )
        ordered = sa.select(candidates).distinct()
        position = ordered.order_by(stretch.order(candidates.c.position)).subquery().c.position
        query = sa.select(position)
    if not selection.is_everything:
        query = query.where(has_row(logs, position, *selection.conditions()))
    query = query.where(has_row(log_words, position, holds_words(connection, wanted)))
    return list(connection.scalars(query.order_by(stretch.order(position)).limit(limit)))


def _terms(words: list[str], quoted: str, prefix_mark: str) -> list[str]:
    """Words hold no ASCII but letters and digits, so quotes alone keep them from being syntax."""
    terms: list[str] = []
    for word in words:
        if len(word) > 1 and is_unspaced(word):
            terms += map(quoted.format, map(add, word, word[1:]))
        else:
            terms.append(quoted.format(word[:LONGEST_TERM]) + prefix_mark)
    return list(dict.fromkeys(terms))[:_MOST_TERMS]
