"""Loads the earlier turns of a log's conversation, for the page, the JSON route and the worker."""

from typing import Any

import sqlalchemy as sa

from agentaudit.shared.analysis import History
from agentaudit.shared.ledger.trust import TrustedKeys
from agentaudit.shared.scope import EVERYTHING, Scope
from agentaudit.shared.store.integrity.checker import IntegrityChecker
from agentaudit.shared.store.rows import among, read_rows, read_sizes
from agentaudit.shared.store.tables import history_gaps, logs, position_of

MAX_TURNS = 200
MAX_BYTES = 2 * 1024 * 1024

# What an earlier turn gives to `analyze`. Its answer and its instructions are never sources.
_COLUMNS = [logs.c.id, logs.c.user_input, logs.c.retrieved_chunks, logs.c.tool_calls]


def load_history(
    connection: sa.Connection,
    log: Any,
    keys: TrustedKeys | None = None,
    scope: Scope = EVERYTHING,
) -> History:
    """Return the turns before a log, as many of the latest as the limits allow.

    With `keys`, each is checked against the ledger. Findings do not depend on that check.
    """
    if not log.conversation_id:
        return History()
    before = logs.c.position < position_of(log.created_at, log.id)
    query = sa.select(logs.c.id, logs.c.position).where(before, *same_conversation(log, scope))
    query = query.order_by(logs.c.position.desc()).limit(MAX_TURNS + 1)
    earlier = connection.execute(query).all()
    positions = [row.position for row in earlier]
    erased = _has_gap(connection, log.id, [row.id for row in earlier])
    if not positions:
        return History(erased=erased)

    kept, room = [], MAX_BYTES
    for size, position in read_sizes(connection, _COLUMNS, positions[:MAX_TURNS]):
        if size <= room:
            kept.append(position)
            room -= size
    states = IntegrityChecker(connection, keys).check_logs(kept) if keys is not None else {}
    return History(
        turns=read_rows(connection, _COLUMNS, kept[::-1]),
        unread=len(kept) < len(positions),
        erased=erased,
        changed=frozenset(log_id for log_id, state in states.items() if state == "changed"),
    )


def same_conversation(log: Any, scope: Scope = EVERYTHING) -> list[sa.ColumnElement[bool]]:
    """Return the conditions for a log's other turns. Another user's are never among them."""
    # `concat` keeps the planner on the conversation's index.
    conditions = [logs.c.conversation_id == log.conversation_id]
    if log.user_id:
        conditions.append(logs.c.user_id.concat("").in_(["", log.user_id]))
    for name, allowed in scope.column_values().items():
        conditions.append(logs.c[name].concat("").in_(allowed))
    return conditions


def _has_gap(connection: sa.Connection, log_id: int, earlier_ids: list[int]) -> bool:
    query = sa.select(history_gaps).where(
        among(connection, history_gaps.c.log_id, [log_id, *earlier_ids])
    )
    return any(tuple(gap) != (log_id, "after") for gap in connection.execute(query).all())
