"""Where the worker's time goes, in µs an event. Plain timers, since a profiler would triple it."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from agentaudit.shared.queue.connection import open_redis
from agentaudit.shared.queue.leases import Leases
from agentaudit.shared.store.database import open_database
from agentaudit.worker import batch
from agentaudit.worker.batch import BatchHandler
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.processes import tune_garbage_collector
from agentaudit.worker.worker import BatchWorker
from agentaudit.worker.writer import Draft
from benchmarks.speed.runs import Source
from benchmarks.speed.throughput import queued

STAGES = {
    "claim and acknowledge": [(Leases, "claim"), (Leases, "acknowledge")],
    "read, check and redact": [(batch, "read_payload")],
    "row and search words": [(Draft, "of")],
    "transaction": [(BatchHandler, "_commit")],
}


def stages(count: int, source: Source) -> dict[str, int]:
    spent: Counter[str] = Counter()

    def timed(stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            start = time.perf_counter_ns()
            result = function(*arguments, **keywords)
            spent[stage] += time.perf_counter_ns() - start
            return result

        return wrapper

    with queued(count, source=source) as settings, ExitStack() as patches:
        for stage, places in STAGES.items():
            for owner, name in places:
                patches.enter_context(patch.object(owner, name, timed(stage, getattr(owner, name))))
        worker = BatchWorker(WorkerContext(settings, open_database(settings)), open_redis(settings))
        tune_garbage_collector()
        timed("all", worker.work)(burst=True)
    return {stage: nanoseconds // 1000 // count for stage, nanoseconds in spent.items()}
