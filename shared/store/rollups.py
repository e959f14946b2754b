"""Totals kept ready for each label, scenario and cell of time, so that reading them is cheap.

Cells are a quarter of an hour, two hours or a day long, in UTC. Every time zone in use is a whole
number of quarters from UTC, so a day in any zone is made of a few cells.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.store.tables import schema
from agentaudit.shared.totals.sums import Totals

QUARTER, DAY = 900, 86_400
WIDTHS = (DAY, 7200, QUARTER)  # seconds; each is a multiple of the next

WIDE = ("tokens", "cost_nano_usd", "latency_us", "amount_units")
"""The sums that could outgrow 64 bits. SQL keeps and adds their low bits apart from the rest."""
LOW_BITS = 32
LOW_MASK = 2**LOW_BITS - 1

rollups = sa.Table(
    "rollup",
    schema,
    sa.Column("dimension", sa.Text, primary_key=True),
    sa.Column("width", sa.Integer, primary_key=True),
    sa.Column("start", sa.BigInteger, primary_key=True),  # seconds since 1970
    sa.Column("value", sa.Text, primary_key=True),
    sa.Column("scenario_id", sa.Text, primary_key=True),
    *(sa.Column(name, sa.BigInteger, nullable=False) for name in Totals._fields),
    sa.Column("histogram", sa.LargeBinary, nullable=False),
    *(sa.Column(f"{name}_high", sa.BigInteger, nullable=False) for name in WIDE),
    sqlite_with_rowid=False,
)


def summands(columns: Any, names: Sequence[str] = Totals._fields) -> list[sa.Label[int]]:
    """Return the named columns of rollups or facts, in parts whose sums cannot overflow."""
    bits, mask = (sa.literal_column(str(number), sa.Integer) for number in (LOW_BITS, LOW_MASK))
    lows, highs = [], []
    for name in names:
        low = columns[name]
        if name in WIDE:
            high = low.op(">>")(bits).self_group()
            if f"{name}_high" in columns:
                high += columns[f"{name}_high"]
            highs.append(high.label(f"{name}_high"))
            low = low.op("&")(mask)
        lows.append(low.label(name))
    return lows + highs


def joined(parts: Sequence[Any], names: Sequence[str] = Totals._fields) -> Totals:
    """Return the totals that some `summands`, or their sums, stand for."""
    numbers = (int(part or 0) for part in parts)  # a sum is null for no rows, or a decimal
    sums = dict(zip(names, numbers, strict=False))
    for name, high in zip((name for name in names if name in WIDE), numbers, strict=False):
        sums[name] += high << LOW_BITS
    return Totals(**sums)


TOTALS_COLUMNS = summands(rollups.c)


def cover(start: int, end: int, widths: tuple[int, ...] = WIDTHS) -> Iterator[range]:
    """Yield the fewest cells that make up a period of whole quarters, as ranges of their starts."""
    if start >= end:
        return
    width, narrower = widths[0], widths[1:]
    first, last = round_up(start, width), round_down(end, width)
    if first >= last:
        yield from cover(start, end, narrower)
        return
    yield from cover(start, first, narrower)
    yield range(first, last, width)
    yield from cover(last, end, narrower)


def round_down(second: int, width: int) -> int:
    return second - second % width


def round_up(second: int, width: int) -> int:
    return second + -second % width
