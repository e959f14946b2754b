"""The work on a batch that needs no write lock: reading, redacting, and each handler's part."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from agentaudit.shared.errors import AuditError
from agentaudit.shared.queue.jobs import Sender, unpack
from agentaudit.shared.queue.leases import ClaimedJob
from agentaudit.shared.queue.payloads import Payload, read_payload
from agentaudit.shared.store.database import cause_of
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.handlers import HANDLERS
from agentaudit.worker.writer import is_outage


class Prepared(NamedTuple):
    """Only what writing needs of a job, since it may have to pass between processes."""

    kind: type[Payload]
    sender: Sender
    result: Any
    """What the kind's handler made of the payload."""


def read_job(context: WorkerContext, job: ClaimedJob) -> Payload:
    call = unpack(job.data, context.settings)
    return read_payload(call, job.id, context.intake, context.redactor)


def prepare_jobs(context: WorkerContext, jobs: Sequence[ClaimedJob]) -> list[Prepared | str]:
    """Return each job prepared, or why it cannot be stored. Only an outage raises."""
    try:
        return [*_prepare_together(context, jobs)]
    except Exception as error:
        if is_outage(error):
            raise
        if len(jobs) == 1:
            return [describe_failure(context, error)]
    return [each for job in jobs for each in prepare_jobs(context, [job])]


def _prepare_together(context: WorkerContext, jobs: Sequence[ClaimedJob]) -> list[Prepared]:
    # One step for all jobs, then the next, keeps each step's code in the CPU's cache.
    payloads = [read_job(context, job) for job in jobs]
    by_kind: defaultdict[type[Payload], list[Payload]] = defaultdict(list)
    for payload in payloads:
        by_kind[type(payload)].append(payload)
    results = {kind: iter(HANDLERS[kind].prepare(context, by_kind[kind])) for kind in by_kind}
    return [Prepared(type(each), each.sender, next(results[type(each)])) for each in payloads]


def describe_failure(context: WorkerContext, error: Exception) -> str:
    if isinstance(error, AuditError):
        return str(error)
    if isinstance(error, sa.exc.DBAPIError):
        return context.redactor.text(f"The database refused it: {cause_of(error)}")
    return f"The worker could not handle it ({type(error).__name__})."  # the text may quote it
