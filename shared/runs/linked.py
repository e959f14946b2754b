"""One run in several logs: what comes after a run was sealed is a log of its own, linked by id."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import islice

from agentaudit.shared.runs.calls import ToolCall, name_and_arguments

Clue = Callable[[ToolCall], Hashable]
"""What two listings of one call share. A false value says nothing."""

_LATE = re.compile(r"-late-[0-9a-f]{16}\Z")
_MAX_TRIED = 50  # of the calls that share a clue; it keeps the work linear


def addition_id(event_id: str, digits: str) -> str:
    """Return the event id of a log that adds to this one, named by 16 hex digits."""
    return f"{event_id}-late-{digits[:16]}"


def addition_range(event_id: str) -> tuple[str, str]:
    return addition_id(event_id, "0" * 16), addition_id(event_id, "f" * 16)


def first_event_id(event_id: str) -> str:
    """Return the event id of the log that this one adds to, or else its own."""
    return _LATE.sub("", event_id)


def by_id(call: ToolCall) -> Hashable:
    return call.call_id and (call.name, call.call_id)


def _by_start(call: ToolCall) -> Hashable:
    return call.started_at and (call.name, call.started_at)


def _may_be_one(one: ToolCall, other: ToolCall) -> bool:
    """An agent that is started again may make the same call twice. Both times then count."""
    if one.started_at and other.started_at:
        return one.started_at == other.started_at
    return not (one.call_id and other.call_id) or one.call_id == other.call_id


def pair_calls(
    ours: Sequence[ToolCall],
    theirs: Sequence[ToolCall],
    clues: Iterable[Clue] = (_by_start, by_id, name_and_arguments),
    fit: Callable[[ToolCall, ToolCall], bool] = _may_be_one,
) -> dict[int, ToolCall]:
    """Return, by our position, their listing of the same call. Equal calls are paired in order."""
    pairs: dict[int, ToolCall] = {}
    for clue in clues:
        taken = {call.position for call in pairs.values()}
        waiting: defaultdict[Hashable, deque[ToolCall]] = defaultdict(deque)
        for call in theirs:
            if call.position not in taken and (key := clue(call)):
                waiting[key].append(call)
        for call in (call for call in ours if waiting and call.position not in pairs):
            alike = waiting.get(clue(call), deque())
            for place, other in enumerate(islice(alike, _MAX_TRIED)):
                if fit(call, other):
                    pairs[call.position] = other
                    del alike[place]
                    break
    return pairs


def untold(ours: Sequence[ToolCall], theirs: Sequence[ToolCall]) -> list[ToolCall]:
    """Return those of our calls that they lack, or of which only we know the outcome."""
    pairs = pair_calls(ours, theirs)
    return [
        call
        for call in ours
        if call.position not in pairs
        or (pairs[call.position].outcome == "unknown" and call.outcome != "unknown")
    ]
