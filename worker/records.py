"""Writing sealed records: notes, holds and accesses. Each is a salted row and a ledger entry.

A note that arrives before its run waits for it.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from hashlib import sha256

import sqlalchemy as sa

from agentaudit.shared.intake.notes import read_note
from agentaudit.shared.ledger.leaf import EvidenceEntry, RecordEntry, RecordKind, record_digest
from agentaudit.shared.queue.payloads import (
    AccessPayload,
    EvidencePayload,
    NotePayload,
    run_named_by,
)
from agentaudit.shared.runs.event import INTERRUPTED
from agentaudit.shared.runs.ids import id_key
from agentaudit.shared.runs.outcomes import Outcome
from agentaudit.shared.store.lookup import linked_ids, linked_to_any
from agentaudit.shared.store.rows import among, columns_named
from agentaudit.shared.store.spellings import keyed, spellings, with_spellings
from agentaudit.shared.store.tables import logs, records, waiting_notes
from agentaudit.shared.values import jsontext
from agentaudit.shared.values.aliases import without_empty
from agentaudit.shared.values.jsontext import Json
from agentaudit.worker import derived, tombstones
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.ledger import Ledger, Signer

OUT_OF_SCOPE = "The note is for a run outside its sender's scope."

_ANY_WAITING = sa.select(waiting_notes.c.note_id).limit(1)
_LOG = sa.select(logs.c.id, *columns_named(["status", "scenario_id", "conversation_id", "user_id"]))


@dataclass(frozen=True)
class NewRecord:
    kind: RecordKind
    content: Json
    created_at: datetime
    value: str = ""
    key: str | None = None
    log_id: int | None = None


def seal_record(connection: sa.Connection, signer: Signer, record: NewRecord) -> int:
    """Store one record under a checkpoint of its own, and return its id."""
    ledger = Ledger(connection, signer)
    record_id = _add_record(connection, ledger, record)
    ledger.seal()
    return record_id


def _add_record(connection: sa.Connection, ledger: Ledger, record: NewRecord) -> int:
    """Insert the row and add its entry, which the caller then seals. Returns the record's id."""
    row = vars(record) | {
        "id": ledger.size,
        "salt": os.urandom(16).hex(),
        "content": jsontext.dump(record.content),
    }
    connection.execute(records.insert(), row)
    return ledger.add_entry(
        RecordEntry(kind=record.kind, digest=record_digest(row), log=record.log_id)
    )


def write_accesses(
    connection: sa.Connection, context: WorkerContext, payloads: Sequence[AccessPayload]
) -> list[Outcome]:
    """Seal a batch's accesses as one record."""
    newest = min(max(payload.access.at for payload in payloads), datetime.now(UTC))
    record = NewRecord("access", [payload.access for payload in payloads], newest)
    seal_record(connection, context.signer, record)
    return [Outcome("recorded")] * len(payloads)


def write_evidence(
    connection: sa.Connection, context: WorkerContext, payloads: Sequence[EvidencePayload]
) -> list[Outcome]:
    """Seal the digests of evidence files' manifests."""
    ledger = Ledger(connection, context.signer)
    for payload in payloads:
        entry = EvidenceEntry(kind="evidence", digest=payload.evidence)
        if payload.unconfirmed:
            entry.kind = "unconfirmed"
        ledger.add_entry(entry)
    ledger.seal()
    return [Outcome("recorded")] * len(payloads)


def write_notes(
    connection: sa.Connection, context: WorkerContext, payloads: Sequence[NotePayload]
) -> list[Outcome]:
    """Store each note once, inside a transaction of `write_transaction`."""
    ledger = Ledger(connection, context.signer)
    outcomes = [_write_note(connection, context, ledger, payload) for payload in payloads]
    ledger.seal()
    scored, judged, commented = set[int](), set[int](), set[int]()
    for payload, outcome in zip(payloads, outcomes, strict=True):
        if outcome.log_id is not None:
            (scored if payload.note["kind"] == "score" else judged).add(outcome.log_id)
            if payload.note["text"]:
                commented.add(outcome.log_id)
    derived.index_comments(connection, commented)
    derived.refresh_notes(connection, list(judged))
    derived.recheck_rules(connection, scored | linked_to_any(connection, list(scored)))
    return outcomes


def score_payloads(
    context: WorkerContext, event_id: str, scores: Sequence[Json], scenarios: Sequence[str] | None
) -> list[NotePayload]:
    """Return the notes for scores that came with a run or its spans. Sent again, none doubles."""
    payloads = []
    for number, score in enumerate(scores):
        fields = {name: score.get(name) for name in ("kind", "name", "value", "label", "at")}
        fields |= {"event_id": event_id, "text": score.get("comment")}
        note_id = sha256(jsontext.dump_bytes([event_id, number, score])).hexdigest()[:32]
        payloads.append(NotePayload(read_note(fields, context.redactor, note_id), scenarios))
    return payloads


