"""What a verification can find. A violation holds numbers, and never text from the database."""

from enum import Enum
from typing import NamedTuple

from agentaudit.shared.ledger.entry import Record

_RECORD_NAMES = {
    "feedback": "a note: feedback on log {}",
    "review": "a note: a review of log {}",
    "hold": "a hold",
    "access": "a batch of accesses",
}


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
    fault: Fault
    number: int | None
    record: Record | None = None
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
