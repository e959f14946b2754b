"""AUDIT_RETENTION_DAYS: the worker prunes between its batches, a little at a time."""

import logging
import time
from pathlib import Path

import sqlalchemy as sa
from redis import Redis, ResponseError

from agentaudit.shared.settings import MIB
from agentaudit.shared.store.database import write_transaction
from agentaudit.shared.store.tables import logs
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.removal import files, waiting
from agentaudit.worker.removal.remover import Remover
from agentaudit.worker.removal.rows import remove_some
from agentaudit.worker.removal.selection import Selection

log = logging.getLogger("agentaudit.worker")

REWRITE_EVERY_SECONDS = 3600
MAX_REWRITE_BYTES = 256 * MIB  # nothing is stored meanwhile, so a larger file is the operator's
TIMEOUT_SECONDS = 2


class Retention:
    def __init__(self, context: WorkerContext, redis: Redis) -> None:
        self._context = context
        self._redis = redis
        self._under_way = False
        self._pruned = 0  # since the files were last rewritten
        self._rewrite_at = 0.0

    def apply(self) -> bool:
        """One turn. Returns whether more is to do at once."""
        context = self._context
        if (days := context.settings.retention_days) is None:
            return False
        selection = Selection.older_than(days, "retention")
        with context.engine.connect() as connection:
            oldest = sa.select(logs.c.id).where(selection.where).order_by(logs.c.position)
            is_due = connection.scalar(oldest.limit(1)) is not None
            if is_due and not self._under_way:
                log.info(
                    "Logs to prune, older than %g days: %d.", days, selection.count(connection)
                )
        self._under_way = is_due
        if is_due:
            with write_transaction(context.engine) as connection:
                self._pruned += remove_some(connection, context, selection)
        elif self._pruned and time.monotonic() >= self._rewrite_at:
            self._rewrite_at = time.monotonic() + REWRITE_EVERY_SECONDS
            if self._rewrite_database() & self._rewrite_redis():
                self._pruned = 0
        return is_due

    def _rewrite_database(self) -> bool:
        engine = self._context.engine
        if engine.name != "sqlite":
            return True
        if Path(str(engine.url.database)).stat().st_size <= MAX_REWRITE_BYTES:
            try:
                files.rewrite_sqlite(engine)
            except sa.exc.OperationalError:  # busy, or short of room, which is no outage
                log.warning("The database's file could not be rewritten without the pruned text.")
                return False
        return files.empty_wal(engine, TIMEOUT_SECONDS)

    def _rewrite_redis(self) -> bool:
        are_erased = Remover(self._context).are_erased
        try:
            waiting.drop_jobs(self._redis, self._context.settings, are_erased, dead_only=True)
            return files.rewrite_redis(self._redis, TIMEOUT_SECONDS)
        except ResponseError:
            log.warning("Redis refused to rewrite its files, so pruned text may stay in them.")
            return False
