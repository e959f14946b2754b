"""An RQ job that carries a payload, and how it gets on the queue."""

import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple, Self, TypeVar

from redis import Redis, RedisError

from agentaudit.shared.errors import InvalidEventError
from agentaudit.shared.queue.connection import EVEN_WHEN_FULL, Script
from agentaudit.shared.runs.event import Event
from agentaudit.shared.runs.ids import id_key
from agentaudit.shared.system.settings import MIB, Settings
from agentaudit.shared.values import jsontext
from agentaudit.shared.values.jsontext import Json

FUNCTION = "agentaudit.worker.jobs.store"
FORMAT = 1
BATCH_JOBS = 200
BATCH_BYTES = 4 * MIB
_WAIT_SHARE = 0.8  # of the socket's timeout, so that Redis stops waiting for replicas before we do
_WAIT_STEP_SECONDS = 0.25  # over a client's timeout, so it spools while no replica is up

Item = TypeVar("Item")
Error = TypeVar("Error", bound=Exception)


class Sender(NamedTuple):
    """Whom to tell of a job. It travels beside the payload, which may prove unreadable."""

    event_id: str
    scenario_id: str
    conversation_key: str

    @classmethod
    def of(cls, event: Event) -> Self:
        return cls(event["event_id"], event["scenario_id"], id_key(event["conversation_id"]))

    @classmethod
    def read(cls, fields: Iterable[bytes | None]) -> Self:
        """From a job's `SENDER_FIELDS`, which a stranger's job lacks."""
        return cls(*((part or b"").decode(errors="replace") for part in fields))

    @property
    def status_key(self) -> str:
        return self.event_id and id_key(self.event_id)


SENDER_FIELDS = ("audit_event", "audit_scenario", "audit_conversation")
NOBODY = Sender("", "", "")
OUR_SPANS = Sender("", "otlp", "")  # nobody to tell, but known to be redacted
BOOKKEEPING = Sender("", "bookkeeping", "")  # our own records, which nobody waits for


def rq_now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


@dataclass(frozen=True)
class Job:
    call: bytes
    """What RQ's JSON serializer would write: [function, instance, arguments, keywords]."""
    sender: Sender = NOBODY
    # Not the event's id: RQ would let a second event with that id overwrite the first.
    id: str = field(default_factory=lambda: os.urandom(16).hex())
    created_at: str = field(default_factory=rq_now)

    @classmethod
    def carrying(cls, content: Mapping[str, Json], sender: Sender) -> Self:
        payload = {"format": FORMAT, **content}
        return cls(jsontext.dump_bytes([FUNCTION, None, [payload], {}]), sender)


def in_batches(jobs: Iterable[tuple[Item, Job]]) -> Iterator[list[tuple[Item, Job]]]:
    """Group labelled jobs, so that one sync serves many and none keeps Redis busy for long."""
    batch: list[tuple[Item, Job]] = []
    size = 0
    for label, job in jobs:
        batch.append((label, job))
        size += len(job.call)
        if len(batch) >= BATCH_JOBS or size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def isolate_failures(
    batch: Sequence[Item],
    attempt: Callable[[Sequence[Item]], None],
    catching: type[Error],
    raise_outage: Callable[[Error], None],
) -> Iterator[tuple[Item, Error]]:
    """Attempt a batch, and halve it on failure. Yield each item that fails alone, with its error.

    So one bad item holds up no other. `raise_outage` raises if no item is at fault.
    """
    try:
        attempt(batch)
    except catching as error:
        raise_outage(error)
        if len(batch) <= 1:
            for item in batch:
                yield item, error
            return
        for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
            yield from isolate_failures(half, attempt, catching, raise_outage)


def pack(call: bytes) -> bytes:
    # RQ expects zlib's framing. Level 0 costs no time, and leaves Redis's files open to a search.
    return zlib.compress(call, 0)


def unpack(data: bytes, settings: Settings) -> bytes:
    """Return the call that a job's data holds. Raises InvalidEventError if it is too large."""
    limit = 4 * max(settings.max_event_bytes, settings.max_body_bytes)  # room for JSON's escapes
    try:
        call = zlib.decompressobj().decompress(data, limit + 1)
    except zlib.error:
        call = data  # as RQ reads it
    if len(call) > limit:
        raise InvalidEventError(
            f"The job is larger than {limit} bytes (see AUDIT_MAX_EVENT_BYTES)."
        )
    return call


