"""The way out of a process: through a transport or, while that is unavailable, to the spool."""

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from logging import INFO, WARNING
from pathlib import Path
from typing import ClassVar, Literal, TypeVar

from agentaudit.shared.errors import AuditWriteError
from agentaudit.shared.queue.jobs import Job, Sender, in_batches, isolate_failures
from agentaudit.shared.queue.spool import Spool, redis_spool, waiting_elsewhere
from agentaudit.shared.queue.transport import (
    RedisTransport,
    RefusedError,
    Transport,
    TransportError,
)
from agentaudit.shared.runs.ids import id_key
from agentaudit.shared.runs.outcomes import EventStatus, Failure, QueueHealth
from agentaudit.shared.system.host import shielded, shielded_exchange, start_daemon
from agentaudit.shared.system.settings import Settings

log = logging.getLogger("agentaudit.client")

DRAIN_EVERY_SECONDS = 0.5
NEEDS_FIX_RETRY_SECONDS = 5
LONG_TIMEOUT_SECONDS = 5
BYTES_PER_LONG_TIMEOUT = 500_000
MAX_RETRY_SECONDS = 60
REFUSED_RETRY_SECONDS = 600
THREAD_NAME = "agentaudit-spool"

T = TypeVar("T")


@dataclass(frozen=True)
class _Deferral:
    """A spooled job that failed while others went through. This process skips it for a while."""

    sender: Sender
    error: TransportError
    attempts: int
    retry_at: float


