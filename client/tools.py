"""The decorator `audit.tool`."""

import inspect
import re
import threading
from collections.abc import AsyncIterator, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, wraps
from typing import Any

from agentaudit.client.blocks import CallBlock, LiveRun, current_run

# What a framework hands to a tool beside the model's arguments: its state, settings and clients.
_INJECTED = re.compile(
    r"\b(RunContext(Wrapper)?|Tool(Context|Runtime)|RunnableConfig|Injected[A-Z]\w+|Callbacks"
    r"|\w*CallbackManager\w*|mcp[\w.]*\.Context)\b"
)


def recorded(function: Any, begin: Callable[[dict[str, Any]], CallBlock]) -> Any:
    """Return a function of the same kind and signature, each call of which is in a block."""
    _pass_blocks_to_threads()
    if isinstance(function, staticmethod | classmethod):
        return type(function)(recorded(function.__func__, begin))
    signature = inspect.signature(function)

    def block(args: Any, kwargs: Any) -> CallBlock:
        return begin(_by_name(signature, args, kwargs))

    def plain(*args: Any, **kwargs: Any) -> Any:
        with block(args, kwargs) as call:
            call.result = function(*args, **kwargs)
        return call.result

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        async with block(args, kwargs) as call:
            call.result = await function(*args, **kwargs)
        return call.result

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with block(args, kwargs) as call:
            call.result, inner = [], function(*args, **kwargs)
            step, given = inner.send, None
            while True:
                try:
                    call.result.append(step(given))
                except StopIteration as end:
                    return end.value
                try:
                    step, given = inner.send, (yield call.result[-1])
                except BaseException as thrown:
                    step, given = inner.throw, thrown

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with block(args, kwargs) as call:
            call.result, inner = [], function(*args, **kwargs)
            step, given = inner.asend, None
            while True:
                try:
                    call.result.append(await step(given))
                except StopAsyncIteration:
                    return
                try:
                    step, given = inner.asend, (yield call.result[-1])
                except BaseException as thrown:
                    step, given = inner.athrow, thrown

    kinds = {
        inspect.iscoroutinefunction: coroutine,
        inspect.isgeneratorfunction: generator,
        inspect.isasyncgenfunction: async_generator,
    }
    wrapper = next((kinds[test] for test in kinds if test(function)), plain)
    return wraps(function)(wrapper)


def _by_name(signature: inspect.Signature, args: Any, kwargs: Any) -> dict[str, Any]:
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError:  # the function itself will say what is wrong
        return {"args": args, **kwargs}
    named: dict[str, Any] = {}
    for name, value in given.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_KEYWORD:
            named |= value
        elif not _is_injected(f"{parameter.annotation} {type(value)}", name):
            named[name] = value
    return named


@cache
def _is_injected(types: str, name: str) -> bool:
    return name in ("self", "cls") or bool(_INJECTED.search(types))


@cache
def _pass_blocks_to_threads() -> None:
    """Python gives a new thread, or a pool's task, no context. Give it the open block, only."""
    start: Any = threading.Thread.start
    submit: Any = ThreadPoolExecutor.submit

    @wraps(start)
    def start_within(thread: Any) -> None:
        # A pool's thread outlives the block, and does other blocks' tasks.
        is_pools = getattr(vars(thread).get("_target"), "__module__", "") == submit.__module__
        if not is_pools and (run := current_run()):
            thread.agentaudit_run = run
        start(thread)

    @wraps(submit)
    def submit_within(pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if run := current_run():
            return submit(pool, _run_within, run, function, *args, **kwargs)
        return submit(pool, function, *args, **kwargs)

    threading.Thread.start = start_within  # type: ignore[method-assign,assignment]
    ThreadPoolExecutor.submit = submit_within  # type: ignore[method-assign]


def _run_within(run: LiveRun, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    thread: Any = threading.current_thread()
    thread.agentaudit_run = run
    try:
        return function(*args, **kwargs)
    finally:
        thread.agentaudit_run = None
