"""Reading notes, and who was shown which logs. The caller has checked that it may see the logs."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import chain
from typing import Any, NamedTuple

import sqlalchemy as sa
from pydantic import ValidationError

from agentaudit.shared.access.record import Access
from agentaudit.shared.intake.notes import FIELD_NAMES, NoteKind
from agentaudit.shared.ledger.checkpoint import TrustedKeys
from agentaudit.shared.store.integrity.checker import changed_records
from agentaudit.shared.store.integrity.stored import any_text, records_unlike_their_entries
from agentaudit.shared.store.lookup import linked_ids
from agentaudit.shared.store.rows import among
from agentaudit.shared.store.tables import logs, records
from agentaudit.shared.values.jsontext import Json


@dataclass(frozen=True)
class StoredNote:
    id: int
    note_id: str
    log_id: int
    kind: NoteKind
    value: Json
    """The rating, the verdict or the score."""
    text: str
    by: str
    """The reviewer's name or, for feedback, the run's user. Empty if there is none."""
    at: datetime
    claimed_by: str | None
    """The name that it came with, in place of `by`, if the web app did not vouch for it."""
    account: dict[str, str] | None = None
    """The `issuer` and `sub` of a reviewer who used single sign-on."""
    name: str = ""
    label: str = ""
    """Only a score has these two."""

    @property
    def topic(self) -> str:
        """A later note with the same topic replaces it."""
        return f"score:{self.name}" if self.kind == "score" else self.kind

    @property
    def counts(self) -> bool:
        """An agent may pass feedback on, but may not judge its own runs."""
        return self.kind != "review" or self.claimed_by is None

    def to_json(self, changed: bool) -> dict[str, Json]:
        value_name, text_name = FIELD_NAMES[self.kind]
        common = {"id": self.id, "kind": self.kind, "by": self.by, "at": self.at}
        common |= {name: text for name in ("name", "label") if (text := getattr(self, name))}
        fields: dict[str, Json] = common | {value_name: self.value, text_name: self.text}
        if self.claimed_by is not None:
            fields["claimed_by"] = self.claimed_by
        if self.account:
            fields["account"] = self.account
        return fields | {"changed": True} if changed else fields


def read_notes(connection: sa.Connection, log_ids: Iterable[int]) -> dict[int, list[StoredNote]]:
    """Return each log's notes, oldest first."""
    found: dict[int, list[StoredNote]] = {log_id: [] for log_id in log_ids}
    query = sa.select(records).where(among(connection, records.c.log_id, list(found)))
    for row in connection.execute(query.order_by(records.c.created_at, records.c.id)):
        if row.kind in FIELD_NAMES:
            found[row.log_id].append(_note_of(row))
    return found


def read_comments(connection: sa.Connection, log_ids: Iterable[int]) -> dict[int, list[str]]:
    found = read_notes(connection, log_ids)
    return {log_id: [note.text for note in notes if note.text] for log_id, notes in found.items()}


def latest_notes(notes: Iterable[StoredNote]) -> dict[str, StoredNote]:
    """Return the note of each topic that stands, of one log's notes."""
    return {note.topic: note for note in notes if note.counts}


def read_scores(connection: sa.Connection, log_id: int) -> dict[str, Json]:
    """Return the latest value of each of a run's scores, on whichever of its logs."""
    found = read_notes(connection, [log_id, *linked_ids(connection, log_id)])
    notes = sorted(chain(*found.values()), key=lambda note: (note.at, note.id))
    return {note.name: note.value for note in notes if note.kind == "score"}


def notes_as_json(
    connection: sa.Connection, keys: TrustedKeys, log_ids: Iterable[int]
) -> dict[int, list[dict[str, Json]]]:
    """Return each log's notes for a reply or an export. An edited one is marked `changed`."""
    found = read_notes(connection, log_ids)
    changed = changed_records(connection, keys, [n.id for notes in found.values() for n in notes])
    return {
        log_id: [note.to_json(note.id in changed) for note in notes]
        for log_id, notes in found.items()
    }


def stored_note_ids(connection: sa.Connection, note_ids: Iterable[str]) -> set[str]:
    return set(connection.scalars(sa.select(records.c.key).where(records.c.key.in_(note_ids))))


def _note_of(row: sa.Row[Any]) -> StoredNote:
    """Read a row, also one that was edited in the database."""
    content = row.content if isinstance(row.content, dict) else {"text": row.content}
    text, by = str(content.get("text", "")), str(content.get("by", ""))
    claim = str(content["claimed_by"]) if "claimed_by" in content else None
    account = content["account"] if isinstance(content.get("account"), dict) else None
    value, name, label = str(row.value), "", str(content.get("label", ""))
    if row.kind == "score":  # its name is in the column, where a query can find it
        value, name = content.get("value", ""), value
    stored = (row.id, str(row.key), row.log_id, row.kind, value)
    return StoredNote(*stored, text, by, row.created_at, claim, account, name, label)


def read_access_records(
    connection: sa.Connection, before: datetime | None = None
) -> Iterator[tuple[int, list[Access]]]:
    """Yield each record's id and its accesses. An edited record may have none."""
    query = sa.select(records.c.id, records.c.content).where(records.c.kind == "access")
    if before:
        query = query.where(records.c.created_at < before)
    query = query.order_by(records.c.created_at).execution_options(yield_per=100)
    with connection.execute(query) as rows:
        for record_id, content in rows:
            accesses = []
            with suppress(ValidationError, TypeError):
                accesses = [Access.model_validate(item) for item in content]
            yield record_id, accesses


def logs_shown(access: Access, log_ids: Sequence[int]) -> list[int]:
    """Return those of the ids, which must be sorted, that the access showed."""
    shown: list[int] = []
    for first, last in access.logs:
        shown += log_ids[bisect_left(log_ids, first) : bisect_right(log_ids, last)]
    return shown


class Look(NamedTuple):
    access: Access
    log_ids: list[int]
    """Those of the logs asked about that it showed or, if it has an extent, may have counted."""
    record_id: int


def accesses_to(connection: sa.Connection, log_ids: Sequence[int]) -> list[Look]:
    """Return each access to any of these logs, oldest first."""
    log_ids = sorted(log_ids)
    query = sa.select(logs.c.id, logs.c.created_at, logs.c.scenario_id)
    found = {}
    with any_text(connection):
        rows = connection.execute(query.where(among(connection, logs.c.id, log_ids)))
        places = {log_id: (created_at, str(scenario)) for log_id, created_at, scenario in rows}
        for record_id, accesses in read_access_records(connection):
            for access in accesses:
                shown = logs_shown(access, log_ids)
                if extent := access.extent:  # a log that was erased may have been anywhere
                    shown = [
                        one for one in shown if one not in places or extent.holds(*places[one])
                    ]
                if shown:
                    found[access.access_id, access.claimed_by] = Look(access, shown, record_id)
    return sorted(found.values(), key=lambda look: look.access.at)


def changed_access_records(
    connection: sa.Connection, keys: TrustedKeys, looks: Iterable[Look]
) -> set[int]:
    """Return the ids of the access records that were edited or deleted.

    An edit may take a log out of a record, so all are hashed. Checking a signature takes much
    longer, and is done for the records of these looks.
    """
    with any_text(connection):
        unlike = set(records_unlike_their_entries(connection, "access"))
    return unlike | changed_records(connection, keys, {look.record_id for look in looks} - unlike)
