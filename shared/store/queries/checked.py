"""Says of each log that is listed or exported whether it is still what the ledger sealed."""

from collections.abc import Sequence

import sqlalchemy as sa

from agentaudit.shared.ledger.trust import TrustedKeys
from agentaudit.shared.store.integrity.checker import IntegrityChecker
from agentaudit.shared.store.integrity.stored import is_index, logs_with_leaves
from agentaudit.shared.store.rows import LOG_COLUMNS, among, read_sizes
from agentaudit.shared.store.tables import IntegrityState, leaves, logs

MAX_LIST_BYTES = 8 * 1024 * 1024  # how much one page of a list hashes


def check_rows(
    connection: sa.Connection, keys: TrustedKeys, positions: Sequence[int]
) -> dict[int, IntegrityState]:
    """Return the state of the logs at these positions, by id."""
    checker = IntegrityChecker(connection, keys)
    query = logs_with_leaves(connection.dialect.name)
    query = query.where(among(connection, logs.c.position, positions))
    rows = connection.execute(query).mappings().all()
    return {row["id"]: checker.check_log(row).state for row in rows}


def affordable(connection: sa.Connection, positions: Sequence[int]) -> list[int]:
    """Return the positions of as many logs as a list can check, the smallest first."""
    kept, total = [], 0
    for size, position in sorted(map(tuple, read_sizes(connection, LOG_COLUMNS, positions))):
        total += size
        if total <= MAX_LIST_BYTES:
            kept.append(position)
    return kept


def is_missing(connection: sa.Connection, log_id: int) -> bool:
    """Say whether a log was stored and has no row. Ids have no gaps, so a later leaf shows it."""
    if log_id < 1 or not is_index(log_id):
        return False
    was_stored = sa.exists().where(leaves.c.log_id >= log_id)
    return bool(connection.scalar(sa.select(was_stored & ~sa.exists().where(logs.c.id == log_id))))
