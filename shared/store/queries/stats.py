"""The figures and the chart above the list."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo

import sqlalchemy as sa

from agentaudit.shared.store.queries.rows import read_rows
from agentaudit.shared.store.tables import ID_BITS, logs

_MAX_BUCKETS = 48
_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_WIDTHS = (
    *(1, 5, 15, _MINUTE, 5 * _MINUTE, 15 * _MINUTE, _HOUR, 3 * _HOUR, 6 * _HOUR, 12 * _HOUR),
    *(days * _DAY for days in (1, 2, 7, 14, 28, 91, 364, 3640)),
)
_A_MONDAY = datetime(1970, 1, 5, tzinfo=UTC)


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


def read_stats(
    connection: sa.Connection, positions: Sequence[int], complete: bool, zone: tzinfo
) -> Stats:
    rows = read_rows(connection, [logs.c.status, logs.c.latency_ms], positions)
    latencies = sorted(latency for _, latency, _ in rows if isinstance(latency, float))
    runs = [position >> ID_BITS for _, _, position in rows]
    failed = [position >> ID_BITS for status, _, position in rows if status == "failed"]
    span = max(runs, default=0) - min(runs, default=0)
    width = next((width for width in _WIDTHS if span < width * _MAX_BUCKETS), _WIDTHS[-1])
    return Stats(
        runs=len(runs),
        failed=len(failed),
        complete=complete,
        median_ms=statistics.median(latencies) if latencies else None,
        p95_ms=latencies[math.ceil(len(latencies) * 0.95) - 1] if latencies else None,
        buckets=_buckets(runs, failed, timedelta(seconds=width), zone) if runs else [],
        bucket_seconds=width,
    )


def _buckets(runs: list[int], failed: list[int], width: timedelta, zone: tzinfo) -> list[Bucket]:
    """Count the runs on the zone's clock, so that a day runs from midnight to midnight."""
    origin = _A_MONDAY.replace(tzinfo=zone)

    def counted(seconds: list[int]) -> Counter[int]:
        return Counter((datetime.fromtimestamp(at, zone) - origin) // width for at in seconds)

    all_runs, failures = counted(runs), counted(failed)
    return [
        Bucket(origin + index * width, all_runs[index], failures[index])
        for index in range(min(all_runs), max(all_runs) + 1)
    ]
