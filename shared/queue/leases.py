"""A worker's side of the queue: its leases on jobs and its heartbeat. Each step is one script."""

import os
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass

from redis import Redis
from redis.exceptions import OutOfMemoryError

from agentaudit.shared.queue import keys
from agentaudit.shared.queue.connection import EVEN_WHEN_FULL, Script
from agentaudit.shared.queue.jobs import BATCH_BYTES, BATCH_JOBS, Sender, rq_now
from agentaudit.shared.queue.status import ERASED, FAILURES_KEPT
from agentaudit.shared.runs.outcomes import Outcome
from agentaudit.shared.system.settings import Settings
from agentaudit.shared.values import jsontext

LEASE_SECONDS = 6

# It registers whole each time, in case Redis has forgotten the worker.
_BEAT = Script(f"""{EVEN_WHEN_FULL}
local key = WORKER .. ARGV[1]
redis.call('HSET', key, 'queues', QUEUE_NAME, unpack(ARGV, 2))
redis.call('EXPIRE', key, {LEASE_SECONDS})
redis.call('SADD', ALL_WORKERS, key)
redis.call('SADD', WORKERS, key)
""")

_UNREGISTER = Script("""
local key = WORKER .. ARGV[1]
redis.call('DEL', key)
redis.call('SREM', ALL_WORKERS, key)
redis.call('SREM', WORKERS, key)
""")


@dataclass(frozen=True)
class ClaimedJob:
    id: bytes
    data: bytes
    sender: Sender
    crashes: int
    """How often a worker died, or fell silent, while it held this job."""


# RQ names a started job `<job>:<execution>`. Redis's clock is the one that all workers share.
_STEPS = f"""{EVEN_WHEN_FULL}
local now = redis.call('TIME')
now = now[1] + now[2] / 1e6
local expires_at = tostring(now + {LEASE_SECONDS})

local function unlease(id)
  redis.call('ZREM', STARTED, id .. ':batch')
  return redis.call('ZREM', LEASES, id) == 1
end

local function requeue(id, push)
  if unlease(id) and redis.call('EXISTS', JOB .. id) == 1 then
    redis.call('HSET', JOB .. id, 'status', 'queued')
    redis.call(push, QUEUE, id)
  end
end

-- When an event id was sent again meanwhile, its status belongs to that later job.
local function set_status(id, event_key, status, ...)
  local current = redis.call('GET', STATUS .. event_key)
  local job = current and cjson.decode(current).job
  if not job or job == id or redis.call('EXISTS', JOB .. job) == 0 then
    redis.call('SET', STATUS .. event_key, status, ...)
  end
end

local function notify(event, scenario, conversation, error, will_retry, seconds)
  if conversation and conversation ~= '' then
    redis.call('XADD', FAILURES .. conversation, 'MAXLEN', {FAILURES_KEPT}, '*', 'event_id',
      event or '', 'scenario_id', scenario or '', 'error', error, 'will_retry', will_retry)
    redis.call('EXPIRE', FAILURES .. conversation, seconds)
  end
end
"""

# A job that a worker held when it died is taken alone, so a second crash shows it to be the cause.
# It then goes to the queue's tail, so that the others need not wait for it.
_CLAIM = Script(f"""{_STEPS}
local expired = redis.call('ZRANGEBYSCORE', LEASES, '-inf', now)
for _, id in ipairs(expired) do
  local again = redis.call('EXISTS', JOB .. id) == 1
    and redis.call('HINCRBY', JOB .. id, 'audit_crashes', 1) > 1
  requeue(id, again and 'RPUSH' or 'LPUSH')
end

local claims, leases, started, bytes, taken = {{}}, {{}}, {{}}, 0, 0
for _, id in ipairs(redis.call('LRANGE', QUEUE, 0, {BATCH_JOBS - 1})) do
  local job = redis.pcall('HMGET', JOB .. id,
    'data', 'audit_crashes', 'audit_event', 'audit_scenario', 'audit_conversation')
  local crashes = tonumber(job[2]) or 0
  if crashes > 0 and #claims > 0 then break end
  taken = taken + 1
  if job[1] or redis.call('TYPE', JOB .. id).ok == 'hash' then
    redis.call('HSET', JOB .. id, 'status', 'started')
    local n = #claims + 1
    claims[n] = {{id, job[1] or '', crashes, job[3] or '', job[4] or '', job[5] or ''}}
    leases[2 * n - 1], leases[2 * n] = expires_at, id
    started[2 * n - 1], started[2 * n] = '+inf', id .. ':batch'
    bytes = bytes + #(job[1] or '')
    if crashes > 0 or bytes >= {BATCH_BYTES} then break end
  end
end
if #claims > 0 then
  redis.call('ZADD', LEASES, unpack(leases))
  redis.call('ZADD', STARTED, unpack(started))
end
if taken > 0 then redis.call('LTRIM', QUEUE, taken, -1) end
if redis.call('EXISTS', QUEUE, LEASES) == 0 then redis.call('DEL', NOT_RUNS) end
return claims
""")

