"""What the queries give."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

SearchedField = Literal[
    "user_input", "final_answer", "error_message", "tool_calls", "retrieved_chunks"
]


@dataclass(frozen=True)
class Snippet:
    """The text around a match that the summary does not show."""

    field: SearchedField
    text: str


@dataclass(frozen=True)
class Summary:
    """A log in a list. Long texts are cut, and then end with an ellipsis."""

    id: int
    event_id: str
    scenario_id: str
    scenario_name: str
    conversation_id: str
    user_id: str
    created_at: datetime
    status: str
    model_name: str
    latency_ms: float | None
    user_input: str
    final_answer: str
    error_message: str
    snippet: Snippet | None = None


@dataclass(frozen=True)
class Page:
    """Logs, newest first.

    If `partial`, a search that reads whole logs has used up its time: the page may be short or
    empty, and its cursor carries on from where the search stopped.
    """

    items: list[Summary]
    next_cursor: str | None
    previous_cursor: str | None
    partial: bool


@dataclass(frozen=True)
class Bucket:
    start: datetime
    runs: int
    failed: int


@dataclass(frozen=True)
class Stats:
    """Figures of the matching logs or, unless `complete`, of the newest `runs` of them."""

    runs: int
    failed: int
    complete: bool
    median_ms: float | None
    p95_ms: float | None
    buckets: list[Bucket]
    """Oldest first, with the empty ones. They start on the clock of the filters' zone."""
    bucket_seconds: int

    @property
    def failure_rate(self) -> float | None:
        """From 0 to 1."""
        return self.failed / self.runs if self.runs else None


@dataclass(frozen=True)
class Choices:
    """Values for the list's controls, sorted."""

    scenarios: dict[str, str]
    """Each id, with the name that its newest log gives it."""
    models: list[str]
    statuses: list[str]
    tools: list[str]
