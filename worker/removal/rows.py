"""Removing rows: logs with their notes and derived data, or records. A signed entry says so."""

import logging
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import islice

import sqlalchemy as sa

from agentaudit.shared.ledger.leaf import Removal, RemovalKind, entry_hash
from agentaudit.shared.store.conversations import conversations_of
from agentaudit.shared.store.holds import why_removal_stops
from agentaudit.shared.store.integrity.checker import IntegrityChecker
from agentaudit.shared.store.integrity.stored import any_text, logs_with_leaves, stored_hash
from agentaudit.shared.store.omissions import forget_owners
from agentaudit.shared.store.records import logs_shown, read_access_records
from agentaudit.shared.store.rows import among
from agentaudit.shared.store.tables import history_gaps, leaves, logs, records
from agentaudit.shared.system.settings import MIB
from agentaudit.worker import derived, tombstones
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.fence import removal_allowed
from agentaudit.worker.ledger import Ledger, Signer
from agentaudit.worker.removal.selection import Selection, held_logs
from agentaudit.worker.texts import delete_logs

log = logging.getLogger("agentaudit.worker")

# In one transaction, so that workers never wait long for the lock.
MAX_LOGS = 200
MAX_CHARACTERS = 16 * MIB


def remove_all(connection: sa.Connection, context: WorkerContext, selection: Selection) -> int:
    """Remove a small selection in one transaction of `write_transaction`. Return how many went."""
    return sum(iter(lambda: remove_some(connection, context, selection), 0))


def remove_some(connection: sa.Connection, context: WorkerContext, selection: Selection) -> int:
    """Remove the oldest few that no hold covers, in a `write_transaction`. Return how many."""
    chosen = sa.select(logs.c.id).where(selection.where, ~held_logs(connection))
    log_ids = connection.scalars(chosen.order_by(logs.c.position).limit(MAX_LOGS)).all()
    if not log_ids or why_removal_stops(connection, context.signer.trusted_keys()):
        return 0
    entry = Removal(removed_at=datetime.now(UTC), kind=selection.kind, logs={})
    keys, event_ids, intact, size = [], [], [], 0
    for row, state in _checked_logs(connection, context, logs.c.id.in_(log_ids)):
        keys.append(derived.LogKey(row["id"], row["position"]))
        event_ids.append(row["event_id"])
        if row["leaf_index"] is not None:
            entry.logs[row["id"]] = row["leaf_index"]
        # Or whoever can edit a date could have retention sign a log's removal.
        if state == "changed":
            entry.altered.append(row["id"])
        elif state == "unverifiable":
            entry.unverified[row["leaf_index"]] = stored_hash(row).hex()
        else:
            intact.append(row["id"])
        size += sum(len(value) for value in row.values() if isinstance(value, str))
        if size > MAX_CHARACTERS:
            break
    if entry.altered and selection.kind == "retention":
        log.warning("Retention removes logs that were changed. Run `agentaudit verify`.")

    taken = [key.id for key in keys]
    with any_text(connection):
        derived.remove(connection, keys)
    notes = connection.scalars(sa.select(records.c.id).where(records.c.log_id.in_(taken))).all()
    index = _seal_removal(connection, context.signer, entry, notes)
    connection.execute(leaves.update().where(leaves.c.log_id.in_(taken)).values(erased_by=index))
    _mark_gaps(connection, taken, intact)
    forget_owners(connection, taken, by_age=selection.before is not None)
    delete_logs(connection, taken)
    tombstones.add(connection, context.signer, "event_id", event_ids)
    return len(taken)


def altered_logs(
    connection: sa.Connection, context: WorkerContext, selection: Selection
) -> list[int]:
    """Return the ids of the logs to be removed that are not what the ledger sealed."""
    where = selection.with_parts(connection) & ~held_logs(connection)
    checked = _checked_logs(connection, context, where)
    return [row["id"] for row, state in checked if state == "changed"]


def remove_records(
    connection: sa.Connection, context: WorkerContext, kind: RemovalKind, ids: Sequence[int]
) -> None:
    entry = Removal(removed_at=datetime.now(UTC), kind=kind, logs={})
    _seal_removal(connection, context.signer, entry, ids)


def old_access_records(connection: sa.Connection, before: datetime) -> list[int]:
    """Return the ids of the oldest few access records, but none that tells of a held log."""
    held = sorted(connection.scalars(sa.select(logs.c.id).where(held_logs(connection))))
    unheld = (
        record_id
        for record_id, accesses in read_access_records(connection, before)
        if not any(logs_shown(access, held) for access in accesses)
    )
    return list(islice(unheld, MAX_LOGS))


def _mark_gaps(connection: sa.Connection, log_ids: list[int], intact: list[int]) -> None:
    """Mark the turns beside these logs, so that a later turn can say that a source may be gone."""
    removed, conversations = set(log_ids), conversations_of(connection, intact)
    marks = {mark for each in conversations for mark in each.marks_left_by(removed)}
    marked = among(connection, history_gaps.c.log_id, [log_id for log_id, _ in marks])
    marks -= set(map(tuple, connection.execute(sa.select(history_gaps).where(marked))))
    connection.execute(history_gaps.delete().where(history_gaps.c.log_id.in_(log_ids)))
    if marks:
        rows = [{"log_id": log_id, "side": side} for log_id, side in marks]
        connection.execute(history_gaps.insert(), rows)


def _checked_logs(
    connection: sa.Connection, context: WorkerContext, where: sa.ColumnElement[bool]
) -> Iterator[tuple[sa.RowMapping, str]]:
    """Yield each log with the state of its integrity."""
    checker = IntegrityChecker(connection, context.signer.trusted_keys())
    query = logs_with_leaves(connection.dialect.name).where(where).order_by(logs.c.id)
    with any_text(connection), connection.execute(query.execution_options(yield_per=8)) as rows:
        for row in rows.mappings():
            yield row, checker.check_log(row).state


def _seal_removal(
    connection: sa.Connection, signer: Signer, entry: Removal, record_ids: Sequence[int]
) -> int:
    """Delete the records, seal the entry with their ids in it, and return its index."""
    checker = IntegrityChecker(connection, signer.trusted_keys())
    with any_text(connection):
        states = {each: checker.check_record(each) for each in record_ids}
        for each, found in states.items():
            if found.state == "unverifiable":
                entry.unverified[each] = entry_hash(checker.entry_text(each)).hex()
    # A forged row may have taken the index of another leaf, which must stay as it is.
    entry.records = [each for each, found in states.items() if found.reason != "unsigned"]
    entry.altered_records = [each for each, found in states.items() if found.state == "changed"]
    ledger = Ledger(connection, signer)
    index = ledger.add_entry(entry)
    with removal_allowed(connection):
        ledger.seal()
    if record_ids:
        sealed = among(connection, leaves.c.leaf_index, entry.records)
        connection.execute(leaves.update().where(sealed).values(erased_by=index))
        connection.execute(records.delete().where(among(connection, records.c.id, record_ids)))
    return index