_RENEW = Script(f"""{_STEPS}
for _, id in ipairs(ARGV) do redis.call('ZADD', LEASES, 'XX', expires_at, id) end
""")

_RELEASE = Script(f"""{_STEPS}
for i = #ARGV, 1, -1 do requeue(ARGV[i], 'LPUSH') end
""")

_ACKNOWLEDGE = Script(f"""{_STEPS}
local counts, ids, started, jobs = {{}}, {{}}, {{}}, {{}}
for i = 2, #ARGV, 4 do
  local id, n = ARGV[i], #ids + 1
  ids[n], started[n], jobs[n] = id, id .. ':batch', JOB .. id
end
redis.call('ZREM', STARTED, unpack(started))
redis.call('ZREM', LEASES, unpack(ids))
redis.call('ZREM', DEAD, unpack(ids))
redis.call('SREM', NOT_RUNS, unpack(ids))
redis.call('DEL', unpack(jobs))
for i = 2, #ARGV, 4 do
  local id, counter, event_key, status = unpack(ARGV, i, i + 3)
  if counter == 'settled' then
    redis.call('DEL', STATUS .. event_key)
    for name, count in pairs(cjson.decode(status)) do counts[name] = (counts[name] or 0) + count end
  elseif event_key ~= '' then
    set_status(id, event_key, status, 'EX', ARGV[1])
    counts[counter] = (counts[counter] or 0) + 1
  end
end
for counter, count in pairs(counts) do redis.call('HINCRBY', COUNTERS, counter, count) end
""")

# The job is written anew: any field of a stranger's job may hold a secret or name a callback.
_DEAD_LETTER = Script(f"""{_STEPS}
local id, data, error, time, seconds, event, scenario, conversation, event_key, log = unpack(ARGV)
unlease(id)
redis.call('SREM', NOT_RUNS, id)
if redis.call('DEL', JOB .. id) == 0 then return end
redis.call('HSET', JOB .. id, 'data', data, 'origin', QUEUE_NAME, 'status', 'failed',
  'description', 'store an audit event', 'created_at', time, 'ended_at', time,
  'result_ttl', 0, 'failure_ttl', -1, 'audit_error', error,
  'audit_event', event, 'audit_scenario', scenario, 'audit_conversation', conversation)
if redis.call('ZADD', DEAD, '+inf', id) == 0 then return end
redis.call('HINCRBY', COUNTERS, 'failed', 1)
if event ~= '' then
  local status = {{state='failed', error=error, scenario_id=scenario, log_id=tonumber(log)}}
  set_status(id, event_key, cjson.encode(status))
end
notify(event, scenario, conversation, error, 0, seconds)
""")

