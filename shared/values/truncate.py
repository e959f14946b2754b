"""Truncates redacted JSON to a size. The largest values are cut first, and say by how much."""

import re

from agentaudit.shared.values.jsontext import Json, dump_bytes
from agentaudit.shared.values.text import free_name

MARKER_ROOM = 48  # bytes; enough for any marker, with its key and punctuation
_MIN_SHARE = 256  # below this, leaving out later members reads better than cutting every one
_CUT = re.compile(r" ?\[cut: (\d{1,18}) more (characters|items|keys)\]\Z")
_OPEN_MARKER = re.compile(r"\[[^\[\]]{0,80}\Z")


def size_of(value: Json) -> int:
    return len(dump_bytes(value))


def cut(value: Json, size: int) -> Json:
    """Return `value` in at most `size` bytes of JSON, which must be at least MARKER_ROOM."""
    if size_of(value) <= size:
        return value
    room = size - MARKER_ROOM
    if type(value) is list:
        items = _fit(value, [1] * len(value), room)
        if len(items) < len(value):
            items.append(_cut_marker(value, len(items), "items"))
        return items
    if type(value) is dict:
        members = list(value.values())
        items = _fit(members, [size_of(key) + 2 for key in value], room)
        kept = dict(zip(value, items, strict=False))
        if len(kept) < len(value):
            kept[free_name("…", kept)] = _cut_marker(members, len(kept), "keys")
        return kept
    text = str(value)  # or a very long integer
    length = min(len(text), room)
    while (used := size_of(text[:length]) - 2) > room:
        length = min(length - 1, length * room // used)
    return cut_text(text, length)


def cut_text(text: str, length: int) -> str:
    """Return the first `length` characters or a few fewer, and a marker for the rest."""
    earlier = 0  # what an earlier cut left out
    if (mark := _CUT.search(text, max(0, len(text) - MARKER_ROOM))) and mark[2] == "characters":
        text, earlier = text[: mark.start()], int(mark[1])
    kept = text[:length]
    if unfinished := _OPEN_MARKER.search(kept, max(0, len(kept) - 81)):
        kept = kept[: unfinished.start()]  # never half of a redaction marker
    marker = f"[cut: {len(text) - len(kept) + earlier} more characters]"
    return f"{kept} {marker}" if kept else marker


def fair_share(sizes: list[int], room: int) -> int:
    """Return the highest cap on each size under which they all fit."""
    for index, size in enumerate(sorted(sizes)):
        share = room // (len(sizes) - index)
        if size > share:
            return share
        room -= size
    return max(sizes, default=0)


def _fit(members: list[Json], overheads: list[int], room: int) -> list[Json]:
    """Return as many leading members as get a useful share of the room, each cut to it."""
    sizes: list[int] = []
    least = max(MARKER_ROOM, min(_MIN_SHARE, room // 4))
    needed = 0
    for member, overhead in zip(members, overheads, strict=True):
        size = size_of(member)
        needed += overhead + min(size, least)
        if needed > room:
            break
        sizes.append(size)
    share = fair_share(sizes, room - sum(overheads[: len(sizes)]))
    return [cut(member, share) for member in members[: len(sizes)]]


def _cut_marker(members: list[Json], kept: int, unit: str) -> str:
    missing = len(members) - kept
    last = members[-1]
    earlier = type(last) is str and _CUT.match(last)
    if earlier and earlier[2] == unit:
        missing += int(earlier[1]) - 1
    return f"[cut: {missing} more {unit}]"
