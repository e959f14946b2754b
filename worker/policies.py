"""Putting a policy in force. One transaction seals it, and has the old logs checked by it."""

from datetime import UTC, datetime

import sqlalchemy as sa

from agentaudit.shared.policy.expressions import environment
from agentaudit.shared.policy.model import NO_POLICY
from agentaudit.shared.store.database import write_transaction
from agentaudit.shared.store.policies import policy_in_force
from agentaudit.shared.store.spellings import keyed
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.derived.builder import follow_policy
from agentaudit.worker.ledger import Ledger
from agentaudit.worker.records import NewRecord, add_record


def apply_policy(context: WorkerContext, text: str, by: str) -> int | None:
    """Seal a text that `check_policy` has passed. Return its number, or None if it is in force."""
    with write_transaction(context.engine) as connection:
        before = policy_in_force(connection, context.signer.trusted_keys())
        if before.text == text and not before.changed:
            return None
        content = {"text": text, "by": keyed(connection, context.redactor.identifier(by))}
        ledger = Ledger(connection, context.signer)
        number = add_record(connection, ledger, NewRecord("policy", content, datetime.now(UTC)))
        ledger.seal()
        follow_policy(connection)
    return number


def require_library(engine: sa.Engine) -> None:
    """Raise SetupError if a policy is in force, and this process could not run it."""
    with engine.connect() as connection:
        if policy_in_force(connection).policy != NO_POLICY:
            environment()
