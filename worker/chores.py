"""What the worker does between batches: it turns settled traces into logs, and prunes old ones."""

import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime

from redis import Redis, RedisError

from agentaudit.shared.database import writing
from agentaudit.shared.queue import keys
from agentaudit.shared.queue.jobs import Job, enqueue
from agentaudit.worker import traces
from agentaudit.worker.removal.retention import Retention
from agentaudit.worker.writer import Draft, LogWriter, Outcome, is_outage

log = logging.getLogger("agentaudit.worker")


class Chores:
    def __init__(self, writer: LogWriter, redis: Redis) -> None:
        self._writer = writer
        self._redis = redis
        # Each chore returns whether more is to do at once, and else rests for so many seconds.
        self._rest: dict[Callable[[], bool], float] = {self._settle_traces: 0.4}
        self._rest[Retention(writer, redis).apply] = 5
        self._due_at = dict.fromkeys(self._rest, 0.0)

    def do_due(self) -> bool:
        """Returns whether more is due already. Only an outage raises."""
        busy = False
        for chore, rest in self._rest.items():
            if time.monotonic() < self._due_at[chore]:
                continue
            try:
                more = chore()
            except Exception as error:
                if isinstance(error, RedisError) or is_outage(error):
                    raise
                log.error("The chore %s failed: %s", chore.__name__, type(error).__name__)
                more = False
            self._due_at[chore] = 0 if more else time.monotonic() + rest
            busy |= more
        return busy

    def _settle_traces(self) -> bool:
        writer, now = self._writer, datetime.now(UTC)
        with writer.engine.connect() as connection:
            if not traces.is_due(connection, writer.settings, now):
                return False
        with writing(writer.engine) as connection:
            settled = traces.settle(connection, writer.settings, now)
            drafts = [Draft.of(writer.intake.from_agent(event)) for event in settled.events]
            try:
                with connection.begin_nested():
                    outcomes = writer.write(connection, drafts)
            except Exception as error:
                if is_outage(error):
                    raise
                outcomes = [Outcome("failed")] * len(drafts)
            # What was refused goes the way of any event, which ends stored or as a dead letter.
            pairs = zip(drafts, outcomes, strict=True)
            if refused := [Job.for_event(d.event) for d, end in pairs if end.kind == "failed"]:
                enqueue(self._redis, refused)
        self._redis.hincrby(keys.COUNTERS, "stored", sum(o.kind == "stored" for o in outcomes))
        self._redis.hincrby(keys.COUNTERS, "skipped_traces", settled.skipped)
        return settled.more
