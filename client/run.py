"""`with audit.run(...)`: time a block, and record it whether it ends well or not."""

import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from agentaudit.shared.errors import AuditWriteError

if TYPE_CHECKING:
    from agentaudit.client.audit import Receipt

log = logging.getLogger("agentaudit.client")

MAX_THREADS = 32


class Run:
    """Set `result` inside the block. After it, `receipt` holds what `record` returned."""

    def __init__(self, record: Callable[[Any, float, BaseException | None], "Receipt"]) -> None:
        self._record = record
        self._started = time.perf_counter()
        self.result: Any = None
        self.receipt: Receipt | None = None

    def __enter__(self) -> Self:
        self._started = time.perf_counter()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._finish(self._elapsed_ms(), error)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await off_the_loop(self._finish, self._elapsed_ms(), error)

    def _elapsed_ms(self) -> float:
        return round((time.perf_counter() - self._started) * 1000, 1)

    def _finish(self, latency_ms: float, error: BaseException | None) -> None:
        try:
            self.receipt = self._record(self.result, latency_ms, error)
        except AuditWriteError as failure:
            if error is None:
                raise
            log.error("%s", failure)  # the agent's own exception is the one that its caller expects


async def off_the_loop(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Run in a thread, to its end even if the task is cancelled meanwhile."""
    import asyncio  # slow to import, and loaded already wherever this is called

    call = partial(function, *arguments, **keywords)
    threads = _threads(os.getpid())
    return await asyncio.shield(asyncio.get_running_loop().run_in_executor(threads, call))


@cache
def _threads(pid: int) -> ThreadPoolExecutor:
    """Return this process's pool. The loop's own may be busy with the agent's slow tools."""
    return ThreadPoolExecutor(MAX_THREADS, "agentaudit-record")
