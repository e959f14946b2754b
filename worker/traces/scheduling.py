"""A trace that has waited long enough gets a job. No span is read here, so none can crash it."""

import os
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import sqlalchemy as sa
from redis import Redis

from agentaudit.shared.queue.health import GAP_SECONDS, listened_seconds, span_lag_seconds
from agentaudit.shared.queue.jobs import BATCH_JOBS, Job, enqueue_from_worker, job_statuses
from agentaudit.shared.queue.payloads import TracePayload, job_for
from agentaudit.shared.store.database import write_transaction
from agentaudit.shared.store.open_runs import UNENDED_PHASES, Phase, traces
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.traces.staging import (
    StagedTrace,
    read_traces,
    remove_spans,
    save,
    within_bounds,
)

MAX_TRACES = BATCH_JOBS  # in one round, so that a backlog does not pile up ahead of new runs
FLOOD = 1000  # traces that wait
CONTENT_WAITS = 4  # quiet periods; exporters send every 5 seconds, unless told otherwise
MAX_GRACE_SECONDS = 30  # after an outage, for senders to be heard again
REMEMBERED_FOR = timedelta(days=7)

_IN_PHASE = (
    sa.select(traces)
    .where(traces.c.phase == sa.bindparam("phase"))
    .order_by(traces.c.touched_at)
    .limit(sa.bindparam("limit", type_=sa.Integer))
)
_DUE = _IN_PHASE.where(traces.c.touched_at <= sa.bindparam("before"))
_BEYOND_FLOOD = sa.select(traces.c.phase).where(traces.c.phase == Phase.READY.value)
_BEYOND_FLOOD = _BEYOND_FLOOD.offset(FLOOD).limit(1)
# One look into the index for each phase, where GROUP BY would read a week of finished traces.
_OLDEST = sa.select(
    *(
        sa.select(sa.func.min(traces.c.touched_at))
        .where(traces.c.phase == sa.literal_column(f"'{phase}'"))
        .scalar_subquery()
        for phase in Phase
    )
)


