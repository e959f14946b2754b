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
from typing import Any, Protocol, Self

from agentaudit.client.heartbeat import Reporter, harmless
from agentaudit.client.merging import with_live_calls
from agentaudit.shared.errors import AuditWriteError
from agentaudit.shared.formats.otlp.conventions import PATTERNS
from agentaudit.shared.intake.intake import Intake
from agentaudit.shared.runs.calls import Effect
from agentaudit.shared.runs.event import INTERRUPTED, Event
from agentaudit.shared.runs.ids import open_run_key
from agentaudit.shared.runs.linked import addition_prefix
from agentaudit.shared.runs.outcomes import Receipt
from agentaudit.shared.system.host import shielded
from agentaudit.shared.values.aliases import without_empty
from agentaudit.shared.values.jsontext import Json
from agentaudit.shared.values.truncate import size_of

log = logging.getLogger("agentaudit.client")

MAX_THREADS = 32
MAX_REPEATED_BYTES = 4096  # of a run's question and metadata; larger ones are in one piece only

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR

_in_context: ContextVar["RunBlock | None"] = ContextVar("agentaudit.run", default=None)
# Generators take turns in one context, or get a new one for each step, so they go by their frame.
_in_generator: dict[FrameType, "RunBlock"] = {}


class Recorder(Protocol):
    """What a block needs of its client."""

    _intake: Intake
    _reporter: Reporter

    def _take(self, fields: Mapping[str, Any]) -> Event: ...
    def _send(self, event: Event) -> Receipt: ...


class _Block:
    """Works under `with`, and under `async with`, where it sends off the event loop."""

    def _finish(self, error: BaseException | None) -> None:
        raise NotImplementedError

    def _leave(self) -> None:
        self._ended = time.perf_counter()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._leave()
        self._finish(error)

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._leave()
        await off_the_loop(self._finish, error)


class RunBlock(_Block):
    """Times a `with audit.run(...)` block, and records it whether it ends well or not.

    Set `result` inside the block. After it, `receipt` holds what `record` returned.
    """

    def __init__(self, client: Recorder, fields: Mapping[str, Any]) -> None:
        self.result: Any = None
        self.receipt: Receipt | None = None
        self._client, self._fields = client, fields
        self._started = time.perf_counter()
        self._pid = 0  # of the process in which it is open
        self._outer: RunBlock | None = None
        self._within: RunBlock | None = None  # the generator's block under which it was entered
        self._frame: FrameType | None = None
        self._lock = threading.RLock()
        self._calls: list[CallBlock] = []
        self._header: Event | None = None  # what its pieces share, from its first live call on

    def __enter__(self) -> Self:
        return self._enter(sys._getframe(1))

    async def __aenter__(self) -> Self:
        return self._enter(sys._getframe(1))

    def tool(self, name: str, arguments: Any = None, effect: Effect | None = None) -> "CallBlock":
        """Record a `with` or `async with` block as a tool's call. Set `result` inside it."""
        return CallBlock(self, name, arguments, effect)

    def _enter(self, frame: FrameType) -> Self:
        self._started, self._pid = time.perf_counter(), os.getpid()
        self._outer, self._within = _in_context.get(), _running_generators_block()
        _in_context.set(self)
        if frame.f_code.co_flags & _GENERATOR and frame not in _in_generator:
            self._frame, _in_generator[frame] = frame, self
        return self

    def _leave(self) -> None:
        super()._leave()
        if _in_context.get() is self:
            _in_context.set(self._outer)
        if self._frame:
            del _in_generator[self._frame]
        self._pid, self._outer, self._within, self._frame = 0, None, None, None

    def _add(self, call: "CallBlock") -> None:
        """Give a call its start. No other call of the run has the same, so it names the call."""
        with self._lock:
            if self._calls:
                latest = self._calls[-1].started_at + timedelta(microseconds=1)
                call.started_at = max(call.started_at, latest)
            self._calls.append(call)

    def _report(self, call: "CallBlock", item: dict[str, Any]) -> None:
        """Put a call on a disk as it now stands, in a run that is interrupted until it ends."""
        with self._lock:
            if not (header := self._header):
                header = self._client._take(
                    {**self._fields, "agent_result": {"status": INTERRUPTED}}
                )
            piece = shielded(lambda: self._client._intake.with_call(header, item))
            if not self._header:
                is_small = size_of(header) <= MAX_REPEATED_BYTES
                self._header = header if is_small else {**header, "user_input": "", "metadata": {}}
                self._client._reporter.keep_alive(open_run_key(header), self)
            call.item = piece["agent_result"]["tool_calls"][0]
        if self._pid:
            self._client._reporter.send([piece])
        else:  # it has outlasted its block, whose log has it with no outcome
            piece["event_id"] = addition_prefix(piece["event_id"]) + os.urandom(8).hex()
            piece["agent_result"]["status"] = "success"
            self._client._send(self._client._take(piece))

    def _finish(self, error: BaseException | None) -> None:
        try:
            self.receipt = self._client._send(self._event(error))
        except AuditWriteError as failure:
            if error is None:
                raise
            log.error("%s", failure)  # the agent's own exception is the one that its caller expects
        finally:
            if self._header:
                self._client._reporter.let_go(open_run_key(self._header))

    def _event(self, error: BaseException | None) -> Event:
        # A framework's exception may carry the run so far.
        given = error if self.result is None else self.result
        event = self._client._take({**self._fields, "agent_result": given})
        result = event["agent_result"]
        if result["latency_ms"] is None:
            result["latency_ms"] = round((self._ended - self._started) * 1000, 1)
        if error is not None:
            if result["status"] != "blocked":
                result["status"] = "failed"
            before = "" if given is error else result["error"]
            result["error"] = f"{before}\n{_describe(error)}".strip()
        with self._lock:
            header, live = self._header, [call.item for call in self._calls if call.item]
        if header:
            event["event_id"], event["created_at"] = header["event_id"], header["created_at"]
            event = with_live_calls(event, live)
        return self._client._take(event) if live or error is not None else event


