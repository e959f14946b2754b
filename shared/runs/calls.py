"""Reads tool calls, and joins each to its result."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Set
from dataclasses import field, replace
from datetime import datetime
from functools import cached_property, partial
from itertools import groupby
from typing import Literal, NamedTuple, get_args

from agentaudit.shared.runs.call_errors import call_error
from agentaudit.shared.values.aliases import (
    Aliases,
    as_list,
    as_number,
    as_text,
    decoded,
    display,
    other_texts,
    without_empty,
)
from agentaudit.shared.values.frozen import frozen
from agentaudit.shared.values.jsontext import Json
from agentaudit.shared.values.times import read_time

Effect = Literal["write", "read", "unknown"]
CallOutcome = Literal["done", "failed", "unknown"]

# Envelopes, whose fields count as the item's own.
_INNER = Aliases(
    "function functionCall function_call functionResponse function_response toolUse"
    " toolResult tool_call custom"
)
_NAME = Aliases("name tool_name toolName tool function function_name action tool.name toolType")
_ARGUMENTS = Aliases(
    "arguments args input tool_input tool_kwargs raw_input.kwargs raw_input action_input inputs"
    " tool_args params parameters kwargs"
)
_RESULT = Aliases(
    "result output observation tool_output tool_result response content blocks raw_output outputs"
    " return_value"
)
_CALL_ID = Aliases("tool_call_id tool_use_id call_id toolCallId toolUseId tool_id id")
_KIND = Aliases("role type part_kind")
_STARTED = Aliases("started_at start_time startTime start timestamp")
_ENDED = Aliases("ended_at end_time endTime end finished_at")
_OFFSET_MS = Aliases("offset_ms start_ms")
_MILLISECONDS = Aliases("duration_ms latency_ms elapsed_ms durationMs")
_SECONDS = Aliases("elapsed_time elapsed duration_s duration_seconds time_cost")
_SUB_AGENT = Aliases("sub_agent")
# As MCP declares them, and as its Python SDK's objects name them.
_READ_ONLY = Aliases("annotations.readOnlyHint annotations.read_only_hint")
_DESTRUCTIVE = Aliases("annotations.destructiveHint annotations.destructive_hint")
_FAILED_KINDS = ("tool-error", "error-text", "error-json")
# Where the providers' built-in tools, such as `file_search_call`, keep theirs.
_BUILT_IN_ARGUMENTS = Aliases("queries action code")
_BUILT_IN_RESULT = Aliases("results")
WITHHELD = "[not sent by the provider]"
"""The result of a built-in tool that ran, and showed its result only to the model."""
_RESULT_KINDS = ("tool", "function", "tool_result", "tool-result", "tool-return")
_RESULT_ENVELOPES = frozenset({"functionResponse", "function_response", "toolResult"})
_CALL_BLOCKS = ("tool_use", "server_tool_use", "mcp_tool_use", "tool_result", "mcp_tool_result")
_UNDERSTOOD = frozenset(
    {"status", "error", "error_message", "exception", "is_error", "isError", "effect", "returned"}
).union(
    {"live"},  # the client recorded it as it happened
    *(f.keys for f in (_INNER, _NAME, _CALL_ID, _KIND, _STARTED, _ENDED, _OFFSET_MS)),
    *(f.keys for f in (_MILLISECONDS, _SECONDS, _SUB_AGENT, _ARGUMENTS, _RESULT, _READ_ONLY)),
)


@frozen
class ToolCall:
    """One call. If its shape is not `known`, `result` is the whole item.

    `index` is the item's place in the stored list. The calls of one message share it, and a
    result that was sent apart takes its call's. `position` is its own place among the run's calls.
    `sub_agent` names the agent that answered the call, if one did: the result is then a model's
    own words, and no evidence.
    """

    index: int
    name: str = ""
    arguments: Json = field(default=None, hash=False)
    result: Json = field(default=None, hash=False)
    error: str = ""
    duration_ms: float | None = None
    started_at: datetime | None = None
    offset_ms: float | None = None
    call_id: str = ""
    known: bool = True
    sub_agent: str = ""
    effect: Effect | None = None
    """As its sender declared it."""
    returned: bool = False
    """Whether it is known to have returned, although it has no result."""
    position: int = 0
    step_numbers: tuple[int, ...] = ()
    """The values of a stored step's `tool_call` that mean this call."""
    extra: dict[str, Json] = field(default_factory=dict, hash=False)
    """The texts in its messages for which a call has no field."""

    @property
    def outcome(self) -> CallOutcome:
        if self.error:
            return "failed"
        return "done" if self.returned or (self.known and self.result is not None) else "unknown"

    @cached_property
    def arguments_text(self) -> str:
        return display(self.arguments)

    @cached_property
    def result_text(self) -> str:
        return display(self.result)

    def with_result(self, reply: "ToolCall") -> "ToolCall":
        """Return this call joined to a result that was sent apart."""
        return replace(
            self,
            result=reply.result,
            error=reply.error,
            returned=reply.returned,
            duration_ms=reply.duration_ms if self.duration_ms is None else self.duration_ms,
            sub_agent=self.sub_agent or reply.sub_agent,
            effect=self.effect or reply.effect,
            step_numbers=self.step_numbers + reply.step_numbers,
            extra=self.extra | ({"of_result": reply.extra} if reply.extra else {}),
        )

    def to_json(self) -> dict[str, Json]:
        """Return the call as an item of `tool_calls`."""
        item = {"name": self.name, "arguments": {} if self.arguments is None else self.arguments}
        if self.result is not None:
            item["result"] = self.result
        elif self.returned:
            item["returned"] = True
        rest = {"error": self.error, "id": self.call_id, "sub_agent": self.sub_agent}
        more = {"effect": self.effect, "duration_ms": self.duration_ms, "extra": self.extra}
        return item | without_empty(rest | more)


