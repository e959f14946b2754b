"""Logs as a list shows them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from datetime import datetime
from itertools import accumulate
from typing import NamedTuple
from unicodedata import east_asian_width

import sqlalchemy as sa

from agentaudit.shared.checks.checks import gravity
from agentaudit.shared.runs.run import from_column
from agentaudit.shared.store.facts import has_label, latest_note, log_facts, log_labels
from agentaudit.shared.store.queries.search_query import Piece, SearchQuery, first_match
from agentaudit.shared.store.queries.searching import searched_texts
from agentaudit.shared.store.records import read_comments
from agentaudit.shared.store.rows import among, read_rows
from agentaudit.shared.store.search.documents import FIELDS, SearchedField
from agentaudit.shared.store.search.index import log_tools
from agentaudit.shared.store.tables import IntegrityState, logs
from agentaudit.shared.totals.sums import NANO
from agentaudit.shared.values.text import abridged
from agentaudit.shared.values.tracebacks import error_causes

_LENGTH = 200  # characters of a long text that a summary holds
_VISIBLE = 54  # of those, how many any list has room for; a Chinese one takes the room of two
_BEFORE_MATCH = 20  # in the same measure
_SNIPPET_REACH = 200_000  # characters of each field in which a snippet is looked for
_SNIPPETS_AT_ONCE = 25
_ERROR_REACH = 20_000  # characters at the end of an error, where a traceback has its cause


@dataclass(frozen=True)
class Snippet:
    """The text around a match that the summary does not show."""

    field: SearchedField
    text: str


@dataclass(frozen=True)
class Summary:
    """A log in a list. Long texts are cut, and then end with an ellipsis."""

    id: int
    event_id: str
    scenario_id: str
    scenario_name: str
    conversation_id: str
    user_id: str
    created_at: datetime
    status: str
    model_name: str
    latency_ms: float | None
    user_input: str
    final_answer: str
    error_message: str
    error_cause: str
    """The last exception's message, without its stack."""
    findings: list[str] | None = None
    """The gravest first, or None while the log waits for analysis."""
    cost_usd: float | None = None
    review: str | None = None
    """The latest verdict."""
    feedback: str | None = None
    """The latest rating."""
    snippet: Snippet | None = None
    integrity: IntegrityState = "unchecked"


_CUT = ("scenario_name", "user_input", "final_answer", "error_message")
_NAMES = [field.name for field in fields(Summary) if field.name in logs.c]
_ERROR_LENGTH = sa.func.length(logs.c.error_message)
_ERROR_END = sa.func.substr(
    logs.c.error_message,
    sa.case((_ERROR_LENGTH > _ERROR_REACH, _ERROR_LENGTH - _ERROR_REACH), else_=1),
)
_COLUMNS = [
    sa.func.substr(logs.c[name], 1, _LENGTH + 1) if name in _CUT else logs.c[name]
    for name in _NAMES
] + [_ERROR_END, latest_note("review"), latest_note("feedback")]
_SEARCHED = [sa.func.substr(logs.c[name], 1, _SNIPPET_REACH) for name in FIELDS]


def read_summaries(connection: sa.Connection, positions: Sequence[int]) -> dict[int, Summary]:
    """Return the summaries by position, in the order given."""
    summaries, appraisals = {}, read_appraisals(connection, positions)
    for *values, error, review, feedback, position in read_rows(connection, _COLUMNS, positions):
        named = {name: from_column(name, value) for name, value in zip(_NAMES, values, strict=True)}
        named["error_cause"] = error_causes(from_column("error_message", error))[-1]
        named.update((name, abridged(named[name], _LENGTH)) for name in (*_CUT, "error_cause"))
        named |= appraisals[position]._asdict()
        summaries[position] = Summary(**named, review=review, feedback=feedback)
    return summaries


class Appraisal(NamedTuple):
    """What the analysis made of a log. Both are None while it waits for that."""

    findings: list[str] | None = None
    cost_usd: float | None = None


def read_appraisals(
    connection: sa.Connection, positions: Sequence[int]
) -> defaultdict[int, Appraisal]:
    """Return them by position. A cost that is known only in part is not given."""
    joined = log_facts.outerjoin(log_labels, has_label("finding"))
    is_priced = (log_facts.c.priced > 0) & (log_facts.c.unpriced == 0)
    cost = sa.case((is_priced, log_facts.c.cost_nano_usd))
    query = sa.select(log_facts.c.position, cost, log_labels.c.value).select_from(joined)
    query = query.where(among(connection, log_facts.c.position, positions))
    names = defaultdict(set)
    for position, nano_usd, name in connection.execute(query):
        names[position, None if nano_usd is None else nano_usd / NANO].add(name)
    appraisals = {
        position: Appraisal(sorted(found - {None}, key=gravity), cost_usd)
        for (position, cost_usd), found in names.items()
    }
    return defaultdict(Appraisal, appraisals)


def add_snippets(
    connection: sa.Connection, summaries: dict[int, Summary], search_query: SearchQuery, deep: bool
) -> None:
    """Give a snippet to each summary whose opening lines do not show all the words.

    If the query is the name of a tool, the snippet of a run that called it is that call.
    """
    if not search_query.pieces:
        return
    called = sa.select(log_tools.c.position).where(
        log_tools.c.name == search_query.text, among(connection, log_tools.c.position, [*summaries])
    )
    callers = set(connection.scalars(called))
    unseen = dict.fromkeys(callers, search_query.pieces)
    for position, summary in summaries.items():
        shown = f"{_opening(summary.user_input)}\n{_opening(summary.final_answer)}"
        if pieces := search_query.missing(shown):
            unseen[position] = pieces
    positions = list(unseen)
    comments = read_comments(connection, [summaries[position].id for position in positions])
    for start in range(0, len(positions), _SNIPPETS_AT_ONCE):
        some = positions[start : start + _SNIPPETS_AT_ONCE]
        for *stored, position in read_rows(connection, _SEARCHED, some):
            texts = searched_texts(stored, comments[summaries[position].id], deep)
            if position in callers:
                call = f"{search_query.text} "
                texts = (t for t in texts if t[0] == "tool_calls" and t[1].startswith(call))
            snippet = _snippet(texts, unseen[position])
            summaries[position] = replace(summaries[position], snippet=snippet)


def _opening(text: str, room: int = _VISIBLE) -> str:
    if text.isascii():
        return text[:room]
    widths = accumulate(1 + (east_asian_width(letter) in "WF") for letter in text[:room])
    return text[: sum(width <= room for width in widths)]


def _snippet(texts: Iterable[tuple[SearchedField, str]], pieces: list[Piece]) -> Snippet | None:
    for field, text in texts:
        at = first_match(text, pieces)
        if at is None:
            continue
        start = at - len(_opening(text[max(0, at - _BEFORE_MATCH) : at][::-1], _BEFORE_MATCH))
        if start and " " in text[start - 1 : at]:  # so that no word is cut
            start = text.index(" ", start - 1) + 1
        excerpt = abridged(text[start : start + _LENGTH + 1], _LENGTH).strip()
        return Snippet(field, f"…{excerpt}" if start else excerpt)
    return None
