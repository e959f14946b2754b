"""Reads conversations. A process remembers those that it used last, and reads only what is new."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple, Self, get_args
from weakref import WeakKeyDictionary

import sqlalchemy as sa

from agentaudit.shared.checks.analysis import Analysis
from agentaudit.shared.explain.recall import TurnIndex
from agentaudit.shared.policy.evaluator import CallMemory
from agentaudit.shared.policy.model import Policy
from agentaudit.shared.runs.conversation import (
    MAX_BYTES,
    MAX_TURNS,
    TURNS_PAST_LIMIT,
    Conversation,
    Side,
    Turn,
    Users,
)
from agentaudit.shared.runs.event import INTERRUPTED
from agentaudit.shared.runs.ids import read_id
from agentaudit.shared.runs.linked import first_event_id
from agentaudit.shared.runs.run import Run
from agentaudit.shared.store.integrity.stored import any_text
from agentaudit.shared.store.lookup import linked_ids
from agentaudit.shared.store.policies import policy_in_force
from agentaudit.shared.store.records import read_scores
from agentaudit.shared.store.rows import among, among_listed, columns_named, listed, size_of
from agentaudit.shared.store.spellings import aliases, identity, spellings, spellings_in_use
from agentaudit.shared.store.tables import AgentAuditLog, history_gaps, logs, position_of
from agentaudit.shared.values.cache import SizedCache, TextCache
from agentaudit.shared.values.text import has_surrogate

Runs = Collection[Mapping[str, Any]]
"""Events or rows, each with at least its `user_id` and `conversation_id`."""

TURNS_AROUND = 250  # on each side of a turn, of a conversation that is too long to list
FEW_TURNS = TURNS_AROUND  # with fewer, a conversation is neither crowded nor too long
MAX_OWN_TURNS = 500  # that are listed of one user in a crowd

_TURN_BYTES = 500  # the memory that a listed turn takes
_BATCH_BYTES = 2 * 1024 * 1024  # of earlier turns that a reader keeps
_SOURCES = columns_named(("user_input", "retrieved_chunks", "tool_calls"))
_RECALLED = (
    *(column.name for column in _SOURCES),
    *("event_id", "final_answer", "steps", "usage", "model_name", "status"),
)

# Built once, since building a statement takes longer than running it.
_IS_IN = logs.c.conversation_id.in_(sa.bindparam("spellings", expanding=True))
# `concat` keeps the planner off an index: a user has fewer logs than a crowded conversation.
_is_in = logs.c.conversation_id.concat("").in_(sa.bindparam("spellings", expanding=True))
_WHOSE = {
    "all": _IS_IN,
    "user": _is_in & logs.c.user_id.in_(sa.bindparam("user", expanding=True)),
    "anonymous": _IS_IN & (logs.c.user_id.concat("") == ""),
}
_before = (
    sa.select(logs.c.user_id, logs.c.created_at)
    .where(_IS_IN, logs.c.position < sa.bindparam("position"))
    .order_by(logs.c.position.desc())
    .limit(TURNS_AROUND)
    .subquery()
)
_named = sa.case(
    (_before.c.created_at <= sa.bindparam("time"), sa.func.nullif(_before.c.user_id, ""))
)
_users = sa.select(_named.label("user_id")).subquery()
_CROWD = sa.select(_users.c.user_id, sa.func.count()).group_by(_users.c.user_id)
_RUNS = sa.select(logs.c.id, logs.c.created_at, *columns_named(_RECALLED)).where(
    logs.c.id.in_(sa.bindparam("ids", expanding=True))
)


class _TurnCount(NamedTuple):
    """What changes whenever a turn arrives or is removed."""

    turns: int
    last_id: int
    marks: int

    @classmethod
    def of(cls, turns: list[Turn]) -> Self:
        marks = sum(turn.removed_before + turn.removed_after + turn.was_shared for turn in turns)
        return cls(len(turns), max((turn.id for turn in turns), default=0), marks)


def _new_indexes() -> tuple[TurnIndex, CallMemory]:
    return TurnIndex(), CallMemory()


class _Known(NamedTuple):
    conversation: Conversation
    extent: _TurnCount
    indexes: defaultdict[int, tuple[TurnIndex, CallMemory]]
    """By the first turn of a history."""
    is_crowded: bool = False


_KNOWN: WeakKeyDictionary[sa.Engine, SizedCache[_Known]] = WeakKeyDictionary()


def read_conversation(
    connection: sa.Connection, conversation_id: str, near: Run | None = None
) -> Conversation:
    """Return the conversation with an id. Of one that is too long, the turns `near` a run."""
    return _read(connection, conversation_id, near).conversation


def mark_gaps(
    connection: sa.Connection, some: Sequence[AgentAuditLog], is_exported: Callable[[int], bool]
) -> None:
    """Set the `history_gap` of these logs of an export."""

    @cache
    def marks(conversation_id: str) -> dict[int, Side]:
        whole = read_conversation(connection, conversation_id)
        if whole.is_part:
            return {log.id: "before" for log in some}
        return whole.marks_of_part(is_exported)

    for log in some:
        if log.conversation_id and not has_surrogate(log.conversation_id):
            log.history_gap = marks(log.conversation_id).get(log.id, "")


def analysis_of(connection: sa.Connection, run: Run, policy: Policy | None = None) -> Analysis:
    return AnalysisReader(connection, policy or policy_in_force(connection).policy).analysis_of(run)


class AnalysisReader:
    """Reads each short conversation, and each earlier turn, once. So keep it only for one batch."""

    def __init__(self, connection: sa.Connection, policy: Policy) -> None:
        self._connection = connection
        self._policy = policy
        self._short: dict[str, _Known] = {}
        self._runs = SizedCache[Run](_BATCH_BYTES)

    def analysis_of(self, run: Run) -> Analysis:
        """Return a stored run within its conversation. Earlier turns are read as needed."""
        analysis = partial(
            Analysis,
            run,
            policy=self._policy,
            read_linked=self._read_linked,
            read_scores=partial(read_scores, self._connection),
        )
        if not run.conversation_id:
            return analysis()
        known = self._short.get(run.conversation_id)
        known = known or _read(self._connection, run.conversation_id, run, may_be_crowded=True)
        if known.extent.turns < FEW_TURNS and not known.is_crowded:
            self._short[run.conversation_id] = known
        turn = next((one for one in reversed(known.conversation.turns) if one.id == run.id), None)
        if turn is None:  # it has just been erased
            return analysis()
        history = known.conversation.history(turn)
        if known.is_crowded:
            history = replace(history, gaps=history.gaps | {"hidden"})
        index, memory = known.indexes[history.turns[0].id] if history.turns else (None, None)
        found = analysis(history, self._read_runs, index, memory=memory)
        # The next turn then needs neither its row, nor to cut its sources up again.
        rest = len(f"{run.final_answer}{run.instructions}{run.steps}{run.metadata}")
        self._runs.put(run.id, found.run, _TURN_BYTES + turn.size + rest)
        return found

    def _read_linked(self, run: Run) -> list[Run]:
        is_whole = first_event_id(run.event_id) == run.event_id and run.status != INTERRUPTED
        if is_whole and all(call.outcome != "unknown" for call in run.calls):
            return []  # no later log takes anything from it
        turns = [Turn(run.created_at, one) for one in linked_ids(self._connection, run.id)]
        return sorted(self._read_runs(turns).values(), key=lambda log: log.id)

    def _read_runs(self, turns: Sequence[Turn]) -> dict[int, Run]:
        runs = {turn.id: run for turn in turns if (run := self._runs.get(turn.id))}
        if missing := [turn.id for turn in turns if turn.id not in runs]:
            with any_text(self._connection):
                rows = self._connection.execute(_RUNS, {"ids": missing}).all()
            for log_id, time, *columns in rows:
                texts = [text or "" for text in columns]
                runs[log_id] = _earlier_run(str(log_id), time.isoformat(), *texts)
                self._runs.put(log_id, runs[log_id], _TURN_BYTES + sum(map(len, texts)))
        return runs


def conversations_of(
    connection: sa.Connection, log_ids: Sequence[int], *, far: bool = False
) -> Iterator[Conversation]:
    """Yield the conversations that these logs are in, or of a crowded one, their users' turns.

    With `far`, one that is too long to list still has each turn that may once have quoted them.
    """
    with any_text(connection):
        rows = connection.execute(_owners(connection.dialect.name), listed(log_ids))
        runs = list(map(Run.from_row, rows.mappings()))
    runs.sort(key=lambda run: (run.created_at, run.id))  # an early turn may affect other users'
    seen: set[int] = set()
    for run in runs:
        # Only an edit leaves half a surrogate pair, and no query can name it.
        is_named = run.conversation_id and not has_surrogate(run.conversation_id + run.user_id)
        if is_named and run.id not in seen:
            known = _read(connection, run.conversation_id, run, may_be_crowded=True)
            conversation = known.conversation
            if conversation.is_part and far:
                ids = spellings_in_use(connection, "conversation_id", run.conversation_id)
                conversation = _read_part(connection, ids, run, MAX_TURNS)
            covered = conversation.turns
            if conversation.is_part:  # its last turns affect some that are not listed
                covered = covered[:-TURNS_PAST_LIMIT]
            seen.update(turn.id for turn in covered)
            yield conversation


def read_users(
    connection: sa.Connection, conversation_ids: Iterable[object], coming: Runs = ()
) -> defaultdict[str, Users]:
    """Return the users of conversations, all by `identity`. Runs that are `coming` count too."""
    ids = spellings(connection, "conversation_id", *filter(None, set(conversation_ids)))
    query = sa.select(logs.c.conversation_id, logs.c.user_id).distinct()
    pairs = {(read_id(run["conversation_id"]), read_id(run["user_id"])) for run in coming}
    with any_text(connection):
        rows = connection.execute(query.where(among(connection, logs.c.conversation_id, ids)))
        pairs.update(map(tuple, rows))
    named = defaultdict(set)
    for conversation_id, user_id in pairs:
        if user_id and (key := identity(connection, "conversation_id", conversation_id)):
            named[key].add(identity(connection, "user_id", user_id))
    return defaultdict(Users, {key: Users(users) for key, users in named.items()})


def conversations_with(connection: sa.Connection, user_ids: Collection[str]) -> list[str]:
    """Return the ids of the conversations in which a turn has one of these spellings of a user."""
    query = sa.select(logs.c.conversation_id).where(logs.c.user_id.in_(user_ids)).distinct()
    with any_text(connection):
        found = connection.scalars(query).all()
    return [one for one in found if one and isinstance(one, str) and not has_surrogate(one)]


def own_conversations(connection: sa.Connection, user_id: str, coming: Runs = ()) -> list[str]:
    """Return the ids of the conversations that name this user and no other."""
    user = identity(connection, "user_id", user_id)
    ids = conversations_with(connection, spellings(connection, "user_id", user_id))
    for run in coming:
        if identity(connection, "user_id", run["user_id"]) == user:
            ids.append(read_id(run["conversation_id"]))
    users = read_users(connection, ids, coming)
    return [
        one
        for one in set(ids)
        if users[identity(connection, "conversation_id", one)] == Users({user})
    ]


def anonymous_turns(
    connection: sa.Connection, conversation_ids: Collection[str]
) -> sa.ColumnElement[bool]:
    """Return the condition that a log is in one of these conversations, and names no user."""
    if not conversation_ids:
        return sa.false()
    ids = spellings(connection, "conversation_id", *conversation_ids)
    # `concat` keeps the planner on the conversation's index.
    return among(connection, logs.c.conversation_id, ids) & (logs.c.user_id.concat("") == "")


def logs_of(connection: sa.Connection, field: str, given: str) -> sa.ColumnElement[bool]:
    """Return the condition that a log belongs to a `user_id` or a `conversation_id`."""
    named = logs.c[field].in_(spellings(connection, field, given))
    if field != "user_id":
        return named
    own = own_conversations(connection, given)
    unshared = [one for one in own if len(read_conversation(connection, one).users) == 1]
    return named | anonymous_turns(connection, unshared)


def _is_crowded(connection: sa.Connection, ids: Sequence[str], run: Run) -> bool:
    """Return whether a run comes after many turns of several users.

    Only its own user's turns then matter to it, and the others need not be listed.
    """
    if has_surrogate(run.user_id):
        return False
    given = {"position": position_of(run.created_at, run.id), "time": run.created_at}
    turns = dict(connection.execute(_CROWD, given | {"spellings": list(ids)}).all())
    if sum(turns.values()) < TURNS_AROUND:
        return False
    users = (identity(connection, "user_id", one) for one in turns if one)
    return any(one != other for one, other in pairwise(users))


def _read(
    connection: sa.Connection, conversation_id: str, near: Run | None, may_be_crowded: bool = False
) -> _Known:
    """Read a conversation. Of a crowded one, read only the turns of that run's user."""
    ids = spellings(connection, "conversation_id", conversation_id)
    whose, given = _choice(connection, ids, None)
    extent = _read_extent(connection, whose, given, FEW_TURNS)
    if extent.turns < FEW_TURNS:  # as nearly all are
        return _read_listed(connection, whose, given, extent)

    ids = spellings_in_use(connection, "conversation_id", conversation_id)
    is_crowded = bool(may_be_crowded and near and _is_crowded(connection, ids, near))
    whose, given = _choice(connection, ids, near if is_crowded else None)
    limit = MAX_OWN_TURNS if is_crowded else MAX_TURNS
    extent = _read_extent(connection, whose, given, limit + 1)
    if extent.turns > limit:
        part = _read_part(connection, ids, near, TURNS_AROUND)
        return _Known(part, extent, defaultdict(_new_indexes), is_crowded)
    return _read_listed(connection, whose, given, extent)._replace(is_crowded=is_crowded)


