"""Every Redis key that we use.

The client and the worker read and write RQ's keys directly, which is what makes them quick.
tests/integration/test_rq.py checks each assumption, at both ends of the range of RQ's versions.
"""

QUEUE_NAME = "agentaudit"

QUEUES = "rq:queues"
QUEUE = f"rq:queue:{QUEUE_NAME}"
JOB = "rq:job:"
STARTED = f"rq:wip:{QUEUE_NAME}"
DEAD = f"rq:failed:{QUEUE_NAME}"
WORKER = "rq:worker:"
WORKERS = f"rq:workers:{QUEUE_NAME}"
ALL_WORKERS = "rq:workers"

# Apart from STARTED, because `rq info` fails the started jobs whose score has passed.
LEASES = "agentaudit:leases"
COUNTERS = "agentaudit:counters"
NOT_RUNS = "agentaudit:not-runs"  # the waiting jobs that the queue's depth leaves out
BOOKMARK = "agentaudit:newest-log"
NAME = "agentaudit:name"  # random; tells this Redis from another
PROBE = "agentaudit:probe"
UNUSED = "agentaudit:unused"  # never set, so deleting it is a write that changes nothing
LISTENING = "agentaudit:listening:"  # then `worker` or `web`; since when one has been, with no gap
# Each is followed by the `id_key` of an event or of a conversation.
STATUS = "agentaudit:status:"
FAILURES = "agentaudit:failures:"

LUA_NAMES = "".join(
    f"local {name} = '{key}'\n" for name, key in dict(globals()).items() if name.isupper()
)
"""The names above, for the head of a Lua script."""
