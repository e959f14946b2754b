"""The actions of the matching logs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import product

import sqlalchemy as sa

from agentaudit.shared.checks.checks import names_of
from agentaudit.shared.store.actions import (
    ANY_TOOL,
    ActionRow,
    action_key,
    action_keys,
    read_action_rows,
)
from agentaudit.shared.store.facts import latest_note, read_findings
from agentaudit.shared.store.queries.filters import ActionFilters, Place
from agentaudit.shared.store.queries.finder import LogFinder, Lookup
from agentaudit.shared.store.queries.paging import Page, read_page
from agentaudit.shared.store.queries.searching import Matches
from agentaudit.shared.store.rows import read_rows
from agentaudit.shared.store.tables import logs

_OF_LOG = logs.c["id", "event_id", "created_at", "user_id", "conversation_id", "scenario_id"]
_COLUMNS = [*_OF_LOG, latest_note("review"), latest_note("feedback")]


@dataclass(frozen=True)
class ActionItem:
    """One call of a log. `call` is its position among the log's calls, and `at` the run's time."""

    log_id: int
    event_id: str
    at: datetime
    user_id: str
    conversation_id: str
    scenario_id: str
    call: int
    tool: str
    effect: str
    is_guess: bool
    """Whether the effect follows only from the tool's name."""
    outcome: str
    about: list[str]
    amount: float | None
    currency: str
    findings: list[str]
    review: str | None
    feedback: str | None
    """These two are the latest of its run."""


def action_page(finder: LogFinder, filters: ActionFilters) -> Page[ActionItem]:
    kinds = set(product(finder.values.get("tool", [ANY_TOOL]), filters.effects, filters.outcomes))

    def read(positions: list[int]) -> Iterator[tuple[Place, ActionRow]]:
        for row in sorted(rows_meant(finder, positions), reverse=not filters.start[1]):
            if kinds & {(tool, row.effect, row.outcome) for tool in (ANY_TOOL, row.tool)}:
                yield Place(row.position, row.call), row

    keys = Lookup(action_keys, "key", tuple(action_key(*kind) for kind in kinds))
    page = read_page(Matches(finder.also(keys)), read)
    return page.holding(list(_items(finder.connection, page.items)))


def rows_meant(finder: LogFinder, positions: Sequence[int]) -> list[ActionRow]:
    """Return these logs' calls, less those that an id or a finding in the filters is not about."""
    rows = read_action_rows(finder.connection, positions)
    if ids := set(finder.values.get("about", ())):
        rows = [row for row in rows if ids.intersection(row.about)]
    if names := finder.values.get("finding"):
        found = _findings_by_call(finder.connection, positions)
        rows = [
            row
            for row in rows
            if any(one in names for call in (row.call, None) for one in found[row.position, call])
        ]
    return rows


def _items(connection: sa.Connection, rows: list[ActionRow]) -> Iterator[ActionItem]:
    positions = list({row.position for row in rows})
    of_logs = {one[-1]: one for one in read_rows(connection, _COLUMNS, positions)}
    findings = _findings_by_call(connection, positions)
    for row in rows:
        if log := of_logs.get(row.position):  # else it was erased just now
            log_id, event_id, at, user_id, conversation_id, scenario_id, review, feedback, _ = log
            yield ActionItem(
                *(log_id, event_id, at, user_id, conversation_id, scenario_id),
                *(row.call, row.tool, row.effect, row.is_guess, row.outcome, row.about),
                amount=None if row.number is None else float(row.number),
                currency=row.currency,
                findings=findings[row.position, row.call],
                review=review,
                feedback=feedback,
            )


def _findings_by_call(
    connection: sa.Connection, positions: Sequence[int]
) -> defaultdict[tuple[int, int | None], list[str]]:
    """Return names by log and call. Those of the run as a whole are under None."""
    by_call = defaultdict(list)
    for position, by_check in read_findings(connection, positions).items():
        for finding in (one for found in by_check.values() for one in found):
            by_call[position, finding.call].append(finding)
    return defaultdict(list, {place: names_of(found) for place, found in by_call.items()})
