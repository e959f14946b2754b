"""The one write path: a log, its leaf and its search words are stored together or not at all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from agentaudit.shared import search
from agentaudit.shared.database import writing
from agentaudit.shared.event import Event, Intake
from agentaudit.shared.redaction import Redactor
from agentaudit.shared.settings import Settings
from agentaudit.shared.tables import logs, position_of
from agentaudit.worker.ledger import Ledger
from agentaudit.worker.rows import row_of
from agentaudit.worker.signing import Signer
from agentaudit.worker.tombstones import are_erased

IDENTITY = {"scenario_id": "scenario", "user_input": "question", "final_answer": "answer"}

_KNOWN = sa.select(logs.c.id, logs.c.event_id, *(logs.c[name] for name in IDENTITY)).where(
    logs.c.event_id.in_(sa.bindparam("event_ids", expanding=True))
)


class Outcome(NamedTuple):
    kind: Literal["stored", "repeated", "erased", "failed"]
    log_id: int | None = None
    error: str = ""


@dataclass(frozen=True)
class Draft:
    """All the work on a redacted event that needs no lock."""

    event: Event
    row: dict[str, Any]
    words: Any

    @classmethod
    def of(cls, event: Event) -> "Draft":
        return cls(event, row_of(event), search.document(event))


class LogWriter:
    def __init__(self, settings: Settings, engine: sa.Engine) -> None:
        self.settings = settings
        self.engine = engine
        self.redactor = Redactor(settings)
        self.intake = Intake(settings, self.redactor)
        self.signer = Signer(settings)

    def store(self, drafts: Sequence[Draft]) -> list[Outcome]:
        with writing(self.engine) as connection:
            return self.write(connection, drafts)

    def write(self, connection: sa.Connection, drafts: Sequence[Draft]) -> list[Outcome]:
        """Store the drafts inside a transaction of `writing`, each event id once."""
        if not drafts:
            return []
        events = [draft.event for draft in drafts]
        found = connection.execute(_KNOWN, {"event_ids": [event["event_id"] for event in events]})
        known: dict[str, Mapping[Any, Any]] = {row["event_id"]: row for row in found.mappings()}
        ledger = Ledger(connection, self.signer)
        now = datetime.now(UTC)
        rows, words, outcomes = [], {}, []

        for draft, erased in zip(drafts, are_erased(connection, self.signer, events), strict=True):
            if earlier := known.get(draft.event["event_id"]):
                outcomes.append(self._compare(earlier, draft.row))
            elif erased:
                outcomes.append(Outcome("erased"))
            else:
                log_id = ledger.next_log_id
                position = position_of(draft.row["created_at"], log_id)
                row = {**draft.row, "id": log_id, "position": position, "stored_at": now}
                ledger.add_log(row)
                rows.append(row)
                words[position] = draft.words
                known[row["event_id"]] = row
                outcomes.append(Outcome("stored", log_id))

        if rows:
            connection.execute(logs.insert(), rows)
            search.add(connection, words)
            ledger.seal()
        return outcomes

    def _compare(self, stored: Mapping[Any, Any], sent: Mapping[str, Any]) -> Outcome:
        """The stored side is redacted again, since today's rules may remove more."""
        for name, label in IDENTITY.items():
            again = self.redactor.identifier if name == "scenario_id" else self.redactor.text
            if stored[name] != sent[name] and again(stored[name]) != sent[name]:
                error = f"This event_id is stored already, with another {label}. Use a new id."
                return Outcome("failed", error=error)
        return Outcome("repeated", stored["id"])


def is_outage(error: BaseException) -> bool:
    """Whether the database is to blame, so that the same events will go in once it is mended."""
    if not isinstance(error, sa.exc.DBAPIError):
        return isinstance(error, sa.exc.TimeoutError)
    if sqlstate := getattr(error.orig, "sqlstate", None):
        # PostgreSQL's classes for bad data, a constraint, a limit and a trigger's refusal.
        return sqlstate[:2] not in ("22", "23", "54", "P0")
    return not isinstance(error, sa.exc.DataError | sa.exc.IntegrityError)
