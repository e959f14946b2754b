"""The conversations that have a matching log, each at the place of the newest such log."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from agentaudit.shared.checks.checks import gravity
from agentaudit.shared.store.actions import read_action_rows
from agentaudit.shared.store.facts import log_labels
from agentaudit.shared.store.queries.filters import Place
from agentaudit.shared.store.queries.finder import InConversation, LogFinder, Lookup
from agentaudit.shared.store.queries.paging import Page, read_page
from agentaudit.shared.store.queries.searching import Matches
from agentaudit.shared.store.queries.summaries import Summary, read_summaries
from agentaudit.shared.store.rows import among, read_rows
from agentaudit.shared.store.spellings import identity, spellings_in_use
from agentaudit.shared.store.tables import logs

MAX_COUNTED_TURNS = 1000


@dataclass(frozen=True)
class ConversationItem:
    """The figures are of all its turns that the scope allows, whether or not they match."""

    first: Summary
    log_ids: list[int]
    last_at: datetime
    users: list[str]
    actions: int
    findings: list[str]
    verdicts: Counter[str]

    @property
    def is_counted(self) -> bool:
        return len(self.log_ids) <= MAX_COUNTED_TURNS


def conversation_page(finder: LogFinder, unfiltered: LogFinder) -> Page[ConversationItem]:
    connection = finder.connection
    newest: dict[str, tuple[int, Lookup]] = {}

    def read(positions: list[int]) -> Iterator[tuple[Place, Lookup]]:
        for given, position in read_rows(connection, [logs.c.conversation_id], positions):
            if given not in newest:
                ids = spellings_in_use(connection, "conversation_id", given)
                turns = Lookup(logs, "conversation_id", ids)
                matches = Matches(finder.also(turns, drives=True))
                newest[given] = max(position, *matches.find(finder.bounds(), 1).positions, 0), turns
            if position == newest[given][0]:
                yield Place(position, 0), newest[given][1]

    page = read_page(Matches(finder.also(InConversation())), read)
    items = (_item(unfiltered.also(turns, drives=True)) for turns in page.items)
    return page.holding(list(filter(None, items)))


def _item(turns: LogFinder) -> ConversationItem | None:
    connection = turns.connection
    positions = turns.positions(turns.bounds(), MAX_COUNTED_TURNS + 1)
    rows = read_rows(connection, logs.c["id", "created_at", "user_id"], positions)
    first = read_summaries(connection, turns.positions(turns.bounds(ascending=True), 1))
    if not (rows and first):  # erased just now
        return None
    query = sa.select(log_labels.c.dimension, log_labels.c.value)
    query = query.where(among(connection, log_labels.c.position, positions))
    labels = connection.execute(query).all()
    users = {identity(connection, "user_id", one): one for one in {row[2] for row in rows} if one}
    return ConversationItem(
        first=next(iter(first.values())),
        log_ids=[row[0] for row in rows],
        last_at=rows[0][1],
        users=list(users.values()),
        actions=sum(row.effect != "read" for row in read_action_rows(connection, positions)),
        findings=sorted({value for kind, value in labels if kind == "finding"}, key=gravity),
        verdicts=Counter(value for kind, value in labels if kind == "review"),
    )