def write_waiting_notes(
    connection: sa.Connection, context: WorkerContext, event_ids: Sequence[str]
) -> None:
    """Store the notes that waited for these runs, which have just arrived."""
    if not any_waiting(connection):
        return
    query = sa.select(waiting_notes.c.payload).where(_waits_for(connection, event_ids))
    payloads = [NotePayload(**payload) for payload in connection.scalars(query)]
    if payloads:
        write_notes(connection, context, sorted(payloads, key=lambda each: each.note["at"]))
        drop_waiting_notes(connection, event_ids)


def drop_waiting_notes(connection: sa.Connection, event_ids: Sequence[object]) -> None:
    if any_waiting(connection):
        connection.execute(waiting_notes.delete().where(_waits_for(connection, event_ids)))


def any_waiting(connection: sa.Connection) -> bool:
    return connection.execute(_ANY_WAITING).first() is not None


def _waits_for(connection: sa.Connection, event_ids: Sequence[object]) -> sa.ColumnElement[bool]:
    return among(connection, waiting_notes.c.event_key, list(map(id_key, event_ids)))


def _write_note(
    connection: sa.Connection, context: WorkerContext, ledger: Ledger, payload: NotePayload
) -> Outcome:
    note = payload.note
    event_ids = spellings(connection, "event_id", note["event_id"])
    log = connection.execute(_LOG.where(logs.c.event_id.in_(event_ids))).first()
    if log is None:
        return _keep_waiting(connection, context, payload)
    if not with_spellings(connection, payload.scope).allows(log.scenario_id, log.conversation_id):
        return Outcome("failed", error=OUT_OF_SCOPE)

    log_id = log.id
    if log.status == INTERRUPTED:  # a note is about how the run ended
        log_id = max([log_id, *linked_ids(connection, log_id)])
    content: dict[str, Json] = {"by": note["by"], "text": note["text"]}
    if note["kind"] == "feedback" and log.user_id:  # its author, whoever passed it on
        content["by"] = log.user_id
    elif "claimed_by" in note:
        content = {"claimed_by": note["claimed_by"]} | content  # first, where `COUNTS` looks
    elif "account" in note:
        content["account"] = note["account"]
    if note["kind"] == "score":
        content |= without_empty({"label": note.get("label")}) | {"value": note["value"]}
    record = NewRecord(
        kind=note["kind"],
        content=jsontext.load(keyed(connection, jsontext.dump(content))),
        created_at=datetime.fromisoformat(note["at"]),
        value=note.get("name", note["value"]),
        key=note["note_id"],
        log_id=log_id,
    )
    if not _is_repeat(connection, record):
        _add_record(connection, ledger, record)
    return Outcome("recorded", log_id)


def _is_repeat(connection: sa.Connection, record: NewRecord) -> bool:
    """Return whether this very note is stored, or says what the one before it says.

    The second is a request that was sent again, or a button that was pressed twice.
    """
    if connection.scalar(sa.select(records.c.id).where(records.c.key == record.key)) is not None:
        return True
    earlier = (
        sa.select(records.c.value, records.c.content)
        .where(records.c.log_id == record.log_id, records.c.kind == record.kind)
        .where(records.c.created_at <= record.created_at)
        .order_by(records.c.created_at.desc(), records.c.id.desc())
    )
    if record.kind != "score":
        return connection.execute(earlier.limit(1)).first() == (record.value, record.content)
    # It may be an export's copy, which cannot vouch for its sender.
    named = earlier.where(records.c.value == record.value)
    alike = list(connection.execute(named.limit(1)))
    if not record.content["by"]:
        alike += connection.execute(named.where(records.c.created_at == record.created_at))
    return any(_said(row.content) == _said(record.content) for row in alike)


def _said(score: Json) -> str:
    """As JSON, since to Python `True` equals 1."""
    said = [score.get(key) for key in ("value", "label", "text")] if isinstance(score, dict) else []
    return jsontext.dump(said)


def _keep_waiting(
    connection: sa.Connection, context: WorkerContext, payload: NotePayload
) -> Outcome:
    note = payload.note
    if tombstones.are_erased(connection, context.signer, [run_named_by(vars(payload))])[0]:
        return Outcome("erased")
    connection.execute(waiting_notes.delete().where(waiting_notes.c.note_id == note["note_id"]))
    connection.execute(
        waiting_notes.insert().values(
            note_id=note["note_id"],
            event_key=id_key(note["event_id"]),
            received_at=datetime.now(UTC),
            payload=jsontext.dump(vars(payload)),
        )
    )
    return Outcome("recorded")
