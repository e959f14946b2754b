"""What the list's banner says of the queue. No page waits long for Redis."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Literal, NamedTuple

from flask import current_app
from redis import RedisError

from agentaudit.api.context import Services, services
from agentaudit.shared.queue.health import read_health

TIMEOUT_SECONDS = 0.4


class Trouble(NamedTuple):
    kind: Literal["queue_away", "no_worker", "behind"]
    seconds: float = 0


class QueueWatch:
    """Asks in a thread, one question at a time, so a Redis that hangs holds up only that thread."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "agentaudit-banner")
        self._lock = threading.Lock()
        self._answer: Future[Trouble | None] | None = None
        self._due = 0.0

    def trouble(self) -> Trouble | None:
        with self._lock:
            if self._answer is None or self._answer.done():
                self._answer = self._thread.submit(_ask, services())
                self._due = time.monotonic() + TIMEOUT_SECONDS
            answer, due = self._answer, self._due
        try:
            return answer.result(max(due - time.monotonic(), 0))
        except TimeoutError:
            return Trouble("queue_away")


def queue_trouble() -> Trouble | None:
    watch: QueueWatch = current_app.extensions["agentaudit.queue_watch"]
    return watch.trouble()


def _ask(app: Services) -> Trouble | None:
    redis = app.outbox.redis_if_up()
    try:
        health = read_health(redis) if redis else None
    except RedisError:
        health = None
    if health is None:
        return Trouble("queue_away")
    if not health.workers:
        return Trouble("no_worker")
    is_behind = health.oldest_seconds > app.settings.overdue_seconds
    return Trouble("behind", health.oldest_seconds) if is_behind else None
