"""One batch: read and redact each job, commit them together, then acknowledge."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from hashlib import sha256

import sqlalchemy as sa

from agentaudit.shared.errors import AuditError
from agentaudit.shared.event import clean
from agentaudit.shared.jsontext import Json
from agentaudit.shared.outcomes import Outcome
from agentaudit.shared.queue.jobs import NOBODY, Job, Sender, pack
from agentaudit.shared.queue.leases import Claim, Leases
from agentaudit.shared.queue.payloads import read_payload, redacted_remains, unpack
from agentaudit.shared.spans import MAX_SPAN_LEVELS, redact_spans
from agentaudit.shared.store.database import cause_of, write_transaction
from agentaudit.worker import traces
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.writer import Draft, is_outage, write_logs

log = logging.getLogger("agentaudit.worker")

FATAL_CRASHES = 3  # one in its batch, which may be another job's fault, and two alone


@dataclass(frozen=True)
class _Work:
    """A job that was read and redacted: an event's draft, or else spans."""

    claim: Claim
    draft: Draft | None = None
    spans: Json = None
    scenarios: Json = None

    @property
    def sender(self) -> Sender:
        return Sender.of(self.draft.event) if self.draft else NOBODY


class BatchHandler:
    def __init__(self, context: WorkerContext, leases: Leases) -> None:
        self._context = context
        self._leases = leases

    def handle(self, claims: Sequence[Claim]) -> None:
        """Each job ends stored or as a dead letter. An outage raises, and leaves it leased."""
        if works := [work for claim in claims if (work := self._read(claim))]:
            self._store(works)

    def _read(self, claim: Claim) -> _Work | None:
        if claim.crashes >= FATAL_CRASHES:
            self.dead_letter(claim, f"A worker died {claim.crashes} times while it held this job.")
            return None
        context = self._context
        try:
            payload = read_payload(unpack(claim.data, context.settings))
            if "event" in payload:
                # Not a random id, which would differ when the job is taken again.
                if payload["event"].get("event_id") in (None, ""):
                    payload["event"]["event_id"] = sha256(claim.id).hexdigest()[:32]
                return _Work(claim, Draft.of(context.intake.from_outside(payload["event"])))
            spans = redact_spans(clean(payload["spans"], MAX_SPAN_LEVELS), context.redactor)
            return _Work(claim, spans=spans, scenarios=payload.get("scenarios"))
        except Exception as error:
            self.dead_letter(claim, self._cause(error))
            return None

    def _store(self, works: Sequence[_Work]) -> None:
        try:
            outcomes = self._commit(works)
        except Exception as error:
            if is_outage(error):
                raise
            if len(works) > 1:  # halve the batch until the bad job stands alone
                self._store(works[: len(works) // 2])
                self._store(works[len(works) // 2 :])
                return
            outcomes = [Outcome("failed", error=self._cause(error))]

        ended = list(zip(works, outcomes, strict=True))
        self._leases.acknowledge(
            [(w.claim.id, w.sender, outcome) for w, outcome in ended if outcome.kind != "failed"]
        )
        for work, outcome in ended:
            if outcome.kind == "failed":
                self.dead_letter(work.claim, outcome.error, work.draft)

    def _commit(self, works: Sequence[_Work]) -> list[Outcome]:
        with write_transaction(self._context.engine) as connection:
            stored = iter(
                write_logs(connection, self._context, [w.draft for w in works if w.draft])
            )
            for work in works:
                if not work.draft:
                    traces.stage(connection, work.spans, work.scenarios, datetime.now(UTC))
        return [next(stored) if work.draft else Outcome("stored") for work in works]

    def dead_letter(self, claim: Claim, error: str, draft: Draft | None = None) -> None:
        if draft:
            job = Job.for_event(draft.event)
            data, sender = pack(job.call), job.sender
        else:
            data, sender = self._remains(claim)
        if not data:
            error += " Its content could not be redacted, so it was not kept."
        self._leases.dead_letter(claim.id, sender, data, error)
        log.error("A job became a dead letter. See `agentaudit failures list`.")

    def _remains(self, claim: Claim) -> tuple[bytes, Sender]:
        ours = claim.sender != NOBODY
        if claim.crashes <= FATAL_CRASHES:  # past that, redacting it is what kills the worker
            try:
                data, named = redacted_remains(
                    claim.data, self._context.settings, self._context.redactor
                )
                return data, claim.sender if ours else named
            except Exception as error:
                log.error("A dead letter could not be redacted: %s", type(error).__name__)
        # Our client has redacted its jobs once. A stranger's job has had no pass at all.
        return claim.data if ours else b"", claim.sender

    def _cause(self, error: Exception) -> str:
        if isinstance(error, AuditError):
            return str(error)
        if isinstance(error, sa.exc.DBAPIError):
            return self._context.redactor.text(f"The database refused it: {cause_of(error)}")
        return f"The worker could not handle it ({type(error).__name__})."  # the text may quote it
