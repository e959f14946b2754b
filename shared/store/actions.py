"""What each call of a log did, as derived data: a row for each call, and keys that find its log."""

import json
from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal
from functools import cache
from hashlib import blake2b
from typing import Any, NamedTuple

import sqlalchemy as sa

from agentaudit.shared.store.rows import among_listed, listed
from agentaudit.shared.store.tables import schema
from agentaudit.shared.totals.sums import AMOUNT_UNITS, Totals

log_actions = sa.Table(
    "log_action",
    schema,
    sa.Column("position", sa.BigInteger, primary_key=True),
    sa.Column("call", sa.Integer, primary_key=True),
    *(sa.Column(name, sa.Text, nullable=False) for name in ("tool", "effect", "outcome")),
    sa.Column("is_guess", sa.Boolean, nullable=False),
    sa.Column("ids", sa.Text, nullable=False),
    sa.Column("amount", sa.Text),
    sqlite_with_rowid=False,
)

# The only index of calls. A key is a digest, so a long URL takes no more room than an order's id.
action_keys = sa.Table(
    "log_action_key",
    schema,
    sa.Column("key", sa.BigInteger, primary_key=True),
    sa.Column("position", sa.BigInteger, primary_key=True),
    sqlite_with_rowid=False,
)

ANY_TOOL = ""
CURRENCY = "currency"
"""The dimension of labels such as `EUR refund`, whose `calls` are the amounts that are summed."""


class ActionRow(NamedTuple):
    """A row of `log_actions`. Calls that only read have one too."""

    position: int
    call: int
    tool: str
    effect: str
    outcome: str
    is_guess: bool
    ids: str
    """`Action.about`, a line for each."""
    amount: str | None
    """Such as `12.5` or `12.5 EUR`. It is text, since SQLite has no exact decimals."""

    @property
    def about(self) -> list[str]:
        return self.ids.splitlines()

    @property
    def number(self) -> Decimal | None:
        return Decimal(self.amount.partition(" ")[0]) if self.amount else None

    @property
    def currency(self) -> str:
        return (self.amount or "").partition(" ")[2]

    def totals(self) -> Totals:
        summed = self.number if self.outcome == "done" else None
        return Totals(
            actions=1,
            failed_actions=int(self.outcome == "failed"),
            amounts=int(summed is not None),
            amount_units=round((summed or 0) * AMOUNT_UNITS),
        )


def action_key(*parts: str) -> int:
    """Return the key of an id, or of a tool with an effect and an outcome."""
    return int.from_bytes(blake2b(json.dumps(parts).encode(), digest_size=8).digest(), signed=True)


def key_rows(rows: Iterable[ActionRow]) -> set[tuple[int, int]]:
    """Return the rows of `action_keys` that go with these."""
    keyed: set[tuple[int, tuple[str, ...]]] = set()
    for row in rows:
        keyed.update((row.position, (one,)) for one in row.about)
        keyed.update((row.position, (one, row.effect, row.outcome)) for one in (ANY_TOOL, row.tool))
    return {(action_key(*parts), position) for position, parts in keyed}


def read_action_rows(connection: sa.Connection, positions: Iterable[int]) -> list[ActionRow]:
    rows = connection.execute(_actions_at(connection.dialect.name), listed(positions))
    return list(map(ActionRow._make, rows.all()))


@cache
def _actions_at(database: str) -> sa.Select[Any]:
    return sa.select(log_actions).where(among_listed(database, log_actions.c.position))


def totals_by_tool(rows: Iterable[ActionRow]) -> dict[str, Totals]:
    parts = defaultdict(list)
    for row in rows:
        if row.effect != "read":
            parts[row.tool].append(row.totals())
    return {tool: Totals.sum(parts[tool]) for tool in parts}
