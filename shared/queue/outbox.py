"""The way out of a process: to Redis or, while that is away, to the spool."""

import logging
import os
import threading
import time
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from redis import Redis, RedisError

from agentaudit.shared.errors import AuditWriteError
from agentaudit.shared.outcomes import EventStatus, Failure
from agentaudit.shared.queue.connection import describe_outage, open_redis
from agentaudit.shared.queue.jobs import Job, enqueue
from agentaudit.shared.queue.spool import Spool
from agentaudit.shared.queue.status import read_failures, read_statuses
from agentaudit.shared.settings import Settings

log = logging.getLogger("agentaudit.client")

DRAIN_EVERY_SECONDS = 0.5


class Outbox:
    """Takes jobs that are redacted already, and tells what became of them.

    After one failure nothing waits for Redis any more. A background thread finds out when it is
    back, and drains the spool, whoever wrote to it.
    """

    def __init__(self, settings: Settings, min_timeout: float = 0) -> None:
        self._settings = settings
        self._timeout = max(min_timeout, settings.redis_timeout_seconds)
        self._outage = ""
        self._warned = False
        self.spool = Spool(settings)
        self._start()

    def send(self, jobs: Sequence[Job]) -> Literal["queued", "spooled"]:
        """Return once the jobs are on a disk, or raise AuditWriteError."""
        self._notice_fork()
        skipped = bool(self._outage)
        if not skipped and self._enqueue(jobs):
            return "queued"
        try:
            self.spool.add(jobs)
        except AuditWriteError as error:
            if skipped and self._enqueue(jobs):  # the last chance is worth the wait
                return "queued"
            raise AuditWriteError(f"The run was not recorded. {error} {self._outage}") from None
        if not self._warned:
            self._warned = True
            log.warning("Audit events now wait in %s. %s", self.spool.folder, self._outage)
        return "spooled"

    def statuses(self, event_ids: Sequence[str]) -> list[EventStatus]:
        # The spool first: an event only ever moves from there to Redis.
        spooled = self.spool.holding(event_ids)
        statuses = [EventStatus(event_id, "unknown") for event_id in event_ids]
        if redis := self.redis_if_up():
            try:
                statuses = read_statuses(redis, event_ids)
            except RedisError as error:
                self._note(error)
        return [
            replace(status, state="spooled")
            if status.state == "unknown" and status.event_id in spooled
            else status
            for status in statuses
        ]

    def failures(self, conversation_id: object, cursor: str) -> tuple[list[Failure], str]:
        """While Redis is away there is no news, and the cursor stays where it is."""
        if redis := self.redis_if_up():
            try:
                return read_failures(redis, conversation_id, cursor)
            except RedisError as error:
                self._note(error)
        return [], cursor

    def redis_if_up(self) -> Redis | None:
        self._notice_fork()
        return None if self._outage else self._redis

    def drain(self) -> None:
        """Send what the spool holds, if Redis takes it."""
        try:
            sent = self.spool.drain(self._enqueue_spooled)
            if self._outage:
                self._enqueue_spooled([])
        except RedisError as error:
            self._note(error)
        else:
            if sent:
                log.info("%d spooled events went to Redis.", sent)

    def _enqueue(self, jobs: Sequence[Job]) -> bool:
        try:
            enqueue(self._redis, jobs)
        except RedisError as error:
            self._note(error)
            return False
        return True

    def _enqueue_spooled(self, jobs: list[Job]) -> None:
        enqueue(self._patient_redis, jobs)
        self._outage = ""
        self._warned = False

    def _note(self, error: RedisError) -> None:
        self._outage = self._outage or describe_outage(self._settings, error)

    def _notice_fork(self) -> None:
        if self._pid != os.getpid():
            self._start()

    def _start(self) -> None:
        """A child of `fork` has no threads, and must not share its parent's sockets or locks."""
        self._redis = open_redis(self._settings, self._timeout)
        self._patient_redis = open_redis(self._settings)
        self._pid = os.getpid()
        thread = threading.Thread(
            target=_keep_draining, args=(weakref.ref(self),), name="agentaudit-spool", daemon=True
        )
        try:
            thread.start()
        except RuntimeError:  # at exit, or out of threads: another process will drain
            log.debug("No thread drains the spool in this process.")


def _keep_draining(reference: weakref.ref[Outbox]) -> None:
    while (outbox := reference()) is not None:
        try:
            outbox.drain()
        except Exception as error:
            log.warning("The spool could not be drained: %s", type(error).__name__)
        del outbox  # so that the thread ends with its owner
        time.sleep(DRAIN_EVERY_SECONDS)
