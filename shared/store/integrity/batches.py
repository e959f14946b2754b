"""Verifying the leaves that one checkpoint added, and naming the rows that were changed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import sqlalchemy as sa

from agentaudit.shared.ledger.checkpoint import Checkpoint, batch_hash
from agentaudit.shared.ledger.entry import Record, Removal, parse_entry
from agentaudit.shared.ledger.leaf import entry_hash
from agentaudit.shared.store.integrity.checker import IntegrityChecker
from agentaudit.shared.store.integrity.stored import (
    LEAVES,
    Leaf,
    stored_digest,
    stored_hash,
    stored_log,
    stored_record,
)
from agentaudit.shared.store.integrity.violations import Fault, Violation, violation
from agentaudit.shared.store.tables import leaves, logs, records


@dataclass(slots=True)
class LeafState:
    """A place in the tree, and three hashes that are equal unless someone has edited it."""

    leaf: Leaf  # its hash is what the database says
    log_id: Any = None
    is_entry: bool = False
    current: bytes | None = None  # of the log or entry as it is now; None if that is gone
    signed: bytes | None = None  # what the checkpoint proves; None if nothing can be proved

    @classmethod
    def of(cls, row: Mapping[Any, Any]) -> Self:
        """Read a row of `leaves_with_logs`."""
        leaf = Leaf.of(row)
        entry = entry_hash(leaf.entry) if isinstance(leaf.entry, str) else None
        if entry and (leaf.log_id is None or entry == leaf.hash):
            return cls(leaf, is_entry=True, current=entry)
        return cls(leaf, leaf.log_id, current=None if row["id"] is None else stored_hash(row))

    @classmethod
    def missing(cls, index: int) -> Self:
        return cls(Leaf(index, None, None, None, None))

    @property
    def is_missing(self) -> bool:
        return self.leaf.hashes is None


class BatchVerifier:
    """Verifies batches, in order: log ids rise with the leaves, which identifies lost ones."""

    def __init__(self, connection: sa.Connection, checker: IntegrityChecker) -> None:
        self._connection = connection
        self._checker = checker
        self._last_id = 0
        self._lost = 0  # leaves that went with their checkpoint, since the last sound log
        self._awaited: set[object] = set()  # entries that erased leaves point to
        self.relinked: set[int] = set()
        """Logs that no leaf points to any more, but whose place was found."""

    def verify(self, checkpoint: Checkpoint, states: Sequence[LeafState]) -> Iterator[Violation]:
        """Yield the batch's violations, and set each leaf's `signed`."""
        for state in states:
            yield from self._identify(state)
        self._prove(checkpoint, states)
        alone = sum(state.signed is None for state in states) == 1
        for state in states:
            if state.is_entry:
                yield from self._check_entry(state)
            else:
                yield from self._check_log(state, alone)

    def note_lost(self, count: int) -> None:
        self._lost += count

    def _identify(self, state: LeafState) -> Iterator[Violation]:
        """Find out which log stood at this place, even if its leaf no longer says so."""
        leaf = state.leaf
        removal = self._checker.removal_of(leaf)
        was_record = removal is not None and leaf.index in removal.records
        if state.is_entry or was_record or (state.is_missing and leaf.index in self._awaited):
            state.is_entry = True
            self._awaited.discard(leaf.index)
            return
        if leaf.erased_by is not None:
            self._awaited.add(leaf.erased_by)
        if state.current == leaf.hash or removal:
            if self._lost:
                yield from self._name_lost(before=state.log_id)
            self._last_id = state.log_id
            return
        self._last_id += 1
        row = stored_log(self._connection, self._last_id)
        if row and (
            row["leaf_index"] is None if state.is_missing else stored_hash(row) == leaf.hash
        ):
            state.log_id, state.current = self._last_id, stored_hash(row)
            self.relinked.add(self._last_id)
        elif state.is_missing and not row:
            state.log_id = self._last_id

    def _name_lost(self, before: int) -> Iterator[Violation]:
        for log_id in range(self._last_id + 1, before)[: min(self._lost, 1_000_000)]:
            traces = (
                sa.exists().where(column == log_id) for column in (logs.c.id, leaves.c.log_id)
            )
            if not self._connection.scalar(sa.select(sa.or_(*traces))):
                yield Violation(Fault.REMOVED, log_id)
        self._lost = 0

    def _prove(self, checkpoint: Checkpoint, states: Sequence[LeafState]) -> None:
        as_current = [state.current or state.leaf.hash for state in states]
        as_stored = [state.leaf.hash for state in states]
        for hashes in (as_current, as_stored):
            if batch_hash(hashes) == checkpoint.batch:
                for state, signed in zip(states, hashes, strict=True):
                    state.signed = signed
                return
        # A leaf was lost, or recomputed along with its log. Nodes above it may clear the others.
        for state, *guesses in zip(states, as_current, as_stored, strict=True):
            for guess in set(guesses):
                if self._checker.is_included(state.leaf.index, guess, checkpoint):
                    state.signed = guess

    def _check_log(self, state: LeafState, alone: bool) -> Iterator[Violation]:
        leaf = state.leaf
        if state.is_missing:
            yield Violation(Fault.LEAF_MISSING, leaf.index)
        elif leaf.entry is not None or leaf.log_id != state.log_id or type(leaf.log_id) is not int:
            yield Violation(Fault.LEAF_DAMAGED, leaf.index)
        if type(state.log_id) is not int:
            return
        if leaf.erased_by is not None and not self._checker.removal_of(leaf):
            yield Violation(Fault.FALSELY_ERASED, state.log_id)
        if state.current is None:
            if leaf.erased_by is None:
                yield Violation(Fault.REMOVED, state.log_id)
            elif state.signed is None:
                yield Violation(Fault.LEAF_UNPROVEN, leaf.index)
        elif state.current != (state.signed or leaf.hash) or (alone and state.signed is None):
            yield Violation(Fault.CHANGED, state.log_id)
        elif state.signed is None:
            yield Violation(Fault.UNPROVEN, state.log_id)

    def _check_entry(self, state: LeafState) -> Iterator[Violation]:
        leaf = state.leaf
        if state.is_missing:
            yield Violation(Fault.LEAF_MISSING, leaf.index)
            return
        entry = parse_entry(leaf.entry) if state.current == state.signed else None
        is_removed = isinstance(entry, Record) and self._checker.removal_of(leaf) is not None
        is_falsely_removed = leaf.erased_by is not None and not is_removed
        if state.current != state.signed or leaf.log_id is not None or is_falsely_removed:
            yield Violation(Fault.LEAF_DAMAGED, leaf.index)
        if isinstance(entry, Removal):
            yield from self._check_removal(entry)
        elif isinstance(entry, Record) and not is_removed:
            row = stored_record(self._connection, leaf.index)
            if row is None:
                yield Violation(Fault.RECORD_REMOVED, leaf.index, entry)
            elif stored_digest(row) != entry.digest:
                yield Violation(Fault.RECORD_CHANGED, leaf.index, entry)

    def _check_removal(self, removal: Removal) -> Iterator[Violation]:
        for log_id in removal.altered:
            yield Violation(Fault.CHANGED_THEN_REMOVED, log_id)
        for record_id in removal.altered_records:
            yield Violation(Fault.RECORD_CHANGED_THEN_REMOVED, record_id)
        for index, removed_hash in removal.unverified.items():
            row = self._connection.execute(LEAVES.where(leaves.c.leaf_index == index)).first()
            if row is None or Leaf(*row).hash.hex() == removed_hash:
                continue
            if row.log_id is None:
                yield Violation(Fault.RECORD_CHANGED_THEN_REMOVED, index)
            else:
                yield violation(Fault.CHANGED_THEN_REMOVED, row.log_id)
        for table, ids, fault in (
            (logs, list(removal.logs), Fault.RETURNED),
            (records, removal.records, Fault.RECORD_RETURNED),
        ):
            for start in range(0, len(ids), 1000):
                back = sa.select(table.c.id).where(table.c.id.in_(ids[start : start + 1000]))
                yield from (violation(fault, each) for each in self._connection.scalars(back))
