"""What the list's banner says of the queue. No page waits long for Redis."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Literal, NamedTuple

from flask import current_app

from agentaudit.api.context import Services, services

TIMEOUT_SECONDS = 0.4


class QueueWarning(NamedTuple):
    kind: Literal["unavailable", "no_worker", "behind"]
    seconds: float = 0


class QueueMonitor:
    """Checks the queue in one background thread, so a Redis that hangs blocks no request."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "agentaudit-banner")
        self._lock = threading.Lock()
        self._check: Future[QueueWarning | None] | None = None
        self._deadline = 0.0

    def warning(self) -> QueueWarning | None:
        with self._lock:
            if self._check is None or self._check.done():
                self._check = self._thread.submit(_check_queue, services())
                self._deadline = time.monotonic() + TIMEOUT_SECONDS
            check, deadline = self._check, self._deadline
        try:
            return check.result(max(deadline - time.monotonic(), 0))
        except TimeoutError:
            return QueueWarning("unavailable")


def queue_warning() -> QueueWarning | None:
    monitor: QueueMonitor = current_app.extensions["agentaudit.queue_monitor"]
    return monitor.warning()


def _check_queue(app: Services) -> QueueWarning | None:
    health = app.outbox.health()
    if health is None:
        return QueueWarning("unavailable")
    if not health.workers:
        return QueueWarning("no_worker")
    if health.oldest_seconds > app.settings.overdue_seconds:
        return QueueWarning("behind", health.oldest_seconds)
    return None
