"""Building derived data outside the write path: after the commit, or anew.

A batch is claimed in one short transaction, computed with no lock, and stored in another. If the
process dies in between, the lease runs out and its logs are tried again, one at a time. A log
that has been tried too often is passed over.
"""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.errors import SetupError
from agentaudit.shared.ledger.checkpoint import TrustedKeys
from agentaudit.shared.policy.model import NO_POLICY, Policy
from agentaudit.shared.store.database import snapshot, write_transaction
from agentaudit.shared.store.integrity.stored import any_text
from agentaudit.shared.store.policies import AppliedPolicy, policy_in_force
from agentaudit.shared.system.settings import Settings
from agentaudit.worker.derived import KINDS
from agentaudit.worker.derived.analysis import LogAnalysis, load_prices, policy_words
from agentaudit.worker.derived.backlog import BATCH_SIZE, MAX_ID, Backlog
from agentaudit.worker.derived.kind import DerivedKind, Task, read_keys
from agentaudit.worker.writer import is_outage

log = logging.getLogger("agentaudit.worker")

MAX_BATCH_SECONDS = 2  # well within a lease
MAX_BATCH_ROWS = 3000  # new runs wait while a batch is stored
MAX_ATTEMPTS = 3  # one in its batch, which may be another log's fault, and two alone

Kind = DerivedKind[Any]
Results = dict[Task, Any]
"""A log that is passed over has None."""
Runner = Callable[[Callable[[], Results]], Results]


class Builder:
    def __init__(self, settings: Settings, engine: sa.Engine) -> None:
        self.settings = settings
        self.engine = engine
        load_prices(settings.prices)  # now, so that a faulty price file is reported at the start
        self._versions_checked = False
        self._verified = AppliedPolicy()
        self.built = 0
        self.passed_over = 0
        self.is_behind = False
        """Whether the last batch left logs that can be claimed at once."""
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

    def build_some(self, run: Runner | None = None) -> bool:
        """Build one batch of each kind, and return whether there was any.

        `run` is given the part of the work that holds no lock.
        """
        if not self._versions_checked:
            self.start_rebuilds()
        with self.engine.connect() as connection:
            due = [kind for kind in KINDS if Backlog(connection, kind).has_work()]
        self.is_behind, self.obstacle, has_built = False, "", False
        for kind in due:
            try:
                self._build_batch(kind, run)
                has_built = True
            except SetupError as error:
                self.obstacle = str(error)
        return has_built

    def is_pending(self, last_id: int = MAX_ID) -> bool:
        """Return whether a log up to that id waits, even one that another process has claimed."""
        with self.engine.connect() as connection:
            return any(Backlog(connection, kind).is_pending(last_id) for kind in KINDS)

    def _build_batch(self, kind: Kind, run: Runner | None) -> None:
        with write_transaction(self.engine) as connection:
            # Read under the lock, since a policy that is applied later makes these tasks void.
            policy = self._usable_policy(connection) if kind.reads_policy else NO_POLICY
            tasks = Backlog(connection, kind).claim()
        compute = partial(self._compute, kind, policy, tasks)
        results = run(compute) if run else compute()
        not_begun = tasks[len(results) :]
        is_alone = any(task.attempts for task in tasks)
        self.is_behind |= len(tasks) == BATCH_SIZE or is_alone or bool(not_begun)
        try:
            self._store(kind, results, not_begun)
        except Exception as error:
            if is_outage(error):
                raise
            log.error("The %s of a batch could not be stored: %s", kind.name, type(error).__name__)
            with write_transaction(self.engine) as connection:
                Backlog(connection, kind).retry(list(results))
                Backlog(connection, kind).release(not_begun)

    def _usable_policy(self, connection: sa.Connection) -> Policy:
        """Raises SetupError if it cannot be used. Logs then wait, so none passes for checked."""
        if policy_in_force(connection) != self._verified:
            keys = TrustedKeys.read_or_empty(self.settings.public_key_path)
            applied = policy_in_force(connection, keys)
            applied.policy.require_library()
            if applied.fault:
                raise SetupError(applied.fault)
            self._verified = applied
        return self._verified.policy

    def _compute(self, kind: Kind, policy: Policy, tasks: Sequence[Task]) -> Results:
        """Return the results of the first tasks, as many as make a batch.

        It needs no snapshot: a removal or a late turn meanwhile makes the result void.
        """
        results: Results = {}
        rows, deadline = 0, time.monotonic() + MAX_BATCH_SECONDS
        with self.engine.connect() as connection, any_text(connection):
            compute = kind.for_batch(connection, self.settings, policy, tasks)
            for task in tasks:
                result = results[task] = _attempt(connection, kind, compute, task)
                rows += kind.rows(result) if result else 0
                if rows > MAX_BATCH_ROWS or time.monotonic() > deadline:
                    break
        return results

    def _store(self, kind: Kind, results: Results, not_begun: Sequence[Task]) -> None:
        with write_transaction(self.engine) as connection, any_text(connection):
            backlog = Backlog(connection, kind)
            backlog.release(not_begun)
            tasks = {task.log_id: task for task in backlog.still_valid(list(results))}
            backlog.discard(list(tasks))
            storing = {}
            for key in read_keys(connection, list(tasks)):
                result = results[tasks[key.id]]
                if result is None:
                    log.warning("Log %d is passed over by the %s.", key.id, kind.name)
                    self.passed_over += 1
                    if tasks[key.id].attempts <= MAX_ATTEMPTS:  # past that, the fallback fails too
                        result = kind.fallback(connection, key.id)
                if result is not None:
                    storing[key] = result
            kind.replace(connection, storing)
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


def _attempt(
    connection: sa.Connection, kind: Kind, compute: Callable[[Task], Any], task: Task
) -> Any:
    if task.attempts >= MAX_ATTEMPTS:
        return None
    try:
        return compute(task)
    except sa.exc.NoResultFound:  # it has just been erased
        return None
    except Exception as error:
        if is_outage(error):
            raise
        log.error("The %s of log %d failed: %s", kind.name, task.log_id, type(error).__name__)
        connection.rollback()  # the error may have ended the transaction
        return None
