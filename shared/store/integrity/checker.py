"""Checking one log, record or removal against the signed checkpoint of its own transaction."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any, Literal

import sqlalchemy as sa

from agentaudit.shared.ledger.checkpoint import Checkpoint, batch_hash
from agentaudit.shared.ledger.entry import Record, Removal, parse_entry
from agentaudit.shared.ledger.leaf import entry_hash
from agentaudit.shared.ledger.merkle import root_from_path
from agentaudit.shared.ledger.trust import TrustedKeys
from agentaudit.shared.store.integrity.stored import (
    CHECKPOINTS,
    LEAVES,
    Leaf,
    is_index,
    stored_digest,
    stored_hash,
    stored_record,
)
from agentaudit.shared.store.integrity.tree import inclusion_path
from agentaudit.shared.store.tables import checkpoints, leaves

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
        leaf, now = Leaf.of(row), stored_hash(row)
        if leaf.index is None:
            return Integrity("changed", "unsigned")
        found = self._check(leaf.index, now)
        if found.state != "intact" and now != leaf.hash:
            return Integrity("changed", "content", found.signed_at)
        return found

    def check_record(self, record_id: int) -> Integrity:
        """Check a note, a hold or a batch of accesses against the ledger."""
        row, text = stored_record(self._connection, record_id), self.entry_text(record_id)
        if row is None:
            return Integrity("changed", "missing")
        entry = parse_entry(text)
        if not isinstance(entry, Record):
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
        row = self._connection.execute(LEAVES.where(leaves.c.leaf_index == index)).first()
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
        root = root_from_path(leaf_hash, index, checkpoint.size, path)
        return root is not None and root.hex() == checkpoint.root

    def _check(self, index: int, leaf_hash: bytes) -> Integrity:
        checkpoint = self.checkpoint_of(index)
        if checkpoint and checkpoint.public_key not in self._keys:
            return Integrity("unverifiable", "unknown_key")
        if not checkpoint or (batch := self._batch(checkpoint)) is None:
            return Integrity("changed", "unsigned")
        signed_at = datetime.fromisoformat(checkpoint.signed_at)
        # Either is proof. The batch outlives damage elsewhere, the path most damage within it.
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
