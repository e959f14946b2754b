"""What the ledger says of one log or record: whether it is intact or erased, and its proof.

Each is checked against the signed checkpoint of its own transaction.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache, lru_cache
from typing import Any, Literal

import sqlalchemy as sa

from agentaudit.shared.errors import AuditError
from agentaudit.shared.ledger.checkpoint import Checkpoint, TrustedKeys, batch_hash
from agentaudit.shared.ledger.leaf import (
    LOG_FIELDS,
    RECORD_FIELDS,
    RecordEntry,
    Removal,
    canonical_text,
    entry_hash,
    leaf_format,
    parse_entry,
)
from agentaudit.shared.ledger.proof import EntryProof, Proof
from agentaudit.shared.store.integrity.stored import (
    CHECKPOINTS,
    LEAVES,
    Leaf,
    any_text,
    inclusion_path,
    inclusion_paths,
    is_index,
    logs_with_leaves,
    stored_digest,
    stored_hash,
    stored_log,
    stored_record,
)
from agentaudit.shared.store.rows import among
from agentaudit.shared.store.tables import IntegrityState, checkpoints, leaves, logs
from agentaudit.shared.system.settings import Settings

_ROWS_AT_ONCE = 16
_LEAF = LEAVES.where(leaves.c.leaf_index == sa.bindparam("index"))

Reason = Literal[
    "",
    "content",  # changed: the row is not what was sealed
    "batch",  # changed: this log, or one stored with it, was changed together with its leaf
    "unsigned",  # changed: no signed checkpoint covers it, so it may have been added
    "missing",  # changed: there is no such row
    "unknown_key",  # unverifiable: its checkpoint names a key that is not trusted
    "no_key",  # unverifiable: the public key's file cannot be read
]


@dataclass(frozen=True)
class Integrity:
    state: Literal["intact", "changed", "unverifiable"]
    reason: Reason = ""
    signed_at: datetime | None = None
    """Set only where a trusted key signed it."""


class IntegrityChecker:
    """Checks rows for one transaction or request, inside `any_text`. Damage never raises."""

    def __init__(self, connection: sa.Connection, keys: TrustedKeys) -> None:
        self._connection = connection
        self._keys = keys
        self._batch = lru_cache(16)(self._read_batch)
        self._removal = lru_cache(64)(self._read_removal)

    def check_log(self, row: Mapping[Any, Any]) -> Integrity:
        """Check a log against the ledger. `row` includes its leaf, as `stored_log` gives it."""
        return self._check_log(Leaf.of(row), stored_hash(row))

    def check_logs(self, positions: Sequence[int]) -> dict[int, IntegrityState]:
        """Return the state of the logs at these positions, by id. Intact ones take few queries."""
        query = _logs_with_sizes(self._connection.dialect.name)
        query = query.where(among(self._connection, logs.c.position, positions))
        found, hashes, sizes = {}, {}, {}
        with any_text(self._connection):
            with self._connection.execute(query) as rows:
                for row in rows.mappings():
                    leaf = found[row["id"]] = Leaf.of(row)
                    hashes[row["id"]] = stored_hash(row)
                    if leaf.index is not None and is_index(row["size"]):
                        sizes[leaf.index] = row["size"]
            signed = self._signed_checkpoints(list(set(sizes.values())))
            paths = inclusion_paths(self._connection, sizes)
            states: dict[int, IntegrityState] = {}
            for log_id, leaf in found.items():
                checkpoint = signed.get(sizes.get(leaf.index, 0))
                if (
                    checkpoint
                    and checkpoint.start <= leaf.index
                    and checkpoint.includes(leaf.index, hashes[log_id], paths[leaf.index])
                ):
                    states[log_id] = "intact"
                else:
                    states[log_id] = self._check_log(leaf, hashes[log_id]).state
        return states

    def check_record(self, record_id: int) -> Integrity:
        """Check a note, a hold or a batch of accesses against the ledger."""
        row, text = stored_record(self._connection, record_id), self.entry_text(record_id)
        if row is None:
            return Integrity("changed", "missing")
        entry = parse_entry(text)
        if not isinstance(entry, RecordEntry):
            return Integrity("changed", "unsigned")
        if stored_digest(row) != entry.digest:
            return Integrity("changed", "content")
        return self._check(record_id, entry_hash(text))

    def removal_of(self, leaf: Leaf) -> Removal | None:
        """Return the removal that the leaf points to, if it is signed and does name this leaf."""
        removal = self._removal(leaf.erased_by) if is_index(leaf.erased_by) else None
        if removal and (
            removal.logs.get(leaf.log_id) == leaf.index or leaf.index in removal.records
        ):
            return removal
        return None

    def entry_text(self, index: int) -> str:
        """Return a leaf's entry as it is stored, unchecked. It is empty if there is none."""
        row = self._connection.execute(_LEAF, {"index": index}).first()
        return row.entry if row and isinstance(row.entry, str) else ""

    def checkpoint_of(self, index: int) -> Checkpoint | None:
        """Return the checkpoint that claims to cover this leaf. Its signature is not checked."""
        query = CHECKPOINTS.where(checkpoints.c.size > index).order_by(checkpoints.c.size)
        row = self._connection.execute(query.limit(1)).mappings().first()
        if row and is_index(row["start"]) and row["start"] <= index:
            return Checkpoint(**row)
        return None

    def is_included(self, index: int, leaf_hash: bytes, checkpoint: Checkpoint) -> bool:
        path = inclusion_path(self._connection, index, checkpoint.size)
        return checkpoint.includes(index, leaf_hash, path)

    def _signed_checkpoints(self, sizes: Sequence[int]) -> dict[int, Checkpoint]:
        query = CHECKPOINTS.where(among(self._connection, checkpoints.c.size, sizes))
        found = [Checkpoint(**row) for row in self._connection.execute(query).mappings()]
        return {one.size: one for one in found if self._keys.have_signed(one)}

    def _check_log(self, leaf: Leaf, log_hash: bytes) -> Integrity:
        if leaf.index is None:
            return Integrity("changed", "unsigned")
        found = self._check(leaf.index, log_hash)
        if found.state != "intact" and log_hash != leaf.hash:
            return Integrity("changed", "content", found.signed_at)
        return found

    def _check(self, index: int, leaf_hash: bytes) -> Integrity:
        checkpoint = self.checkpoint_of(index)
        if checkpoint and checkpoint.public_key not in self._keys:
            return Integrity("unverifiable", "unknown_key")
        if not checkpoint or (batch := self._batch(checkpoint)) is None:
            return Integrity("changed", "unsigned")
        signed_at = datetime.fromisoformat(checkpoint.signed_at)
        # One of two proofs is enough. The batch's hash still holds if earlier leaves are damaged,
        # and the inclusion path mostly holds if another leaf of this batch is.
        in_batch = batch_hash((batch | {index: leaf_hash}).values()) == checkpoint.batch
        if in_batch or self.is_included(index, leaf_hash, checkpoint):
            return Integrity("intact", signed_at=signed_at)
        return Integrity("changed", "batch", signed_at)

    def _read_batch(self, checkpoint: Checkpoint) -> dict[int, bytes] | None:
        """Return the stored leaf hashes of the checkpoint's range, if it is validly signed."""
        if not self._keys.have_signed(checkpoint):
            return None
        query = LEAVES.where(leaves.c.leaf_index.between(checkpoint.start, checkpoint.size - 1))
        found = (Leaf(*row) for row in self._connection.execute(query))
        hashes = dict.fromkeys(range(checkpoint.start, checkpoint.size), b"")
        return hashes | {leaf.index: leaf.hash for leaf in found}

    def _read_removal(self, index: int) -> Removal | None:
        text = self.entry_text(index)
        entry = parse_entry(text)
        if isinstance(entry, Removal) and self._check(index, entry_hash(text)).state == "intact":
            return entry
        return None


