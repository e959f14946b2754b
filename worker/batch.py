"""One batch: read and redact each job, commit them together, then acknowledge."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

import sqlalchemy as sa
from redis import RedisError

from agentaudit.shared.errors import AuditError
from agentaudit.shared.queue.jobs import NOBODY, Sender, isolate_failures, pack, unpack
from agentaudit.shared.queue.leases import ClaimedJob, Leases
from agentaudit.shared.queue.payloads import (
    AccessPayload,
    EventPayload,
    EvidencePayload,
    LivePayload,
    NotePayload,
    Payload,
    SignOutPayload,
    SpansPayload,
    TracePayload,
    job_for,
    read_payload,
    redact_unreadable,
)
from agentaudit.shared.runs.outcomes import Outcome
from agentaudit.shared.store.database import cause_of, write_transaction
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.records import write_accesses, write_evidence, write_notes
from agentaudit.worker.tokens import write_sign_outs
from agentaudit.worker.traces import live, settling, staging
from agentaudit.worker.writer import Draft, is_outage, write_logs

log = logging.getLogger("agentaudit.worker")

MAX_CRASHES = 3  # the first may be the fault of another job in its batch; then it runs alone


@dataclass(frozen=True)
class Handler:
    write: Callable[[sa.Connection, WorkerContext, Sequence[Any]], list[Outcome]]
    """Stores what was prepared, in the batch's transaction. Returns an outcome for each."""
    prepare: Callable[[WorkerContext, Any], Sequence[Any]] = lambda context, payloads: payloads
    """Does the work that needs no write lock. Returns a result for each payload."""


def _draft_logs(context: WorkerContext, payloads: Sequence[EventPayload]) -> list[Draft]:
    return [Draft.of(payload.event) for payload in payloads]


def _stage_spans(
    connection: sa.Connection, context: WorkerContext, payloads: Sequence[SpansPayload]
) -> list[Outcome]:
    for payload in payloads:
        staging.stage(connection, payload.spans, payload.scenarios, datetime.now(UTC))
    return [Outcome("stored")] * len(payloads)


def _write_logs(
    connection: sa.Connection, context: WorkerContext, drafts: Sequence[Draft]
) -> list[Outcome]:
    outcomes = write_logs(connection, context, drafts)
    pairs = zip(drafts, outcomes, strict=True)
    live.close_runs(connection, [draft.row for draft, end in pairs if end.kind == "stored"])
    return outcomes


# Within a batch, the kinds are written in this order.
HANDLERS: dict[type[Payload], Handler] = {
    EventPayload: Handler(_write_logs, prepare=_draft_logs),
    SpansPayload: Handler(_stage_spans),
    LivePayload: Handler(live.stage_live),
    TracePayload: Handler(settling.write_settlements, prepare=settling.prepare_settlements),
    NotePayload: Handler(write_notes),
    AccessPayload: Handler(write_accesses),
    EvidencePayload: Handler(write_evidence),
    SignOutPayload: Handler(write_sign_outs),
}


class ReadyJob(NamedTuple):
    job: ClaimedJob
    kind: type[Payload]
    sender: Sender
    prepared: Any
    """What the kind's handler made of the payload."""


def read_job(context: WorkerContext, job: ClaimedJob) -> Payload:
    call = unpack(job.data, context.settings)
    return read_payload(call, job.id, context.intake, context.redactor, context.vouching_key)


def raise_outage(error: Exception) -> None:
    """Raise the error again if Redis or the database is at fault, and not the work in hand."""
    if isinstance(error, RedisError) or is_outage(error):
        raise error


def _describe_failure(context: WorkerContext, error: Exception) -> str:
    if isinstance(error, AuditError):
        return str(error)
    if isinstance(error, sa.exc.DBAPIError):
        return context.redactor.text(f"The database refused it: {cause_of(error)}")
    return f"The worker could not handle it ({type(error).__name__})."  # the text may quote it