def _read_extent(
    connection: sa.Connection, whose: str, given: dict[str, Any], limit: int
) -> _TurnCount:
    return _TurnCount._make(connection.execute(_extent(whose, limit), given).one())


def _read_listed(
    connection: sa.Connection, whose: str, given: dict[str, Any], extent: _TurnCount
) -> _Known:
    """Return the chosen turns, of which only those that this process has not seen are read."""
    remembered = _KNOWN.setdefault(connection.engine, SizedCache(MAX_BYTES))
    key = (frozenset(given["spellings"]), given.get("user"))
    known = remembered.get(key)
    if known and known.extent == extent:
        return known

    query = _turns_since(connection.dialect.name, whose)
    if known:
        new = _read_turns(connection, query, given | {"since": known.extent.last_id})
        turns, indexes = known.conversation.turns + new, known.indexes
    if not known or _TurnCount.of(turns) != extent:  # a turn has gone
        turns = _read_turns(connection, query, given | {"since": 0})
        indexes = defaultdict(_new_indexes)
    known = _Known(
        _conversation(connection, turns, known and known.conversation),
        _TurnCount.of(turns),
        indexes,
    )
    remembered.put(key, known, _TURN_BYTES + sum(turn.size + _TURN_BYTES for turn in turns))
    return known


