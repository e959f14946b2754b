"""The worker's chore that turns settled traces into logs."""

from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa
from redis import Redis

from agentaudit.shared.outcomes import Outcome
from agentaudit.shared.queue import keys
from agentaudit.shared.queue.health import read_health
from agentaudit.shared.queue.jobs import Job, enqueue, pack
from agentaudit.shared.queue.leases import Leases
from agentaudit.shared.store.database import write_transaction
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.traces.settling import Refusal, is_due, settle
from agentaudit.worker.writer import Draft, is_outage, write_logs


class TraceStorer:
    def __init__(self, context: WorkerContext, redis: Redis) -> None:
        self._context = context
        self._redis = redis

    def is_expecting(self) -> bool:
        """Whether a trace waits only to be quiet, so that a burst should not end yet."""
        quiet = timedelta(seconds=self._context.settings.trace_quiet_seconds)
        return self._is_due(datetime.now(UTC) + quiet)

    def store_settled(self) -> bool:
        """Returns whether more traces are due."""
        # A trace is quiet only up to the oldest job that is not stored yet, which may be its own.
        now = datetime.now(UTC) - timedelta(seconds=read_health(self._redis).oldest_seconds)
        if not self._is_due(now):
            return False
        context = self._context
        # Redis is told of refusals before the commit, so that a crash loses none.
        with write_transaction(context.engine) as connection:
            settled = settle(connection, context.settings, now)
            drafts = [draft for event in settled.events if (draft := self._draft(event))]
            stored = self._write(connection, drafts)
            for refusal in settled.refused:
                self._dead_letter(refusal)
        self._redis.hincrby(keys.COUNTERS, "stored", stored)
        self._redis.hincrby(keys.COUNTERS, "skipped_traces", settled.skipped)
        return settled.more

    def _is_due(self, now: datetime) -> bool:
        with self._context.engine.connect() as connection:
            return is_due(connection, self._context.settings, now)

    def _draft(self, event: Any) -> Draft | None:
        try:
            return Draft.of(self._context.intake.from_agent(event))
        except Exception:  # its spans were redacted, so it may go where one bad event harms none
            enqueue(self._redis, [Job.for_event(event)])
            return None

    def _write(self, connection: sa.Connection, drafts: list[Draft]) -> int:
        try:
            with connection.begin_nested():
                outcomes = write_logs(connection, self._context, drafts)
        except Exception as error:
            if is_outage(error):
                raise
            outcomes = [Outcome("failed")] * len(drafts)
        # What failed goes the way of any event, which ends stored or as a dead letter.
        pairs = zip(drafts, outcomes, strict=True)
        if failed := [Job.for_event(draft.event) for draft, end in pairs if end.kind == "failed"]:
            enqueue(self._redis, failed)
        return sum(outcome.kind == "stored" for outcome in outcomes)

    def _dead_letter(self, refusal: Refusal) -> None:
        job = refusal.job
        self._redis.hset(keys.JOB + job.id, "status", "started")  # only a job can be buried
        leases = Leases(self._context.settings, self._redis)
        leases.dead_letter(job.id.encode(), job.sender, pack(job.call), refusal.error)