@cache
def _logs_with_sizes(database: str) -> sa.Select[Any]:
    """Select logs with their leaves and their checkpoints' sizes, a few rows at a time."""
    size = sa.select(sa.func.min(checkpoints.c.size))
    size = size.where(checkpoints.c.size > leaves.c.leaf_index)
    query = logs_with_leaves(database).add_columns(size.scalar_subquery().label("size"))
    return query.execution_options(yield_per=_ROWS_AT_ONCE)


class NoProofError(AuditError):
    def __init__(self, what: str) -> None:
        super().__init__(f"The ledger gives no valid proof for {what}. Run `agentaudit verify`.")


def check_log(connection: sa.Connection, settings: Settings, log_id: int) -> Integrity:
    """Hash the row as it is stored now, and check its proof and the signature."""
    keys = TrustedKeys.read_or_empty(settings.public_key_path)
    with any_text(connection):
        row = stored_log(connection, log_id)
        if row is None:
            return Integrity("changed", "missing")
        found = IntegrityChecker(connection, keys).check_log(row)
    if found.reason == "unknown_key" and not keys:
        return Integrity("unverifiable", "no_key")
    return found


def is_missing(connection: sa.Connection, log_id: int) -> bool:
    """Say whether a log was stored and has no row. Ids have no gaps, so a later leaf shows it."""
    if log_id < 1 or not is_index(log_id):
        return False
    was_stored = sa.exists().where(leaves.c.log_id >= log_id)
    return bool(connection.scalar(sa.select(was_stored & ~sa.exists().where(logs.c.id == log_id))))


