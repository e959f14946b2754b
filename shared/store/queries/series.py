"""Totals over time: the buckets of a chart, on the clock of a time zone."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, tzinfo
from typing import NamedTuple

from agentaudit.shared.store.rollups import DAY, QUARTER
from agentaudit.shared.totals.sums import Totals, histogram_of, percentile_ms

MAX_BUCKETS = 48

_MINUTE, _HOUR = 60, 3600
_WIDTHS = (
    *(1, 5, 15, _MINUTE, 5 * _MINUTE, QUARTER, _HOUR, 3 * _HOUR, 6 * _HOUR, 12 * _HOUR),
    *(days * DAY for days in (1, 2, 7, 14, 28, 91, 364, 3640)),
)
_A_MONDAY = datetime(1970, 1, 5, tzinfo=UTC)

Period = tuple[int, int]
"""Seconds since 1970: the first, and the one after the last."""


@dataclass(frozen=True)
class Bucket:
    """The runs from `start` up to `end`, which is not included."""

    start: datetime
    end: datetime
    totals: Totals = field(default_factory=Totals)
    median_ms: float | None = None
    p95_ms: float | None = None


@dataclass(frozen=True)
class TimeSeries:
    """The totals of the matching logs, whole and over time. Unless `complete`, only the newest."""

    totals: Totals
    complete: bool
    pending: int
    """Logs that wait for analysis. They count as runs, but have no findings or cost yet."""
    median_ms: float | None
    p95_ms: float | None
    buckets: list[Bucket]
    """Oldest first, with the empty ones. They start on the clock of the filters' zone."""
    bucket_seconds: int
    is_estimate: bool = False
    """Whether the latencies come from a histogram."""


class Subtotal(NamedTuple):
    """One log, or one bucket's rollups, of those that are added up."""

    second: int
    totals: Totals
    histogram: int | None = None
    """The rollups' latencies. A log has its own in `totals`."""


def bucket_width(seconds: int, at_least: int = 1) -> int:
    """Return the narrowest usual width that draws so long a period in few enough buckets."""
    for width in _WIDTHS:
        if width >= at_least and seconds < width * MAX_BUCKETS:
            return width
    return _WIDTHS[-1]


def bucket_edges(first: int, last: int, width: int, zone: tzinfo) -> list[int]:
    """Return when each bucket starts and the last one ends. A day starts at the zone's midnight."""
    origin, step = _A_MONDAY.replace(tzinfo=zone), timedelta(seconds=width)
    low, high = ((datetime.fromtimestamp(at, zone) - origin) // step for at in (first, last))
    # A set, since a clock that is put forward gives two of its times the same instant.
    edges = {int((origin + index * step).timestamp()) for index in range(low, high + 2)}
    # A clock that is put back shows an hour twice, and the edges name only the first.
    if min(edges) > first:
        edges.add(first - first % width)
    if max(edges) <= last:
        edges.add(last - last % width + width)
    return sorted(edges)


def percentiles(parts: Sequence[Subtotal]) -> tuple[float | None, float | None]:
    """Return the median latency and the 95th percentile. Only rollups make them estimates."""
    runs = [part.totals for part in parts if part.histogram is None and part.totals.timed]
    if histogram := sum(part.histogram for part in parts if part.histogram):
        histogram += sum(map(histogram_of, runs))
        return percentile_ms(histogram, 0.5), percentile_ms(histogram, 0.95)
    if not runs:
        return None, None
    latencies = sorted(run.latency_us / 1000 for run in runs)
    return statistics.median(latencies), latencies[math.ceil(len(latencies) * 0.95) - 1]
