"""Which logs a removal is for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, Self

import sqlalchemy as sa

from agentaudit.shared.errors import AuditError
from agentaudit.shared.formats.otlp.spans import trace_key_of
from agentaudit.shared.ledger.leaf import RemovalKind
from agentaudit.shared.store.conversations import Runs, anonymous_turns, own_conversations
from agentaudit.shared.store.holds import Hold, Subject, is_held, read_holds
from agentaudit.shared.store.integrity.stored import any_text, is_index
from agentaudit.shared.store.lookup import linked_ids
from agentaudit.shared.store.spellings import identity, spellings
from agentaudit.shared.store.tables import ID_BITS, leaves, logs, position_of

RETENTION_GRACE = timedelta(days=1)


@dataclass(frozen=True)
class Selection:
    kind: RemovalKind
    where: sa.ColumnElement[bool]
    owner: tuple[str, str] | None = None
    """The field that names the person or conversation, and its value."""
    before: datetime | None = None
    """The cutoff of a removal by age."""

    @classmethod
    def of_owner(cls, connection: sa.Connection, kind: Subject, given: str) -> Self:
        if not given:  # it is what every log without one has
            raise AuditError(f"The {kind} id is empty.")
        field = f"{kind}_id"
        return cls(kind, logs.c[field].in_(spellings(connection, field, given)), (field, given))

    @classmethod
    def of_log(cls, connection: sa.Connection, log_id: int) -> Self:
        """Select a log and those that add to it, such as its late end."""
        known = (sa.exists().where(column == log_id) for column in (logs.c.id, leaves.c.log_id))
        if not (is_index(log_id) and connection.scalar(sa.select(sa.or_(*known)))):
            raise AuditError(f"There is no log {log_id}.")
        linked = linked_ids(connection, log_id)
        late = linked if all(other > log_id for other in linked) else []
        return cls("log", logs.c.id.in_([log_id, *late]))

    @classmethod
    def older_than(cls, days: float, kind: Literal["prune", "retention"]) -> Self:
        """Select by when the run happened. Retention spares what has only just been stored."""
        try:
            cutoff = datetime.now(UTC) - timedelta(days=days)
        except OverflowError:
            return cls(kind, sa.false())
        last_position = position_of(cutoff, 2**ID_BITS - 1)
        where = (logs.c.position <= last_position) & (logs.c.created_at < cutoff)
        if kind == "retention":  # its sender's clock may be wrong
            where &= logs.c.stored_at < max(cutoff, datetime.now(UTC) - RETENTION_GRACE)
        return cls(kind, where, before=cutoff)

    def count(self, connection: sa.Connection) -> int:
        """Return how many logs a removal would take."""
        query = sa.select(sa.func.count(logs.c.id)).where(self.with_parts(connection))
        return connection.execute(query.where(~held_logs(connection))).scalar_one()

    def holds(self, connection: sa.Connection) -> dict[Hold, int]:
        """Return the holds that stand in the way, with how many of these logs each covers."""
        where, found = self.with_parts(connection), {}
        for hold in read_holds(connection):
            query = sa.select(sa.func.count(logs.c.id)).where(where, _covered(connection, hold))
            count = connection.execute(query).scalar_one()
            if count or self.owns(connection, {hold.field: hold.subject_id}):
                found[hold] = count
        return found

    def is_refused(self, connection: sa.Connection) -> bool:
        """Return whether this is an erasure of which holds leave nothing to do."""
        return self.before is None and bool(self.holds(connection)) and not self.count(connection)

    def with_parts(self, connection: sa.Connection) -> sa.ColumnElement[bool]:
        """Return `where`, and the logs that name no owner and yet are the owner's."""
        parts = self.trace_parts(connection, self.later_parts(connection))
        anonymous = anonymous_turns(connection, self.own_conversations(connection))
        return self.where | parts.where | anonymous

    def own_conversations(self, connection: sa.Connection, coming: Runs = ()) -> list[str]:
        """Return the conversations whose only user is the owner."""
        if self.kind != "user" or not (self.owner and self.owner[1]):
            return []
        return own_conversations(connection, self.owner[1], coming)

    def later_parts(self, connection: sa.Connection) -> list[str]:
        """Return the event ids of the owner's logs that may be a later part of a trace."""
        if self.owner is None:
            return []
        query = sa.select(logs.c.event_id).where(self.where, logs.c.event_id.like("_" * 32 + "-%"))
        with any_text(connection):
            return list(connection.scalars(query))

    def trace_parts(self, connection: sa.Connection, event_ids: Iterable[object]) -> Self:
        """Return the logs that name no owner, of the traces that these events are parts of.

        A trace may be stored in parts, of which only a later one says whose it is.
        """
        log_ids: list[int] = []
        if self.owner:
            anonymous = sa.select(logs.c.id, logs.c.event_id, logs.c[self.owner[0]].label("owner"))
            for key in filter(None, set(map(trace_key_of, event_ids))):
                near = anonymous.where(logs.c.event_id.between(key, key + "z"))
                with any_text(connection):
                    rows = connection.execute(near).all()
                log_ids += [r.id for r in rows if not r.owner and trace_key_of(r.event_id) == key]
        listed = sa.bindparam(None, log_ids, sa.BigInteger, expanding=True, literal_execute=True)
        return type(self)(self.kind, logs.c.id.in_(listed))

    def owns(self, connection: sa.Connection, run: Mapping[str, Any]) -> bool:
        """Tell if an event, which may be anything that was enqueued, names the owner."""
        if self.owner is None:
            return False
        field, given = self.owner
        return identity(connection, field, run.get(field)) == identity(connection, field, given)


def held_logs(connection: sa.Connection) -> sa.ColumnElement[bool]:
    """Return the condition that some hold covers a log."""
    holds = read_holds(connection)
    # By subject, since SQLite limits the depth of an expression.
    groups = ([h for h in holds if h.subject == subject] for subject in ("user", "conversation"))
    return sa.or_(sa.false(), *(_covered(connection, *group) for group in groups if group))


def _covered(connection: sa.Connection, *holds: Hold) -> sa.ColumnElement[bool]:
    """Return the logs that erasing the subjects of these holds, all of one kind, would take."""
    subject = holds[0].subject
    return Selection(subject, is_held(connection, holds), (f"{subject}_id", "")).with_parts(
        connection
    )
