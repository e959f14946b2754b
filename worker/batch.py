"""One batch: read and redact each job, commit them together, then acknowledge."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.errors import AuditError
from agentaudit.shared.outcomes import Outcome
from agentaudit.shared.queue.jobs import NOBODY, Sender, pack, unpack
from agentaudit.shared.queue.leases import ClaimedJob, Leases
from agentaudit.shared.queue.payloads import Payload, job_for, read_payload, redact_unreadable
from agentaudit.shared.store.database import cause_of, write_transaction
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.handlers import HANDLERS, Handler
from agentaudit.worker.writer import is_outage

log = logging.getLogger("agentaudit.worker")

MAX_CRASHES = 3  # one in its batch, which may be another job's fault, and two alone


@dataclass(frozen=True)
class _ReadyJob:
    """A job that was read and redacted, with what its handler prepared."""

    job: ClaimedJob
    payload: Payload
    prepared: Any


class BatchHandler:
    def __init__(self, context: WorkerContext, leases: Leases) -> None:
        self._context = context
        self._leases = leases

    def handle(self, jobs: Sequence[ClaimedJob]) -> None:
        """Store each job or make it a dead letter. An outage raises, and leaves it leased."""
        # One step for all jobs, then the next, keeps each step's code in the CPU's cache.
        read: defaultdict[type[Payload], list[tuple[ClaimedJob, Payload]]] = defaultdict(list)
        for job in jobs:
            if job.crashes >= MAX_CRASHES:
                self.dead_letter(job, f"A worker died {job.crashes} times while it held this job.")
                continue
            try:
                payload = self._read(job)
            except Exception as error:
                self._refuse(job, error)
            else:
                read[type(payload)].append((job, payload))
        batch = [ready for kind in read for ready in self._prepare(HANDLERS[kind], read[kind])]
        if batch:
            self._store(batch)

    def _prepare(self, handler: Handler, read: list[tuple[ClaimedJob, Payload]]) -> list[_ReadyJob]:
        """Prepare jobs of one kind together or, if that fails, one by one."""
        try:
            prepared = handler.prepare(self._context, [payload for _, payload in read])
        except Exception as error:
            if len(read) == 1 or is_outage(error):
                self._refuse(read[0][0], error)
                return []
        else:
            return [_ReadyJob(*pair, each) for pair, each in zip(read, prepared, strict=True)]
        return [ready for pair in read for ready in self._prepare(handler, [pair])]

    def _read(self, job: ClaimedJob) -> Payload:
        context = self._context
        call = unpack(job.data, context.settings)
        return read_payload(call, job.id, context.intake, context.redactor)

    def _refuse(self, job: ClaimedJob, error: Exception) -> None:
        if is_outage(error):
            raise error
        self.dead_letter(job, self._cause(error))

    def _store(self, batch: Sequence[_ReadyJob]) -> None:
        try:
            results = self._commit(batch)
        except Exception as error:
            if is_outage(error):
                raise
            if len(batch) > 1:  # halve the batch until the bad job stands alone
                self._store(batch[: len(batch) // 2])
                self._store(batch[len(batch) // 2 :])
                return
            results = [(batch[0], Outcome("failed", error=self._cause(error)))]

        self._leases.acknowledge(
            [
                (ready.job.id, ready.payload.sender, outcome)
                for ready, outcome in results
                if outcome.kind != "failed"
            ]
        )
        for ready, outcome in results:
            if outcome.kind == "failed":
                self.dead_letter(ready.job, outcome.error, ready.payload, outcome.log_id)

    def _commit(self, batch: Sequence[_ReadyJob]) -> list[tuple[_ReadyJob, Outcome]]:
        results: list[tuple[_ReadyJob, Outcome]] = []
        with write_transaction(self._context.engine) as connection:
            for kind, handler in HANDLERS.items():
                of_kind = [ready for ready in batch if isinstance(ready.payload, kind)]
                if of_kind:
                    prepared = [ready.prepared for ready in of_kind]
                    outcomes = handler.write(connection, self._context, prepared)
                    results += zip(of_kind, outcomes, strict=True)
        return results

    def dead_letter(
        self, job: ClaimedJob, error: str, payload: Payload | None = None, log_id: int | None = None
    ) -> None:
        """Keep a redacted copy of the job for an operator, and notify its conversation."""
        if payload:
            data, sender = pack(job_for(payload).call), payload.sender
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

    def _cause(self, error: Exception) -> str:
        if isinstance(error, AuditError):
            return str(error)
        if isinstance(error, sa.exc.DBAPIError):
            return self._context.redactor.text(f"The database refused it: {cause_of(error)}")
        return f"The worker could not handle it ({type(error).__name__})."  # the text may quote it
