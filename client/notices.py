"""What one client has told each conversation, and which of its events it still expects."""

import time
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from agentaudit.shared.event import id_key
from agentaudit.shared.outcomes import Failure
from agentaudit.shared.queue.jobs import Sender
from agentaudit.shared.queue.outbox import Outbox
from agentaudit.shared.queue.status import FIRST_CURSOR

# An app that never polls must not grow without end.
REMEMBERED = 20_000
WATCHED_PER_CONVERSATION = 20

OVERDUE = {
    "spooled": "The audit queue cannot be reached. The run waits on this machine's disk.",
    "queued": "No audit worker has stored the run yet. It waits in the queue.",
}

Key = TypeVar("Key")
Value = TypeVar("Value")


@dataclass(frozen=True)
class _Watch:
    sender: Sender
    due: float


class Notices:
    """Reads the failure queue, and adds this client's overdue events: a dead worker says nothing.

    It takes no lock, which a `fork` could leave held. Each step is one operation on a dict.
    """

    def __init__(self, outbox: Outbox, overdue_seconds: float) -> None:
        self._outbox = outbox
        self._overdue_seconds = overdue_seconds
        self._cursors: OrderedDict[str, str] = OrderedDict()
        self._watches: OrderedDict[str, list[_Watch]] = OrderedDict()
        self._told: OrderedDict[tuple[str, str, str], object] = OrderedDict()

    def watch(self, sender: Sender) -> None:
        watches = _remember(self._watches, sender.conversation_key, [])
        watches.append(_Watch(sender, time.monotonic() + self._overdue_seconds))
        del watches[:-WATCHED_PER_CONVERSATION]

    def poll(self, conversation_id: object) -> list[Failure]:
        key = id_key(conversation_id)
        start = self._cursors.get(key, FIRST_CURSOR)
        failures, cursor = self._outbox.failures(conversation_id, start)
        if failures:
            _remember(self._cursors, key, cursor)
            self._cursors[key] = cursor
        return [f for f in failures + self._overdue(key) if self._is_news(f, key, start)]

    def _overdue(self, key: str) -> list[Failure]:
        watches = self._watches.get(key, [])
        due = [watch for watch in watches if watch.due <= time.monotonic()]
        if not due:
            return []
        statuses = self._outbox.statuses([watch.sender.event_id for watch in due])
        failures = []
        for watch, status in zip(due, statuses, strict=True):
            if status.state in OVERDUE:
                event_id, scenario_id, _ = watch.sender
                failures.append(Failure(event_id, scenario_id, OVERDUE[status.state], True))
            # During an outage nothing is known of a queued event, so it stays watched.
            if status.state != "unknown" or self._outbox.is_available:
                with suppress(ValueError):
                    watches.remove(watch)
        return failures

    def _is_news(self, failure: Failure, key: str, cursor: str) -> bool:
        """A delay is told once, whoever noticed it. A failure is told once for each time."""
        mine = object()
        occasion = "" if failure.will_retry else cursor
        return _remember(self._told, (key, failure.event_id, occasion), mine) is mine


def _remember(memory: OrderedDict[Key, Value], key: Key, default: Value) -> Value:
    value = memory.setdefault(key, default)
    with suppress(KeyError):  # another thread may just have dropped it
        memory.move_to_end(key)
    if len(memory) > REMEMBERED:
        memory.popitem(last=False)
    return value
