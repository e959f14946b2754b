"""Verifying the whole ledger: one pass over one snapshot, with one batch in memory at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.ledger.checkpoint import Checkpoint
from agentaudit.shared.ledger.entry import Record, parse_entry
from agentaudit.shared.ledger.merkle import Frontier
from agentaudit.shared.ledger.trust import TrustedKeys
from agentaudit.shared.store.integrity.batches import BatchVerifier, LeafState
from agentaudit.shared.store.integrity.checker import IntegrityChecker
from agentaudit.shared.store.integrity.stored import (
    CHECKPOINTS,
    any_text,
    is_index,
    leaves_with_logs,
)
from agentaudit.shared.store.integrity.violations import Fault, Violation, violation
from agentaudit.shared.store.tables import checkpoints, leaves, logs, records

ROWS_AT_ONCE = 32  # few, since a log may have 16 MiB

_WITHOUT_LEAF = (
    sa.select(logs.c.id).where(~sa.exists().where(leaves.c.log_id == logs.c.id)).order_by(logs.c.id)
)
_RECORDS_WITH_ENTRIES = sa.select(records.c.id, leaves.c.entry).outerjoin_from(
    records, leaves, records.c.id == leaves.c.leaf_index
)


class Verification:
    """Verifies the ledger. Read `violations` once, on a `snapshot`; the counts are then complete.

    The validly signed ranges must tile the leaves exactly, each leaf must be what its checkpoint
    signed, and each log must be what its leaf says, or gone by a signed entry that names it.
    """

    def __init__(
        self,
        connection: sa.Connection,
        keys: TrustedKeys,
        saved: Checkpoint | None = None,
        on_leaf: Callable[[], None] = lambda: None,
    ) -> None:
        self._connection = connection
        self._keys = keys
        self._saved = saved
        self._on_leaf = on_leaf
        self._batches = BatchVerifier(connection, IntegrityChecker(connection, keys))
        self._tree: Frontier | None = Frontier()  # None once a hash is beyond recovery
        self._states = self._read_states()
        self._next: LeafState | None = None
        self.size = 0
        self.logs = 0
        self.erased = 0
        self.signers: set[str] = set()

    def violations(self) -> Iterator[Violation]:
        saved_is_there = self._saved is None or self._saved.size == 0
        with any_text(self._connection):
            self._next = next(self._states, None)
            for row in self._stream(CHECKPOINTS.order_by(checkpoints.c.size)):
                checkpoint = Checkpoint(**row)
                if fault := self._fault_of(checkpoint):
                    yield violation(fault, checkpoint.size)
                else:
                    yield from self._check(checkpoint)
                    saved_is_there |= checkpoint == self._saved
            yield from map(_unsigned, self._take(before=None))
            for row in self._stream(_WITHOUT_LEAF):
                if row["id"] not in self._batches.relinked:
                    yield violation(Fault.ADDED, row["id"])
            for row in self._stream(_RECORDS_WITH_ENTRIES):
                entry = row["entry"]
                if not (isinstance(entry, str) and isinstance(parse_entry(entry), Record)):
                    yield violation(Fault.RECORD_ADDED, row["id"])
        if self._saved and not saved_is_there:
            fault = Fault.TAIL_CUT if self.size < self._saved.size else Fault.REBUILT
            yield Violation(fault, self._saved.size)

    def _fault_of(self, checkpoint: Checkpoint) -> Fault | None:
        if checkpoint.public_key not in self._keys:
            return Fault.CHECKPOINT_FOREIGN
        if not self._keys.have_signed(checkpoint):
            return Fault.CHECKPOINT_DAMAGED
        if not self.size <= checkpoint.start < checkpoint.size:
            return Fault.CHECKPOINT_FORKED
        return None

    def _check(self, checkpoint: Checkpoint) -> Iterator[Violation]:
        yield from map(_unsigned, self._take(before=checkpoint.start))
        if checkpoint.start > self.size:
            yield Violation(Fault.CHECKPOINT_MISSING, checkpoint.start)
            self._batches.note_lost(checkpoint.start - self.size)
            self._tree = None
        found: dict[int, LeafState] = {}
        for state in self._take(before=checkpoint.size):
            if found.setdefault(state.leaf.index, state) is not state:  # a key was dropped
                yield _unsigned(state)
        states = [
            found.get(i) or LeafState.missing(i) for i in range(checkpoint.start, checkpoint.size)
        ]
        yield from self._batches.verify(checkpoint, states)
        yield from self._check_tree(checkpoint, states)
        self.size = checkpoint.size
        self.signers.add(checkpoint.public_key)
        self.logs += sum(not state.is_entry and state.current is not None for state in states)
        self.erased += sum(not s.is_entry and s.leaf.erased_by is not None for s in states)

    def _check_tree(
        self, checkpoint: Checkpoint, states: Sequence[LeafState]
    ) -> Iterator[Violation]:
        """Check the nodes and the root. Each builds on the earlier ones, so one fault ends it."""
        for state in states:
            if self._tree is None or state.signed is None:
                self._tree = None
                return
            if self._tree.append(state.signed) != state.leaf.hashes and not state.is_missing:
                yield Violation(Fault.LEAF_DAMAGED, state.leaf.index)
        if self._tree and self._tree.root().hex() != checkpoint.root:
            yield Violation(Fault.CHECKPOINT_FORKED, checkpoint.size)
            self._tree = None

    def _take(self, before: int | None) -> Iterator[LeafState]:
        while state := self._next:
            if before is not None and not (
                is_index(state.leaf.index) and state.leaf.index < before
            ):
                return
            self._next = next(self._states, None)
            self._on_leaf()
            yield state

    def _read_states(self) -> Iterator[LeafState]:
        query = leaves_with_logs(self._connection.dialect.name).order_by(leaves.c.leaf_index)
        yield from map(LeafState.of, self._stream(query))

    def _stream(self, query: sa.Select[Any]) -> Iterator[sa.RowMapping]:
        with self._connection.execute(query.execution_options(yield_per=ROWS_AT_ONCE)) as rows:
            yield from rows.mappings()


def _unsigned(state: LeafState) -> Violation:
    if state.current is not None and not state.is_entry:
        return violation(Fault.ADDED, state.log_id)
    return violation(Fault.LEAF_UNSIGNED, state.leaf.index)