def erasure_of(connection: sa.Connection, settings: Settings, log_id: int) -> datetime | None:
    """Return when the log was erased or pruned, if a signed entry says so."""
    if not is_index(log_id):
        return None
    checker = IntegrityChecker(connection, TrustedKeys.read_or_empty(settings.public_key_path))
    with any_text(connection):
        row = connection.execute(LEAVES.where(leaves.c.log_id == log_id)).first()
        removal = checker.removal_of(Leaf(*row)) if row else None
    return removal.removed_at if removal else None


def proof_of(connection: sa.Connection, keys: TrustedKeys, log_id: int) -> Proof | None:
    """Return the log with its proof, or None if the ledger gives no valid one."""
    checker = IntegrityChecker(connection, keys)
    with any_text(connection):
        row = stored_log(connection, log_id)
        if row is None or checker.check_log(row).state != "intact":
            return None
        index = row["leaf_index"]
        checkpoint = checker.checkpoint_of(index)
    if checkpoint is None:
        return None
    proof = Proof(
        log={name: canonical_text(row[name]) for name in LOG_FIELDS[leaf_format(dict(row))]},
        leaf_index=index,
        path=[sibling.hex() for sibling in inclusion_path(connection, index, checkpoint.size)],
        checkpoint=checkpoint,
    )
    return None if proof.flaw(keys) else proof


def entry_proof_of(connection: sa.Connection, keys: TrustedKeys, index: int) -> EntryProof | None:
    """Return an entry and its record with their proof, or None if there is no valid one."""
    checker = IntegrityChecker(connection, keys)
    with any_text(connection):
        row, entry = stored_record(connection, index), checker.entry_text(index)
        checkpoint = checker.checkpoint_of(index)
        if checkpoint is None or (row and checker.check_record(index).state != "intact"):
            return None
    proof = EntryProof(
        record=row and {name: canonical_text(row[name]) for name in RECORD_FIELDS},
        entry=entry,
        leaf_index=index,
        path=[sibling.hex() for sibling in inclusion_path(connection, index, checkpoint.size)],
        checkpoint=checkpoint,
    )
    return None if proof.flaw(keys) else proof


def changed_records(connection: sa.Connection, keys: TrustedKeys, ids: Iterable[int]) -> set[int]:
    """Return the ids of those notes or holds that are not as they were sealed."""
    checker = IntegrityChecker(connection, keys)
    with any_text(connection):
        return {each for each in ids if checker.check_record(each).state == "changed"}