class TraceScheduler:
    def __init__(self, context: WorkerContext, redis: Redis) -> None:
        self._engine = context.engine
        self._redis = redis
        timeout = timedelta(seconds=context.settings.trace_timeout_seconds)
        quiet = timedelta(seconds=context.settings.trace_quiet_seconds)
        self._grace = max(GAP_SECONDS, min(timeout.total_seconds(), MAX_GRACE_SECONDS))
        self._waits = {
            **dict.fromkeys(UNENDED_PHASES, timeout),
            Phase.READY: quiet,
            Phase.CONTENT: min(timeout, CONTENT_WAITS * quiet),
            Phase.SKIPPED: timeout,
            Phase.FAILED: timeout,
            Phase.DONE: REMEMBERED_FOR,
        }

    def is_expecting(self) -> bool:
        """Return whether a trace waits only to be quiet, so that a burst should not end yet."""
        now = datetime.now(UTC)
        soon = now + max(self._waits[Phase.READY], self._waits[Phase.CONTENT])
        oldest = self._oldest()
        due_soon = self._due_phases(oldest, soon, but=[Phase.ALIVE, Phase.RELAYED])
        return bool(due_soon or self._due_phases(oldest, now, but=[Phase.RELAYED]))

    def is_flooded(self) -> bool:
        """Return whether so many traces wait that a second worker would help."""
        with self._engine.connect() as connection:
            return connection.scalar(_BEYOND_FLOOD) is not None

    def schedule_traces(self) -> bool:
        """Queue the traces that are due. Return whether there is more to do at once."""
        oldest = self._oldest()
        if Phase.QUEUED not in oldest and not self._due_phases(oldest, datetime.now(UTC)):
            return False
        # A trace is quiet only up to the oldest spans that are not staged, which may be its own.
        lag = timedelta(seconds=span_lag_seconds(self._redis))
        # And one with a heartbeat is silent only if we could have heard it.
        unheard = [Phase.ALIVE, Phase.RELAYED]
        if listened_seconds(self._redis, "worker") > self._grace:
            unheard = [] if listened_seconds(self._redis, "web") > self._grace else [Phase.RELAYED]
        return self.schedule_at(datetime.now(UTC) - lag, unheard)

    def schedule_at(self, now: datetime, unheard: Sequence[Phase] = ()) -> bool:
        """Do as `schedule_traces` does, for spans that are all staged up to this time."""
        oldest = self._oldest()
        repaired = Phase.QUEUED in oldest and self._check_jobs()
        if not (phases := self._due_phases(oldest, now, but=unheard)):
            return repaired
        with write_transaction(self._engine) as connection:
            due = within_bounds(self._due(connection, now, phases))
            queued = self._advance(connection, due, now)
        enqueue_from_worker(self._redis, list(map(_job, queued)))
        return True

    def _oldest(self) -> dict[Phase, datetime]:
        """Return the phases that have a trace, and since when the first one has waited."""
        with self._engine.connect() as connection:
            times = connection.execute(_OLDEST).one()
        return {phase: time for phase, time in zip(Phase, times, strict=True) if time}

    def _due_phases(
        self, oldest: dict[Phase, datetime], now: datetime, but: Sequence[Phase] = ()
    ) -> list[Phase]:
        waiting = (phase for phase in self._waits if phase in oldest and phase not in but)
        return [phase for phase in waiting if oldest[phase] + self._waits[phase] <= now]

    def _due(
        self, connection: sa.Connection, now: datetime, phases: list[Phase]
    ) -> list[StagedTrace]:
        due: list[StagedTrace] = []
        for phase in phases:
            before, room = now - self._waits[phase], MAX_TRACES - len(due)
            values = {"phase": phase.value, "before": before, "limit": room}
            due += map(StagedTrace.of, connection.execute(_DUE, values))
        return due

    def _advance(
        self, connection: sa.Connection, due: list[StagedTrace], now: datetime
    ) -> list[StagedTrace]:
        """Mark the waiting traces as queued and return them. Delete those that have expired."""
        failed = [trace.job_id for trace in due if trace.phase == Phase.FAILED]
        statuses = job_statuses(self._redis, failed)
        kept, expired = [], []
        for trace in due:
            if trace.phase in (*UNENDED_PHASES, Phase.READY, Phase.CONTENT):
                trace.timed_out = trace.phase in UNENDED_PHASES
                trace.phase = Phase.QUEUED
                trace.job_id = f"{trace.key}-{os.urandom(4).hex()}"
            elif not statuses.get(trace.job_id):  # a dead letter's spans go when it has gone
                expired.append(trace.key)
                continue
            trace.touched_at = now
            kept.append(trace)
        remove_spans(connection, expired)
        save(connection, kept, replacing=[trace.key for trace in due])
        return [trace for trace in kept if trace.phase == Phase.QUEUED]

    def _check_jobs(self) -> bool:
        """Enqueue again the jobs that a crash or Redis lost, and note those that have failed."""
        with self._engine.connect() as connection:
            rows = connection.execute(_IN_PHASE, {"phase": Phase.QUEUED.value, "limit": BATCH_JOBS})
            queued = list(map(StagedTrace.of, rows))
        statuses = job_statuses(self._redis, [trace.job_id for trace in queued])
        missing = [trace for trace in queued if not statuses[trace.job_id]]
        failed = [trace for trace in queued if statuses[trace.job_id] == "failed"]
        enqueue_from_worker(self._redis, list(map(_job, missing)))
        if failed:
            self._mark_failed(failed)
        return bool(missing or failed)

    def _mark_failed(self, failed: Sequence[StagedTrace]) -> None:
        job_ids = {trace.job_id for trace in failed}
        with write_transaction(self._engine) as connection:
            current = read_traces(connection, [trace.key for trace in failed]).values()
            changed = [replace(t, phase=Phase.FAILED) for t in current if t.job_id in job_ids]
            save(connection, changed, replacing=[trace.key for trace in changed])


def _job(trace: StagedTrace) -> Job:
    # A failure is told within the sender's own scope, never in the one that it asked for.
    own_scenario = next(iter(trace.scenarios or ()), "")
    payload = TracePayload(trace.key, own_scenario, trace.conversation_key)
    return replace(job_for(payload), id=trace.job_id)
