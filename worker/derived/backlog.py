"""The logs that wait for one kind of derived data. Every change needs the write lock."""

import secrets
from collections.abc import Collection, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa

from agentaudit.shared.store.backlog import backlog, live_logs, progress
from agentaudit.shared.store.tables import logs
from agentaudit.worker.derived.kind import DerivedKind

MAX_ID = 2**63 - 1
BATCH_SIZE = 100
LEASE = timedelta(seconds=10)

_LAST_ID = sa.select(sa.func.coalesce(sa.func.max(logs.c.id), 0)).scalar_subquery()


class Task(NamedTuple):
    log_id: int
    ticket: int
    attempts: int
    """How often it was claimed before, by a worker that died or failed with it."""
    unchanged: str
    """The words of the version for which its stored data still holds."""


class Backlog:
    def __init__(self, connection: sa.Connection, kind: DerivedKind[Any]) -> None:
        self._connection = connection
        self._kind = kind
        self._tasks = backlog.c.kind == kind.name
        self._progress = progress.c.kind == kind.name

    def version(self) -> str | None:
        """Return the version that is stored or being built."""
        query = sa.select(progress.c.version).where(self._progress)
        version: str | None = self._connection.scalar(query)
        return version

    def start_rebuild(self, version: str, *, everything: bool) -> None:
        """Have every stored log done again. Its present data is served until then."""
        if self.version() is None:
            first = {"kind": self._kind.name, "version": "", "rebuild_id": 0}
            self._connection.execute(progress.insert().values(**first, newest_id=_LAST_ID))
        state = self._state()
        # Of a rebuild that was under way, some logs have the version before it.
        held = state.unchanged if state.rebuild_id else state.version
        unchanged = [] if everything else [one for one in version.split() if one in held.split()]
        last_id = _LAST_ID if self._kind.in_transaction else progress.c.newest_id
        self._set_progress(version=version, rebuild_id=last_id, unchanged=" ".join(unchanged))
        void = {"unchanged": "", "ticket": secrets.randbits(63), "leased_until": None}
        self._connection.execute(backlog.update().where(self._tasks).values(void))

    def has_work(self) -> bool:
        """Return whether there is anything to claim. It needs no lock."""
        return self._waits(MAX_ID, _is_free())

    def is_pending(self, last_id: int) -> bool:
        """Return whether a log up to that id waits, claimed or not. It needs no lock."""
        return self._waits(last_id, backlog.c.log_id <= last_id)

    def add(self, log_ids: Iterable[int], unchanged: str = "") -> None:
        """Queue these logs. A result that is being computed for one of them becomes void."""
        ordered = sorted(set(log_ids))
        task = {"kind": self._kind.name, "ticket": secrets.randbits(63), "attempts": 0}
        for start in range(0, len(ordered), BATCH_SIZE):
            some = ordered[start : start + BATCH_SIZE]
            self.discard(some)
            rows = [{**task, "log_id": one, "unchanged": unchanged} for one in some]
            self._connection.execute(backlog.insert(), rows)

    def redo(self, log_ids: Collection[int], prefix: str) -> None:
        """Have the parts of the work whose words begin with a prefix done again for these logs."""
        if not log_ids or prefix not in (self.version() or ""):
            return
        state = self._state()
        query = sa.select(backlog.c.log_id, backlog.c.unchanged)
        queued = self._connection.execute(query.where(self._tasks, backlog.c.log_id.in_(log_ids)))
        held = {row.log_id: row.unchanged for row in queued}
        for log_id in log_ids:
            if log_id <= state.newest_id:  # a newer one is still to be queued
                usual = state.unchanged if log_id <= state.rebuild_id else state.version
                words = held.get(log_id, usual).split()
                self.add([log_id], " ".join(one for one in words if not one.startswith(prefix)))

    def discard(self, log_ids: Sequence[int]) -> None:
        self._connection.execute(backlog.delete().where(self._tasks, backlog.c.log_id.in_(log_ids)))

    def claim(self) -> list[Task]:
        """Lease the next tasks. One that was tried before comes alone, so it harms no other."""
        tasks = self._free_tasks()
        if self._refill(tasks):
            tasks = self._free_tasks()
        if tried := [task for task in tasks if task.attempts]:
            tasks = tried[:1]
        until = datetime.now(UTC) + LEASE
        self._update(tasks, attempts=backlog.c.attempts + 1, leased_until=until)
        # Live logs first. Then in order, so that each turn finds the earlier ones already read.
        newest_id = self._state().newest_id
        return sorted(tasks, key=lambda task: (task.log_id <= newest_id, task.log_id))

    def release(self, tasks: Sequence[Task]) -> None:
        """Give back tasks that were not begun."""
        self._update(self.still_valid(tasks), attempts=backlog.c.attempts - 1, leased_until=None)

    def retry(self, tasks: Sequence[Task]) -> None:
        """Give back tasks that failed, with their attempt counted."""
        self._update(self.still_valid(tasks), leased_until=None)

    def still_valid(self, tasks: Sequence[Task]) -> list[Task]:
        """Return the tasks whose log was not erased, finished or queued again meanwhile."""
        if not tasks:
            return []
        query = sa.select(backlog.c.log_id, backlog.c.ticket).where(self._are(tasks))
        tickets = {row.log_id: row.ticket for row in self._connection.execute(query)}
        return [task for task in tasks if tickets.get(task.log_id) == task.ticket]

    def _waits(self, last_id: int, queued: sa.ColumnElement[bool]) -> bool:
        unqueued = progress.c.rebuild_id > 0
        if not self._kind.in_transaction:
            unqueued |= (progress.c.newest_id < _LAST_ID) & (progress.c.newest_id < last_id)
        found = sa.exists().where(self._progress, unqueued) | sa.exists().where(self._tasks, queued)
        return bool(self._connection.scalar(sa.select(found)))

    def _free_tasks(self) -> list[Task]:
        query = sa.select(
            backlog.c.log_id, backlog.c.ticket, backlog.c.attempts, backlog.c.unchanged
        )
        query = query.where(self._tasks, _is_free()).order_by(backlog.c.log_id.desc())
        return [Task(*row) for row in self._connection.execute(query.limit(BATCH_SIZE))]

    def _refill(self, free: list[Task]) -> bool:
        """Queue new logs, and the next ones of a rebuild. Return whether there were any."""
        state, new, old = self._state(), [], []
        ids = sa.select(logs.c.id)
        # New logs go before those that they change, or a conversation that is sent with its last
        # turn first would be checked again after each batch.
        room = BATCH_SIZE - sum(task.log_id > state.newest_id - BATCH_SIZE for task in free)
        if room and not self._kind.in_transaction:
            query = ids.where(logs.c.id > state.newest_id).order_by(logs.c.id).limit(room)
            new = list(self._connection.scalars(query))
        if new:
            dependents = self._kind.dependents(self._connection, new)
            self.add([*new, *(one for one in dependents if one <= state.newest_id)])
            self._set_progress(newest_id=new[-1])
            if len(new) == room:
                self.add(live_logs(self._connection, self._kind.name, after=new[-1]))
        room = BATCH_SIZE - len(free)
        if room and state.rebuild_id:
            query = ids.where(logs.c.id <= state.rebuild_id).order_by(logs.c.id.desc()).limit(room)
            old = list(self._connection.scalars(query))
            queued = sa.select(backlog.c.log_id).where(self._tasks, backlog.c.log_id.in_(old))
            self.add(set(old).difference(self._connection.scalars(queued)), state.unchanged)
            self._set_progress(rebuild_id=old[-1] - 1 if len(old) == room else 0)
        return bool(new or old)

    def _state(self) -> sa.Row[Any]:
        return self._connection.execute(sa.select(progress).where(self._progress)).one()

    def _are(self, tasks: Sequence[Task]) -> sa.ColumnElement[bool]:
        return self._tasks & backlog.c.log_id.in_([task.log_id for task in tasks])

    def _update(self, tasks: Sequence[Task], **values: Any) -> None:
        if tasks:
            self._connection.execute(backlog.update().where(self._are(tasks)).values(**values))

    def _set_progress(self, **values: Any) -> None:
        self._connection.execute(progress.update().where(self._progress).values(**values))


def _is_free() -> sa.ColumnElement[bool]:
    """A lease far in the future was given by a wrong clock, and does not count."""
    now = datetime.now(UTC)
    return backlog.c.leased_until.is_(None) | ~backlog.c.leased_until.between(now, now + 2 * LEASE)
