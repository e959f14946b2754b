"""Runs that are not logs yet: jobs on the queue, dead letters, and the notices that name them."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from redis import Redis

from agentaudit.shared.errors import AuditError
from agentaudit.shared.event import parse_json
from agentaudit.shared.outcomes import Outcome
from agentaudit.shared.queue import keys
from agentaudit.shared.queue.connection import Script
from agentaudit.shared.queue.jobs import SENDER_FIELDS, Job, Sender, pack, unpack
from agentaudit.shared.queue.leases import Leases
from agentaudit.shared.settings import Settings
from agentaudit.shared.spans import check_spans
from agentaudit.shared.times import parse_utc_time
from agentaudit.worker.traces.staging import key_suffix

Run = dict[str, Any]
"""What tombstones go by: `event_id`, `user_id`, `conversation_id` and `created_at`."""
AreErased = Callable[[Sequence[Run]], list[bool]]

_IDS = ("event_id", "user_id", "conversation_id")
_ID_IN_TEXT = re.compile(rf'"({"|".join(_IDS)})"\s*:\s*("(?:[^"\\]|\\.)*"|\d+)'.encode())
_JOBS_AT_ONCE = 20

_REPLACE = Script("""
if redis.call('EXISTS', JOB .. ARGV[1]) == 1 then
  redis.call('HSET', JOB .. ARGV[1], 'data', ARGV[2])
end
""")

# XDEL only marks an entry, which Redis then writes to its file again. So the stream is made anew.
_DROP_NOTICES = Script("""
local stream, unwanted = ARGV[1], {}
for i = 2, #ARGV do unwanted[ARGV[i]] = true end
local entries, life = redis.call('XRANGE', stream, '-', '+'), redis.call('PTTL', stream)
redis.call('DEL', stream)
for _, entry in ipairs(entries) do
  if not unwanted[entry[1]] then redis.call('XADD', stream, entry[1], unpack(entry[2])) end
end
if life > 0 then redis.call('PEXPIRE', stream, life) end
""")


class Contents:
    """The runs in a job: one event, or one run for each span. A job may hold anything at all."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._payload: dict[str, Any] = {}
        try:
            self._payload = payload = parse_json(job.call)[2][0]
            if "spans" in payload:
                named = list(_traces(payload))
            elif "trace" in payload:
                named = [{"event_id": payload["trace"]}]
            else:
                named = [payload["event"]]
            self.runs = [_run(fields, job) for fields in named]
        except (AuditError, LookupError, TypeError, AttributeError, ValueError, OverflowError):
            self._payload = {}
            self.runs = [_run(dict(_ids_in_text(job.call)), job)]

    @property
    def is_unreadable(self) -> bool:
        """Whether it is damaged, and names nobody."""
        return not (self._payload or self.runs[0]["user_id"] or self.runs[0]["conversation_id"])

    def without(self, are_erased: AreErased) -> Job | None:
        """The job itself if it is not touched, one with others' traces only, or None."""
        pairs = zip(self.runs, are_erased(self.runs), strict=True)
        if not (gone := {run["event_id"] for run, erased in pairs if erased}):
            return self._job
        kept = [place for place, run in enumerate(self.runs) if run["event_id"] not in gone]
        if not kept:
            return None
        spans = [self._payload["spans"][place] for place in kept]
        return Job.for_spans(spans, self._payload.get("scenarios"))


def jobs_in(
    redis: Redis, settings: Settings, dead_only: bool = False
) -> Iterator[tuple[bytes, Job]]:
    with redis.pipeline() as at_once:  # so that no job slips from one list to another unseen
        at_once.zrange(keys.DEAD, 0, -1)
        if not dead_only:
            at_once.zrange(keys.LEASES, 0, -1)
            at_once.lrange(keys.QUEUE, 0, -1)
        job_ids = list(dict.fromkeys(job_id for part in at_once.execute() for job_id in part))
    for start in range(0, len(job_ids), _JOBS_AT_ONCE):
        some = job_ids[start : start + _JOBS_AT_ONCE]
        with redis.pipeline(transaction=False) as pipeline:
            for job_id in some:
                pipeline.hmget(keys.JOB.encode() + job_id, ["data", "created_at", *SENDER_FIELDS])
            found = pipeline.execute(raise_on_error=False)
        for job_id, fields in zip(some, found, strict=True):
            if isinstance(fields, list) and fields[0] is not None:
                call = b""
                with suppress(AuditError):
                    call = unpack(fields[0], settings)
                enqueued_at = (fields[1] or b"").decode(errors="replace")
                yield job_id, Job(call, Sender.read(fields[2:]), created_at=enqueued_at)


def drop_jobs(
    redis: Redis, settings: Settings, are_erased: AreErased, dead_only: bool = False
) -> int:
    """Take the erased runs out of Redis's jobs. Returns how many jobs held one."""
    leases, count = Leases(settings, redis), 0
    for job_id, job in jobs_in(redis, settings, dead_only):
        rest = Contents(job).without(are_erased)
        if rest is None:
            leases.acknowledge([(job_id, job.sender, Outcome("erased"))])
            redis.lrem(keys.QUEUE, 1, job_id)  # type: ignore[arg-type]
        elif rest is not job:
            _REPLACE(redis, job_id, pack(rest.call))
        count += rest is not job
    return count


def drop_notices(redis: Redis, are_erased: AreErased) -> None:
    for stream in redis.scan_iter(keys.FAILURES + "*", count=1000, _type="stream"):
        entries: Any = redis.xrange(stream)
        conversation = stream.decode(errors="replace").removeprefix(keys.FAILURES)
        runs = [
            {
                "event_id": fields.get(b"event_id", b"").decode(errors="replace"),
                "user_id": "",
                "conversation_id": conversation,
                "created_at": _time(int(entry_id.partition(b"-")[0]) / 1e3),
            }
            for entry_id, fields in entries
        ]
        pairs = zip(entries, are_erased(runs), strict=True)
        if unwanted := [entry_id for (entry_id, _), erased in pairs if erased]:
            _DROP_NOTICES(redis, stream, *unwanted)


def _traces(payload: Mapping[str, Any]) -> Iterator[Run]:
    suffix = key_suffix(payload.get("scenarios"))
    for span in check_spans(payload["spans"]):
        yield {
            **span,
            "event_id": span["trace_id"] + suffix,
            "created_at": _time(span["start_ns"] / 1e9),
        }


def _ids_in_text(call: bytes) -> Iterator[tuple[str, Any]]:
    for name, value in reversed(_ID_IN_TEXT.findall(call)):  # so that the first one counts
        with suppress(AuditError):
            yield name.decode(), parse_json(value)


def _run(fields: Mapping[str, Any], job: Job) -> Run:
    """What the event does not say, its job may."""
    known = {"event_id": job.sender.event_id, "conversation_id": job.sender.conversation_key}
    run = {
        name: known.get(name, "") if fields.get(name) in (None, "") else fields[name]
        for name in _IDS
    }
    for given in (fields.get("created_at"), job.created_at):
        with suppress(ValueError):
            return run | {"created_at": parse_utc_time(given).isoformat()}
    return run | {"created_at": _time(0)}


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()
