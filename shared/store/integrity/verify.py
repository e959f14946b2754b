"""Verifying the whole ledger: one pass over one snapshot, with one batch in memory at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.ledger.checkpoint import Checkpoint
from agentaudit.shared.ledger.merkle import Frontier
from agentaudit.shared.ledger.trust import TrustedKeys
from agentaudit.shared.store.integrity.batches import BatchVerifier, Place
from agentaudit.shared.store.integrity.checker import IntegrityChecker
from agentaudit.shared.store.integrity.stored import (
    CHECKPOINTS,
    any_text,
    is_index,
    leaves_with_logs,
)
from agentaudit.shared.store.integrity.violations import Fault, Violation, violation
from agentaudit.shared.store.tables import checkpoints, leaves, logs

ROWS_AT_ONCE = 32  # few, since a log may have 16 MiB

_WITHOUT_LEAF = (
    sa.select(logs.c.id).where(~sa.exists().where(leaves.c.log_id == logs.c.id)).order_by(logs.c.id)
)


class Verification:
    """Read `violations` once, on a connection of `snapshot`. The counts are complete after that.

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
        self._judge = BatchVerifier(connection, IntegrityChecker(connection, keys))
        self._tree: Frontier | None = Frontier()  # None once a hash is beyond recovery
        self._places = self._read_places()
        self._next: Place | None = None
        self.size = 0
        self.logs = 0
        self.erased = 0
        self.signers: set[str] = set()

    def violations(self) -> Iterator[Violation]:
        saved_is_there = self._saved is None or self._saved.size == 0
        with any_text(self._connection):
            self._next = next(self._places, None)
            for row in self._stream(CHECKPOINTS.order_by(checkpoints.c.size)):
                checkpoint = Checkpoint(**row)
                if fault := self._fault_of(checkpoint):
                    yield violation(fault, checkpoint.size)
                else:
                    yield from self._check(checkpoint)
                    saved_is_there |= checkpoint == self._saved
            yield from map(_unsigned, self._take(before=None))
            for row in self._stream(_WITHOUT_LEAF):
                if row["id"] not in self._judge.relinked:
                    yield violation(Fault.ADDED, row["id"])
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
            self._judge.note_lost(checkpoint.start - self.size)
            self._tree = None
        found: dict[int, Place] = {}
        for place in self._take(before=checkpoint.size):
            if found.setdefault(place.leaf.index, place) is not place:  # a key was dropped
                yield _unsigned(place)
        places = [
            found.get(i) or Place.missing(i) for i in range(checkpoint.start, checkpoint.size)
        ]
        yield from self._judge.judge(checkpoint, places)
        yield from self._check_tree(checkpoint, places)
        self.size = checkpoint.size
        self.signers.add(checkpoint.public_key)
        self.logs += sum(not place.is_entry and place.now is not None for place in places)
        self.erased += sum(place.leaf.erased_by is not None for place in places)

    def _check_tree(self, checkpoint: Checkpoint, places: Sequence[Place]) -> Iterator[Violation]:
        """The nodes and the root. They build on all before them, so only a first fault is told."""
        for place in places:
            if self._tree is None or place.signed is None:
                self._tree = None
                return
            if self._tree.append(place.signed) != place.leaf.hashes and not place.is_missing:
                yield Violation(Fault.LEAF_DAMAGED, place.leaf.index)
        if self._tree and self._tree.root().hex() != checkpoint.root:
            yield Violation(Fault.CHECKPOINT_FORKED, checkpoint.size)
            self._tree = None

    def _take(self, before: int | None) -> Iterator[Place]:
        while place := self._next:
            if before is not None and not (
                is_index(place.leaf.index) and place.leaf.index < before
            ):
                return
            self._next = next(self._places, None)
            self._on_leaf()
            yield place

    def _read_places(self) -> Iterator[Place]:
        query = leaves_with_logs(self._connection.dialect.name).order_by(leaves.c.leaf_index)
        yield from map(Place.of, self._stream(query))

    def _stream(self, query: sa.Select[Any]) -> Iterator[sa.RowMapping]:
        with self._connection.execute(query.execution_options(yield_per=ROWS_AT_ONCE)) as rows:
            yield from rows.mappings()


def _unsigned(place: Place) -> Violation:
    if place.now is not None and not place.is_entry:
        return violation(Fault.ADDED, place.log_id)
    return violation(Fault.LEAF_UNSIGNED, place.leaf.index)