# A job that is there already is left alone, so a send whose reply was lost can be repeated.
# Something is always written, so that even an empty send waits for the disk and the replicas.
_ENQUEUE_LUA = """
redis.call('SET', PROBE, 1)
for i = 1, #ARGV, 7 do
  local id, data, created_at, event, scenario, conversation, event_key = unpack(ARGV, i, i + 6)
  if redis.call('EXISTS', JOB .. id) == 0 then
    redis.call('HSET', JOB .. id, 'data', data, 'origin', QUEUE_NAME, 'status', 'queued',
      'description', 'store an audit event', 'created_at', created_at, 'enqueued_at', created_at,
      'result_ttl', 0, 'failure_ttl', -1,
      'audit_event', event, 'audit_scenario', scenario, 'audit_conversation', conversation)
    redis.call('RPUSH', QUEUE, id)
    if event_key ~= '' then
      local status = cjson.encode({state='queued', scenario_id=scenario, job=id})
      redis.call('SET', STATUS .. event_key, status)
    elseif scenario == 'bookkeeping' then
      redis.call('SADD', NOT_RUNS, id)
    end
  end
end
redis.call('SADD', QUEUES, QUEUE)
"""
_ENQUEUE = Script(_ENQUEUE_LUA)
_ENQUEUE_WHEN_FULL = Script(EVEN_WHEN_FULL + _ENQUEUE_LUA)

_STATUSES_LUA = """
local statuses = {}
for place, id in ipairs(ARGV) do statuses[place] = redis.call('HGET', JOB .. id, 'status') or '' end
return statuses
"""
_STATUSES = Script(_STATUSES_LUA)
# It writes, so that a former primary, which has dropped the jobs, refuses to answer.
_STATUSES_ON_PRIMARY = Script(f"redis.call('SET', PROBE, 1){_STATUSES_LUA}")


class UnreplicatedError(RedisError):
    """Only the primary has the jobs, so a failover would lose them."""

    only_dead_letters = False


def enqueue(redis: Redis, jobs: Sequence[Job], replicas: int = 0) -> None:
    """Put jobs on the queue in one step, and wait until so many replicas have them too.

    A job that a worker has stored meanwhile needs no replica, so runs are stored while none is up.
    """
    if not replicas:
        _ENQUEUE(redis, *_arguments(jobs))
        return
    left = redis.get_connection_kwargs()["socket_timeout"] * _WAIT_SHARE
    with redis.client() as same_connection:  # type: ignore[no-untyped-call]
        _ENQUEUE(same_connection, *_arguments(jobs))
        while True:
            step = min(left, _WAIT_STEP_SECONDS)
            confirmed = same_connection.wait(replicas, math.ceil(step * 1000))
            if confirmed >= replicas:
                return
            error = UnreplicatedError(f"{confirmed} of {replicas}")
            left -= step
            if left <= 0:
                raise error
            statuses = set(_STATUSES_ON_PRIMARY(same_connection, *(job.id for job in jobs)))
            statuses.discard(b"")
            if not statuses:
                return
            if statuses == {b"failed"}:
                error.only_dead_letters = True
                raise error


def enqueue_from_worker(redis: Redis, jobs: Sequence[Job]) -> None:
    """Put a few small jobs on the queue, even if Redis is full: senders must not starve them."""
    if jobs:
        _ENQUEUE_WHEN_FULL(redis, *_arguments(jobs))


def _arguments(jobs: Iterable[Job]) -> list[str | bytes]:
    arguments: list[str | bytes] = []
    for job in jobs:
        arguments += (job.id, pack(job.call), job.created_at, *job.sender, job.sender.status_key)
    return arguments


def job_statuses(redis: Redis, job_ids: Sequence[str]) -> dict[str, str]:
    """Return RQ's status of each job, such as `queued` or `failed`, or "" if it is gone."""
    statuses = _STATUSES(redis, *job_ids) if job_ids else []
    return dict(zip(job_ids, map(bytes.decode, statuses), strict=True))
