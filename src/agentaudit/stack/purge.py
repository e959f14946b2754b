"""A removal across all that this machine reaches: the database, the spool and Redis."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Self

import sqlalchemy as sa
from redis import RedisError, ResponseError

from agentaudit.shared.errors import AuditWriteError, SetupError
from agentaudit.shared.queue.connection import describe_outage, open_redis
from agentaudit.shared.queue.erasure import list_jobs
from agentaudit.shared.queue.jobs import Job
from agentaudit.shared.queue.spool import Spool, all_spools
from agentaudit.shared.store.database import cause_of, write_transaction
from agentaudit.stack.running import temporary_redis
from agentaudit.worker.agreement import redis_traits, require_agreement
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.removal import early_notes, files, waiting
from agentaudit.worker.removal.remover import Remover
from agentaudit.worker.removal.selection import Selection

READER_TIMEOUT_SECONDS = 30
REDIS_TIMEOUT_SECONDS = 600


class Purge:
    """Take the three steps in their order. What one cannot do is put in `left`, and not raised."""

    def __init__(self, context: WorkerContext, selection: Selection) -> None:
        self._context = context
        self._settings = context.settings
        self._engine = context.engine
        self._selection = selection
        self._remover = Remover(context)
        self._spools = all_spools(context.settings)
        self._redis = open_redis(context.settings, timeout=10)
        self._stack = ExitStack()
        self._use_redis = True
        self.logs = 0
        self.jobs = 0
        self.access_records = 0
        self.notes: list[str] = []
        self.left: list[str] = []
        self.left_to_others: list[str] = []
        """What running the command again would not change."""

    def __enter__(self) -> Self:
        settings = self._settings
        if not settings.redis_url and not self._redis_answers():
            if (settings.data_dir / "redis").exists():
                with suppress(SetupError):  # then Redis is reported as unavailable
                    self._stack.enter_context(temporary_redis(settings))
            else:
                self._use_redis = False  # none has ever run on this data folder
        return self

    def __exit__(self, *_: object) -> None:
        self._redis.close()
        self._stack.close()

    @property
    def met_hold(self) -> bool:
        return self._remover.met_hold

    def require_workers_settings(self) -> None:
        """Another Redis would keep the text, and another key's tombstones would drop no run."""
        traits = redis_traits(self._settings, self._redis)
        require_agreement(self._engine, {**traits, "signer": self._context.signer.public_key})

    def remove_logs(self) -> Iterator[int]:
        coming: list[waiting.RunIds] = []
        unreadable = 0
        for job in self._jobs() if self._selection.owner else ():
            contents = waiting.Contents(job)
            coming += contents.runs
            unreadable += contents.is_unreadable
        if unreadable:
            self.notes.append(
                f"Damaged jobs that name nobody, and were left: {unreadable}."
                " See `agentaudit failures list`."
            )
        for count in self._remover.remove(self._selection, coming):
            self.logs += count
            yield count
        while count := self._remover.remove_old_records(self._selection):
            self.access_records += count

    def remove_waiting(self) -> None:
        """Remove waiting runs in the order in which they travel, so none slips past."""
        are_erased = self._remover.are_erased
        try:
            for spool in self._spools:
                self._remove_spooled(spool)
        except (AuditWriteError, OSError) as error:
            self.left.append(f"The text may still be in the spool. Fix this: {error}")
        if self._use_redis:
            with self._trying_redis():
                self.jobs += waiting.drop_jobs(self._redis, self._settings, are_erased)
                waiting.drop_notices(self._redis, are_erased)
        self._remover.drop_staged_spans()
        if self._selection.owner:
            early_notes.drop_owned(self._context, self._selection.owns)
            with self._engine.connect() as connection:
                if count := early_notes.count_ownerless(connection):
                    self.notes.append(
                        f"Feedback that names no user and waits for its run, and was left: {count}."
                        f" It expires within {early_notes.MAX_WAIT.days} days."
                    )

    def rewrite_files(self, database: bool) -> None:
        if self._engine.name == "sqlite":
            self._rewrite_sqlite(database)
        else:
            self.notes.append(
                "PostgreSQL keeps removed rows in its files until they are rewritten."
                " Run VACUUM FULL and CHECKPOINT there, and mind its WAL: see docs/erasure.md."
            )
        if self._use_redis:
            with self._trying_redis():
                self._rewrite_redis()
        self.notes.append("Backups, exports and other machines' spools are out of reach.")

    def _remove_spooled(self, spool: Spool) -> None:
        for path, job in spool.jobs():
            rest = waiting.Contents(job).without(self._remover.are_erased)
            if rest is job:
                continue
            if rest:
                spool.add([rest])
            path.unlink(missing_ok=True)
            self.jobs += 1

    def _rewrite_redis(self) -> None:
        try:
            if not files.rewrite_redis(self._redis, REDIS_TIMEOUT_SECONDS):
                self.left.append(
                    "The text may still be in Redis's files, which it did not rewrite."
                    " Its log says why."
                )
        except ResponseError:
            self.left_to_others.append(
                "The text is gone from Redis's keys, but may stay in its files and snapshots until"
                " they are rewritten. Redis must allow BGREWRITEAOF, BGSAVE and INFO for us to do"
                " that. Its owner can run BGREWRITEAOF, and BGSAVE if it takes snapshots;"
                " nothing else is left to do."
            )

    def _rewrite_sqlite(self, whole: bool) -> None:
        try:
            if whole:
                files.rewrite_sqlite(self._engine)
            else:
                with write_transaction(self._engine) as connection:
                    files.ask_for_rewrite(connection)
                self.notes.append("Remnants stay in SQLite's file until a worker rewrites it.")
            if not files.empty_wal(self._engine, READER_TIMEOUT_SECONDS):
                self.left.append(
                    "The text is still in the database's files, since something keeps reading an"
                    " earlier state, such as `verify` or `backup`. Let it end."
                )
        except sa.exc.OperationalError as error:
            self.left.append(
                f"The text may still be in the database's file ({cause_of(error)})."
                " Rewriting it needs free space of twice its size."
            )

    def _jobs(self) -> Iterator[Job]:
        for spool in self._spools:
            yield from (job for _, job in spool.jobs())
        if self._use_redis:
            with self._trying_redis():
                yield from (job for _, job in list_jobs(self._redis, self._settings))

    def _redis_answers(self) -> bool:
        with suppress(RedisError):
            return bool(self._redis.ping())
        return False

    @contextmanager
    def _trying_redis(self) -> Iterator[None]:
        try:
            yield
        except RedisError as error:
            self._use_redis = False
            self.left.append(
                "The logs are gone from the database, but their text may still be in Redis's"
                f" jobs and files. {describe_outage(self._settings, error)}"
            )
