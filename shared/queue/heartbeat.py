"""A worker's entry in RQ's list of workers, which `status` and `rq info` read."""

import os
import socket

from redis import Redis

from agentaudit.shared.queue.connection import EVEN_WHEN_FULL, Script
from agentaudit.shared.queue.jobs import rq_now
from agentaudit.shared.queue.leases import LEASE_SECONDS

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


class Heartbeat:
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
