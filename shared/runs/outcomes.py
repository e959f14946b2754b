"""What can become of an event, as the worker and the sender each see it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

State = Literal["spooled", "queued", "stored", "failed", "unknown"]


class Outcome(NamedTuple):
    """How the worker's attempt to store a job ended."""

    kind: Literal["stored", "repeated", "erased", "failed", "settled", "recorded"]
    """`settled` is for a trace's job, which gives any number of logs and leaves no status.
    `recorded` is for what is not a run, such as a note."""
    log_id: int | None = None
    error: str = ""
    counts: Mapping[str, int] = {}
    """What a `settled` job adds to the queue's counters."""


@dataclass(frozen=True)
class Receipt:
    """The event is on a disk: the queue's (`queued`) or this machine's (`spooled`)."""

    event_id: str
    state: Literal["queued", "spooled"]


@dataclass(frozen=True)
class EventStatus:
    """Where an event is. `log_id` is set once a run with its id is stored."""

    event_id: str
    state: State
    log_id: int | None = None
    error: str | None = None
    scenario_id: str | None = None


@dataclass(frozen=True)
class Failure:
    """An event that is not stored. With `will_retry` it waits; without, it needs an operator."""

    event_id: str
    scenario_id: str
    error: str
    will_retry: bool


@dataclass(frozen=True)
class QueueHealth:
    depth: int
    """Jobs that wait or are being stored."""
    oldest_seconds: float
    workers: int
    dead_letters: int
    counters: dict[str, int]
