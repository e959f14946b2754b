"""The way out of a process: through a transport or, while that is unavailable, to the spool."""

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar, Literal, TypeVar

from redis import Redis

from agentaudit.shared.errors import AuditWriteError
from agentaudit.shared.outcomes import EventStatus, Failure, QueueHealth
from agentaudit.shared.queue.connection import open_redis
from agentaudit.shared.queue.jobs import Job
from agentaudit.shared.queue.redis_transport import RedisTransport
from agentaudit.shared.queue.spool import Spool
from agentaudit.shared.queue.transport import Transport, TransportError
from agentaudit.shared.settings import Settings

log = logging.getLogger("agentaudit.client")

DRAIN_EVERY_SECONDS = 0.5
LONG_TIMEOUT_SECONDS = 5

T = TypeVar("T")


class Outbox:
    """Sends jobs that are redacted already, and tells what became of them.

    After one failure no caller waits for the transport. A background thread finds out when it is
    back, and drains the spool, whoever wrote to it.
    """

    override: ClassVar[Transport | None] = None
    """While it is set, it stands in for every outbox's transport, and no spool is touched."""

    def __init__(self, settings: Settings, min_timeout: float = 0) -> None:
        self._settings = settings
        self._timeout = max(min_timeout, settings.redis_timeout_seconds)
        self._outage = ""
        self._warned = False
        self.spool = Spool(settings)
        self._start()

    @property
    def is_available(self) -> bool:
        return not self._outage

    def send(self, jobs: Sequence[Job]) -> Literal["queued", "spooled"]:
        """Return once the jobs are on a disk, or raise AuditWriteError."""
        self._notice_fork()
        if self.override:
            self.override.send(jobs, self._timeout)
            return "queued"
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
        # The spool first: an event only ever moves from there to the queue.
        spooled = set() if self.override else self.spool.holding(event_ids)
        statuses = self._ask(lambda transport: transport.statuses(event_ids, self._timeout))
        if statuses is None:
            statuses = [EventStatus(event_id, "unknown") for event_id in event_ids]
        for place, status in enumerate(statuses):
            if status.state == "unknown" and status.event_id in spooled:
                statuses[place] = replace(status, state="spooled")
        return statuses

    def failures(self, conversation_id: object, cursor: str) -> tuple[list[Failure], str]:
        """Return the failures after `cursor`, and the next cursor. An outage gives no news."""
        found = self._ask(
            lambda transport: transport.failures(conversation_id, cursor, self._timeout)
        )
        return found or ([], cursor)

    def health(self) -> QueueHealth | None:
        """Return the state of the queue, or None while it is unavailable."""
        return self._ask(lambda transport: transport.health(self._timeout))

    def redis_if_up(self) -> Redis | None:
        return None if self._outage else open_redis(self._settings)

    def drain(self) -> None:
        """Send what the spool holds, if the transport takes it."""
        if self.override:
            return
        try:
            sent = self.spool.drain(self._enqueue_spooled)
            if self._outage:
                self._enqueue_spooled([])
        except TransportError as error:
            self._outage = str(error)
        else:
            if sent:
                log.info("%d spooled events were sent.", sent)

    def _ask(self, question: Callable[[Transport], T]) -> T | None:
        self._notice_fork()
        if self.override:
            return question(self.override)
        if not self._outage:
            try:
                return question(self._transport)
            except TransportError as error:
                self._outage = str(error)
        return None

    def _enqueue(self, jobs: Sequence[Job]) -> bool:
        try:
            self._transport.send(jobs, self._timeout)
        except TransportError as error:
            self._outage = str(error)
            return False
        return True

    def _enqueue_spooled(self, jobs: list[Job]) -> None:
        self._transport.send(jobs, LONG_TIMEOUT_SECONDS)
        self._outage = ""
        self._warned = False

    def _notice_fork(self) -> None:
        if self._pid != os.getpid():
            self._start()

    def _start(self) -> None:
        """Connect anew: a child of `fork` has no threads, and must not share sockets or locks."""
        self._transport: Transport = RedisTransport(self._settings)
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
