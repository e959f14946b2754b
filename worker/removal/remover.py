"""The database's part of a removal, beside running workers.

The tombstones come first, so nothing from before the erasure is stored after it has begun. Each
later step is a transaction of its own: if the process dies, the same command finishes the work.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import compress
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.runs.ids import read_id
from agentaudit.shared.store.conversations import anonymous_turns
from agentaudit.shared.store.database import write_transaction
from agentaudit.shared.store.holds import (
    holds_over,
    read_holds,
    require_intact_holds,
    why_removal_stops,
)
from agentaudit.shared.store.spellings import identity, spellings
from agentaudit.shared.store.tables import logs
from agentaudit.worker import tombstones
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.records import drop_waiting_notes
from agentaudit.worker.removal import early_notes
from agentaudit.worker.removal.rows import (
    old_access_records,
    remove_all,
    remove_records,
    remove_some,
)
from agentaudit.worker.removal.selection import Selection
from agentaudit.worker.tombstones import Events
from agentaudit.worker.traces import erasure

PAUSE_SECONDS = 0.11  # SQLite keeps no line for its lock: a waiting worker looks every 0.1 s


class Remover:
    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self.met_hold = False
        """Whether a hold kept anything from an erasure, if only a run that waits."""

    def remove(self, selection: Selection, waiting: Events = ()) -> Iterator[int]:
        """Yield how many logs each transaction removed. `waiting` has the runs on their way."""
        count, anonymous = 0, Selection(selection.kind, sa.false())
        with self._transaction() as connection:
            if selection.is_refused(connection):
                self.met_hold = True
                return
            if selection.owner:
                field, given = selection.owner
                # Again, since a log with another spelling of the id may have come meanwhile.
                where = logs.c[field].in_(spellings(connection, field, given))
                selection = replace(selection, where=where)
                coming = tombstones.with_owners([*waiting, *erasure.staged_runs(connection)])
                own = selection.own_conversations(connection, coming)
                anonymous = replace(anonymous, where=anonymous_turns(connection, own))
                count = self._remove_coming(connection, selection, coming, own)
            last_id = connection.scalar(sa.select(sa.func.max(logs.c.id))) or 0
        if count:
            yield count
        # The anonymous turns go first, since only the others tell whose they are.
        for part in (anonymous, selection):
            yield from self._remove_batches(
                replace(part, where=part.where & (logs.c.id <= last_id))
            )

    def _remove_coming(
        self, connection: sa.Connection, selection: Selection, coming: Events, own: list[str]
    ) -> int:
        """Leave the tombstones of the owner and their `own` conversations, and of what waits."""
        assert selection.owner
        signer = self._context.signer
        keys = {identity(connection, "conversation_id", one) for one in own}
        theirs = [
            run
            for run in coming
            if selection.owns(connection, run)
            or identity(connection, "conversation_id", run["conversation_id"]) in keys
        ]
        holds = read_holds(connection)
        covering = holds_over(connection, holds, theirs, coming)
        in_the_way = set(selection.holds(connection)).union(*covering)
        self.met_hold = bool(in_the_way)
        tombstones.add_owner(connection, signer, *selection.owner, in_the_way)
        held = {
            identity(connection, hold.field, hold.subject_id)
            for hold in holds
            if hold.subject == "conversation"
        }
        tombstones.add(connection, signer, tombstones.ANONYMOUS, keys - held)
        due = [
            read_id(run["event_id"]) for run, some in zip(theirs, covering, strict=True) if not some
        ]
        tombstones.add(connection, signer, "event_id", due)
        erasure.forget(connection, due)
        drop_waiting_notes(connection, spellings(connection, "event_id", *due))
        # In this transaction, since it removes what ties those parts to their owner.
        parts = selection.trace_parts(connection, [*due, *selection.later_parts(connection)])
        return remove_all(connection, self._context, parts)

    def _remove_batches(self, selection: Selection) -> Iterator[int]:
        while True:
            with write_transaction(self._context.engine) as connection:
                if not (count := remove_some(connection, self._context, selection)):
                    require_intact_holds(connection, self._context.signer.trusted_keys())
                    return
            yield count
            time.sleep(PAUSE_SECONDS if self._context.engine.name == "sqlite" else 0)

    @contextmanager
    def _transaction(self) -> Iterator[sa.Connection]:
        with write_transaction(self._context.engine) as connection:
            require_intact_holds(connection, self._context.signer.trusted_keys())
            yield connection

    def remove_old_records(self, selection: Selection) -> int:
        """Remove a few access records from before the cutoff, and return how many.

        Notes whose run never arrived go too.
        """
        if selection.before is None:
            return 0
        early_notes.drop_older(self._context, selection.before)
        with self._context.engine.connect() as connection:  # first without the lock
            if not old_access_records(connection, selection.before):
                return 0
        with write_transaction(self._context.engine) as connection:
            if why_removal_stops(connection, self._context.signer.trusted_keys()):
                return 0
            record_ids = old_access_records(connection, selection.before)
            if record_ids:
                remove_records(connection, self._context, selection.kind, record_ids)
        return len(record_ids)

    def are_erased(self, runs: Sequence[Mapping[str, Any]]) -> list[bool]:
        with self._context.engine.connect() as connection:
            return tombstones.are_erased(connection, self._context.signer, runs)

    def drop_staged_spans(self) -> None:
        """Delete the erased spans that came meanwhile, and the late ones of a removed log."""
        signer = self._context.signer
        with self._transaction() as connection:
            runs = erasure.staged_runs(connection)
            erased = compress(runs, tombstones.are_erased(connection, signer, runs))
            event_ids = [run["event_id"] for run in erased]
            tombstones.add(connection, signer, "event_id", event_ids)
            erasure.forget(connection, event_ids)
