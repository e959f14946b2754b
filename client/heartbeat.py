"""Sends the pieces of open runs, and keeps saying that those runs are alive."""

import logging
import os
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from agentaudit.shared.errors import AuditError
from agentaudit.shared.queue.outbox import DRAIN_EVERY_SECONDS, Outbox
from agentaudit.shared.queue.payloads import MAX_BEAT_SECONDS, LivePayload, job_for
from agentaudit.shared.system.host import start_daemon
from agentaudit.shared.system.settings import Settings

log = logging.getLogger("agentaudit.client")

BEATS_IN_A_TIMEOUT = 5


class Reporter:
    """The worker's timeout may be shorter than ours, so each job says how often we report."""

    def __init__(self, settings: Settings, outbox: Outbox) -> None:
        self._outbox = outbox
        self._seconds = min(settings.trace_timeout_seconds / BEATS_IN_A_TIMEOUT, MAX_BEAT_SECONDS)
        self._alive: dict[str, weakref.ref[object]] = {}
        self._pid = 0

    def send(self, pieces: list[Any]) -> None:
        """Return once the redacted pieces are on a disk, or raise AuditWriteError."""
        self._outbox.send([job_for(LivePayload(pieces, [], self._seconds))])

    def keep_alive(self, key: str, owner: object) -> None:
        """Report a run or a trace until `let_go`, or until its owner is dropped unfinished."""
        if self._pid != os.getpid():  # a child of `fork` has no thread, and none of these runs
            self._pid, self._alive = os.getpid(), {}
            start_daemon("agentaudit-heartbeat", _keep_beating, weakref.ref(self), self._seconds)
        self._alive[key] = weakref.ref(owner)

    def let_go(self, key: str) -> None:
        self._alive.pop(key, None)

    def beat(self) -> float:
        """Return the time until the next beat. None is spooled, since an old one says nothing."""
        for key, owner in self._alive.copy().items():
            if owner() is None:
                self.let_go(key)
        with suppress(Exception):
            if (keys := list(self._alive)) and not Outbox.override:
                self._outbox.send_without_spooling([job_for(LivePayload([], keys, self._seconds))])
            return self._seconds
        return min(self._seconds, DRAIN_EVERY_SECONDS)


@contextmanager
def harmless(what: str) -> Iterator[None]:
    """The agent goes on, whatever happens to the record of what it does."""
    try:
        yield
    except Exception as error:  # only our own messages are known to hold no secret
        cause = error if isinstance(error, AuditError) else type(error).__name__
        log.error("%s is not on a disk: %s", what, cause)


def _keep_beating(reference: weakref.ref[Reporter], pause: float) -> None:
    """Holds the reporter only during a beat, so that the thread ends with its owner."""
    while True:
        time.sleep(pause)
        if (reporter := reference()) is None:
            return
        pause = reporter.beat()
        del reporter
