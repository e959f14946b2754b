"""Times, durations, counts and sums, as a page writes them."""

from datetime import datetime, timedelta
from decimal import Decimal

from markupsafe import Markup

from agentaudit.api.pages.preferences import language, zone
from agentaudit.shared.store.queries import Bucket, TimeSeries

MIN_BARS = 24

_UNITS = {"en": {10**9: "B", 10**6: "M", 10**3: "K"}, "zh": {10**8: "亿", 10**4: "万"}}


def moment(value: object, length: int = 19) -> Markup:
    """Return the first `length` characters of the reader's local time, as base.js writes it."""
    if not isinstance(value, datetime):
        return Markup("—")
    try:
        local = value.astimezone(zone())
    except OverflowError:  # the first and last hours of the calendar
        local = value
    text = local.isoformat(" ")[:length]
    return Markup('<time datetime="{}">{}</time>').format(value.isoformat(timespec="seconds"), text)


def duration(milliseconds: object, is_estimate: bool = False) -> str:
    if not isinstance(milliseconds, int | float):
        return "—"
    if is_estimate:
        return "≈" + duration(float(f"{milliseconds:.2g}"))
    if milliseconds < 10:
        return f"{milliseconds:.2g} ms" if milliseconds >= 0.01 else "0 ms"
    if milliseconds < 999.5:
        return f"{milliseconds:.0f} ms"
    if milliseconds < 120_000:
        return f"{milliseconds / 1000:.2f}".rstrip("0").rstrip(".") + " s"
    return f"{milliseconds / 60_000:,.1f} min"


def number(count: float) -> str:
    return f"{count:,}"


def amount(value: float) -> str:
    """Return a sum of money with no sign, since its currency may be unknown."""
    return f"{value:,.2f}" if round(value, 2) == value else f"{Decimal(repr(value)):,f}"


def compact(count: int) -> str:
    """Return a large count in few characters, in the units that the reader's language uses."""
    for size, unit in _UNITS[language()].items():
        if count >= max(size, 10_000):
            return f"{float(f'{count / size:.3g}'):,g}{unit}"
    return number(count)


def percent(part: float, whole: float) -> str:
    """Return a share to a tenth of a percent. It shows 0% and 100% only if they are exact."""
    share = 100 * part / whole
    if 0 < share < 0.05:
        return "<0.1%"
    if 99.95 <= share < 100:
        return ">99.9%"
    return f"{round(share, 1):g}%"


def dollars(amount: float) -> str:
    if amount >= 0.1 or amount == 0:
        return f"${amount:,.2f}"
    if amount < 0.0001:
        return "<$0.0001"
    return f"${amount:.4f}".removesuffix("0").removesuffix("0")


def bars(series: TimeSeries) -> list[Bucket]:
    """Return the chart's buckets, with empty ones in front if there are few."""
    missing = MIN_BARS - len(series.buckets)
    first, width = series.buckets[0].start, timedelta(seconds=series.bucket_seconds)
    starts = (first - n * width for n in range(missing, 0, -1))
    return [Bucket(start, start + width) for start in starts] + series.buckets


FILTERS = {
    f.__name__: f for f in (moment, duration, number, amount, compact, percent, dollars, bars)
}
