"""Marks the turns beside a removed one, so that a later turn can say that a source may be gone."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from agentaudit.shared.store.history import same_conversation
from agentaudit.shared.store.rows import among
from agentaudit.shared.store.tables import history_gaps, logs


class Turn(NamedTuple):
    conversation_id: str
    user_id: str
    position: int


def mark_gaps(connection: sa.Connection, log_ids: Sequence[int], turns: Iterable[Turn]) -> None:
    """Move the marks of deleted logs to their neighbours. Nothing of the logs is kept."""
    connection.execute(
        history_gaps.delete().where(among(connection, history_gaps.c.log_id, log_ids))
    )
    marks = set()
    for turn in turns:
        others = sa.select(logs.c.id).where(*same_conversation(turn)).limit(1)
        later = others.where(logs.c.position > turn.position).order_by(logs.c.position)
        earlier = others.where(logs.c.position < turn.position).order_by(logs.c.position.desc())
        marks |= {(log_id, "before") for log_id in connection.scalars(later)}
        marks |= {(log_id, "after") for log_id in connection.scalars(earlier)}
    for log_id, side in marks:
        mark = sa.select(history_gaps).filter_by(log_id=log_id, side=side)
        if connection.execute(mark).first() is None:
            connection.execute(history_gaps.insert().values(log_id=log_id, side=side))
