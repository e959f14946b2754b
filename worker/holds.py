"""Placing and releasing holds. Both are sealed, and neither entry names the person."""

from datetime import UTC, datetime

from agentaudit.shared.errors import AuditError
from agentaudit.shared.store.database import write_transaction
from agentaudit.shared.store.holds import Subject, checked_holds, keyed_identity
from agentaudit.shared.store.lookup import stored_spelling
from agentaudit.shared.store.spellings import keyed
from agentaudit.shared.values.text import clean_text
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.records import NewRecord, seal_record
from agentaudit.worker.removal.rows import remove_records


def place_hold(context: WorkerContext, subject: Subject, given: str, reason: str, by: str) -> int:
    """Place a hold on a user or a conversation, and return its number."""
    if not given:  # it is what every log without one has
        raise AuditError(f"The {subject} id is empty.")
    if not reason.strip():
        raise AuditError("The reason is empty. Say why these logs must be kept.")
    reason = context.redactor.text(clean_text(reason))
    with write_transaction(context.engine) as connection:
        subject_id = stored_spelling(connection, context.redactor, f"{subject}_id", given)
        content = {
            "id": subject_id,
            "keyed": keyed_identity(connection, subject, subject_id),
            "reason": reason,
            "by": keyed(connection, context.redactor.identifier(by)),
        }
        record = NewRecord("hold", content, datetime.now(UTC), value=subject)
        return seal_record(connection, context.signer, record)


def release_hold(context: WorkerContext, number: int) -> None:
    """Remove a hold's row, and with it the id and the reason. A signed entry says so."""
    with write_transaction(context.engine) as connection:
        holds = checked_holds(connection, context.signer.trusted_keys())
        if number not in [hold.number for hold in holds]:
            raise AuditError(f"No hold {number} is in force. See `agentaudit hold list`.")
        remove_records(connection, context, "release", [number])
