"""The database's part of a removal, beside running workers.

The tombstones come first, so nothing from before the erasure is stored after it has begun. Each
later step is a transaction of its own: if the process dies, the same command finishes the work.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.store.database import write_transaction
from agentaudit.shared.store.tables import logs
from agentaudit.worker import tombstones, traces
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.removal.rows import remove_all, remove_some
from agentaudit.worker.removal.selection import Selection

PAUSE_SECONDS = 0.11  # SQLite keeps no line for its lock: a waiting worker looks every 0.1 s


class Remover:
    def __init__(self, context: WorkerContext) -> None:
        self._context = context

    def remove(self, selection: Selection, waiting_ids: Sequence[Any] = ()) -> Iterator[int]:
        """Yields how many logs each transaction removed. `waiting_ids` are of the owner's jobs."""
        context = self._context
        count = 0
        with write_transaction(context.engine) as connection:
            if selection.owner:
                field, key = selection.owner
                tombstones.add(connection, context.signer, field, [key])
                tombstones.add(connection, context.signer, "event_id", waiting_ids)
                event_ids = [*waiting_ids, *self._forget(connection, selection.owns)]
                # In this transaction, since it removes what ties those parts to their owner.
                event_ids += selection.later_parts(connection)
                count = remove_all(
                    connection, context, selection.trace_parts(connection, event_ids)
                )
            last_id = connection.scalar(sa.select(sa.func.max(logs.c.id))) or 0
        if count:
            yield count
        earlier = replace(selection, where=selection.where & (logs.c.id <= last_id))
        while True:
            with write_transaction(context.engine) as connection:
                count = remove_some(connection, context, earlier)
            if not count:
                return
            yield count
            time.sleep(PAUSE_SECONDS if context.engine.name == "sqlite" else 0)

    def are_erased(self, runs: Sequence[Mapping[str, Any]]) -> list[bool]:
        with self._context.engine.connect() as connection:
            return tombstones.are_erased(connection, self._context.signer, runs)

    def drop_staged_spans(self) -> None:
        """Those that came meanwhile, and the late ones of a removed log."""
        signer = self._context.signer
        with write_transaction(self._context.engine) as connection:
            self._forget(
                connection, lambda run: tombstones.are_erased(connection, signer, [run])[0]
            )

    def _forget(
        self, connection: sa.Connection, matches: Callable[[dict[str, Any]], bool]
    ) -> list[str]:
        forgotten: list[str] = []

        def note(event: dict[str, Any]) -> bool:
            if found := matches(event):
                forgotten.append(event["event_id"])
            return found

        traces.forget(connection, note)
        tombstones.add(connection, self._context.signer, "event_id", forgotten)
        return forgotten
