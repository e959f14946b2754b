"""The logs that wait for one kind of derived data. Every change needs the write lock."""

import secrets
from collections.abc import Collection, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.store.backlog import backlog, live_logs, progress
from agentaudit.shared.store.tables import logs
from agentaudit.worker.derived.kind import DerivedKind, Task

MAX_ID = 2**63 - 1
BATCH_SIZE = 100
LEASE = timedelta(seconds=10)

# Built once, since building a statement takes longer than running it.
_LAST_ID = sa.select(sa.func.coalesce(sa.func.max(logs.c.id), 0)).scalar_subquery()
_ITS_PROGRESS = progress.c.kind == sa.bindparam("name")
_ITS_TASKS = backlog.c.kind == sa.bindparam("name")
_LISTED = _ITS_TASKS & backlog.c.log_id.in_(sa.bindparam("ids", expanding=True))
# A lease far in the future was given by a wrong clock, and does not count.
_IS_FREE = backlog.c.leased_until.is_(None) | ~backlog.c.leased_until.between(
    sa.bindparam("now"), sa.bindparam("latest")
)
_IS_UNQUEUED = (progress.c.rebuild_id > 0) | (
    (progress.c.newest_id < _LAST_ID) & (progress.c.newest_id < sa.bindparam("last_new"))
)
_HAS_WORK, _IS_PENDING = (
    sa.select(sa.exists().where(_ITS_PROGRESS, _IS_UNQUEUED) | sa.exists().where(_ITS_TASKS, which))
    for which in (_IS_FREE, backlog.c.log_id <= sa.bindparam("last_id"))
)
_STATE = sa.select(progress).where(_ITS_PROGRESS)
_SET_PROGRESS = progress.update().where(_ITS_PROGRESS)
_TASKS = sa.select(*(backlog.c[name] for name in Task._fields))
_QUEUED = _TASKS.where(_LISTED)
_ROOM = sa.bindparam("room", type_=sa.Integer)
_FREE = _TASKS.where(_ITS_TASKS, _IS_FREE).order_by(backlog.c.log_id.desc()).limit(_ROOM)
_NEWER = sa.select(logs.c.id).where(logs.c.id > sa.bindparam("id")).order_by(logs.c.id).limit(_ROOM)
_OLDER = sa.select(logs.c.id).where(logs.c.id <= sa.bindparam("id"))
_OLDER = _OLDER.order_by(logs.c.id.desc()).limit(_ROOM)
_INSERT, _DELETE = backlog.insert(), backlog.delete().where(_LISTED)
_LEASE = backlog.update().where(_LISTED).values(attempts=backlog.c.attempts + sa.bindparam("more"))


