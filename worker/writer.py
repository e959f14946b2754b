"""The one write path: a log, its leaf and its derived data are stored together or not at all."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.intake.intake import IDS
from agentaudit.shared.runs.conversation import GAP_KEY
from agentaudit.shared.runs.event import Event
from agentaudit.shared.runs.outcomes import Outcome
from agentaudit.shared.runs.run import Run
from agentaudit.shared.runs.scores import split_scores
from agentaudit.shared.store.database import write_transaction
from agentaudit.shared.store.omissions import note_owners
from agentaudit.shared.store.spellings import keyed, spellings
from agentaudit.shared.store.tables import logs, position_of
from agentaudit.shared.values import jsontext
from agentaudit.shared.values.jsontext import Json
from agentaudit.worker import derived, tombstones
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.ledger import Ledger
from agentaudit.worker.records import score_payloads, write_notes, write_waiting_notes
from agentaudit.worker.repeats import StoredRuns
from agentaudit.worker.texts import insert_logs


@dataclass(frozen=True)
class Draft:
    """All the work on a redacted event that needs no lock."""

    row: dict[str, Any]
    """All columns but those given under the write lock: `id`, `position` and `stored_at`."""
    computed: derived.Computed
    scores: Sequence[Json] = ()
    """Those that came with it. They are no part of its log."""

    @classmethod
    def of(cls, event: Event) -> "Draft":
        run = Run.from_event(event)
        run.metadata, scores = split_scores(run.metadata)
        run.metadata.pop(GAP_KEY, None)  # it describes an export, and only `check` heeds it
        return cls(run.to_row() | {"salt": os.urandom(16).hex()}, derived.compute(run), scores)


def store_logs(context: WorkerContext, drafts: Sequence[Draft]) -> list[Outcome]:
    """Store the drafts in a transaction of their own."""
    with write_transaction(context.engine) as connection:
        return write_logs(connection, context, drafts)


def write_logs(
    connection: sa.Connection, context: WorkerContext, drafts: Sequence[Draft]
) -> list[Outcome]:
    """Store the drafts inside a transaction of `write_transaction`, each event id once."""
    if not drafts:
        return []
    drafts = [_with_keyed_pseudonyms(connection, draft) for draft in drafts]
    event_ids = spellings(connection, "event_id", *(draft.row["event_id"] for draft in drafts))
    stored = StoredRuns(connection, context.redactor, event_ids)
    signer = context.signer
    are_erased = tombstones.are_erased(connection, signer, [draft.row for draft in drafts])
    ledger = Ledger(connection, signer)
    now = datetime.now(UTC)
    rows: list[dict[str, Any]] = []
    computed, outcomes = {}, []

    for draft, erased in zip(drafts, are_erased, strict=True):
        news = stored.news_in(draft.row)
        is_addition = news is not draft.row
        if isinstance(news, Outcome):
            outcomes.append(news)
        elif erased or (is_addition and tombstones.are_erased(connection, signer, [news])[0]):
            # So that its feedback is dropped too, instead of waiting for it.
            tombstones.add(connection, signer, "event_id", [stored.key(news)])
            outcomes.append(Outcome("erased"))
        else:
            log_id = ledger.next_log_id
            key = derived.LogKey(log_id, position_of(news["created_at"], log_id))
            rows.append({**news, "id": log_id, "position": key.position, "stored_at": now})
            ledger.add_log(rows[-1])
            stored.add(rows[-1])
            computed[key] = derived.compute(Run.from_row(news)) if is_addition else draft.computed
            outcomes.append(Outcome("stored", log_id))

    if rows:
        insert_logs(connection, rows)
        note_owners(connection, rows)
        derived.store(connection, computed)
        ledger.seal()
    _write_scores(connection, context, drafts, outcomes)
    write_waiting_notes(connection, context, event_ids)
    return outcomes


def _write_scores(
    connection: sa.Connection,
    context: WorkerContext,
    drafts: Sequence[Draft],
    outcomes: Sequence[Outcome],
) -> None:
    """Store the scores that came with runs. Their sender may score only in that run's scenario."""
    payloads = []
    for draft, outcome in zip(drafts, outcomes, strict=True):
        if draft.scores and outcome.kind in ("stored", "repeated"):
            named = sa.select(logs.c.event_id).where(logs.c.id == outcome.log_id)
            event_id = connection.scalars(named).one()
            payloads += score_payloads(context, event_id, draft.scores, [draft.row["scenario_id"]])
    if payloads:
        write_notes(connection, context, payloads)


def _with_keyed_pseudonyms(connection: sa.Connection, draft: Draft) -> Draft:
    counted = jsontext.load(draft.row["redactions"])
    names = [name for name, kinds in counted.items() if "id" in kinds]
    if not names:
        return draft
    row = draft.row | {name: keyed(connection, draft.row[name]) for name in names}
    if set(names) <= set(IDS):
        return replace(draft, row=row)
    # A span's ids may be among its texts.
    return replace(draft, row=row, computed=derived.compute(Run.from_row(row)))


def is_outage(error: BaseException) -> bool:
    """Return whether the database is at fault, so that the events will go in once it is fixed."""
    if not isinstance(error, sa.exc.DBAPIError):
        return isinstance(error, sa.exc.TimeoutError)
    if sqlstate := getattr(error.orig, "sqlstate", None):
        # PostgreSQL's classes for bad data, a constraint, a limit and a trigger's refusal.
        return sqlstate[:2] not in ("22", "23", "54", "P0")
    return not isinstance(error, sa.exc.DataError | sa.exc.IntegrityError)
