"""The one way to read logs, restricted to a caller's scope."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime

import sqlalchemy as sa

from agentaudit.shared.access.scope import Scope
from agentaudit.shared.ledger.checkpoint import TrustedKeys
from agentaudit.shared.runs.conversation import Conversation
from agentaudit.shared.runs.run import Run
from agentaudit.shared.store.conversations import mark_gaps, read_conversation
from agentaudit.shared.store.integrity.checker import IntegrityChecker
from agentaudit.shared.store.queries.actions import ActionItem, action_page
from agentaudit.shared.store.queries.choices import (
    Choices,
    all_choices,
    scoped_choices,
    version_dimensions,
)
from agentaudit.shared.store.queries.conversation_list import ConversationItem, conversation_page
from agentaudit.shared.store.queries.counting import CountPlanner
from agentaudit.shared.store.queries.filters import ActionFilters, Filters, Place
from agentaudit.shared.store.queries.finder import LogFinder
from agentaudit.shared.store.queries.paging import Page, read_page
from agentaudit.shared.store.queries.searching import Found, Matches
from agentaudit.shared.store.queries.series import TimeSeries
from agentaudit.shared.store.queries.summaries import (
    Appraisal,
    Summary,
    add_snippets,
    read_appraisals,
    read_summaries,
)
from agentaudit.shared.store.queries.totals_reader import TotalsReader
from agentaudit.shared.store.records import notes_as_json
from agentaudit.shared.store.rows import (
    LOG_COLUMNS,
    log_of,
    read_batches,
    read_rows,
    read_sizes,
)
from agentaudit.shared.store.tables import ID_BITS, AgentAuditLog, IntegrityState, logs, position_of

MAX_LIST_BYTES = 8 * 1024 * 1024  # how much one page of a list hashes

_NEWEST_FOR_CHOICES = 1000
_SAMPLE = 200  # logs whose metadata keys are offered as versions
_TURNS_AROUND = 25
_LAST_ARRIVALS = 2000  # the logs among which new ones are counted
_EXPORT_STEP = 1000
_NO_FILTERS = Filters()


class LogReader:
    """Reads the logs that a scope allows. Without `keys`, none is called intact."""

    def __init__(
        self,
        connection: sa.Connection,
        scope: Scope,
        keys: TrustedKeys | None = None,
        before_export: Callable[[list[int]], None] = lambda log_ids: None,
    ) -> None:
        """`before_export` is given the ids of each batch that `stream` is about to yield."""
        self._before_export = before_export
        self._keys = keys or TrustedKeys()
        self._connection = connection
        self._scope = scope

    def page(self, filters: Filters) -> Page[Summary]:
        """Return the page of matches that the filters' cursor points to."""
        return self._page(Matches(self._finder(filters)))

    def page_with_series(self, filters: Filters) -> tuple[Page[Summary], TimeSeries]:
        """Return `page` and, as of the same moment, its figures if they are quick to count."""
        with _in_snapshot(self._connection):
            matches = Matches(self._finder(filters))
            series = TotalsReader(matches, quick=True).series()  # first, since it finds more
            return self._page(matches), series

    def actions(self, filters: ActionFilters) -> Page[ActionItem]:
        return action_page(self._finder(filters), filters)

    def conversations(self, filters: Filters) -> Page[ConversationItem]:
        return conversation_page(self._finder(filters), self._finder())

    def pending(self, filters: Filters) -> int:
        """Count the logs of the period that wait for analysis, whether or not they match."""
        return CountPlanner(Matches(self._finder(filters)), quick=True).pending

    def get(self, log_id: int) -> AgentAuditLog | None:
        if not _is_valid_id(log_id):
            return None
        query = sa.select(*LOG_COLUMNS).where(logs.c.id == log_id, *self._finder().conditions())
        row = self._connection.execute(query).first()
        return None if row is None else log_of(row)

    def appraisal(self, log: AgentAuditLog) -> Appraisal:
        return read_appraisals(self._connection, [_position(log)])[_position(log)]

    def has_log(self, log_id: int) -> bool:
        query = sa.select(logs.c.id).where(logs.c.id == log_id, *self._finder().conditions())
        return self._connection.scalar(query) is not None

    def neighbours(self, log: AgentAuditLog) -> tuple[int | None, int | None]:
        """Return the ids of the next newer log and the next older one."""
        return self._neighbour(log, newer=True), self._neighbour(log, newer=False)

    def conversation(self, conversation_id: str, near: Run | None = None) -> Conversation:
        """Return the turns under an id that the scope allows."""
        whole = read_conversation(self._connection, conversation_id, near)
        scenarios = {turn.scenario_id for turn in whole.turns}
        return whole.within({one for one in scenarios if self._scope.allows(one, conversation_id)})

    def turns_around(self, log: AgentAuditLog) -> list[Summary]:
        """Return this log and its user's turns around it, oldest first, if it has any."""
        if not log.conversation_id:
            return []
        turns = self.conversation(log.conversation_id, log).turns_of(log.user_id)
        place = bisect_left(turns, (log.created_at, log.id))
        around = turns[max(place - _TURNS_AROUND, 0) : place + _TURNS_AROUND + 1]
        return list(read_summaries(self._connection, [turn.position for turn in around]).values())

    @contextmanager
    def totals(self, filters: Filters) -> Iterator[TotalsReader]:
        """Give the totals of the matches, as of one moment."""
        with _in_snapshot(self._connection):
            yield TotalsReader(Matches(self._finder(filters)), quick=False)

    def choices(self) -> Choices:
        if self._scope.is_everything:
            return all_choices(self._connection)
        newest = self._find(_NO_FILTERS, _NEWEST_FOR_CHOICES).positions
        return scoped_choices(self._connection, self._scope, newest)

    def first_position(self, filters: Filters, *, newest: bool) -> int | None:
        """Return the position of the newest or the oldest match. A search is not applied."""
        finder = self._finder(filters)
        return next(iter(finder.positions(finder.bounds(ascending=not newest), 1)), None)

    def first_time(self, filters: Filters, *, newest: bool) -> datetime | None:
        if position := self.first_position(filters, newest=newest):
            return datetime.fromtimestamp(position >> ID_BITS, filters.zone)
        return None

    def first_instructions(self, filters: Filters) -> tuple[int, str] | None:
        """Return the id of the oldest match, and its instructions. A search is not applied."""
        finder = self._finder(filters)
        positions = finder.positions(finder.bounds(ascending=True), 1)
        for row in read_rows(self._connection, LOG_COLUMNS, positions):
            log = log_of(row)
            return log.id, log.instructions
        return None

    def version_dimensions(self, filters: Filters) -> list[str]:
        """Return what tells the newest matches' versions apart. A search is not applied."""
        finder = self._finder(filters)
        return version_dimensions(self._connection, finder.positions(finder.bounds(), _SAMPLE))

    def latest_id(self) -> int:
        """Return the id to give `count_newer`, to count the logs stored from now on."""
        return self._connection.scalar(self._arrivals(_NO_FILTERS).limit(1)) or 0

    def count_newer(self, log_id: int, filters: Filters) -> tuple[int, bool]:
        """Count the matches stored after that log, and say if all arrivals were looked at."""
        if not _is_valid_id(log_id):
            return 0, False
        query = self._arrivals(filters).where(logs.c.id > log_id)
        positions = list(self._connection.scalars(query.with_only_columns(logs.c.position)))
        found, stopped_at = Matches(self._finder(filters)).among(positions)
        return len(found), stopped_at is None and self._last_id() - log_id <= _LAST_ARRIVALS

    def stream(self, filters: Filters) -> Iterator[AgentAuditLog]:
        """Yield every match, oldest first, so that sending them again keeps their order.

        Logs stored after the start are left out. No transaction is open while the caller has a
        log in hand, so a slow download holds up neither the worker nor an erasure.
        """
        last_id, start = self._last_id(), None
        matched = bytearray(last_id + 1)  # a set of ids would take far more memory
        while True:
            found, stopped_at = self._find(filters, _EXPORT_STEP, start, newer=True)
            for log_id in (one % 2**ID_BITS for one in found):
                if log_id <= last_id:
                    matched[log_id] = 1
            for batch in read_batches(self._connection, LOG_COLUMNS, found):
                positions = [row[-1] for row in batch]
                states = self._check(positions)
                appraisals = read_appraisals(self._connection, positions)
                notes = notes_as_json(self._connection, self._keys, states)
                # One that has no state was just erased.
                kept = [log for log in map(log_of, batch) if log.id <= last_id and log.id in states]
                mark_gaps(self._connection, kept, lambda one: one <= last_id and matched[one] == 1)
                self._connection.rollback()
                self._before_export([log.id for log in kept])
                for log in kept:
                    log.integrity, log.notes = states[log.id], notes[log.id]
                    log.findings, log.cost_usd = appraisals[_position(log)]
                    yield log
            if stopped_at is None and len(found) < _EXPORT_STEP:
                return
            start = found[-1] if stopped_at is None else stopped_at

    def stream_actions(self, filters: ActionFilters) -> Iterator[ActionItem]:
        """Yield every action that matches, newest first, with no transaction open."""
        cursor: str | None = ""
        while cursor is not None:
            page = self.actions(
                filters.model_copy(update={"cursor": cursor, "limit": _EXPORT_STEP})
            )
            self._connection.rollback()
            self._before_export([item.log_id for item in page.items])
            yield from page.items
            cursor = page.next_cursor

    def _page(self, matches: Matches) -> Page[Summary]:
        filters = matches.finder.filters
        page = read_page(matches, lambda positions: ((Place(one, 0), one) for one in positions))
        summaries = read_summaries(self._connection, page.items)
        add_snippets(self._connection, summaries, matches.query, filters.deep)
        states = self._check(_affordable(self._connection, page.items))
        items = [replace(s, integrity=states.get(s.id, "unchecked")) for s in summaries.values()]
        return page.holding(items)

    def _check(self, positions: list[int]) -> dict[int, IntegrityState]:
        return IntegrityChecker(self._connection, self._keys).check_logs(positions)

    def _finder(self, filters: Filters = _NO_FILTERS) -> LogFinder:
        return LogFinder(self._connection, self._scope, filters)

    def _find(
        self, filters: Filters, limit: int, start: int | None = None, newer: bool = False
    ) -> Found:
        finder = self._finder(filters)
        return Matches(finder).find(finder.bounds(start, newer), limit)

    def _neighbour(self, log: AgentAuditLog, newer: bool) -> int | None:
        positions = self._find(_NO_FILTERS, 1, _position(log), newer).positions
        for log_id, _ in read_rows(self._connection, [logs.c.id], positions):
            return int(log_id)
        return None

    def _last_id(self) -> int:
        return self._connection.scalar(sa.select(sa.func.max(logs.c.id))) or 0

    def _arrivals(self, filters: Filters) -> sa.Select[int]:
        """Select the ids of the last logs stored that meet the filters, last first."""
        recent = logs.c.id > self._last_id() - _LAST_ARRIVALS
        query = sa.select(logs.c.id).where(recent, *self._finder(filters).conditions())
        return query.order_by(logs.c.id.desc())


@contextmanager
def _in_snapshot(connection: sa.Connection) -> Iterator[None]:
    """Read as of one moment, or a log that is analysed meanwhile could be counted twice."""
    connection.rollback()
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("BEGIN")
    else:
        connection.execution_options(isolation_level="REPEATABLE READ")
    try:
        yield
    finally:
        connection.rollback()
        if connection.dialect.name != "sqlite":
            connection.execution_options(isolation_level="READ COMMITTED")


def _affordable(connection: sa.Connection, positions: list[int]) -> list[int]:
    """Return the positions of as many logs as a list can check, the smallest first."""
    kept, total = [], 0
    for size, position in sorted(map(tuple, read_sizes(connection, LOG_COLUMNS, positions))):
        total += size
        if total <= MAX_LIST_BYTES:
            kept.append(position)
    return kept


def _position(log: AgentAuditLog) -> int:
    return position_of(log.created_at, log.id)


def _is_valid_id(log_id: int) -> bool:
    return 0 <= log_id < 2**63
