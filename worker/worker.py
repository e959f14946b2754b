"""The RQ worker: it takes jobs in batches, and rides out outages of Redis and of the database.

A job leaves Redis only after its transaction has committed, and `event_id` is unique, so each
event is stored exactly once. If the process dies:

- before the claim: the job is still on the queue.
- before the commit: the lease runs out, and any worker puts the job back.
- before the acknowledgement: the same, and the second write finds the id and changes nothing.
"""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import sqlalchemy as sa
from redis import Redis, RedisError
from rq import SimpleWorker
from rq.serializers import JSONSerializer

from agentaudit.shared.errors import SetupError
from agentaudit.shared.queue.connection import describe_outage
from agentaudit.shared.queue.health import note_listening
from agentaudit.shared.queue.jobs import BATCH_JOBS
from agentaudit.shared.queue.keys import QUEUE_NAME
from agentaudit.shared.queue.leases import ClaimedJob, Heartbeat, Leases
from agentaudit.shared.store.database import cause_of, outage_of
from agentaudit.worker.agreement import Announcer
from agentaudit.worker.batch import BatchHandler, raise_outage
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.derived.builder import Builder
from agentaudit.worker.migrations import migrate
from agentaudit.worker.policies import require_library
from agentaudit.worker.processes import ChildProcess, StopRequest
from agentaudit.worker.removal.retention import Retention
from agentaudit.worker.restores import check_for_restore
from agentaudit.worker.traces.scheduling import TraceScheduler

log = logging.getLogger("agentaudit.worker")

HEARTBEAT_SECONDS = 1
IDLE_SECONDS = 0.5
GATHER_SECONDS = 0.05  # from one batch to the next, so that a trickle of runs shares its commits
FIRST_PAUSE_SECONDS = 0.1
MAX_PAUSE_SECONDS = 2


class BatchWorker(SimpleWorker):
    def __init__(
        self,
        context: WorkerContext,
        redis: Redis,
        children: Sequence[ChildProcess] = (),
        *,
        is_spare: bool = False,
    ) -> None:
        """A spare worker only stores. It leaves all else to the one that started it."""
        super().__init__(
            [QUEUE_NAME], connection=redis, serializer=JSONSerializer, prepare_for_work=False
        )
        self._heartbeat = Heartbeat(redis, self.name)
        self._context = context
        self._leases = Leases(context.settings, redis)
        self._handler = BatchHandler(context, self._leases)
        self._traces = TraceScheduler(context, redis)
        self._builder = Builder(context.settings, context.engine)
        upkeep = {
            Announcer(context, redis).announce: 5,
            Retention(context, redis).apply: 5,
            **{child.look_after: 1 for child in children},
        }
        tasks = {self._traces.schedule_traces: 0.4}
        self._periodic = PeriodicTasks(tasks if is_spare else {**tasks, **upkeep})
        self._children = children
        self._held: Sequence[ClaimedJob] = ()
        self._claim_at = 0.0
        self._migrated = is_spare
        self.stop_request = StopRequest()
        self._is_finished = False
        self._outage = ""
        self._pause = FIRST_PAUSE_SECONDS

    def work(self, burst: bool = False, *_: Any, **__: Any) -> bool:
        """Work until `request_stop`, which lets the batch finish.

        A burst ends once no job waits or is leased, and raises SetupError at an outage.
        Returns whether it ended by itself.
        """
        with suppress(sa.exc.SQLAlchemyError):  # before the first heartbeat says that it runs
            require_library(self._context)
        ended = threading.Event()
        heart = threading.Thread(target=self._keep_beating, args=(ended,), daemon=True)
        heart.start()
        try:
            while not (self.stop_request or self._is_finished):
                self._turn(burst)
        finally:
            ended.set()
            for child in self._children:
                child.stop()
            heart.join(HEARTBEAT_SECONDS)
            with suppress(RedisError, sa.exc.SQLAlchemyError):
                self._heartbeat.unregister()
                check_for_restore(self._context.engine, self.connection)  # bookmarks the last batch
        return not self.stop_request

    def request_stop(self, signum: object = None, frame: object = None) -> None:
        self.stop_request.ask()

    def _turn(self, burst: bool) -> None:
        try:
            try:
                self._take_batch(burst)
            except sa.exc.SQLAlchemyError as error:
                # Chat is told the kind of trouble, and only the operator where the database is.
                cause = self._context.redactor.text(cause_of(error, brief=True))
                self._leases.release(self._held)
                self._leases.notify_delay(f"The audit database cannot be written ({cause}).")
                self._back_off(outage_of(self._context.engine, error), burst)
        except RedisError as error:
            self._back_off(describe_outage(self._context.settings, error), burst)
        finally:
            self._held = ()

    def _take_batch(self, burst: bool) -> None:
        if not self._migrated:
            migrate(self._context.engine)
            require_library(self._context)
            self._builder.start_rebuilds()  # before the first log, which then waits as a new one
            self._migrated = True
        check_for_restore(self._context.engine, self.connection)
        time.sleep(max(0, self._claim_at - time.monotonic()))
        self._held = jobs = self._leases.claim()
        is_trickle = 0 < len(jobs) < BATCH_JOBS and not (burst or jobs[0].crashes)
        self._claim_at = time.monotonic() + GATHER_SECONDS if is_trickle else 0
        self._handler.handle(jobs)
        self.successful_job_count += len(jobs)
        self._held = ()
        more_tasks = self._periodic.run_due()
        if self._outage:
            log.info("Storing again.")
            self._outage, self._pause = "", FIRST_PAUSE_SECONDS
        if jobs or more_tasks:
            return
        if burst and not (self._leases.any_held() or self._traces.is_expecting()):
            self._is_finished = True
        else:
            self._leases.wait_for_job(IDLE_SECONDS)

    def _back_off(self, outage: str, burst: bool) -> None:
        self._held = ()
        if burst:
            raise SetupError(outage) from None
        if not self._outage:
            log.error("%s Events wait, and the worker keeps trying.", outage)
        self._outage = outage
        time.sleep(self._pause)
        self._pause = min(2 * self._pause, MAX_PAUSE_SECONDS)

    def _keep_beating(self, ended: threading.Event) -> None:
        while not ended.is_set():
            with suppress(RedisError):
                self._beat()
            ended.wait(HEARTBEAT_SECONDS)

    def _beat(self) -> None:
        held = self._held
        if held:
            self._leases.renew(held)
        self._heartbeat.beat(bool(held), self.successful_job_count)
        note_listening(self.connection, "worker")


class PeriodicTasks:
    """What the worker does between batches, each at its own pace."""

    def __init__(self, intervals: Mapping[Callable[[], bool], float]) -> None:
        """Each task returns whether more is due at once, and else waits for its interval."""
        self._intervals = intervals
        self._due_at = dict.fromkeys(intervals, 0.0)

    def run_due(self) -> bool:
        """Run the due tasks, and return whether more is due already. Only an outage raises."""
        busy = False
        for task, interval in self._intervals.items():
            if time.monotonic() < self._due_at[task]:
                continue
            try:
                more = task()
            except Exception as error:
                raise_outage(error)
                log.error("The task %s failed: %s", task.__name__, type(error).__name__)
                more = False
            self._due_at[task] = 0 if more else time.monotonic() + interval
            busy |= more
        return busy
