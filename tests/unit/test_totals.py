import math
import random

from agentaudit.shared.store.rollups import QUARTER, cover
from agentaudit.shared.totals.sums import (
    Totals,
    histogram_of,
    pack_histogram,
    percentile_ms,
    unpack_histogram,
)


def test_a_histograms_percentiles_are_within_four_percent():
    chance = random.Random(0)
    latencies = sorted(chance.lognormvariate(7, 2) for _ in range(2000))
    histogram = sum(histogram_of(Totals.of_run(failed=False, latency_ms=ms)) for ms in latencies)
    assert unpack_histogram(pack_histogram(histogram)) == histogram
    for share in (0.01, 0.5, 0.95, 1):
        exact = latencies[math.ceil(len(latencies) * share) - 1]
        assert abs(percentile_ms(histogram, share) / exact - 1) <= 0.04
    assert percentile_ms(unpack_histogram(pack_histogram(0)), 0.5) is None


def test_cells_cover_a_period_without_gap_or_overlap():
    chance = random.Random(0)
    for _ in range(500):
        start, end = sorted(QUARTER * n for n in chance.sample(range(400), 2))
        cells = list(cover(start, end))
        assert [start, *(run.stop for run in cells)] == [*(run.start for run in cells), end]
        assert all(run.start % run.step == run.stop % run.step == 0 for run in cells)
