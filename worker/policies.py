"""Putting a policy in force. One transaction seals it, and has the old logs checked by it."""

from datetime import UTC, datetime

from agentaudit.shared.store.database import write_transaction
from agentaudit.shared.store.policies import policy_in_force
from agentaudit.shared.store.spellings import keyed
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.derived.builder import follow_policy
from agentaudit.worker.records import NewRecord, seal_record


def apply_policy(context: WorkerContext, text: str, by: str) -> int | None:
    """Seal a text that `check_policy` has passed. Return its number, or None for no change."""
    with write_transaction(context.engine) as connection:
        before = policy_in_force(connection, context.signer.trusted_keys())
        if before.text == text and not before.changed:
            return None
        content = {"text": text, "by": keyed(connection, context.redactor.identifier(by))}
        seal_record(connection, context.signer, NewRecord("policy", content, datetime.now(UTC)))
        follow_policy(connection)
    return before.number + 1


def require_library(context: WorkerContext) -> None:
    with context.engine.connect() as connection:
        policy_in_force(connection).policy.require_library()
