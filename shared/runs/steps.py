"""Reads a run's steps."""

from collections.abc import Callable, Sequence
from dataclasses import field, replace
from typing import TypeVar

from agentaudit.shared.runs.calls import ToolCall
from agentaudit.shared.runs.usage import Usage, read_usage
from agentaudit.shared.values.aliases import as_list, as_number, display
from agentaudit.shared.values.frozen import frozen
from agentaudit.shared.values.jsontext import Json

STEP_KINDS = ("model", "tool", "retrieval", "agent", "guardrail", "approval", "other")

_AnyStep = TypeVar("_AnyStep")


@frozen
class Step:
    """One step of a run. It holds only what is new in it.

    `tool_call` is a position in `read_tool_calls(tool_calls)`, and `chunks` are positions in
    `references`. Either may lie past the end of a list that was cut.
    """

    kind: str
    name: str = ""
    agent: str = ""
    model: str = ""
    input: Json = field(default=None, hash=False)
    output: Json = field(default=None, hash=False)
    reasoning: str = ""
    error: str = ""
    usage: Usage | None = None
    offset_ms: float | None = None
    duration_ms: float | None = None
    tool_call: int | None = None
    chunks: tuple[int, ...] = ()
    extra: Json = field(default=None, hash=False)
    """What came with its message or span, and has no other place."""

    def to_json(self) -> dict[str, Json]:
        """Return it as an item of `steps`, without its empty fields."""
        item = {k: value for k, value in vars(self).items() if value or value == 0}
        if self.usage:
            item["usage"] = self.usage.to_json()
        if self.chunks:
            item["chunks"] = list(self.chunks)
        return item

    def with_call(self, call: ToolCall) -> "Step":
        """Return this step, filled in from its call."""
        return replace(
            self,
            name=self.name or call.name,
            input=self.input or call.arguments,
            output=self.output or call.result,
            error=self.error or call.error,
            offset_ms=call.offset_ms if self.offset_ms is None else self.offset_ms,
            duration_ms=self.duration_ms or call.duration_ms,
        )


def is_step(value: Json) -> bool:
    return isinstance(value, dict) and value.get("kind") in STEP_KINDS


def as_step(item: Json) -> Json:
    """Return a step as it is, and make one of what a cut or a redaction left of a step."""
    if is_step(item):
        return item
    if isinstance(item, dict):
        return item | {"kind": "other"}
    return {"kind": "other", "output": item}


def read_steps(steps: Json, calls: Sequence[ToolCall] = ()) -> list[Step]:
    """Return the steps in order of their start, each filled in from the call that it points to."""
    positions = {number: n for n, call in enumerate(calls) for number in call.step_numbers}
    found = []
    for step in map(_read, map(as_step, as_list(steps))):
        if step.tool_call in positions:
            position = positions[step.tool_call]
            step = replace(step, tool_call=position).with_call(calls[position])
        elif step.tool_call is not None:
            step = replace(step, tool_call=max(step.tool_call, len(calls)))
        found.append(step)
    return in_order(found, getattr)


def in_order(steps: list[_AnyStep], get: Callable[[_AnyStep, str], Json]) -> list[_AnyStep]:
    """Sort steps by their start. One with no time stays after all that were listed before it."""
    latest, keys = float("-inf"), []
    for step in steps:
        start = as_number(get(step, "offset_ms"))
        if start is None:
            keys.append((latest, True))
        else:
            latest = max(latest, start)
            keys.append((start, get(step, "kind") != "agent"))  # before its own first step
    return [steps[n] for n in sorted(range(len(steps)), key=keys.__getitem__)]


def _read(item: Json) -> Step:
    get = item.get
    return Step(
        kind=item["kind"],
        name=display(get("name")),
        agent=display(get("agent")),
        model=display(get("model")),
        input=get("input"),
        output=get("output"),
        reasoning=display(get("reasoning")),
        error=display(get("error") or None),
        usage=read_usage(get("usage")),
        offset_ms=as_number(get("offset_ms")),
        duration_ms=as_number(get("duration_ms")),
        tool_call=get("tool_call") if _is_position(get("tool_call")) else None,
        chunks=tuple(filter(_is_position, as_list(get("chunks")))),
        extra=get("extra"),
    )


def _is_position(value: Json) -> bool:
    return type(value) is int and value >= 0
