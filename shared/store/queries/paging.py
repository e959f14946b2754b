"""Pages of whatever the matching logs give: themselves, their actions or their conversations."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Generic, TypeVar

from agentaudit.shared.store.queries.filters import AFTER_CALLS, Place, cursor_at
from agentaudit.shared.store.queries.searching import Matches

MAX_WALKED = 10_000  # logs that one page reads in search of its items

Item = TypeVar("Item")
Other = TypeVar("Other")


@dataclass(frozen=True)
class Page(Generic[Item]):
    """Items, newest first.

    If `partial`, the request has read as much as it may: the page may be short or empty, and its
    cursor carries on from where it stopped.
    """

    items: list[Item]
    next_cursor: str | None
    previous_cursor: str | None
    partial: bool

    def holding(self, items: list[Other]) -> "Page[Other]":
        return Page(items, self.next_cursor, self.previous_cursor, self.partial)


def read_page(
    matches: Matches, read: Callable[[list[int]], Iterable[tuple[Place, Item]]]
) -> Page[Item]:
    """Return the page at the filters' cursor. `read` gives some logs' items, in the same order."""
    filters = matches.finder.filters
    start, newer = filters.start
    beyond = start and (start.position - 1 if newer else start.position + bool(start.call))
    bounds = matches.finder.bounds(beyond, newer)
    found: list[tuple[Place, Item]] = []
    walked, stopped_at = 0, None
    while len(found) <= filters.limit and stopped_at is None:
        step = max(filters.limit + 2, walked)  # one before the page, and one after it
        positions, stopped_at = matches.find(bounds, step)
        items = (one for one in read(positions) if not start or (one[0] >= start) == newer)
        found += islice(items, filters.limit + 1 - len(found))
        if len(positions) < step:
            break
        bounds, walked = bounds.beyond(positions[-1]), walked + step
        if walked >= MAX_WALKED:
            stopped_at = positions[-1]
    onward = None
    if len(found) > filters.limit:
        del found[-1]
        last, stopped_at = found[-1][0], None
        onward = cursor_at(last.position, newer, last.call + newer)
    elif stopped_at is not None:
        onward = cursor_at(stopped_at, newer, AFTER_CALLS if newer else 0)
    back = cursor_at(start.position, not newer, start.call) if start else None
    shown = [item for _, item in found]
    if newer:
        return Page(shown[::-1], back, onward, stopped_at is not None)
    return Page(shown, onward, back, stopped_at is not None)
