"""Totals of runs, and histograms of their latency. Both can be added and subtracted exactly."""

import math
import struct
from collections.abc import Iterable
from operator import add
from typing import NamedTuple

NANO = 10**9
AMOUNT_UNITS = 10**8  # in an amount of 1
MAX_LATENCY_MS = 10**9  # about 12 days; a longer one counts as this


class Totals(NamedTuple):
    """Sums over some runs. All are integers, so that the order of adding makes no difference."""

    runs: int = 0
    failed: int = 0
    flagged: int = 0
    """Runs with at least one finding."""
    tokens: int = 0
    cost_nano_usd: int = 0
    priced: int = 0
    """Runs with a model call whose price is known."""
    unpriced: int = 0
    """Runs with a model call that has tokens, but no known price."""
    timed: int = 0
    """Runs with a latency."""
    latency_us: int = 0
    up: int = 0
    """Runs by their latest feedback."""
    down: int = 0
    correct: int = 0
    """Runs by their latest review."""
    wrong: int = 0
    follow_up: int = 0
    calls: int = 0
    """In the totals of a tool: its calls."""
    errors: int = 0
    """In the totals of a tool: its failed calls."""
    actions: int = 0
    """In the totals of a tool, as are the rest: its calls that do not only read."""
    failed_actions: int = 0
    amounts: int = 0
    """Its actions that were done, and have an amount."""
    amount_units: int = 0

    @classmethod
    def of_run(cls, *, failed: bool, latency_ms: object) -> "Totals":
        if not isinstance(latency_ms, int | float) or not latency_ms >= 0:
            return cls(runs=1, failed=int(failed))
        latency_us = round(min(latency_ms, MAX_LATENCY_MS) * 1000)
        return cls(runs=1, failed=int(failed), timed=1, latency_us=latency_us)

    @classmethod
    def sum(cls, parts: Iterable["Totals"]) -> "Totals":
        return cls(*map(sum, zip(*parts, strict=True)))

    def plus(self, other: "Totals") -> "Totals":
        return Totals(*map(add, self, other))

    @property
    def cost_usd(self) -> float | None:
        """The cost of the calls whose price is known, or None if there are none."""
        return self.cost_nano_usd / NANO if self.priced else None

    @property
    def amount(self) -> float | None:
        return self.amount_units / AMOUNT_UNITS if self.amounts else None

    @property
    def mean_latency_ms(self) -> float | None:
        return self.latency_us / self.timed / 1000 if self.timed else None

    @property
    def reviewed(self) -> int:
        return self.correct + self.wrong + self.follow_up


SUMS = Totals._fields[: Totals._fields.index("calls")]
"""The fields that a run has whatever the label: all but those of a tool."""
ACTION_SUMS = slice(Totals._fields.index("actions"), None)


# A histogram is one integer with 32 bits for each bin, so that `+` and `-` merge histograms.
# Bin 0 holds up to 0.01 ms, and each further bin reaches 8% higher than the one before.

_BIN_BITS = 32
_BIN_BYTES = _BIN_BITS // 8
_GROWTH = 1.08
_FIRST_BIN_US = 10


def histogram_of(run: Totals) -> int:
    """Return the histogram that holds one run's latency, if it has one."""
    if not run.timed:
        return 0
    index = math.ceil(math.log(max(run.latency_us / _FIRST_BIN_US, 1), _GROWTH))
    return 1 << index * _BIN_BITS


def percentile_ms(histogram: int, share: float) -> float | None:
    """Return the latency that this share of the runs is within, with an error of at most 4%."""
    bins = math.ceil(histogram.bit_length() / _BIN_BITS)
    counts = struct.unpack(f"<{bins}I", histogram.to_bytes(bins * _BIN_BYTES, "little"))
    remaining = math.ceil(sum(counts) * share)
    for index, count in enumerate(counts):
        remaining -= count
        if count and remaining <= 0:
            return _FIRST_BIN_US * math.pow(_GROWTH, index - 0.5) / 1000
    return None


def pack_histogram(histogram: int) -> bytes:
    """Return the number of empty bins in front, in two bytes, and then the other bins."""
    if histogram <= 0:
        return b""
    lowest_bit = (histogram & -histogram).bit_length() - 1
    empty = lowest_bit // _BIN_BITS
    rest = histogram >> empty * _BIN_BITS
    return empty.to_bytes(2, "little") + rest.to_bytes(math.ceil(rest.bit_length() / 8), "little")


def unpack_histogram(packed: bytes) -> int:
    empty = int.from_bytes(packed[:2], "little")
    return int.from_bytes(packed[2:], "little") << empty * _BIN_BITS
