"""Building derived data outside the write path: after the commit, or anew.

A batch is claimed in one short transaction, computed with no lock, and stored in another. If the
process dies in between, the lease runs out and its logs are tried again, one at a time. A log
that has been tried too often is passed over.
"""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import sqlalchemy as sa

from agentaudit.shared.store.database import snapshot, write_transaction
from agentaudit.shared.store.integrity.stored import any_text
from agentaudit.shared.store.policies import policy_in_force
from agentaudit.shared.system.settings import Settings
from agentaudit.worker.derived import KINDS
from agentaudit.worker.derived.analysis import LogAnalysis, load_prices, policy_words
from agentaudit.worker.derived.backlog import MAX_ID, Backlog, Task
from agentaudit.worker.derived.kind import DerivedKind, read_keys
from agentaudit.worker.writer import is_outage

log = logging.getLogger("agentaudit.worker")

SLICE_SECONDS = 0.1  # between two looks at the queue, so that a trickle does not stop all progress
MAX_BATCH_SECONDS = 1.0
MAX_BATCH_ROWS = 3000  # new runs wait while a batch is stored
MAX_ATTEMPTS = 3  # one in its batch, which may be another log's fault, and two alone

Kind = DerivedKind[Any]


class Context(Protocol):
    settings: Settings
    engine: sa.Engine


class Builder:
    def __init__(
        self,
        settings: Settings,
        engine: sa.Engine,
        events_wait: Callable[[], bool] = lambda: False,
        share: Callable[[Any, Sequence[Task]], list[Any]] | None = None,
    ) -> None:
        """`share` is a worker's `Parallel.map`."""
        self.settings = settings
        self.engine = engine
        self._events_wait = events_wait
        self._share = share
        load_prices(settings.prices)  # now, so that a faulty price file is reported at the start
        self._versions_checked = False
        self.built = 0
        self.passed_over = 0
        self.obstacle = ""
        """Why logs are left waiting, if they are."""

    def start_rebuilds(self, *, everything: bool = False) -> None:
        """Start to rebuild each kind whose version has changed, or check and rebuild them all."""
        with snapshot(self.engine) as connection:
            damaged = [kind for kind in KINDS if everything and kind.is_damaged(connection)]
        with write_transaction(self.engine) as connection:
            for kind in damaged:
                log.warning("The %s does not add up, so it is built from nothing.", kind.name)
                kind.clear(connection)
            policy = policy_in_force(connection).policy
            for kind in KINDS:
                backlog, version = Backlog(connection, kind), kind.version(self.settings, policy)
                if everything or backlog.version() != version:
                    backlog.start_rebuild(version, everything=everything)
        self._versions_checked = True

    def build_some(self) -> bool:
        """Build one batch, unless events wait. Return whether to call again at once."""
        if self._events_wait():
            return True
        if not self._versions_checked:
            self.start_rebuilds()
        with self.engine.connect() as connection:
            due = [kind for kind in KINDS if Backlog(connection, kind).has_work()]
            obstacles = {kind: kind.obstacle(connection, self.settings) for kind in due}
        obstacle = " ".join(filter(None, obstacles.values()))
        if obstacle and obstacle != self.obstacle:
            log.error("%s Until then, runs are stored but not analysed.", obstacle)
        self.obstacle = obstacle
        due = [kind for kind in due if not obstacles[kind]]
        for kind in due:
            self._build_batch(kind)
        return bool(due)

    def is_pending(self, last_id: int = MAX_ID) -> bool:
        """Return whether a log up to that id waits, even one that another worker has claimed."""
        with self.engine.connect() as connection:
            return any(Backlog(connection, kind).is_pending(last_id) for kind in KINDS)

    def _build_batch(self, kind: Kind) -> None:
        with write_transaction(self.engine) as connection:
            tasks = Backlog(connection, kind).claim()
        results = self._compute_batch(kind, tasks)
        begun = [task for task in tasks if task.log_id in results]
        not_begun = [task for task in tasks if task.log_id not in results]
        try:
            self._store(kind, begun, not_begun, results)
        except Exception as error:
            if is_outage(error):
                raise
            log.error("The %s of a batch could not be stored: %s", kind.name, type(error).__name__)
            with write_transaction(self.engine) as connection:
                Backlog(connection, kind).retry(begun)
                Backlog(connection, kind).release(not_begun)

    def _compute_batch(self, kind: Kind, tasks: Sequence[Task]) -> dict[int, Any]:
        """Return the results of as many tasks as there is time for, by log id."""
        results: dict[int, Any] = {}
        end = time.monotonic() + MAX_BATCH_SECONDS
        while tasks:
            work = partial(compute_until, time.monotonic() + SLICE_SECONDS, kind)
            if self._share:
                results.update(self._share(work, tasks))
            else:
                results.update(work(self, tasks))
            tasks = [task for task in tasks if task.log_id not in results]
            is_full = sum(map(kind.rows, filter(None, results.values()))) > MAX_BATCH_ROWS
            if results and (is_full or time.monotonic() > end or self._events_wait()):
                break
        return results

    def _store(
        self, kind: Kind, begun: Sequence[Task], not_begun: Sequence[Task], results: dict[int, Any]
    ) -> None:
        with write_transaction(self.engine) as connection, any_text(connection):
            backlog = Backlog(connection, kind)
            backlog.release(not_begun)
            attempts = {task.log_id: task.attempts for task in backlog.still_valid(begun)}
            backlog.discard(list(attempts))
            storing = {}
            for key in read_keys(connection, list(attempts)):
                result = results[key.id]
                if result is None:
                    log.warning("Log %d is passed over by the %s.", key.id, kind.name)
                    self.passed_over += 1
                    if attempts[key.id] <= MAX_ATTEMPTS:  # past that, the fallback fails too
                        result = kind.fallback(connection, key.id)
                if result is not None:
                    storing[key] = result
            kind.remove(connection, list(storing))
            kind.store(connection, storing)
        self.built += len(storing)


def follow_policy(connection: sa.Connection) -> None:
    """Have old logs checked by the policy that this transaction applies. Work under way is void."""
    backlog = Backlog(connection, LogAnalysis())
    if version := backlog.version():  # else the first worker will see to it
        # These are the workers', whose settings may not be ours.
        kept = [word for word in version.split() if word.startswith(("facts=", "prices="))]
        words = policy_words(policy_in_force(connection).policy)
        if set(kept + words) != set(version.split()):
            backlog.start_rebuild(" ".join(kept + words), everything=False)


def compute_until(
    deadline: float, kind: Kind, context: Context, tasks: Sequence[Task]
) -> list[tuple[int, Any]]:
    """Return the ids and results of the first tasks. A log that is passed over gives None.

    It needs no snapshot: a removal or a late turn meanwhile makes the result void.
    """
    results, rows = [], 0
    with context.engine.connect() as connection, any_text(connection):
        for task in tasks:
            result = _compute(kind, context.settings, connection, task)
            results.append((task.log_id, result))
            rows += kind.rows(result) if result else 0
            if rows > MAX_BATCH_ROWS or time.monotonic() > deadline:
                break
    return results


def _compute(kind: Kind, settings: Settings, connection: sa.Connection, task: Task) -> Any:
    if task.attempts >= MAX_ATTEMPTS:
        return None
    try:
        return kind.compute(connection, settings, task.log_id, task.unchanged.split())
    except sa.exc.NoResultFound:  # it has just been erased
        return None
    except Exception as error:
        if is_outage(error):
            raise
        log.error("The %s of log %d failed: %s", kind.name, task.log_id, type(error).__name__)
        connection.rollback()  # the error may have ended the transaction
        return None
