"""Logs as a list shows them."""

from collections.abc import Sequence
from dataclasses import fields, replace
from itertools import accumulate
from typing import Any
from unicodedata import east_asian_width

import sqlalchemy as sa

from agentaudit.shared.store.queries.results import Snippet, Summary
from agentaudit.shared.store.queries.rows import read_rows
from agentaudit.shared.store.queries.scanning import FIELDS, searched_texts
from agentaudit.shared.store.queries.search_query import SearchQuery, first_match
from agentaudit.shared.store.tables import logs

_LENGTH = 200  # characters of a long text that a summary holds
_VISIBLE = 54  # of those, how many any list has room for; a Chinese one takes the room of two
_BEFORE_MATCH = 24
_SNIPPET_REACH = 200_000  # characters of each field in which a snippet is looked for
_SNIPPETS_AT_ONCE = 25

_CUT = ("scenario_name", "user_input", "final_answer", "error_message")
_NAMES = [field.name for field in fields(Summary) if field.name != "snippet"]
_COLUMNS = [
    sa.func.substr(logs.c[name], 1, _LENGTH + 1) if name in _CUT else logs.c[name]
    for name in _NAMES
]
_SEARCHED = [sa.func.substr(logs.c[name], 1, _SNIPPET_REACH) for name in FIELDS]


def read_summaries(connection: sa.Connection, positions: Sequence[int]) -> dict[int, Summary]:
    """By position, in the order given."""
    summaries = {}
    for *values, position in read_rows(connection, _COLUMNS, positions):
        named: dict[str, Any] = dict(zip(_NAMES, values, strict=True))
        # `str`, since an edit behind our back may have left bytes.
        named.update((name, _cut(str(named[name]))) for name in _CUT)
        summaries[position] = Summary(**named)
    return summaries


def add_snippets(
    connection: sa.Connection, summaries: dict[int, Summary], search_query: SearchQuery, deep: bool
) -> None:
    """Show a word that the opening of the question and of the answer do not."""
    unseen = {
        position: pieces
        for position, one in summaries.items()
        if (
            pieces := search_query.missing(
                f"{_opening(one.user_input)}\n{_opening(one.final_answer)}"
            )
        )
    }
    positions = list(unseen)
    for start in range(0, len(positions), _SNIPPETS_AT_ONCE):
        some = positions[start : start + _SNIPPETS_AT_ONCE]
        for *stored, position in read_rows(connection, _SEARCHED, some):
            snippet = _snippet(stored, unseen[position], deep)
            summaries[position] = replace(summaries[position], snippet=snippet)


def _opening(text: str) -> str:
    widths = accumulate(1 + (east_asian_width(letter) in "WF") for letter in text[:_VISIBLE])
    return text[: sum(width <= _VISIBLE for width in widths)]


def _snippet(stored: list[str], pieces: list[str], deep: bool) -> Snippet | None:
    for field, text in searched_texts(stored, deep):
        if (at := first_match(text, pieces)) is not None:
            start = max(0, at - _BEFORE_MATCH)
            return Snippet(
                field, "…" * (start > 0) + _cut(text[start : start + _LENGTH + 1]).strip()
            )
    return None


def _cut(text: str) -> str:
    return text if len(text) <= _LENGTH else text[:_LENGTH] + "…"
