"""Which logs a removal is for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, Self

import sqlalchemy as sa

from agentaudit.shared.errors import AuditError
from agentaudit.shared.event import Intake, id_key
from agentaudit.shared.ledger.entry import RemovalKind
from agentaudit.shared.spans import addition_prefix
from agentaudit.shared.store.integrity.stored import any_text, is_index
from agentaudit.shared.store.tables import ID_BITS, leaves, logs, position_of

_TRACE_KEY = re.compile("[0-9a-f]{32}(-[0-9a-f]{16})?")


@dataclass(frozen=True)
class Selection:
    kind: RemovalKind
    where: sa.ColumnElement[bool]
    owner: tuple[str, str] | None = None
    """The field that names the person or conversation, and the `id_key` of its value."""

    @classmethod
    def of_owner(cls, kind: Literal["user", "conversation"], given: str, intake: Intake) -> Self:
        if not given:  # it is what every log without one has
            raise AuditError(f"The {kind} id is empty.")
        field = f"{kind}_id"
        return cls(kind, logs.c[field].in_(intake.lookup_ids(given)), (field, id_key(given)))

    @classmethod
    def of_log(cls, connection: sa.Connection, log_id: int) -> Self:
        """The log and, if it was made from a trace, the logs made from that trace's late spans."""
        known = (sa.exists().where(column == log_id) for column in (logs.c.id, leaves.c.log_id))
        if not (is_index(log_id) and connection.scalar(sa.select(sa.or_(*known)))):
            raise AuditError(f"There is no log {log_id}.")
        with any_text(connection):
            key = connection.scalar(sa.select(logs.c.event_id).where(logs.c.id == log_id))
        where = logs.c.id == log_id
        if isinstance(key, str) and _TRACE_KEY.fullmatch(key):
            near = logs.c.event_id.between(key, key + "z")  # which the index can answer
            late = sa.select(logs.c.id).where(
                near, logs.c.event_id.startswith(addition_prefix(key))
            )
            where = logs.c.id.in_([log_id, *connection.scalars(late)])
        return cls("log", where)

    @classmethod
    def older_than(cls, days: float, kind: Literal["prune", "retention"]) -> Self:
        """By when the run happened, not by when it was stored."""
        try:
            cutoff = datetime.now(UTC) - timedelta(days=days)
        except OverflowError:
            return cls(kind, sa.false())
        last_position = position_of(cutoff, 2**ID_BITS - 1)
        return cls(kind, (logs.c.position <= last_position) & (logs.c.created_at < cutoff))

    def count(self, connection: sa.Connection) -> int:
        return connection.execute(
            sa.select(sa.func.count(logs.c.id)).where(self.where)
        ).scalar_one()

    def owns(self, run: Mapping[str, Any]) -> bool:
        """Whether an event, which may be anything that was enqueued, names the owner."""
        if self.owner is None:
            return False
        field, key = self.owner
        return run.get(field) not in (None, "") and id_key(run[field]) == key
