"""Judging the leaves that one checkpoint added: which are as signed, and who is to blame."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import sqlalchemy as sa

from agentaudit.shared.ledger.checkpoint import Checkpoint, batch_hash
from agentaudit.shared.ledger.entry import Removal
from agentaudit.shared.ledger.leaf import entry_hash
from agentaudit.shared.store.integrity.checker import IntegrityChecker
from agentaudit.shared.store.integrity.stored import Leaf, stored_hash, stored_log
from agentaudit.shared.store.integrity.violations import Fault, Violation, violation
from agentaudit.shared.store.tables import leaves, logs


@dataclass(slots=True)
class Place:
    """A place in the tree, and three hashes that are equal unless someone has edited it."""

    leaf: Leaf  # its hash is what the database says
    log_id: Any = None
    is_entry: bool = False
    now: bytes | None = None  # of the log or entry as it is now; None if that is gone
    signed: bytes | None = None  # what the checkpoint proves; None if nothing can be proved

    @classmethod
    def of(cls, row: Mapping[Any, Any]) -> Self:
        """From a row of `leaves_with_logs`."""
        leaf = Leaf.of(row)
        entry = entry_hash(leaf.entry) if isinstance(leaf.entry, str) else None
        if entry and (leaf.log_id is None or entry == leaf.hash):
            return cls(leaf, is_entry=True, now=entry)
        return cls(leaf, leaf.log_id, now=None if row["id"] is None else stored_hash(row))

    @classmethod
    def missing(cls, index: int) -> Self:
        return cls(Leaf(index, None, None, None, None))

    @property
    def is_missing(self) -> bool:
        return self.leaf.hashes is None


class BatchVerifier:
    """Takes the batches in order, since log ids rise with the leaves and so fill their gaps."""

    def __init__(self, connection: sa.Connection, checker: IntegrityChecker) -> None:
        self._connection = connection
        self._checker = checker
        self._last_id = 0
        self._lost = 0  # leaves that went with their checkpoint, since the last sound log
        self._awaited: set[object] = set()  # entries that erased leaves point to
        self.relinked: set[int] = set()
        """Logs that no leaf points to any more, but whose place was found."""

    def judge(self, checkpoint: Checkpoint, places: Sequence[Place]) -> Iterator[Violation]:
        """Sets each place's `signed`."""
        for place in places:
            yield from self._identify(place)
        self._prove(checkpoint, places)
        alone = sum(place.signed is None for place in places) == 1
        for place in places:
            if place.is_entry:
                yield from self._judge_entry(place)
            else:
                yield from self._judge_log(place, alone)

    def note_lost(self, count: int) -> None:
        self._lost += count

    def _identify(self, place: Place) -> Iterator[Violation]:
        """Find out which log stood at this place, even if its leaf no longer says so."""
        leaf = place.leaf
        if place.is_entry or (place.is_missing and leaf.index in self._awaited):
            place.is_entry = True
            self._awaited.discard(leaf.index)
            return
        if leaf.erased_by is not None:
            self._awaited.add(leaf.erased_by)
        if place.now == leaf.hash or self._checker.removal_of(leaf):
            if self._lost:
                yield from self._name_lost(before=place.log_id)
            self._last_id = place.log_id
            return
        self._last_id += 1
        row = stored_log(self._connection, self._last_id)
        if row and (
            row["leaf_index"] is None if place.is_missing else stored_hash(row) == leaf.hash
        ):
            place.log_id, place.now = self._last_id, stored_hash(row)
            self.relinked.add(self._last_id)
        elif place.is_missing and not row:
            place.log_id = self._last_id

    def _name_lost(self, before: int) -> Iterator[Violation]:
        for log_id in range(self._last_id + 1, before)[: min(self._lost, 1_000_000)]:
            traces = (
                sa.exists().where(column == log_id) for column in (logs.c.id, leaves.c.log_id)
            )
            if not self._connection.scalar(sa.select(sa.or_(*traces))):
                yield Violation(Fault.REMOVED, log_id)
        self._lost = 0

    def _prove(self, checkpoint: Checkpoint, places: Sequence[Place]) -> None:
        as_now = [place.now or place.leaf.hash for place in places]
        as_stored = [place.leaf.hash for place in places]
        for hashes in (as_now, as_stored):
            if batch_hash(hashes) == checkpoint.batch:
                for place, signed in zip(places, hashes, strict=True):
                    place.signed = signed
                return
        # A leaf was lost, or recomputed along with its log. Nodes above it may clear the others.
        for place, *guesses in zip(places, as_now, as_stored, strict=True):
            for guess in set(guesses):
                if self._checker.is_included(place.leaf.index, guess, checkpoint):
                    place.signed = guess

    def _judge_log(self, place: Place, alone: bool) -> Iterator[Violation]:
        leaf = place.leaf
        if place.is_missing:
            yield Violation(Fault.LEAF_MISSING, leaf.index)
        elif leaf.entry is not None or leaf.log_id != place.log_id or type(leaf.log_id) is not int:
            yield Violation(Fault.LEAF_DAMAGED, leaf.index)
        if type(place.log_id) is not int:
            return
        if leaf.erased_by is not None and not self._checker.removal_of(leaf):
            yield Violation(Fault.FALSELY_ERASED, place.log_id)
        if place.now is None:
            if leaf.erased_by is None:
                yield Violation(Fault.REMOVED, place.log_id)
            elif place.signed is None:
                yield Violation(Fault.LEAF_UNPROVEN, leaf.index)
        elif place.now != (place.signed or leaf.hash) or (alone and place.signed is None):
            yield Violation(Fault.CHANGED, place.log_id)
        elif place.signed is None:
            yield Violation(Fault.UNPROVEN, place.log_id)

    def _judge_entry(self, place: Place) -> Iterator[Violation]:
        leaf = place.leaf
        if place.is_missing:
            yield Violation(Fault.LEAF_MISSING, leaf.index)
            return
        if place.now != place.signed or (leaf.log_id, leaf.erased_by) != (None, None):
            yield Violation(Fault.LEAF_DAMAGED, leaf.index)
        if place.now == place.signed:
            removal = Removal.model_validate_json(leaf.entry)
            yield from (Violation(Fault.CHANGED_THEN_REMOVED, each) for each in removal.altered)
            back = sa.select(logs.c.id).where(logs.c.id.in_(list(removal.logs)))
            yield from (violation(Fault.RETURNED, each) for each in self._connection.scalars(back))
