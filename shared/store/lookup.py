"""Finding logs by their ids."""

from collections.abc import Sequence
from functools import cache

import sqlalchemy as sa

from agentaudit.shared.errors import SetupError
from agentaudit.shared.redaction import Redactor
from agentaudit.shared.redaction.markers import is_pseudonym
from agentaudit.shared.runs.event import INTERRUPTED
from agentaudit.shared.runs.ids import read_id
from agentaudit.shared.runs.linked import addition_id, addition_range, first_event_id
from agentaudit.shared.runs.outcomes import EventStatus
from agentaudit.shared.store.database import open_database
from agentaudit.shared.store.integrity.stored import any_text
from agentaudit.shared.store.rows import among_listed, listed
from agentaudit.shared.store.spellings import identity, spellings
from agentaudit.shared.store.tables import logs
from agentaudit.shared.system.settings import Settings
from agentaudit.shared.values.text import has_surrogate

_NAMES = sa.select(logs.c.event_id, logs.c.scenario_id).where(logs.c.id == sa.bindparam("id"))
_LINKED = sa.select(logs.c.id, logs.c.event_id).where(
    (logs.c.event_id == sa.bindparam("first"))
    | logs.c.event_id.between(sa.bindparam("low"), sa.bindparam("high")),
    logs.c.scenario_id.concat("") == sa.bindparam("scenario"),  # `concat` keeps it off this index
)


def find_stored(connection: sa.Connection, event_id: str) -> EventStatus | None:
    named = logs.c.event_id.in_(spellings(connection, "event_id", event_id))
    query = sa.select(logs.c.id, logs.c.scenario_id).where(named)
    row = connection.execute(query).first()
    return row and EventStatus(event_id, "stored", row.id, scenario_id=row.scenario_id)


def linked_ids(connection: sa.Connection, log_id: int) -> list[int]:
    """Return the other logs of a log's run, oldest first. They share its scenario."""
    with any_text(connection):
        own = connection.execute(_NAMES, {"id": log_id}).first()
    if own is None or not all(isinstance(text, str) and not has_surrogate(text) for text in own):
        return []  # only an edit leaves what no query can name
    first = first_event_id(own.event_id)
    low, high = addition_range(first)
    given = {"first": first, "low": low, "high": high, "scenario": own.scenario_id}
    with any_text(connection):
        rows = connection.execute(_LINKED, given).all()
    return sorted(n for n, event_id in rows if n != log_id and first_event_id(event_id) == first)


def linked_to_any(connection: sa.Connection, log_ids: Sequence[int]) -> set[int]:
    """Return the logs whose counts may change when these arrive or are removed."""
    parts = connection.scalars(_parts(connection.dialect.name), listed(log_ids)).all()
    return {one for part in parts for one in linked_ids(connection, part)}


@cache
def _parts(database: str) -> sa.Executable:
    is_part = logs.c.event_id.like(addition_id("%", "%")) | (logs.c.status == INTERRUPTED)
    return sa.select(logs.c.id).where(among_listed(database, logs.c.id), is_part)


def stored_status(settings: Settings, event_id: str) -> EventStatus | None:
    """`find_stored` for a process that keeps no engine. A database out of reach knows nothing."""
    try:
        engine = open_database(settings, readonly=True)
        try:
            with engine.connect() as connection:
                return find_stored(connection, event_id)
        finally:
            engine.dispose()
    except (SetupError, sa.exc.SQLAlchemyError):
        return None


def stored_spelling(connection: sa.Connection, redactor: Redactor, field: str, given: str) -> str:
    """Return an id as a sender spells it. The worker may redact less than this process does."""
    given = read_id(given)
    if is_pseudonym(given):
        return identity(connection, field, given)
    if connection.scalar(sa.exists().where(logs.c[field] == given).select()):
        return given
    return redactor.identifier(given)
