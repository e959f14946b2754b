"""What an erasure leaves, so that events from before it are dropped when they arrive."""

from collections.abc import Sequence
from datetime import datetime

import sqlalchemy as sa

from agentaudit.shared.event import Event, id_key
from agentaudit.shared.tables import tombstones
from agentaudit.worker.signing import Signer

_ANY = sa.select(tombstones.c.digest).limit(1)
_AMONG = sa.select(tombstones).where(tombstones.c.digest.in_(sa.bindparam("of", expanding=True)))


def digest(signer: Signer, field: str, value: str) -> str:
    """The tombstone of an `event_id`, a `user_id` or a `conversation_id`."""
    return signer.keyed_hash(f"{field}:{id_key(value)}")


def are_erased(connection: sa.Connection, signer: Signer, events: Sequence[Event]) -> list[bool]:
    """An erased event never comes back. An erased person may: only their earlier runs go."""
    if connection.execute(_ANY).first() is None:
        return [False] * len(events)
    marks = [
        (
            digest(signer, "event_id", event["event_id"]),
            digest(signer, "user_id", event["user_id"]),
            digest(signer, "conversation_id", event["conversation_id"]),
        )
        for event in events
    ]
    rows = connection.execute(_AMONG, {"of": list({mark for three in marks for mark in three})})
    erased_at = {row.digest: row.erased_at for row in rows}
    return [
        itself in erased_at
        or any(
            datetime.fromisoformat(event["created_at"]) <= erased_at[owner]
            for owner in owners
            if owner in erased_at
        )
        for event, (itself, *owners) in zip(events, marks, strict=True)
    ]