def _choice(
    connection: sa.Connection, ids: Sequence[str], run: Run | None
) -> tuple[str, dict[str, Any]]:
    """Return the key in `_WHOSE` and its parameters, for all turns or those of a run's user."""
    given: dict[str, Any] = {"spellings": list(ids)}
    if run is None:
        return "all", given
    user = spellings_in_use(connection, "user_id", run.user_id)
    return "user" if run.user_id else "anonymous", given | {"user": user}


def _read_part(
    connection: sa.Connection, ids: Sequence[str], near: Run | None, after: int
) -> Conversation:
    """Return the first turns, or else those around a run that name the same user."""
    whose, given = _choice(connection, ids, near)
    query = _turns(connection.dialect.name).where(_WHOSE[whose])
    position = position_of(near.created_at, near.id) if near else 0
    earlier = query.where(logs.c.position < position).order_by(logs.c.position.desc())
    later = query.where(logs.c.position >= position).order_by(logs.c.position)
    turns = _read_turns(connection, earlier.limit(TURNS_AROUND), given)
    turns += _read_turns(connection, later.limit(after), given)
    return _conversation(connection, turns, is_part=True)


def _conversation(
    connection: sa.Connection,
    turns: list[Turn],
    earlier: Conversation | None = None,
    is_part: bool = False,
) -> Conversation:
    """Some of the turns may have been respelled already, by an `earlier` reading."""
    same = dict(earlier.aliases) if earlier else {}
    same |= aliases(connection, "user_id", {turn.user_id for turn in turns})
    same |= aliases(connection, "scenario_id", {turn.scenario_id for turn in turns})
    return Conversation(turns, is_part=is_part, aliases=same)