class CallBlock(_Block):
    """One call of a tool. It is on a disk before the block runs, and its `result` after."""

    def __init__(self, run: RunBlock, name: str, arguments: Any, effect: Effect | None) -> None:
        self.result: Any = None
        self.item: Json = None
        """The call as it was last sent, redacted."""
        self._run = run
        self._given: dict[str, Any] = {
            "name": name,
            "arguments": {} if arguments is None else arguments,
        }
        self._given |= without_empty({"effect": effect})

    def __enter__(self) -> Self:
        self._begin()
        return self

    async def __aenter__(self) -> Self:
        await off_the_loop(self._begin)
        return self

    def _begin(self) -> None:
        self.started_at = datetime.now(UTC)
        self._run._add(self)
        self._given["started_at"] = self.started_at.isoformat()
        with harmless("A tool's call"):
            self._run._report(self, self._given)
            self._given = self.item  # a copy, since the tool may change its arguments
        self._started = time.perf_counter()

    def _finish(self, error: BaseException | None) -> None:
        duration = {"duration_ms": round((self._ended - self._started) * 1000, 3)}
        with harmless("A tool's result"):
            self._run._report(self, self._given | duration | _outcome(self.result, error))


class LoneCall(CallBlock):
    """A call outside any run's block. It has one to itself."""

    def _begin(self) -> None:
        self._run._pid = os.getpid()
        super()._begin()

    def _finish(self, error: BaseException | None) -> None:
        super()._finish(error)
        self._run._leave()
        with harmless("A tool's log"):
            self._run._finish(None if isinstance(error, GeneratorExit) else error)


def _outcome(result: Any, error: BaseException | None) -> dict[str, Any]:
    kind = type(error).__name__
    if inspect.iscoroutine(result):  # it has not run yet
        return {}
    if error is None or isinstance(error, GeneratorExit) or PATTERNS["control"].search(kind):
        return {"returned": True} | ({} if result is None else {"result": result})
    if not isinstance(error, Exception) or PATTERNS["paused"].search(kind):
        return {}  # cancelled, or waiting for a person: nobody knows how far it got
    return {"error": _describe(error)} | ({} if result is None else {"result": result})


def _describe(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def open_block() -> RunBlock | None:
    """Return the innermost `audit.run` block around the caller."""
    block, of_generator = _in_context.get(), _running_generators_block()
    if of_generator and not (block and block._within is of_generator):
        block = of_generator
    for found in (block, getattr(threading.current_thread(), "agentaudit_run", None)):
        if found and found._pid == os.getpid():
            return found
    return None


def _running_generators_block() -> RunBlock | None:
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
        return (
            call()
        )  # under another loop, or once the main thread has ended and pools take no work
    return await asyncio.shield(future)


@cache
def _threads(pid: int) -> ThreadPoolExecutor:
    """Return this process's pool. The loop's own may be busy with the agent's slow tools."""
    return ThreadPoolExecutor(MAX_THREADS, "agentaudit-record")