class Outbox:
    """Sends jobs that are redacted already, and tells what became of them.

    After one failure or timeout, new jobs go straight to the spool. A background thread drains
    that, whoever wrote to it, and finds out when the destination answers in time again.
    """

    override: ClassVar[Transport | None] = None
    """While it is set, it stands in for every outbox's transport, and no spool is touched."""

    def __init__(
        self,
        settings: Settings,
        min_timeout: float = 0,
        connect: Callable[[Settings], Transport] = RedisTransport,
        spool: Spool | None = None,
    ) -> None:
        self._settings = settings
        self._connect = connect
        self._timeout = max(min_timeout, settings.redis_timeout_seconds)
        self._long_timeout = max(self._timeout, LONG_TIMEOUT_SECONDS)
        self.spool = spool or redis_spool(settings)
        self.outage: TransportError | None = None
        self._is_bypassed = False  # from an outage until a send is quick again
        self._long_wait_failed = False
        self._warned_of = ""
        self._deferred: dict[str, _Deferral] = {}  # by file name
        self._uploader: threading.Thread | None = None
        self._start()
        if not self.override:
            for warning in waiting_elsewhere(settings, self.spool):
                _log(WARNING, "%s", warning)

    @property
    def is_available(self) -> bool:
        return self.outage is None

    def send(self, jobs: Sequence[Job]) -> Literal["queued", "spooled"]:
        """Return once the jobs are on a disk, or raise AuditWriteError."""
        self._notice_fork()
        if self.override:
            self.override.send(jobs, self._timeout)
            return "queued"
        error = None
        if not self._is_bypassed:
            error = self._try_to_send(jobs, self._timeout)
            if error is None:
                return "queued"
        try:
            self.spool.add(jobs)
        except AuditWriteError as spool_error:
            self._send_as_last_resort(jobs, spool_error, error)
            return "queued"
        if not isinstance(error, RefusedError):  # the drain reports that, job by job
            self._warn(error or self.outage)
        return "spooled"

    def send_without_spooling(self, jobs: Sequence[Job]) -> dict[str, str]:
        """Send jobs that the caller still has. Return why each refused one was, by its job id.

        Raises AuditWriteError if the destination takes none.
        """
        self._notice_fork()
        try:
            refused = isolate_failures(jobs, self._send_patiently, RefusedError, self._raise_outage)
            return {job.id: str(refusal) for job, refusal in refused}
        except TransportError as error:
            raise AuditWriteError(str(error)) from None

    def statuses(self, event_ids: Sequence[str]) -> list[EventStatus]:
        # The spool first: an event only ever moves from there to the queue.
        spooled = {}
        if not self.override:
            spooled = self.spool.find(event_ids)
        statuses = self._ask(lambda transport, timeout: transport.statuses(event_ids, timeout))
        if statuses is None:
            statuses = [EventStatus(event_id, "unknown") for event_id in event_ids]
        for place, status in enumerate(statuses):
            if status.state == "unknown" and place in spooled:
                statuses[place] = self._spooled_status(status, spooled[place])
        return statuses

    def failures(self, conversation_id: object, cursor: str) -> tuple[list[Failure], str]:
        """Return the failures after `cursor`, and the next cursor. An outage gives no news."""
        found = self._ask(
            lambda transport, timeout: transport.failures(conversation_id, cursor, timeout)
        )
        return found or ([], cursor)

    def refusals(self, conversation_id: object) -> list[Failure]:
        """Return the conversation's spooled jobs that the destination has refused."""
        if self.override:
            return []
        key = id_key(conversation_id)
        return [
            Failure(job.sender.event_id, job.sender.scenario_id, str(job.error), will_retry=False)
            for job in list(self._deferred.values())
            if job.sender.conversation_key == key and isinstance(job.error, RefusedError)
        ]

    def health(self) -> QueueHealth | None:
        """Return the state of the queue, or None while it is unavailable."""
        return self._ask(lambda transport, timeout: transport.health(timeout))

    def drain(self, in_background: bool = False) -> None:
        """Send what the spool holds, as far as the destination takes it."""
        if self.override:
            return
        self.spool.refresh()
        try:
            if self.outage:
                self._send_patiently([])
            small, large = self._due_files()
            self._send_files(small)
            if self._is_bypassed and not small:
                self._send_and_time([])
        except TransportError as error:
            self._note_outage(error)
            if error.needs_fix and self.spool.usage()[0]:
                self._warn(error)
            return
        if not in_background:
            self._upload(large)
        elif large and not (self._uploader and self._uploader.is_alive()):
            # Apart, so that nothing waits behind them.
            self._uploader = start_daemon(THREAD_NAME, self._upload, large)

    def _try_to_send(self, jobs: Sequence[Job], timeout: float) -> TransportError | None:
        try:
            shielded_exchange(lambda: self._transport.send(jobs, timeout))
        except RefusedError as error:
            return error
        except TransportError as error:
            self._note_outage(error)
            return error
        return None

    def _send_as_last_resort(
        self, jobs: Sequence[Job], spool_error: AuditWriteError, first_error: TransportError | None
    ) -> None:
        """Wait longer, since nothing else can keep the jobs. Only one long wait is wasted."""
        timeout = self._timeout if self._long_wait_failed else self._timeout_for(jobs)
        error = self._try_to_send(jobs, timeout)
        if error is None:
            self.outage, self._long_wait_failed = None, False
            return
        self._long_wait_failed |= error.maybe_delivered
        verdict = "The run was not recorded."
        if error.maybe_delivered or (first_error and first_error.maybe_delivered):
            verdict = "The run may have been recorded: it was sent, but not confirmed."
            if len(jobs) == 1 and jobs[0].sender.event_id:
                verdict += f" Use the event_id {jobs[0].sender.event_id!r} to check or repeat it."
        raise AuditWriteError(f"{verdict} {spool_error} {error}") from None

    def _ask(self, question: Callable[[Transport, float], T]) -> T | None:
        self._notice_fork()
        if self.override:
            return question(self.override, self._timeout)
        if self.outage:
            return None
        try:
            timeout = self._long_timeout if self._is_bypassed else self._timeout
            return shielded_exchange(lambda: question(self._transport, timeout))
        except TransportError as error:
            self._note_outage(error)
            return None

    def _spooled_status(self, unknown: EventStatus, path: Path) -> EventStatus:
        deferral, outage = self._deferred.get(path.name), self.outage
        if deferral and isinstance(deferral.error, RefusedError):
            return replace(unknown, state="failed", error=str(deferral.error))
        if outage and outage.needs_fix:
            return replace(unknown, state="spooled", error=str(outage))
        return replace(unknown, state="spooled")

    def _due_files(self) -> tuple[list[str], list[str]]:
        """Return the names of the small and of the large files to send now, oldest first."""
        small, large = self.spool.names_by_size()
        deferred = self._deferred.copy()
        for name in deferred.keys() - {*small, *large}:  # another process has sent it
            self._deferred.pop(name, None)
        now = time.monotonic()
        resting = {name for name, deferral in deferred.items() if deferral.retry_at > now}
        return [n for n in small if n not in resting], [n for n in large if n not in resting]

    def _send_files(self, names: Iterable[str]) -> None:
        sent = 0
        for batch in in_batches(self.spool.read(names)):
            sent += self._send_batch(batch, self._send_and_time)
            self.spool.refresh()
        if sent:
            _log(INFO, "%d spooled events were sent.", sent)

    def _upload(self, names: Iterable[str]) -> None:
        try:
            for file in self.spool.read(names):
                self._send_batch([file], self._send_patiently)
        except TransportError as error:
            self._note_outage(error)

    def _send_batch(
        self, batch: Sequence[tuple[Path, Job]], send: Callable[[Sequence[Job], int], None]
    ) -> int:
        """Send and delete what can be sent, and return how many. Only an outage raises."""

        def attempt(files: Sequence[tuple[Path, Job]]) -> None:
            send([job for _, job in files], self._attempts(files[0][0]))
            for path, _ in files:
                path.unlink(missing_ok=True)
                self._deferred.pop(path.name, None)

        sent = len(batch)
        for file, error in isolate_failures(batch, attempt, TransportError, self._raise_outage):
            self._defer(*file, error)
            sent -= 1
        return sent

    def _raise_outage(self, error: TransportError) -> None:
        if error.affects_all:
            raise error
        self._send_patiently([])  # if even this fails, no job is at fault

    def _attempts(self, path: Path) -> int:
        earlier = self._deferred.get(path.name)
        return earlier.attempts if earlier else 0

    def _defer(self, path: Path, job: Job, error: TransportError) -> None:
        attempts = self._attempts(path) + 1
        pause = min(2**attempts, MAX_RETRY_SECONDS)
        if isinstance(error, RefusedError):
            pause = REFUSED_RETRY_SECONDS
        if attempts == 1:
            _log(WARNING, "An audit event could not be sent, and stays in %s. %s", path, error)
        # Without its traceback, which would keep the job's content in memory.
        error.__traceback__ = error.__context__ = None
        self._deferred[path.name] = _Deferral(job.sender, error, attempts, time.monotonic() + pause)

    def _send_and_time(self, jobs: Sequence[Job], attempts: int = 0) -> None:
        """Send, and let callers use the transport again if they would not have timed out."""
        started = time.monotonic()
        self._send_patiently(jobs, attempts)
        if time.monotonic() - started < self._timeout:
            self._is_bypassed, self._warned_of = False, ""

    def _send_patiently(self, jobs: Sequence[Job], attempts: int = 0) -> None:
        shielded_exchange(lambda: self._transport.send(jobs, self._timeout_for(jobs, attempts)))
        self.outage, self._long_wait_failed = None, False

    def _timeout_for(self, jobs: Sequence[Job], attempts: int = 0) -> float:
        """Return a timeout that grows with the size and with each failure, for slow links."""
        size = sum(len(job.call) for job in jobs)
        doublings = (size // BYTES_PER_LONG_TIMEOUT).bit_length() + min(attempts, 4)
        return self._long_timeout * (1 << doublings)

    def _note_outage(self, error: TransportError) -> None:
        # Without its traceback, which would keep this outbox, and so its thread, alive.
        error.__traceback__ = error.__context__ = None
        self.outage, self._is_bypassed = error, True

    def _warn(self, error: TransportError | None) -> None:
        """Warn once for an outage, and again if it turns out to need a person."""
        kind = str(error) if error and error.needs_fix else "outage"
        if kind != self._warned_of:
            self._warned_of = kind
            cause = error or "Answers take longer than AUDIT_REDIS_TIMEOUT_SECONDS."
            _log(WARNING, "Audit events now wait in %s. %s", self.spool.folder, cause)

    def _notice_fork(self) -> None:
        if self._pid != os.getpid():
            self._start()

    def _start(self) -> None:
        """Connect anew: a child of `fork` has no threads, and must not share sockets or locks."""
        self._transport = self._connect(self._settings)
        self._pid = os.getpid()
        start_daemon(THREAD_NAME, _keep_draining, weakref.ref(self))


def _log(level: int, message: str, *arguments: object) -> None:
    # A thread that exit ends as it writes to stderr aborts the process.
    shielded(lambda: log.log(level, message, *arguments))


def _keep_draining(reference: weakref.ref[Outbox]) -> None:
    while (outbox := reference()) is not None:
        try:
            outbox.drain(in_background=True)
        except Exception as error:
            _log(WARNING, "The spool could not be drained: %s", type(error).__name__)
        outage = outbox.outage
        del outbox  # so that the thread ends with its owner
        time.sleep(NEEDS_FIX_RETRY_SECONDS if outage and outage.needs_fix else DRAIN_EVERY_SECONDS)