@cache
def _owners(dialect: str) -> sa.Executable:
    columns = (logs.c.id, logs.c.conversation_id, logs.c.user_id, logs.c.created_at)
    return sa.select(*columns).where(among_listed(dialect, logs.c.id))


@cache
def _turns(dialect: str) -> sa.Select[Any]:
    """Select the fields of a `Turn`."""
    marks = history_gaps.c.log_id == logs.c.id
    sides = (sa.exists().where(marks, history_gaps.c.side == side) for side in get_args(Side))
    names = (logs.c.created_at, logs.c.id, logs.c.user_id, logs.c.scenario_id, logs.c.status)
    return sa.select(*names, size_of(dialect, *_SOURCES), logs.c.position, *sides)


@cache
def _extent(whose: str, limit: int) -> sa.Select[Any, Any, Any]:
    """Select the fields of a `_TurnCount`."""
    ids = sa.select(logs.c.id).where(_WHOSE[whose]).limit(limit).cte("ids")
    marks = sa.select(sa.func.count()).join_from(
        ids, history_gaps, history_gaps.c.log_id == ids.c.id
    )
    last_id = sa.func.coalesce(sa.func.max(ids.c.id), 0)
    return sa.select(sa.func.count(), last_id, marks.scalar_subquery())


@cache
def _turns_since(dialect: str, whose: str) -> sa.Select[Any]:
    # The sum keeps the planner on the conversation's index.
    return _turns(dialect).where(_WHOSE[whose], sa.bindparam("since") < logs.c.id + 0)


def _read_turns(
    connection: sa.Connection, query: sa.Select[Any], given: dict[str, Any]
) -> list[Turn]:
    with any_text(connection):
        return list(map(Turn._make, connection.execute(query, given)))


@TextCache  # each later turn of its conversation needs it again
def _earlier_run(log_id: str, time: str, *texts: str) -> Run:
    row = {"id": int(log_id), "created_at": datetime.fromisoformat(time)}
    return Run.from_row(row | dict(zip(_RECALLED, texts, strict=True))).readable()