class Backlog:
    def __init__(self, connection: sa.Connection, kind: DerivedKind[Any]) -> None:
        self._connection = connection
        self._kind = kind

    def version(self) -> str | None:
        """Return the version that is stored or being built."""
        state = self._run(_STATE).first()
        return state.version if state else None

    def start_rebuild(self, version: str, *, everything: bool) -> None:
        """Have every stored log done again. Its present data is served until then."""
        if self.version() is None:
            first = {"kind": self._kind.name, "version": "", "rebuild_id": 0}
            self._connection.execute(progress.insert().values(**first, newest_id=_LAST_ID))
        state = self._run(_STATE).one()
        # Of a rebuild that was under way, some logs have the version before it.
        held = state.unchanged if state.rebuild_id else state.version
        unchanged = [] if everything else [one for one in version.split() if one in held.split()]
        last_id = _LAST_ID if self._kind.in_transaction else progress.c.newest_id
        restart = _SET_PROGRESS.values(rebuild_id=last_id)
        self._run(restart, version=version, unchanged=" ".join(unchanged))
        void = {"unchanged": "", "ticket": secrets.randbits(63), "leased_until": None}
        self._run(backlog.update().where(_ITS_TASKS), **void)

    def has_work(self) -> bool:
        """Return whether there is anything to claim. It needs no lock."""
        return self._waits(_HAS_WORK, MAX_ID)

    def is_pending(self, last_id: int) -> bool:
        """Return whether a log up to that id waits, claimed or not. It needs no lock."""
        return self._waits(_IS_PENDING, last_id)

    def add(self, log_ids: Iterable[int], unchanged: str = "") -> None:
        """Queue these logs. A result that is being computed for one of them becomes void."""
        ordered = sorted(set(log_ids))
        task = {"kind": self._kind.name, "ticket": secrets.randbits(63), "attempts": 0}
        for start in range(0, len(ordered), BATCH_SIZE):
            some = ordered[start : start + BATCH_SIZE]
            self.discard(some)
            rows = [{**task, "log_id": one, "unchanged": unchanged} for one in some]
            self._connection.execute(_INSERT, rows)

    def redo(self, log_ids: Collection[int], prefix: str) -> None:
        """Have the parts of the work whose words begin with a prefix done again for these logs."""
        if not log_ids or prefix not in (self.version() or ""):
            return
        state = self._run(_STATE).one()
        held = {task.log_id: task.unchanged for task in self._queued(log_ids)}
        for log_id in log_ids:
            if log_id <= state.newest_id:  # a newer one is still to be queued
                usual = state.unchanged if log_id <= state.rebuild_id else state.version
                words = held.get(log_id, usual).split()
                self.add([log_id], " ".join(one for one in words if not one.startswith(prefix)))

    def discard(self, log_ids: Sequence[int]) -> None:
        self._run(_DELETE, ids=log_ids)

    def claim(self) -> list[Task]:
        """Lease the next tasks. One that was tried before comes alone, so it harms no other."""
        state, tasks = self._run(_STATE).one(), self._free_tasks()
        newest_id = self._queue_new(state.newest_id, tasks)
        if self._queue_old(state, BATCH_SIZE - len(tasks)) or newest_id > state.newest_id:
            tasks = self._free_tasks()
        if tried := [task for task in tasks if task.attempts]:
            tasks = tried[:1]
        self._lease(tasks, datetime.now(UTC) + LEASE, more_attempts=1)
        # Live logs first. Then in order, so that each turn finds the earlier ones already read.
        return sorted(tasks, key=lambda task: (task.log_id <= newest_id, task.log_id))

    def release(self, tasks: Sequence[Task]) -> None:
        """Give back tasks that were not begun."""
        self._lease(self.still_valid(tasks), None, more_attempts=-1)

    def retry(self, tasks: Sequence[Task]) -> None:
        """Give back tasks that failed, with their attempt counted."""
        self._lease(self.still_valid(tasks), None, more_attempts=0)

    def still_valid(self, tasks: Sequence[Task]) -> list[Task]:
        """Return the tasks whose log was not erased, finished or queued again meanwhile."""
        queued = self._queued([task.log_id for task in tasks])
        tickets = {task.log_id: task.ticket for task in queued}
        return [task for task in tasks if tickets.get(task.log_id) == task.ticket]

    def _queue_new(self, newest_id: int, free: list[Task]) -> int:
        """Queue the logs after an id, and those that they change. Return the last new id."""
        # New logs go before those that they change, or a conversation that is sent with its last
        # turn first would be checked again after each batch.
        room = BATCH_SIZE - sum(task.log_id > newest_id - BATCH_SIZE for task in free)
        if self._kind.in_transaction or not room:
            return newest_id
        new = list(self._run(_NEWER, id=newest_id, room=room).scalars())
        if new:
            dependents = self._kind.dependents(self._connection, new)
            self.add([*new, *(one for one in dependents if one <= newest_id)])
            self._run(_SET_PROGRESS, newest_id=new[-1])
        if len(new) == room:
            self.add(live_logs(self._connection, self._kind.name, after=new[-1]))
        return max(new, default=newest_id)

    def _queue_old(self, state: sa.Row[Any], room: int) -> bool:
        """Queue the next logs of a rebuild. Return whether there were any."""
        if not (room and state.rebuild_id):
            return False
        old = list(self._run(_OLDER, id=state.rebuild_id, room=room).scalars())
        self.add(set(old) - {task.log_id for task in self._queued(old)}, state.unchanged)
        self._run(_SET_PROGRESS, rebuild_id=old[-1] - 1 if len(old) == room else 0)
        return bool(old)

    def _waits(self, query: sa.Executable, last_id: int) -> bool:
        last_new = 0 if self._kind.in_transaction else last_id
        return bool(self._run(query, last_id=last_id, last_new=last_new, **_leases()).scalar())

    def _free_tasks(self) -> list[Task]:
        return list(map(Task._make, self._run(_FREE, room=BATCH_SIZE, **_leases())))

    def _queued(self, log_ids: Collection[int]) -> list[Task]:
        return list(map(Task._make, self._run(_QUEUED, ids=list(log_ids)))) if log_ids else []

    def _lease(self, tasks: Sequence[Task], until: datetime | None, more_attempts: int) -> None:
        if ids := [task.log_id for task in tasks]:
            self._run(_LEASE, ids=ids, leased_until=until, more=more_attempts)

    def _run(self, statement: sa.Executable, **values: Any) -> sa.CursorResult[Any]:
        return self._connection.execute(statement, {"name": self._kind.name, **values})


def _leases() -> dict[str, datetime]:
    """Return when the leases that count may end."""
    now = datetime.now(UTC)
    return {"now": now, "latest": now + 2 * LEASE}