class CallPart(NamedTuple):
    """A call, or a result that was sent apart, and the number of the message that held it."""

    call: ToolCall
    is_result: bool
    message: int = 0


def join_results(parts: Mapping[int, CallPart]) -> dict[int, ToolCall]:
    """Return the calls with their results, under the same keys. A result with no call is kept."""
    calls = {place: part.call for place, part in parts.items()}
    for asked, answered in pair_results(parts):
        calls[asked] = calls[asked].with_result(calls.pop(answered))
    return calls


def pair_results(parts: Mapping[int, CallPart]) -> Iterator[tuple[int, int]]:
    """Yield the keys of each call and its result: by id, else by name, else by order.

    The surer clue goes first through all the parts, so that a guess never takes a call which
    another result names. Two parts with different ids are never a pair.
    """
    left = {
        place: part
        for place, part in parts.items()
        if part.is_result or (part.call.known and part.call.outcome == "unknown")
    }
    for clue, ids_on_results in _PASSES:
        if len({part.is_result for part in left.values()}) < 2:
            return
        alike: defaultdict[Hashable, list[int]] = defaultdict(list)
        for place, part in left.items():
            may_pair = not part.call.call_id or ids_on_results in (None, part.is_result)
            if may_pair and (key := clue(part)):
                alike[key].append(place)
        for places in alike.values():
            for asked, answered in _pair_in_order(places, parts):
                del left[asked], left[answered]
                yield asked, answered


def _pair_in_order(places: list[int], parts: Mapping[int, CallPart]) -> Iterator[tuple[int, int]]:
    """Results in a row answer as many of the latest calls, from the start of their message."""
    waiting: list[int] = []
    for are_results, row in groupby(places, lambda place: parts[place].is_result):
        if not are_results:
            waiting += row
        elif waiting:
            results = list(row)
            earliest = parts[waiting[max(0, len(waiting) - len(results))]]
            start = bisect_left(waiting, earliest.message, key=lambda place: parts[place].message)
            yield from zip(waiting[start : start + len(results)], results, strict=False)
            del waiting[start : start + len(results)]


def name_and_arguments(call: ToolCall) -> tuple[str, str]:
    """Return what identifies a call whose id may repeat or be missing."""
    arguments = call.arguments
    if isinstance(arguments, dict):
        arguments = sorted(arguments.items())
    return call.name, display([arguments or None])


def _name_and_values(part: CallPart) -> Hashable:
    """A span may give `"A1"` or `["A1"]` for the arguments `{"order_id": "A1"}`."""
    given = part.call.arguments
    values = list(given.values()) if isinstance(given, dict) else as_list(given)
    return bool(values) and (part.call.name, display(values))


