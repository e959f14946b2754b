"""Removing logs: the row, its salt and its derived data go, and a signed entry says so."""

from datetime import UTC, datetime

import sqlalchemy as sa

from agentaudit.shared.ledger.entry import Removal
from agentaudit.shared.ledger.trust import TrustedKeys
from agentaudit.shared.settings import MIB
from agentaudit.shared.store.integrity.checker import IntegrityChecker
from agentaudit.shared.store.integrity.stored import any_text, logs_with_leaves
from agentaudit.shared.store.tables import leaves, logs
from agentaudit.worker import derived, tombstones
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.ledger import Ledger
from agentaudit.worker.removal.selection import Selection

# In one transaction, so that workers never wait long for the lock.
MAX_LOGS = 200
MAX_CHARACTERS = 16 * MIB


def remove_all(connection: sa.Connection, context: WorkerContext, selection: Selection) -> int:
    """Remove a small selection in one transaction of `write_transaction`. Return how many went."""
    return sum(iter(lambda: remove_some(connection, context, selection), 0))


def remove_some(connection: sa.Connection, context: WorkerContext, selection: Selection) -> int:
    """Remove the oldest few, inside a transaction of `write_transaction`. Returns how many went."""
    chosen = sa.select(logs.c.id).where(selection.where).order_by(logs.c.position)
    if not (log_ids := connection.scalars(chosen.limit(MAX_LOGS)).all()):
        return 0
    checker = IntegrityChecker(connection, TrustedKeys.read(context.settings.public_key_path))
    entry = Removal(removed_at=datetime.now(UTC), kind=selection.kind, logs={})
    query = logs_with_leaves(connection.dialect.name).where(logs.c.id.in_(log_ids))
    taken, keys, event_ids, size = [], [], [], 0
    with any_text(connection), connection.execute(query.execution_options(yield_per=8)) as rows:
        for row in rows.mappings():
            taken.append(row["id"])
            keys.append(derived.LogKey(row["id"], row["position"]))
            event_ids.append(row["event_id"])
            if row["leaf_index"] is not None:
                entry.logs[row["id"]] = row["leaf_index"]
            # Or whoever can edit a date could have retention sign a log's removal.
            if checker.check_log(row).state != "intact":
                entry.altered.append(row["id"])
            size += sum(len(value) for value in row.values() if isinstance(value, str))
            if size > MAX_CHARACTERS:
                break

    ledger = Ledger(connection, context.signer)
    index = ledger.add_entry(entry)
    ledger.seal()
    connection.execute(leaves.update().where(leaves.c.log_id.in_(taken)).values(erased_by=index))
    with any_text(connection):
        derived.remove(connection, keys)
    connection.execute(logs.delete().where(logs.c.id.in_(taken)))
    tombstones.add(connection, context.signer, "event_id", event_ids)
    return len(taken)
