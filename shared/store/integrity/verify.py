"""Verifying the whole ledger: one pass over one snapshot, with one batch in memory at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, Self

import sqlalchemy as sa

from agentaudit.shared.ledger.checkpoint import Checkpoint, TrustedKeys, batch_hash
from agentaudit.shared.ledger.leaf import RecordEntry, Removal, entry_hash, parse_entry
from agentaudit.shared.ledger.merkle import Frontier
from agentaudit.shared.store.integrity.checker import IntegrityChecker
from agentaudit.shared.store.integrity.stored import (
    CHECKPOINTS,
    LEAVES,
    Leaf,
    any_text,
    is_index,
    leaves_with_logs,
    stored_digest,
    stored_hash,
    stored_log,
    stored_record,
)
from agentaudit.shared.store.rows import among
from agentaudit.shared.store.tables import checkpoints, leaves, logs, records

_RECORD_NAMES = {
    "feedback": "a note: feedback on log {}",
    "review": "a note: a review of log {}",
    "score": "a note: a score of log {}",
    "hold": "a hold",
    "policy": "a policy",
    "access": "a batch of accesses",
}

ROWS_AT_ONCE = 32  # few, since a log may have 16 MiB

_WITHOUT_LEAF = (
    sa.select(logs.c.id).where(~sa.exists().where(leaves.c.log_id == logs.c.id)).order_by(logs.c.id)
)
_RECORDS_WITH_ENTRIES = sa.select(records.c.id, leaves.c.entry).outerjoin_from(
    records, leaves, records.c.id == leaves.c.leaf_index
)


class Fault(Enum):
    """`{}` is the id of a log or a record, a leaf's index, or a checkpoint's size."""

    CHANGED = "log {}: changed"
    CHANGED_THEN_REMOVED = "log {}: changed or added, and then taken by an erasure or a pruning"
    REMOVED = "log {}: removed, with no signed entry"
    ADDED = "log {}: added (no valid signature covers it)"
    RETURNED = "log {}: added again after it was erased"
    FALSELY_ERASED = "log {}: falsely marked as erased"
    UNPROVEN = "log {}: unproven (it or a log stored with it was altered, together with its leaf)"

    RECORD_CHANGED = "record {}: changed"
    RECORD_CHANGED_THEN_REMOVED = "record {}: changed or added, and then taken by a removal"
    RECORD_REMOVED = "record {}: removed, with no signed entry"
    RECORD_ADDED = "record {}: added (no valid signature covers it)"
    RECORD_RETURNED = "record {}: added again after it was removed"

    LEAF_DAMAGED = "ledger: leaf {} was altered"
    LEAF_MISSING = "ledger: leaf {} is missing"
    LEAF_UNSIGNED = "ledger: no valid signature covers leaf {}"
    LEAF_UNPROVEN = "ledger: leaf {}, or one stored with it, was altered"
    CHECKPOINT_MISSING = "ledger: a valid checkpoint of size {} is missing"
    CHECKPOINT_DAMAGED = "ledger: the checkpoint of size {} has a wrong signature"
    CHECKPOINT_FOREIGN = "ledger: the checkpoint of size {} names a key that is not trusted"
    CHECKPOINT_FORKED = "ledger: the checkpoint of size {} belongs to another history"
    TAIL_CUT = "ledger: its tail was cut, or it was rebuilt: the saved checkpoint has size {}"
    REBUILT = "ledger: its history was rebuilt: it lacks the saved checkpoint of size {}"


class Violation(NamedTuple):
    """What a verification found. It holds numbers, and never text from the database."""

    fault: Fault
    number: int | None
    record: RecordEntry | None = None
    """The signed entry of the record at fault, which says what that is."""

    def __str__(self) -> str:
        name = "?" if self.number is None else str(self.number)
        if self.record:
            what = _RECORD_NAMES[self.record.kind].format(self.record.log)
            name = f"{name} ({what})"
        return self.fault.value.format(name)

    @property
    def log_id(self) -> int | None:
        return self.number if self.fault.value.startswith("log") else None


def violation(fault: Fault, number: object) -> Violation:
    """Return a violation for a number read from a column that may have been edited."""
    return Violation(fault, number if type(number) is int else None)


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
    """Verifies the leaves that each checkpoint added, and names the rows that were changed.

    Batches must come in order. Log ids rise with the leaves, which tells whose leaf was lost.
    """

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
        # If just one leaf cannot be proved, it must be the one that was changed.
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
        is_removed = isinstance(entry, RecordEntry) and self._checker.removal_of(leaf) is not None
        is_falsely_removed = leaf.erased_by is not None and not is_removed
        if state.current != state.signed or leaf.log_id is not None or is_falsely_removed:
            yield Violation(Fault.LEAF_DAMAGED, leaf.index)
        if isinstance(entry, Removal):
            yield from self._check_removal(entry)
        elif isinstance(entry, RecordEntry) and not is_removed:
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
            back = sa.select(table.c.id).where(among(self._connection, table.c.id, ids))
            yield from (violation(fault, each) for each in self._connection.scalars(back))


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
                if not (isinstance(entry, str) and isinstance(parse_entry(entry), RecordEntry)):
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
            if found.setdefault(state.leaf.index, state) is not state:  # two rows, one index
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