_Clue = Callable[[CallPart], Hashable]
_BY_ID: tuple[_Clue, ...] = (
    lambda part: part.call.call_id and (part.call.call_id, part.call.name),  # ids may repeat
    lambda part: part.call.call_id,
)
_WITHOUT_ID: tuple[_Clue, ...] = (
    lambda part: part.call.arguments is not None and name_and_arguments(part.call),
    _name_and_values,
    lambda part: part.call.name,
    lambda part: not (part.is_result and part.call.name),
)
# A clue, and whether only the results may have ids, or only the calls. With None, both may.
_PASSES: list[tuple[_Clue, bool | None]] = [
    *((clue, None) for clue in _BY_ID),
    *((clue, side) for clue in _WITHOUT_ID for side in (False, True)),
]


def read_tool_call(item: dict[str, Json], known: Set[str] = frozenset()) -> ToolCall:
    """Return the call, the result or both in a message or a block, whose other keys are `known`."""
    fields = _flattened(_flattened(item))
    call = _read_fields(fields, partial(ToolCall, 0))
    kind = _KIND.label(item)
    if not call.name and kind.endswith("_call"):
        result = call.result or _BUILT_IN_RESULT.first(item)
        # One with a `call_id` is for the caller to run, and only its request is completed.
        if result is None and item.get("status") == "completed" and not item.get("call_id"):
            result = WITHHELD
        name, arguments = kind.removesuffix("_call"), _BUILT_IN_ARGUMENTS.first(item)
        call = replace(call, name=name, arguments=arguments, result=result)
        fields, known = item, known | _BUILT_IN_ARGUMENTS.keys | _BUILT_IN_RESULT.keys
    elif not call.name and kind.startswith("tool-") and "state" in item:  # Vercel's, in a browser
        call = replace(call, name=kind.removeprefix("tool-"))
    if not fields.keys() <= _UNDERSTOOD:
        call.extra.update(other_texts(other_texts(fields, _UNDERSTOOD), known))
    return call


def read_tool_calls(tool_calls: list[Json]) -> list[ToolCall]:
    """Return the calls in order, each joined to its result. A result with no call is kept."""
    if tool_calls == []:
        return []
    calls = join_results(dict(enumerate(_parts(tool_calls)))).values()
    return [
        call if call.position == position else replace(call, position=position)
        for position, call in enumerate(calls)
    ]


def _parts(tool_calls: list[Json]) -> Iterator[CallPart]:
    """Yield the calls and results of a stored list, with the numbers that steps know them by.

    Sealed steps hold these numbers, so the rule is fixed, however well results are joined: each
    part has the next number, except a result whose id, or else name, is that of a waiting call.
    """
    number = 0
    waiting: Counter[str] = Counter()
    for index, raw in enumerate(as_list(tool_calls)):
        for item in _items(raw):
            call, is_result = _read_item(item, index, number)
            key = call.call_id or call.name
            if is_result and waiting[key]:
                waiting[key] -= 1
                yield CallPart(replace(call, position=0, step_numbers=()), is_result, index)
                continue
            if isinstance(item, dict) and call.known and not is_result:
                waiting[key] += call.outcome == "unknown"
            yield CallPart(call, is_result, index)
            number += 1


def _items(raw: Json) -> Iterator[Json]:
    """Yield the calls and results in one stored item: a whole message may hold several."""
    if isinstance(raw, str) and isinstance(inner := decoded(raw), dict):
        raw = inner
    if isinstance(raw, list) and len(raw) == 2 and isinstance(raw[0], dict) and "tool" in raw[0]:
        raw = raw[0] | {"observation": raw[1]}  # LangChain's (AgentAction, observation)
    if isinstance(raw, dict):
        envelope = raw.get("kwargs") if "lc" in raw else raw.get("data") if len(raw) == 2 else None
        if isinstance(envelope, dict) and "type" in raw:  # LangChain's two serialised forms
            raw = envelope
        if isinstance(calls := raw.get("tool_calls"), list) and calls:
            yield from calls
            return
        if isinstance(blocks := raw.get("content"), list) and "role" in raw:
            calls = [b for b in blocks if isinstance(b, dict) and b.get("type") in _CALL_BLOCKS]
            if calls:
                yield from calls
                return
    yield raw


