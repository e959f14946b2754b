"""The state of the queue: its depth, how far the workers are behind, and whether it is safe."""

import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal

from redis import Redis, RedisError, ResponseError
from redis.exceptions import OutOfMemoryError

from agentaudit.shared.queue import keys
from agentaudit.shared.queue.connection import Script, open_redis
from agentaudit.shared.queue.jobs import BOOKKEEPING
from agentaudit.shared.runs.outcomes import QueueHealth
from agentaudit.shared.system.settings import Settings

COUNTERS = (
    *("stored", "repeated", "erased", "failed", "delayed", "skipped_traces"),
    *("alert_failures", "alerts_dropped"),
)
DURABLE = {"appendonly": "yes", "appendfsync": "always", "maxmemory-policy": "noeviction"}
GAP_SECONDS = 3  # a shorter gap in listening is not noticed

Listener = Literal["worker", "web"]


_HEALTH = Script("""
local workers = 0
for _, key in ipairs(redis.call('SMEMBERS', WORKERS)) do
  workers = workers + redis.call('EXISTS', key)
end
local heads, times = redis.call('ZRANGE', LEASES, 0, 0), {}
heads[#heads + 1] = redis.call('LINDEX', QUEUE, 0) or nil
for _, id in ipairs(heads) do
  times[#times + 1] = redis.call('HGET', JOB .. id, 'enqueued_at') or nil
end
local depth = redis.call('LLEN', QUEUE) + redis.call('ZCARD', STARTED)
depth = math.max(0, depth - redis.call('SCARD', NOT_RUNS))
if depth == 0 then times = {} end
return {depth, times, workers, redis.call('ZCARD', DEAD)}
""")

_MAX_JOBS_READ = 500  # the last one read counts as holding spans, since a later one may

# A job that names an event, as a run's, a note's or a settled trace's does, holds no spans.
_SPAN_JOB_TIMES = Script(f"""
local times = {{}}
local function note_time(id, stands_for_rest)
  if redis.call('TYPE', JOB .. id).ok ~= 'hash' then return false end
  local job = redis.call('HMGET', JOB .. id, 'audit_event', 'audit_scenario', 'enqueued_at')
  local may_hold_spans = (job[1] or '') == '' and job[2] ~= '{BOOKKEEPING.scenario_id}'
  if not (may_hold_spans or stands_for_rest) then return false end
  times[#times + 1] = job[3] or nil
  return true
end
for _, id in ipairs(redis.call('ZRANGE', LEASES, 0, -1)) do note_time(id) end
for place, id in ipairs(redis.call('LRANGE', QUEUE, 0, {_MAX_JOBS_READ} - 1)) do
  if note_time(id, place == {_MAX_JOBS_READ}) then break end
end
return times
""")


# A full Redis refuses the first write, as it does the heartbeats of open runs.
_LISTEN = Script(f"""
redis.call('SET', PROBE, 1)
local key = LISTENING .. ARGV[1]
redis.call('SET', key, redis.call('GET', key) or redis.call('TIME')[1], 'EX', {GAP_SECONDS})
""")
_LISTENED = Script("""
local since = redis.call('GET', LISTENING .. ARGV[1])
return since and redis.call('TIME')[1] - since or 0
""")


def keep_listening(settings: Settings) -> None:
    """Say for ever that a web app passes heartbeats on."""
    while True:
        with suppress(RedisError), open_redis(settings) as redis:  # anew after a failover
            while True:
                note_listening(redis, "web")
                time.sleep(1)
        time.sleep(1)


def note_listening(redis: Redis, listener: Listener) -> None:
    """Say, every second, that heartbeats get through."""
    _LISTEN(redis, listener)


def listened_seconds(redis: Redis, listener: Listener) -> int:
    """Return for how long heartbeats have got through. Before that, silence meant nothing."""
    return int(_LISTENED(redis, listener))


def read_health(redis: Redis) -> QueueHealth:
    depth, times, workers, dead_letters = _HEALTH(redis)
    counts: Any = redis.hmget(keys.COUNTERS, COUNTERS)
    return QueueHealth(
        depth=depth,
        oldest_seconds=max([0.0, *map(age_of, times)]),
        workers=workers,
        dead_letters=dead_letters,
        counters={name: int(total or 0) for name, total in zip(COUNTERS, counts, strict=True)},
    )


def add_count(redis: Redis, counter: str, count: int) -> None:
    """Raise one of the `COUNTERS`. While Redis is down, the count is lost."""
    with suppress(RedisError):
        redis.hincrby(keys.COUNTERS, counter, count)


def check_writable(redis: Redis) -> None:
    """Raise RedisError if this is a replica, or if it cannot write to its disk."""
    redis.delete(keys.UNUSED)


def is_full(redis: Redis) -> bool:
    """Return whether Redis refuses new events for lack of memory."""
    try:
        redis.set(keys.PROBE, 1, xx=True)
    except ResponseError as error:
        return isinstance(error, OutOfMemoryError)
    return False


def age_of(when: bytes) -> float:
    try:
        return (datetime.now(UTC) - datetime.fromisoformat(when.decode())).total_seconds()
    except (ValueError, TypeError):  # anyone may enqueue
        return 0.0


def durability_warnings(redis: Redis) -> list[str]:
    """Name each setting under which this Redis may lose an event that it has acknowledged."""
    try:
        actual: dict[str, str] = {}
        for name in DURABLE:
            found: Any = redis.config_get(name)
            actual |= found
    except ResponseError:
        wanted = ", ".join(f"{name} {value}" for name, value in DURABLE.items())
        return [f"Redis does not show its settings. See that it runs with: {wanted}."]
    return [
        f"Redis has `{name} {actual.get(name)}` and may lose queued events. Set it to `{wanted}`."
        for name, wanted in DURABLE.items()
        if actual.get(name) != wanted
    ]


def span_lag_seconds(redis: Redis) -> float:
    """Return the age of the oldest job that may hold spans and is not stored yet, or 0.

    A trace is not quiet while some of its spans may still be queued.
    """
    return max([0.0, *map(age_of, _SPAN_JOB_TIMES(redis))])
