"""The policy in force: the newest record of the kind `policy`. Earlier ones stay, for auditors."""

import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache

import sqlalchemy as sa

from agentaudit.shared.ledger.checkpoint import TrustedKeys
from agentaudit.shared.policy.model import NO_POLICY, Policy
from agentaudit.shared.runs.run import NO_TIME
from agentaudit.shared.store.integrity.checker import IntegrityChecker
from agentaudit.shared.store.integrity.stored import any_text, stored_digest, stored_record
from agentaudit.shared.store.search.index import log_tools
from agentaudit.shared.store.tables import IS_POLICY_ENTRY, leaves, records
from agentaudit.shared.values import jsontext

# Either table may have lost a row behind our back, and an older policy must not return by that.
_RECORD_IDS = sa.union(
    sa.select(leaves.c.leaf_index).where(IS_POLICY_ENTRY),
    sa.select(records.c.id).where(records.c.kind == "policy"),
)


@dataclass(frozen=True)
class AppliedPolicy:
    number: int = 0
    """1 for the first that was applied, 2 for the next."""
    policy: Policy = NO_POLICY
    text: str = ""
    by: str = ""
    at: datetime = NO_TIME
    changed: bool = False
    """Whether its row was edited or deleted behind our back. All else is then left blank."""

    @property
    def fault(self) -> str:
        if not self.changed:
            return ""
        return (
            f"Policy {self.number} was changed or deleted in the database."
            " Run `agentaudit verify`, and `agentaudit policy apply` again."
        )


def applied_policies(
    connection: sa.Connection, keys: TrustedKeys | None = None
) -> Iterator[AppliedPolicy]:
    """Yield each policy that was ever applied, newest first. `keys` check its signature."""
    record_ids = sorted(connection.scalars(_RECORD_IDS))
    for number, record_id in reversed(list(enumerate(record_ids, 1))):
        yield _applied(connection, number, record_id, keys)


def policy_in_force(connection: sa.Connection, keys: TrustedKeys | None = None) -> AppliedPolicy:
    return next(applied_policies(connection, keys), AppliedPolicy())


def _applied(
    connection: sa.Connection, number: int, record_id: int, keys: TrustedKeys | None
) -> AppliedPolicy:
    checker = IntegrityChecker(connection, keys or TrustedKeys())
    with any_text(connection):
        row = stored_record(connection, record_id)
        is_sealed = row and f'"digest":"{stored_digest(row)}"' in checker.entry_text(record_id)
        if row and is_sealed and (not keys or checker.check_record(record_id).state == "intact"):
            with suppress(ValueError, TypeError, LookupError):
                return _read(number, row["content"], row["created_at"])
    return AppliedPolicy(number, changed=True)


def rule_names(connection: sa.Connection) -> set[str]:
    """Return the names of all rules that were ever in force, so that no link or alert breaks."""
    return {rule.name for one in applied_policies(connection) for rule in one.policy.rules}


def tool_names(connection: sa.Connection) -> list[str]:
    return list(connection.scalars(sa.select(log_tools.c.name).distinct()))


@lru_cache(256)
def _read(number: int, content: str, time: str) -> AppliedPolicy:
    given = jsontext.load(content)
    policy = Policy.model_validate(tomllib.loads(given["text"]))
    at = datetime.fromisoformat(f"{time}Z")
    return AppliedPolicy(number, policy, given["text"], given["by"], at)
