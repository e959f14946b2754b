"""Merges the calls that were recorded as they happened with those that the run's result lists."""

import re
from contextlib import suppress
from functools import cache
from itertools import accumulate

from agentaudit.shared.runs.calls import ToolCall, name_and_arguments, read_tool_calls
from agentaudit.shared.runs.event import Event
from agentaudit.shared.runs.linked import Clue, pair_calls
from agentaudit.shared.values.aliases import as_number, display, without_empty
from agentaudit.shared.values.jsontext import Json
from agentaudit.shared.values.text import free_name
from agentaudit.shared.values.times import parse_utc_time

_WORD = re.compile(r"(?!none\b|null\b)\b\w+")
_LIVE_FIELDS = ("name", "live", "effect", "started_at", "duration_ms")


def with_live_calls(event: Event, live_items: list[Json]) -> Event:
    """Return the event with each call once. Both are redacted already."""
    result = event["agent_result"]
    listed, live = read_tool_calls(result["tool_calls"]), read_tool_calls(live_items)
    items = list(result["tool_calls"])
    one_call_each = [(n, (n,)) for n in range(len(items))]
    if [(call.index, call.step_numbers) for call in listed] != one_call_each:
        event["metadata"][free_name("tool_calls", event["metadata"])] = items  # such as messages
        items = [call.to_json() if call.known else call.result for call in listed]

    pairs = _pair(listed, live)
    for place, call in pairs.items():
        items[place] = _merged(listed[place], items[place], call, live_items[call.index])
    # A call that only the result lists stays after the one before it.
    times = [pairs[n].position if n in pairs else -1 for n in range(len(listed))]
    unlisted = sorted(set(range(len(live))) - set(times))
    times = [*accumulate(times, max), *unlisted]
    items += [live_items[live[n].index] for n in unlisted]
    order = sorted(range(len(items)), key=times.__getitem__)
    result["tool_calls"] = [items[n] for n in order]
    if result["steps"]:
        result["steps"] = _steps(result["steps"], listed, order)
    return event


def _pair(listed: list[ToolCall], live: list[ToolCall]) -> dict[int, ToolCall]:
    """The result knows a call by an id that we never saw, and perhaps by another name."""
    words = cache(lambda text: tuple(_WORD.findall(text.casefold())))

    shared: dict[str, set[str]] = {}  # the arguments that every call of a tool has
    for call in (*listed, *live):
        names = set(call.arguments) if isinstance(call.arguments, dict) else set()
        shared[call.name] = shared.get(call.name, names) & names

    def given(call: ToolCall) -> object:
        names = sorted(shared[call.name])
        return call.name, *(frozenset(_values(call.arguments[name])) for name in names)

    def ending(call: ToolCall) -> object:
        return call.outcome, () if call.error else words(call.result_text)

    def fit(told: ToolCall, call: ToolCall) -> bool:
        """Under another name, the model must have been told the call's result, or a part of it."""
        is_same = told.name == call.name or {*words(told.result_text)} <= {*words(call.result_text)}
        return is_same and _agree(told.arguments, call.arguments)

    clues: list[Clue] = [
        lambda call: (name_and_arguments(call), ending(call)),
        lambda call: (given(call), ending(call)),
        lambda call: (given(call), call.outcome),
        given,
        lambda call: call.name,
        lambda call: bool(call.arguments or call.result) and ending(call),
        lambda call: bool(call.arguments and call.result) and call.outcome,
    ]
    # From the end, since a resumed run's result begins with the calls from before its pause.
    return pair_calls(listed[::-1], live[::-1], clues, fit)


def _agree(one: Json, other: Json) -> bool:
    """A framework fills in defaults and converts types, so `{"n": "5"}` is `{"n": 5, "x": 0}`."""
    if isinstance(one, dict) and isinstance(other, dict) and (shared := one.keys() & other.keys()):
        return all(_agree(one[key], other[key]) for key in shared)
    ours, theirs = _values(one), _values(other)
    return ours <= theirs or theirs <= ours


def _values(value: Json) -> set[object]:
    if isinstance(value, dict | list):
        return set().union(*map(_values, value.values() if isinstance(value, dict) else value))
    if len(text := display(value).strip().casefold()) < 16 and as_number(text) is not None:
        return {as_number(text)}  # longer ones are ids, which a float would round
    if "-" in text:
        with suppress(ValueError):
            return {parse_utc_time(value)}
    return {text} if text else set()


def _merged(listed: ToolCall, item: Json, live: ToolCall, live_item: dict[str, Json]) -> Json:
    """The live call knows how it ended, and the listed one what the model was told."""
    if not isinstance(item, dict):
        return live_item
    if listed.outcome == "unknown":
        return item | live_item
    if live.outcome not in ("unknown", listed.outcome):
        return live_item | without_empty({"id": listed.call_id, "extra": {"listed": item}})
    if listed.name != live.name:
        item = item | {"listed_name": listed.name}
    item = item | {name: live_item[name] for name in _LIVE_FIELDS if name in live_item}
    if not listed.arguments:
        item["arguments"] = live_item["arguments"]
    told = [listed.arguments_text, listed.result_text, listed.error]
    for name, text in zip(("arguments", "result", "error"), told, strict=True):
        seen = set(_WORD.findall(display(live_item.get(name))))
        if text and not seen <= set(_WORD.findall(text)):
            item[f"live_{name}"] = live_item[name]
    return item


def _steps(steps: list[Json], listed: list[ToolCall], order: list[int]) -> list[Json]:
    """Point the steps at the calls' new places, and add one for each call that was not listed."""
    places = {old: new for new, old in enumerate(order)}
    numbers = {n: places[call.position] for call in listed for n in call.step_numbers}
    waiting = [new for new, old in enumerate(order) if old >= len(listed)][::-1]
    merged = []
    for step in steps:
        place = numbers.get(step["tool_call"]) if type(step.get("tool_call")) is int else None
        is_answer = step is steps[-1] and step["kind"] == "model"
        while waiting and (is_answer or waiting[-1] < (place or 0)):
            merged.append({"kind": "tool", "tool_call": waiting.pop()})
        merged.append(step if place is None else step | {"tool_call": place})
    return merged + [{"kind": "tool", "tool_call": place} for place in reversed(waiting)]