_NOTIFY_DELAY = Script(f"""{_STEPS}
local error, seconds, skip, count = unpack(ARGV)
local told, runs = 0, 0
for _, id in ipairs(redis.call('LRANGE', QUEUE, -skip - count, -skip - 1)) do
  if redis.call('TYPE', JOB .. id).ok == 'hash'
      and redis.call('HSETNX', JOB .. id, 'audit_delay_told', 1) == 1 then
    local job = redis.call('HMGET', JOB .. id,
      'audit_event', 'audit_scenario', 'audit_conversation')
    notify(job[1], job[2], job[3], error, 1, seconds)
    told = told + 1
    runs = runs + 1 - redis.call('SISMEMBER', NOT_RUNS, id)
  end
end
if runs > 0 then redis.call('HINCRBY', COUNTERS, 'delayed', runs) end
return told
""")


class Leases:
    def __init__(self, settings: Settings, redis: Redis) -> None:
        self._redis = redis
        self._notice_seconds = settings.notice_seconds

    def claim(self) -> list[ClaimedJob]:
        """Put expired leases back, then take what is there. It never waits to fill a batch."""
        return [
            ClaimedJob(job_id, data, Sender.read(sender), crashes)
            for job_id, data, crashes, *sender in _CLAIM(self._redis)
        ]

    def any_held(self) -> bool:
        """Return whether any worker holds a lease."""
        return bool(self._redis.zcard(keys.LEASES))

    def wait_for_job(self, seconds: float) -> None:
        # Moving the head onto itself waits for a job without taking it.
        try:
            self._redis.blmove(keys.QUEUE, keys.QUEUE, seconds, "LEFT", "LEFT")  # type: ignore[arg-type]
        except OutOfMemoryError:  # a full Redis refuses the command
            time.sleep(seconds / 5)

    def renew(self, jobs: Sequence[ClaimedJob]) -> None:
        _RENEW(self._redis, *(job.id for job in jobs))

    def release(self, jobs: Sequence[ClaimedJob]) -> None:
        """Put jobs back at the head of the queue, in their order and without counting a crash."""
        _RELEASE(self._redis, *(job.id for job in jobs))

    def acknowledge(self, done: Sequence[tuple[bytes, Sender, Outcome]]) -> None:
        """Delete jobs whose transaction has committed, and note what became of their events."""
        arguments: list[str | bytes] = []
        for job_id, sender, outcome in done:
            status: dict[str, object] = {"scenario_id": sender.scenario_id}
            if outcome.kind == "settled":
                status = dict(outcome.counts)
            elif outcome.kind == "erased":
                status |= {"state": "failed", "error": ERASED}
            else:
                status |= {"state": "stored", "log_id": outcome.log_id}
            note = jsontext.dump_bytes(status)
            arguments += (job_id, outcome.kind, sender.status_key, note)
        if done:
            _ACKNOWLEDGE(self._redis, self._notice_seconds, *arguments)

    def dead_letter(
        self, job_id: bytes, sender: Sender, data: bytes, error: str, log_id: int | None = None
    ) -> None:
        """Make a job a dead letter and notify its conversation. All that is given is redacted.

        `log_id` is that of an earlier run with the same event id.
        """
        letter = (job_id, data, error, rq_now(), self._notice_seconds, *sender)
        _DEAD_LETTER(self._redis, *letter, sender.status_key, log_id or "")

    def notify_delay(self, error: str) -> None:
        """Notify the conversation of each waiting event, once. The new ones are at the tail."""
        skip, count = 0, 500  # a few at a time, since Redis does nothing else meanwhile
        while _NOTIFY_DELAY(self._redis, error, self._notice_seconds, skip, count):
            skip += count


class Heartbeat:
    """A worker's entry in RQ's list of workers, which `status` and `rq info` read."""

    def __init__(self, redis: Redis, worker_name: str) -> None:
        self._redis = redis
        self._name = worker_name
        self._started_at = rq_now()

    def beat(self, is_busy: bool, jobs_done: int) -> None:
        """Count the worker as alive for the length of a lease."""
        fields = {
            "birth": self._started_at,
            "last_heartbeat": rq_now(),
            "hostname": socket.gethostname(),
            "pid": os.getpid(),
            "state": "busy" if is_busy else "idle",
            "successful_job_count": jobs_done,
        }
        _BEAT(self._redis, self._name, *(part for field in fields.items() for part in field))

    def unregister(self) -> None:
        _UNREGISTER(self._redis, self._name)
