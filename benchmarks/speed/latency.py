"""What the caller waits for, in milliseconds."""

import logging
import statistics
import subprocess
import time
from collections.abc import Callable
from typing import Any
from urllib.request import urlopen

from rq import Queue
from rq.serializers import JSONSerializer

from agentaudit import AuditClient
from agentaudit.shared.queue import keys
from agentaudit.shared.queue.connection import open_redis
from agentaudit.shared.queue.jobs import FUNCTION
from agentaudit.shared.system.settings import Settings
from benchmarks.speed.runs import Source, run, runs
from benchmarks.speed.subjects import Subject, cpu_seconds
from benchmarks.speed.throughput import fresh, queued, wait_for_analysis
from tests.servers import AGENTAUDIT, eventually, stop


def _timed(action: Callable[..., Any], *arguments: Any, **keywords: Any) -> float:
    start = time.perf_counter()
    action(*arguments, **keywords)
    return (time.perf_counter() - start) * 1000


def spread(times: list[float]) -> dict[str, float]:
    p99 = statistics.quantiles(times, n=100, method="inclusive")[98]
    return {"median": round(statistics.median(times), 2), "p99": round(p99, 2)}


def record_beside_enqueue(count: int) -> dict[str, Any]:
    """The two take turns, on one Redis that syncs every write."""
    with queued(0) as settings:
        audit = AuditClient()
        queue = Queue("bare", open_redis(settings), serializer=JSONSerializer)
        pairs = [
            (_timed(audit.record, **event), _timed(queue.enqueue, FUNCTION, event))
            for event in runs(count)
        ]
    return {"record": spread([p[0] for p in pairs]), "rq_enqueue": spread([p[1] for p in pairs])}


def record_to_page(subject: Subject, count: int) -> dict[str, float]:
    """On an idle stack, from the call until the run's page has been read."""
    audit, times = AuditClient(), []

    def trip(event: dict[str, Any]) -> None:
        log_id = audit.wait(audit.record(**event).event_id).log_id
        urlopen(f"{subject.url}/audit/{log_id}/").read()

    for event in runs(count, fresh(count)):
        time.sleep(0.07)
        times.append(_timed(trip, event))
    return spread(times)


def lone_run_cpu(subject: Subject, count: int, pause: float, source: Source) -> float:
    """The CPU time of the worker and its analyser for one run, less what they use when idle."""
    [worker] = (one for one in subject.process.children() if one.cmdline()[-1] == "worker")
    audit, spent = AuditClient(), []
    for event in runs(100, fresh(100), source):  # warms them up
        audit.record(**event)
    for events in ([None] * count, list(runs(count, fresh(count), source))):
        wait_for_analysis(subject)
        time.sleep(1)
        before = cpu_seconds(worker)
        for event in events:
            if event:
                audit.record(**event)
            time.sleep(pause)
        wait_for_analysis(subject)
        spent.append(cpu_seconds(worker) - before)
    return round((spent[1] - spent[0]) / count * 1000, 1)


def record_in_an_outage(count: int) -> dict[str, Any]:
    """Redis takes the connection and answers nothing."""
    logging.disable(logging.WARNING)
    with queued(0) as settings:
        audit = AuditClient()
        audit.record(**run(0))
        open_redis(settings).client_pause(60_000)
        first, *later = [_timed(audit.record, **event) for event in runs(count, 1)]
    return {"first": round(first), "later": spread(later)}


def recovery_seconds(count: int) -> float:
    """From kill -9 of a worker that holds a batch until a new worker has stored every job."""
    with queued(count):
        redis = open_redis(Settings.load())
        while not redis.zcard(keys.LEASES):
            victim = subprocess.Popen([*AGENTAUDIT, "worker"])
            eventually(lambda: redis.zcard(keys.LEASES))
            victim.kill()
            victim.wait()
        start = time.monotonic()
        heir = subprocess.Popen([*AGENTAUDIT, "worker"])
        try:
            eventually(
                lambda: (
                    int(redis.hget(keys.COUNTERS, "stored") or 0) and not redis.keys(keys.JOB + "*")
                )
            )
            return round(time.monotonic() - start, 1)
        finally:
            stop(heir)
