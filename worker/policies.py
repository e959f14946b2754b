"""Putting a policy in force. One transaction seals it, and has the old logs checked by it."""

from datetime import UTC, datetime

from agentaudit.shared.errors import SetupError
from agentaudit.shared.policy.expressions import environment
from agentaudit.shared.policy.model import NO_POLICY
from agentaudit.shared.store.database import write_transaction
from agentaudit.shared.store.policies import policy_in_force
from agentaudit.shared.store.spellings import keyed
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.derived.builder import follow_policy
from agentaudit.worker.ledger import Ledger
from agentaudit.worker.records import NewRecord, add_record

DEMO = "agentaudit demo"  # who applies the demo's policy, which never replaces a person's


def apply_policy(context: WorkerContext, text: str, by: str) -> int | None:
    """Seal a text that `check_policy` has passed. Return its number, or None for no change."""
    with write_transaction(context.engine) as connection:
        before = policy_in_force(connection, context.signer.trusted_keys())
        if before.text == text and not before.changed:
            return None
        if by == DEMO and before.by != DEMO and (before.number >= 0 or not text):
            return None
        content = {"text": text, "by": keyed(connection, context.redactor.identifier(by))}
        ledger = Ledger(connection, context.signer)
        number = add_record(connection, ledger, NewRecord("policy", content, datetime.now(UTC)))
        ledger.seal()
        follow_policy(connection)
    return number


def require_library(context: WorkerContext) -> None:
    """Raise SetupError if a policy is in force, and this process could not run it."""
    with context.engine.connect() as connection:
        if policy_in_force(connection).policy == NO_POLICY:
            return
    try:
        environment()
    except SetupError:
        if apply_policy(context, "", DEMO) is None:  # a killed demo leaves its policy behind
            raise