class BatchHandler:
    def __init__(self, context: WorkerContext, leases: Leases) -> None:
        self._context = context
        self._leases = leases

    def handle(self, jobs: Sequence[ClaimedJob]) -> None:
        """Store each job or make it a dead letter. An outage raises, and leaves it leased."""
        self.store(self.prepare(jobs))

    def prepare(self, jobs: Sequence[ClaimedJob]) -> list[ReadyJob]:
        """Return the jobs that can be stored."""
        for job in jobs:
            if job.crashes >= MAX_CRASHES:
                self.dead_letter(job, f"A worker died {job.crashes} times while it held this job.")
        jobs = [job for job in jobs if job.crashes < MAX_CRASHES]
        batch: list[ReadyJob] = []
        attempt = partial(self._prepare, batch)
        for job, error in isolate_failures(jobs, attempt, Exception, raise_outage):
            self.dead_letter(job, _describe_failure(self._context, error))
        return batch

    def _prepare(self, batch: list[ReadyJob], jobs: Sequence[ClaimedJob]) -> None:
        # One step for all jobs, then the next, keeps each step's code in the CPU's cache.
        payloads = [read_job(self._context, job) for job in jobs]
        by_kind: defaultdict[type[Payload], list[Payload]] = defaultdict(list)
        for payload in payloads:
            by_kind[type(payload)].append(payload)
        made = {one: iter(HANDLERS[one].prepare(self._context, by_kind[one])) for one in by_kind}
        for job, one in zip(jobs, payloads, strict=True):
            batch.append(ReadyJob(job, type(one), one.sender, next(made[type(one)])))

    def store(self, batch: Sequence[ReadyJob]) -> None:
        """Commit the batch, then acknowledge it."""
        for ready, error in isolate_failures(batch, self._store, Exception, raise_outage):
            cause = _describe_failure(self._context, error)
            self._refuse(ready.job, Outcome("failed", error=cause))

    def _store(self, batch: Sequence[ReadyJob]) -> None:
        results = self._commit(batch) if batch else []
        done = [(ready, outcome) for ready, outcome in results if outcome.kind != "failed"]
        self._leases.acknowledge([(one.job.id, one.sender, outcome) for one, outcome in done])
        for ready, outcome in results:
            if outcome.kind == "failed":
                self._refuse(ready.job, outcome)

    def _refuse(self, job: ClaimedJob, outcome: Outcome) -> None:
        payload = None
        with suppress(Exception):  # then it is redacted like any job that cannot be read
            payload = read_job(self._context, job)
        self.dead_letter(job, outcome.error, payload, outcome.log_id)

    def _commit(self, batch: Sequence[ReadyJob]) -> list[tuple[ReadyJob, Outcome]]:
        results: list[tuple[ReadyJob, Outcome]] = []
        with write_transaction(self._context.engine) as connection:
            for kind, handler in HANDLERS.items():
                of_kind = [ready for ready in batch if ready.kind is kind]
                if of_kind:
                    prepared = [ready.prepared for ready in of_kind]
                    outcomes = handler.write(connection, self._context, prepared)
                    results += zip(of_kind, outcomes, strict=True)
        return results

    def dead_letter(
        self, job: ClaimedJob, error: str, payload: Payload | None = None, log_id: int | None = None
    ) -> None:
        """Keep a redacted copy of the job for an operator, and notify its conversation."""
        if payload:  # vouched for anew, since redaction may have changed it; a claim stays a claim
            copy = job_for(payload, self._context.vouching_key())
            data, sender = pack(copy.call), payload.sender
        else:
            data, sender = self._redact_unreadable(job)
        if not data:
            error += " Its content could not be redacted, so it was not kept."
        self._leases.dead_letter(job.id, sender, data, error, log_id)
        log.error("A job became a dead letter. See `agentaudit failures list`.")

    def _redact_unreadable(self, job: ClaimedJob) -> tuple[bytes, Sender]:
        is_ours = job.sender != NOBODY
        if job.crashes <= MAX_CRASHES:  # past that, redacting it is what kills the worker
            try:
                call = unpack(job.data, self._context.settings)
                data, named_sender = redact_unreadable(call, self._context.redactor)
            except Exception as error:
                log.error("A dead letter could not be redacted: %s", type(error).__name__)
            else:
                return data, job.sender if is_ours else named_sender
        if is_ours:  # our client has redacted it once
            return job.data, job.sender
        return b"", NOBODY
