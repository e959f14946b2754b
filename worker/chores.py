"""What the worker does between batches, each at its own pace."""

import logging
import time
from collections.abc import Callable, Mapping

from redis import RedisError

from agentaudit.worker.writer import is_outage

log = logging.getLogger("agentaudit.worker")


class Chores:
    def __init__(self, rests: Mapping[Callable[[], bool], float]) -> None:
        """Each chore returns whether more is to do at once, and else rests for so many seconds."""
        self._rest = rests
        self._due_at = dict.fromkeys(rests, 0.0)

    def do_due(self) -> bool:
        """Returns whether more is due already. Only an outage raises."""
        busy = False
        for chore, rest in self._rest.items():
            if time.monotonic() < self._due_at[chore]:
                continue
            try:
                more = chore()
            except Exception as error:
                if isinstance(error, RedisError) or is_outage(error):
                    raise
                log.error("The chore %s failed: %s", chore.__name__, type(error).__name__)
                more = False
            self._due_at[chore] = 0 if more else time.monotonic() + rest
            busy |= more
        return busy
