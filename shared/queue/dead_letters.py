"""Dead letters: jobs that cannot be stored as they are. They wait, redacted, for an operator."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from redis import Redis

from agentaudit.shared.queue import keys
from agentaudit.shared.queue.connection import Script
from agentaudit.shared.queue.jobs import SENDER_FIELDS, Sender, rq_now


@dataclass(frozen=True)
class DeadLetter:
    id: bytes
    sender: Sender
    failed_at: str
    error: str


_REPLAY = Script("""
local id, event_key, time = unpack(ARGV)
if redis.call('ZREM', DEAD, id) == 0 then return 0 end
redis.call('HDEL', JOB .. id, 'audit_error', 'ended_at')
redis.call('HSET', JOB .. id, 'status', 'queued', 'enqueued_at', time)
redis.call('RPUSH', QUEUE, id)
if event_key ~= '' then
  local scenario = redis.call('HGET', JOB .. id, 'audit_scenario') or ''
  local status = cjson.encode({state='queued', scenario_id=scenario, job=id})
  redis.call('SET', STATUS .. event_key, status)
end
return 1
""")

_DISCARD = Script("""
local id, event_key = unpack(ARGV)
if redis.call('ZREM', DEAD, id) == 0 then return 0 end
redis.call('DEL', JOB .. id)
local status = redis.call('GET', STATUS .. event_key)
if status and cjson.decode(status).state == 'failed' then redis.call('DEL', STATUS .. event_key) end
return 1
""")


def dead_letters(redis: Redis) -> Iterator[DeadLetter]:
    job_ids: Any = redis.zrange(keys.DEAD, 0, -1)
    for job_id in job_ids:
        fields: Any = redis.hmget(
            keys.JOB.encode() + job_id, ["ended_at", "audit_error", *SENDER_FIELDS]
        )
        failed_at, error = ((part or b"").decode(errors="replace") for part in fields[:2])
        yield DeadLetter(job_id, Sender.read(fields[2:]), failed_at, error)


def content(redis: Redis, letter: DeadLetter) -> bytes:
    """Return the job's data, as `jobs.unpack` takes it."""
    data: Any = redis.hget(keys.JOB.encode() + letter.id, "data")
    return data or b""


def replay(redis: Redis, letter: DeadLetter) -> bool:
    return bool(_REPLAY(redis, letter.id, letter.sender.status_key, rq_now()))


def discard(redis: Redis, letter: DeadLetter) -> bool:
    return bool(_DISCARD(redis, letter.id, letter.sender.status_key))