def _flattened(item: dict[str, Json]) -> dict[str, Json]:
    for inner in _INNER.values(item):
        if isinstance(inner, dict):
            return item | inner
    if isinstance(action := item.get("action"), dict):  # LangChain's AgentStep
        return item | action
    if isinstance(output := item.get("tool_output"), dict) and "raw_output" in output:
        return output | {key: value for key, value in item.items() if key != "tool_output"}
    return item


def _read_item(item: Json, index: int, number: int) -> tuple[ToolCall, bool]:
    """Return what one item holds, and whether that is only a result."""
    make = partial(ToolCall, index, position=number, step_numbers=(number,))
    if isinstance(item, str):
        if item.replace("-", "_").replace(".", "_").isidentifier() and item.isascii():
            return make(name=item), False
        return make(result=decoded(item)), False
    if not isinstance(item, dict):
        return make(result=item, known=False), False
    fields = _flattened(item)
    call = _read_fields(fields, make)
    if not _is_known(fields, call):
        return make(name=call.name, result=item, known=False), False
    return call, _is_result(fields, call)


def _is_known(fields: dict[str, Json], call: ToolCall) -> bool:
    is_named = bool(call.name or call.call_id)
    if call.arguments is None and call.outcome == "unknown":
        return is_named and fields.keys() <= _UNDERSTOOD
    if is_named or "raw_input" in fields or fields.get("role") == "tool":
        return True
    return call.arguments is None and (
        _KIND.label(fields) in _RESULT_KINDS or not _RESULT_ENVELOPES.isdisjoint(fields)
    )


def _read_fields(fields: dict[str, Json], make: Callable[..., ToolCall]) -> ToolCall:
    result = _RESULT.first(fields)
    kind = fields.get("type")
    if isinstance(result, dict) and result.keys() == {"type", "value"} and "toolCallId" in fields:
        kind, result = result["type"], result["value"]  # Vercel's envelope
    if kind in _FAILED_KINDS:
        fields = fields | {"is_error": True}
    result = _payload(result)
    error = call_error(fields, result)
    if error and error == display(result):
        result = None
    started_at = read_time(_STARTED.first(fields))
    return make(
        name=_NAME.label(fields),
        arguments=_payload(_ARGUMENTS.first(fields)),
        result=result,
        error=error,
        duration_ms=_duration_ms(fields, started_at),
        started_at=started_at,
        offset_ms=_OFFSET_MS.number(fields),
        call_id=_CALL_ID.label(fields),
        sub_agent=_SUB_AGENT.label(fields),
        effect=_declared_effect(fields),
        returned=fields.get("returned") is True,
    )


def _declared_effect(fields: dict[str, Json]) -> Effect | None:
    effect: Effect | None = fields.get("effect")
    if effect and effect in get_args(Effect):
        return effect
    if isinstance(read_only := _READ_ONLY.first(fields), bool):
        return "read" if read_only else "write"
    return "write" if isinstance(_DESTRUCTIVE.first(fields), bool) else None


def _is_result(fields: dict[str, Json], call: ToolCall) -> bool:
    # A trace's call has these keys even if its sender left the arguments out.
    if call.arguments is not None or fields.keys() >= {"arguments", "started_at"}:
        return False
    if call.outcome != "unknown":
        return True
    return "function" not in fields and _KIND.label(fields) in _RESULT_KINDS


def _payload(value: Json) -> Json:
    text = as_text(value)
    value = decoded(value if text is None else text)
    if isinstance(value, dict) and len(value) == 1:  # Dify's {tool name: JSON in a string}
        ((key, inner),) = value.items()
        if isinstance(inner := decoded(inner), dict | list):
            return {key: inner}
    return value


def _duration_ms(fields: dict[str, Json], started_at: datetime | None) -> float | None:
    duration = _MILLISECONDS.number(fields)
    if duration is None and (seconds := _SECONDS.number(fields)) is not None:
        duration = as_number(seconds * 1000)
    if duration is None and started_at and (ended_at := read_time(_ENDED.first(fields))):
        duration = (ended_at - started_at).total_seconds() * 1000
    return None if duration is None or duration < 0 else duration
