"""What the worker does between batches, each at its own pace."""

import logging
import time
from collections.abc import Callable, Mapping

from redis import RedisError

from agentaudit.worker.writer import is_outage

log = logging.getLogger("agentaudit.worker")


class PeriodicTasks:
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
                if isinstance(error, RedisError) or is_outage(error):
                    raise
                log.error("The task %s failed: %s", task.__name__, type(error).__name__)
                more = False
            self._due_at[task] = 0 if more else time.monotonic() + interval
            busy |= more
        return busy
