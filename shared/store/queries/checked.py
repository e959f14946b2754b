"""How many of a list's logs are checked against the ledger."""

from collections.abc import Sequence

import sqlalchemy as sa

from agentaudit.shared.store.rows import LOG_COLUMNS, read_sizes

MAX_LIST_BYTES = 8 * 1024 * 1024  # how much one page of a list hashes


def affordable(connection: sa.Connection, positions: Sequence[int]) -> list[int]:
    """Return the positions of as many logs as a list can check, the smallest first."""
    kept, total = [], 0
    for size, position in sorted(map(tuple, read_sizes(connection, LOG_COLUMNS, positions))):
        total += size
        if total <= MAX_LIST_BYTES:
            kept.append(position)
    return kept
