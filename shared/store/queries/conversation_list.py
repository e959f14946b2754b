"""The conversations that have a matching log, each at the place of the newest such log."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.checks.checks import gravity
from agentaudit.shared.store.actions import read_action_rows
from agentaudit.shared.store.facts import log_labels
from agentaudit.shared.store.queries.filters import Place
from agentaudit.shared.store.queries.finder import InConversation, LogFinder
from agentaudit.shared.store.queries.paging import Page, read_page
from agentaudit.shared.store.queries.searching import Matches
from agentaudit.shared.store.queries.summaries import Summary, read_summaries
from agentaudit.shared.store.rows import among, read_rows
from agentaudit.shared.store.spellings import identity, spellings
from agentaudit.shared.store.tables import logs

MAX_COUNTED_TURNS = 1000
_NOTES = ("review", "feedback")


@dataclass(frozen=True)
class ConversationItem:
    """The figures are of all its turns that the scope allows, whether or not they match."""

    first: Summary
    turns: int
    log_ids: list[int]
    last_at: datetime
    users: list[str]
    actions: int
    findings: list[str]
    notes: Counter[tuple[str, str]]
    """Its turns by their latest review and feedback, such as `("review", "wrong")`."""

    @property
    def is_counted(self) -> bool:
        return self.turns <= MAX_COUNTED_TURNS


def conversation_page(finder: LogFinder, unfiltered: LogFinder) -> Page[ConversationItem]:
    connection, matches = finder.connection, Matches(finder.also(InConversation()))
    newest: dict[str, int] = {}

    def read(positions: list[int]) -> Iterator[tuple[Place, str]]:
        rows = read_rows(connection, [logs.c.conversation_id], positions)
        names = {position: _name(connection, given) for given, position in rows}
        if unseen := {given for given, position in rows if names[position] not in newest}:
            # A later match may lie on another page.
            later = _select(finder, unseen, logs.c.position, logs.c.conversation_id)
            later = later.where(logs.c.position >= min(positions)).order_by(logs.c.position.desc())
            ids = {row[0]: row[1] for row in connection.execute(later)}
            for position in matches.among(list(ids)).positions:
                newest.setdefault(_name(connection, ids[position]), position)
        for given, position in rows:
            if position >= newest.setdefault(names[position], position):
                yield Place(position, 0), given

    page = read_page(matches, read)
    return page.holding(list(_items(unfiltered, page.items)))


def _name(connection: sa.Connection, given: str) -> str:
    return identity(connection, "conversation_id", given)


def _select(finder: LogFinder, ids: Iterable[str], *columns: Any) -> Any:
    """Select of those turns of these conversations that meet the finder's filters."""
    stored = spellings(finder.connection, "conversation_id", *ids)
    is_turn = among(finder.connection, logs.c.conversation_id, stored)
    return sa.select(*columns).where(is_turn, *finder.conditions())


def _items(finder: LogFinder, ids: list[str]) -> Iterator[ConversationItem]:
    connection, position = finder.connection, logs.c.position
    figures = (sa.func.count(), sa.func.min(position), sa.func.max(position))
    extents = _select(finder, ids, logs.c.conversation_id, *figures)
    counts, ends = Counter[str](), []
    for given, count, *its_ends in connection.execute(extents.group_by(logs.c.conversation_id)):
        counts[_name(connection, given)] += count
        ends += its_ends
    counted = [given for given in ids if counts[_name(connection, given)] <= MAX_COUNTED_TURNS]
    positions = sorted({*ends, *connection.scalars(_select(finder, counted, position))})
    turns = defaultdict(list)
    columns = logs.c["id", "created_at", "user_id", "conversation_id"]
    for row in read_rows(connection, columns, positions):
        turns[_name(connection, row[3])].append(row)
    firsts = read_summaries(connection, [rows[0][-1] for rows in turns.values()])
    acts = read_action_rows(connection, positions)
    actions = Counter(row.position for row in acts if row.effect != "read")
    labels = defaultdict(list)
    query = sa.select(log_labels).where(among(connection, log_labels.c.position, positions))
    for label in connection.execute(query):
        labels[label.position, label.dimension].append(label.value)
    for name in (_name(connection, given) for given in ids):
        if not (rows := turns[name]) or rows[0][-1] not in firsts:  # erased just now
            continue
        users = {identity(connection, "user_id", row[2]): row[2] for row in rows if row[2]}
        findings = {one for row in rows for one in labels[row[-1], "finding"]}
        notes = [(k, one) for k in _NOTES for row in rows for one in labels[row[-1], k]]
        yield ConversationItem(
            first=firsts[rows[0][-1]],
            turns=counts[name],
            log_ids=[row[0] for row in rows],
            last_at=rows[-1][1],
            users=list(users.values()),
            actions=sum(actions[row[-1]] for row in rows),
            findings=sorted(findings, key=gravity),
            notes=Counter(notes),
        )
