"""How far the workers are behind with spans. A trace is not quiet while its spans may be queued."""

from redis import Redis

from agentaudit.shared.queue.connection import Script
from agentaudit.shared.queue.health import age_of
from agentaudit.shared.queue.jobs import BOOKKEEPING

_MAX_JOBS_READ = 500  # of the queue; the last of them stands for all that follow

# A job that names an event, as a run's, a note's or a settled trace's does, holds no spans.
_TIMES = Script(f"""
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


def span_lag_seconds(redis: Redis) -> float:
    """Return the age of the oldest job that may hold spans and is not stored yet, or 0."""
    return max([0.0, *map(age_of, _TIMES(redis))])
