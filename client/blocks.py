"""The blocks `audit.run` and `run.tool`, and which run a tool's call belongs to."""

import inspect
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from types import FrameType
from typing import Any, NamedTuple, Self
from uuid import uuid4

from agentaudit.client.heartbeat import Reporter, harmless
from agentaudit.client.merging import with_live_calls
from agentaudit.shared.errors import AuditWriteError
from agentaudit.shared.formats.otlp.conventions import PATTERNS
from agentaudit.shared.intake.intake import Intake
from agentaudit.shared.runs.calls import Effect
from agentaudit.shared.runs.event import INTERRUPTED, Event
from agentaudit.shared.runs.ids import open_run_key
from agentaudit.shared.runs.linked import addition_id
from agentaudit.shared.runs.outcomes import Receipt
from agentaudit.shared.system.host import shielded
from agentaudit.shared.values.aliases import without_empty
from agentaudit.shared.values.jsontext import Json
from agentaudit.shared.values.truncate import size_of

log = logging.getLogger("agentaudit.client")

MAX_THREADS = 32
MAX_REPEATED_BYTES = 4096  # of a run's question and metadata; larger ones are in one piece only

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR

_in_context: ContextVar["LiveRun | None"] = ContextVar("agentaudit.run", default=None)
# Generators take turns in one context, or get a new one for each step, so they go by their frame.
_in_generator: dict[FrameType, "LiveRun"] = {}


class Recorder(NamedTuple):
    """What a run needs of its client."""

    intake: Intake
    reporter: Reporter
    take: Callable[[Mapping[str, Any]], Event]
    send: Callable[[Event], Receipt]


class LiveRun:
    """Sends a run's calls as they happen, and then its end."""

    def __init__(self, client: Recorder, fields: dict[str, Any]) -> None:
        self.fields = fields
        self.pid = 0  # of the process in which it is open
        self.within: LiveRun | None = None  # the generator's run under which it was opened
        self._client = client
        self._logged_as = ""
        self._lock = threading.RLock()
        self._calls: dict[datetime, Json] = {}  # by their start, each as it was last sent
        self._header: Event | None = None  # what its pieces share, from its first call on

    @property
    def is_open(self) -> bool:
        return self.pid == os.getpid()

    def start_call(self) -> datetime:
        """Return a call's start. No other call of the run has the same, so it names the call."""
        with self._lock:
            start = datetime.now(UTC)
            if self._calls:
                start = max(start, next(reversed(self._calls)) + timedelta(microseconds=1))
            self._calls[start] = None
        return start

    def report(self, start: datetime, call: Json) -> Json:
        """Put a call on a disk, in a run that is interrupted until it ends. Return it redacted."""
        client, unended = self._client, {"agent_result": {"status": INTERRUPTED}}
        with self._lock:
            header = self._header or client.take(self.fields | unended)
            piece = shielded(lambda: client.intake.with_call(header, call))
            if not self._header:
                is_small = size_of(header) <= MAX_REPEATED_BYTES
                self._header = header if is_small else {**header, "user_input": "", "metadata": {}}
                client.reporter.keep_alive(open_run_key(header), self)
            self._calls[start] = item = piece["agent_result"]["tool_calls"][0]
        if self.is_open:
            client.reporter.send([piece])
        else:  # the block has ended, or is in the parent process, so its log cannot tell of this
            piece["event_id"] = addition_id(self._logged_as or piece["event_id"], uuid4().hex)
            piece["agent_result"]["status"] = "success"
            client.send(client.take(piece))
        return item

    def end(self, result: Any, error: BaseException | None, took_ms: float) -> Receipt:
        try:
            return self._client.send(self._event(result, error, took_ms))
        finally:
            if self._header:
                self._client.reporter.let_go(open_run_key(self._header))

    def _event(self, given: Any, error: BaseException | None, took_ms: float) -> Event:
        if given is None:  # a framework's exception may carry the run so far
            given = error
        event = self._client.take({**self.fields, "agent_result": given})
        result = event["agent_result"]
        if result["latency_ms"] is None:
            result["latency_ms"] = round(took_ms, 1)
        if error is not None:
            if result["status"] != "blocked":
                result["status"] = "failed"
            before = "" if given is error else result["error"]
            result["error"] = f"{before}\n{_describe(error)}".strip()
        with self._lock:
            header, live = self._header, list(filter(None, self._calls.values()))
        if header:
            event["event_id"], event["created_at"] = header["event_id"], header["created_at"]
            event = with_live_calls(event, live)
        self._logged_as = event["event_id"]
        return self._client.take(event) if live or error is not None else event


class _ContextBlock:
    """Works under `with`, and under `async with`, where it sends off the event loop."""

    result: Any = None
    _started = _took_ms = 0.0

    def _finish(self, error: BaseException | None) -> None:
        raise NotImplementedError

    def _leave(self) -> None:
        self._took_ms = (time.perf_counter() - self._started) * 1000

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._leave()
        self._finish(error)

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._leave()
        await off_the_loop(self._finish, error)


