"""Finds the turns and notes that were once stored, and are no longer where they were.

`log_owner` says whose each log was. Its rows outlive the log, until the owner has no log left.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.evidence.omission import Cause, Omission
from agentaudit.shared.ledger.checkpoint import TrustedKeys
from agentaudit.shared.ledger.leaf import RecordEntry, parse_entry
from agentaudit.shared.runs.conversation import Turn
from agentaudit.shared.store.integrity.checker import IntegrityChecker
from agentaudit.shared.store.integrity.stored import LEAVES, Leaf, any_text, is_index
from agentaudit.shared.store.rows import among
from agentaudit.shared.store.spellings import identity, spellings
from agentaudit.shared.store.tables import leaves, log_owners, logs, records

Places = dict[int, int]
"""The positions of logs, by id."""

PRUNED = 0  # in place of the ids of all pruned logs; a negative id is one that 1.1 did not keep

_FIELDS = ("conversation_id", "user_id")
# What follows the digest in a note's entry, as the index `ix_ledger_leaf_note` has it.
_ENTRY_END = sa.literal_column("substr(entry, 94, 32)", sa.Text)
_ENDINGS = ('"log":%d}', '","log":%d}', 'log":%d}')  # of a review, feedback and a score


def note_owners(connection: sa.Connection, rows: Iterable[Mapping[str, Any]]) -> None:
    """Call this in the transaction that stores the logs."""
    owners = [
        {"field": name[0], "owner_id": row[name], "log_id": row["id"], "position": row["position"]}
        for row in rows
        for name in _FIELDS
        if row[name]
    ]
    if owners:
        connection.execute(log_owners.insert(), owners)


def forget_owners(connection: sa.Connection, log_ids: Sequence[int], *, by_age: bool) -> None:
    """Call this just before the logs are deleted. Old logs leave one row, with no time in it."""
    other = logs.alias("other")
    for name in _FIELDS:
        owners = sa.select(logs.c[name]).where(among(connection, logs.c.id, log_ids))
        owners = owners.where(logs.c[name].concat("") != "").distinct()
        forget = log_owners.delete().where(log_owners.c.field == name[0])
        if by_age:
            taken = among(connection, log_owners.c.log_id, [PRUNED, *log_ids])
            connection.execute(forget.where(log_owners.c.owner_id.in_(owners), taken))
            marks = owners.add_columns(sa.literal(name[0]), sa.literal(PRUNED), sa.literal(0))
            columns = ["owner_id", "field", "log_id", "position"]
            connection.execute(log_owners.insert().from_select(columns, marks))
        stays = sa.exists().where(other.c[name] == logs.c[name], other.c.id.not_in(log_ids))
        _respell_owners(connection, name, owners.where(~stays), log_ids)
        connection.execute(forget.where(log_owners.c.owner_id.in_(owners.where(~stays))))


def _respell_owners(
    connection: sa.Connection, field: str, leaving: sa.Select[Any], log_ids: Sequence[int]
) -> None:
    """Hand the rows of each id that loses its last log to another spelling of it that stays."""
    with any_text(connection):
        ids = connection.scalars(leaving).all()
        others = among(connection, logs.c[field], spellings(connection, field, *ids))
        query = sa.select(logs.c[field]).where(others, logs.c.id.not_in(log_ids)).distinct()
        staying = {identity(connection, field, one): one for one in connection.scalars(query)}
    for text in ids:
        if heir := staying.get(identity(connection, field, text)):
            rows = log_owners.c.field == field[0]
            known = sa.select(log_owners.c.log_id).where(rows, log_owners.c.owner_id == heir)
            moved = (
                rows,
                log_owners.c.owner_id == text,
                log_owners.c.log_id.not_in(known.correlate(None)),
            )
            connection.execute(log_owners.update().where(*moved).values(owner_id=heir))


def logs_gone(
    connection: sa.Connection, field: str, ids: Collection[str], only: Places | None = None
) -> Places:
    """Return the logs that had one of these stored ids in that field, and no longer do."""
    query = sa.select(log_owners.c.log_id, log_owners.c.position).where(
        log_owners.c.field == field[0],
        among(connection, log_owners.c.owner_id, spellings(connection, field, *ids)),
        ~sa.exists().where(
            logs.c.id == log_owners.c.log_id, logs.c[field].concat("") == log_owners.c.owner_id
        ),
    )
    if only is not None:
        query = query.where(among(connection, log_owners.c.log_id, list(only)))
    with any_text(connection):
        return {row[0]: row[1] for row in connection.execute(query) if all(map(is_index, row))}


def missing_turns(
    connection: sa.Connection, keys: TrustedKeys, turns: Sequence[Turn], gone: Places
) -> list[Omission]:
    """Say why each of these logs is gone, and where among the turns it stood."""
    checker = IntegrityChecker(connection, keys)
    turns = sorted(turns, key=lambda turn: turn.position)
    found: dict[tuple[int | None, Cause], Omission] = {}
    for log_id in sorted(gone, key=gone.__getitem__):
        place = bisect_left(turns, gone[log_id], key=lambda turn: turn.position)
        before = turns[place].id if place < len(turns) else None
        with any_text(connection):
            cause, at = _cause_of(connection, checker, keys, log_id)
        omission = found.setdefault((before, cause), Omission(cause=cause, log=before))
        omission.removed_at = max(filter(None, (at, omission.removed_at)), default=None)
        if log_id > 0:
            omission.ids.append(log_id)
    return list(found.values())


def _cause_of(
    connection: sa.Connection, checker: IntegrityChecker, keys: TrustedKeys, log_id: int
) -> tuple[Cause, datetime | None]:
    if log_id <= 0:
        return "pruned" if log_id == PRUNED else "removed", None
    if connection.scalar(sa.exists().where(logs.c.id == log_id).select()):
        return "moved", None
    row = connection.execute(LEAVES.where(leaves.c.log_id == log_id)).first()
    if row is None or not is_index(row.erased_by):
        return "deleted", None
    if removal := checker.removal_of(Leaf(*row)):
        return ("moved", None) if log_id in removal.altered else ("erased", removal.removed_at)
    signed_by = checker.checkpoint_of(row.erased_by)
    return "unverifiable" if signed_by and signed_by.public_key not in keys else "deleted", None


def missing_notes(
    connection: sa.Connection, log_ids: Iterable[int]
) -> defaultdict[int, list[Omission]]:
    """Return the notes that the ledger has for each log, and that are no longer on it.

    A note is removed only with its log, so none of these is signed.
    """
    endings = [ending % log_id for log_id in log_ids for ending in _ENDINGS]
    query = sa.select(leaves.c.leaf_index, leaves.c.entry, records.c.kind, records.c.log_id)
    query = query.outerjoin_from(leaves, records, records.c.id == leaves.c.leaf_index)
    query = query.where(leaves.c.entry.is_not(None), among(connection, _ENTRY_END, endings))
    found = defaultdict(list)
    with any_text(connection):
        for index, text, kind, log_id in sorted(connection.execute(query)):
            entry = parse_entry(text)
            if isinstance(entry, RecordEntry) and (entry.kind, entry.log) != (kind, log_id):
                cause: Cause = "deleted" if kind is None else "moved"
                omission = Omission(what="note", cause=cause, ids=[index], log=entry.log)
                found[entry.log or 0].append(omission)
    return found