class RunBlock(_ContextBlock):
    """Times a `with audit.run(...)` block, and records it whether it ends well or not.

    Set `result` inside the block. After it, `receipt` holds what `record` returned.
    """

    def __init__(self, run: LiveRun) -> None:
        self.receipt: Receipt | None = None
        self._run = run
        self._frame: FrameType | None = None

    def __enter__(self) -> Self:
        return self._enter(sys._getframe(1))

    async def __aenter__(self) -> Self:
        return self._enter(sys._getframe(1))

    def tool(self, name: str, arguments: Any = None, effect: Effect | None = None) -> "CallBlock":
        """Record a `with` or `async with` block as a tool's call. Set `result` inside it."""
        return CallBlock(self._run, name, arguments, effect)

    def _enter(self, frame: FrameType) -> Self:
        self._started, self._outer = time.perf_counter(), _in_context.get()
        self._run.pid, self._run.within = os.getpid(), _running_generators_run()
        _in_context.set(self._run)
        if frame.f_code.co_flags & _GENERATOR and frame not in _in_generator:
            self._frame, _in_generator[frame] = frame, self._run
        return self

    def _leave(self) -> None:
        super()._leave()
        if _in_context.get() is self._run:
            _in_context.set(self._outer)
        if self._frame:
            del _in_generator[self._frame]
        self._run.pid = 0
        self._run.within = self._outer = self._frame = None

    def _finish(self, error: BaseException | None) -> None:
        try:
            self.receipt = self._run.end(self.result, error, self._took_ms)
        except AuditWriteError as failure:
            if error is None:
                raise
            log.error("%s", failure)  # the agent's own exception is the one that its caller expects


class CallBlock(_ContextBlock):
    """One call of a tool. It is on a disk before the block runs, and its `result` after."""

    def __init__(self, run: LiveRun, name: str, arguments: Any, effect: Effect | None) -> None:
        self._run = run
        self._call = {"name": name, "arguments": {} if arguments is None else arguments}
        self._call |= without_empty({"effect": effect, "live": True})

    def __enter__(self) -> Self:
        self._begin()
        return self

    async def __aenter__(self) -> Self:
        await off_the_loop(self._begin)
        return self

    def _begin(self) -> None:
        self._start = self._run.start_call()
        self._call["started_at"] = self._start.isoformat()
        with harmless("A tool's call"):  # keeps the copy, since the tool may change its arguments
            self._call = self._run.report(self._start, self._call)
        self._started = time.perf_counter()

    def _finish(self, error: BaseException | None) -> None:
        with harmless("A tool's result"):
            ending = {"duration_ms": round(self._took_ms, 3)} | _outcome(self.result, error)
            if self._run.is_open or "returned" in ending or "error" in ending:  # else it is no news
                self._run.report(self._start, self._call | ending)


class LoneCall(CallBlock):
    """A call outside any open block. It has a run to itself."""

    def _begin(self) -> None:
        self._run.pid = os.getpid()
        super()._begin()

    def _finish(self, error: BaseException | None) -> None:
        super()._finish(error)
        with harmless("A tool's log"):
            self._run.end(None, None if isinstance(error, GeneratorExit) else error, self._took_ms)


def _outcome(result: Any, error: BaseException | None) -> dict[str, Any]:
    kind = type(error).__name__
    if inspect.iscoroutine(result):  # it has not run yet
        return {}
    if error is None or PATTERNS["control"].search(kind):
        return {"returned": True} | ({} if result is None else {"result": result})
    if not isinstance(error, Exception) or PATTERNS["paused"].search(kind):
        # Cancelled, dropped, or waiting for a person: nobody knows how far it got.
        return {} if result is None else {"partial_result": result}
    return {"error": _describe(error)} | ({} if result is None else {"result": result})


def _describe(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def current_run() -> LiveRun | None:
    """Return the run of the innermost block around the caller: an open one, if there is any."""
    run, of_generator = _in_context.get(), _running_generators_run()
    if of_generator and not (run and run.within is of_generator):
        run = of_generator
    if run and run.is_open:
        return run
    return getattr(threading.current_thread(), "agentaudit_run", None) or run


def _running_generators_run() -> LiveRun | None:
    frame: FrameType | None = sys._getframe() if _in_generator else None
    while frame and frame not in _in_generator:
        frame = frame.f_back
    return _in_generator.get(frame) if frame else None


async def off_the_loop(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Run in a thread, to its end even if the task is cancelled meanwhile."""
    import asyncio  # slow to import, and loaded already wherever this is called

    call = partial(function, *arguments, **keywords)
    try:
        future = asyncio.get_running_loop().run_in_executor(_threads(os.getpid()), call)
    except RuntimeError as error:
        if "shutdown" not in str(error) and "no running event loop" not in str(error):
            raise
        return call()  # under another loop, or once the main thread has ended and pools refuse
    return await asyncio.shield(future)


@cache
def _threads(pid: int) -> ThreadPoolExecutor:
    """Return this process's pool. The loop's own may be busy with the agent's slow tools."""
    return ThreadPoolExecutor(MAX_THREADS, "agentaudit-record")
