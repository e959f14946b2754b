"""A conversation: the order of its turns, whose each is, and which may serve a turn as sources."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise, takewhile
from typing import Literal, NamedTuple

MAX_TURNS = 10_000
MAX_BYTES = 32 * 1024 * 1024  # of one turn's sources
TURNS_PAST_LIMIT = 10  # that are still read, once either limit is passed

Gap = Literal["erased", "limit", "hidden"]
"""Why an earlier turn is out of reach. A hidden one is another user's or another scenario's."""
Side = Literal["before", "after", "shared"]
"""Where a removed turn lay. With "shared" it was another user's, of whom nothing is left."""
GAP_KEY = "history_gap"
"""Under it, an exported turn has the `Side` on which the export lacks a turn."""
_REMOVED_USER = "\0"  # no id holds this


class Turn(NamedTuple):
    """A run's place in its conversation. Turns sort by their own time, and then by arrival."""

    created_at: datetime
    id: int
    user_id: str = ""
    scenario_id: str = ""
    status: str = ""
    size: int = 0
    """The bytes of its question, chunks and calls."""
    position: int = 0
    """Where the database has it."""
    removed_before: bool = False
    removed_after: bool = False
    """Whether its user's next turn was erased or pruned."""
    was_shared: bool = False
    """Whether its conversation had another user, whose turns were all removed."""


class Users(frozenset[str]):
    """The users whom the turns of one conversation name."""

    def claimants(self, user_id: str) -> frozenset[str]:
        """Return whose a turn may be. A hold on any of them covers it."""
        return frozenset([user_id]) if user_id else self

    def owner(self, user_id: str) -> str:
        """Return whose a turn is. One that names no user is the only user's, or else nobody's."""
        claimants = self.claimants(user_id)
        return next(iter(claimants)) if len(claimants) == 1 else ""


@dataclass(frozen=True)
class History:
    """The earlier turns that may serve a turn as sources, oldest first, and what they lack."""

    turns: tuple[Turn, ...] = ()
    gaps: frozenset[Gap] = frozenset()
    previous: Turn | None = None
    """Its user's turn just before it, in any scenario."""


class Conversation:
    """The turns under one `conversation_id`. If `is_part`, they are too many, and these are some.

    Several users may share the id. Each has a transcript, and sources, of their own.
    `aliases` gives one spelling for each user or scenario that the turns spell in several ways.
    """

    def __init__(
        self,
        turns: Iterable[Turn],
        *,
        is_part: bool = False,
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        self.aliases = dict(aliases or {})
        self.turns = sorted(map(self._respelled, turns) if aliases else turns)
        removed = {_REMOVED_USER for turn in self.turns if turn.was_shared}
        self.users = Users({turn.user_id for turn in self.turns} - {""} | removed)
        self.is_part = is_part
        self.left_out: set[str] = set()
        """The `user_id` of each turn that `within` left out."""

    def _respelled(self, turn: Turn) -> Turn:
        user_id, scenario_id = (self.aliases.get(x, x) for x in (turn.user_id, turn.scenario_id))
        return turn._replace(user_id=user_id, scenario_id=scenario_id)

    def within(self, scenario_ids: Collection[str]) -> "Conversation":
        """Return the turns of some scenarios. The other turns still decide whose each is."""
        part = Conversation(turn for turn in self.turns if turn.scenario_id in scenario_ids)
        part.users, part.is_part, part.aliases = self.users, self.is_part, self.aliases
        part.left_out = {one.user_id for one in self.turns if one.scenario_id not in scenario_ids}
        return part

    def turns_of(self, user_id: str) -> list[Turn]:
        """Return the transcript that a turn with this `user_id` stands in."""
        if len(self.users) < 2:
            return self.turns
        user_id = self.aliases.get(user_id, user_id)
        return [turn for turn in self.turns if turn.user_id == user_id]

    def history(self, turn: Turn) -> History:
        """Return what came before a turn. No finding may tell of a turn that a scope could hide."""
        own = self.turns_of(turn.user_id)
        before = own[: bisect_left(own, turn)]
        turns = [one for one in before if one.scenario_id == turn.scenario_id]
        gaps: set[Gap] = set()
        if self.turns[len(turns)] != turn:
            gaps.add("hidden")
        if turn.removed_before or any(one.removed_before or one.removed_after for one in before):
            gaps.add("erased")
        if self.is_part or sum(one.size for one in turns) > MAX_BYTES:
            gaps.add("limit")
            fits = MAX_BYTES // TURNS_PAST_LIMIT
            turns = [one for one in turns[-TURNS_PAST_LIMIT:] if one.size <= fits]
        return History(tuple(turns), frozenset(gaps), before[-1] if before else None)

    def affected_by(self, log_ids: Collection[int]) -> list[Turn]:
        """Return the other turns whose history changes when these arrive or are removed."""
        changing = [turn for turn in self.turns if turn.id in log_ids]
        rest = Conversation(turn for turn in self.turns if turn.id not in log_ids)
        if not (changing and rest.turns):
            return []
        if len(rest.users) < 2 <= len(self.users):  # the turns with no user change hands
            return rest.turns
        users = {turn.user_id for turn in changing}
        theirs = {turn for user_id in users for turn in rest.turns_of(user_id)}
        # Of the others, only these may have no hidden turn before them.
        opening = takewhile(lambda turn: turn.user_id == rest.turns[0].user_id, rest.turns)
        return [turn for turn in theirs.union(opening) if turn > changing[0]]

    def marks_of_part(self, has: Callable[[int], bool]) -> dict[int, Side]:
        """Return the marks that keep a copy of some of its turns from passing for all of them."""
        marks: dict[int, Side] = {}
        last: dict[str, Turn] = {}
        for earlier, turn in zip([None, *self.turns], self.turns, strict=False):
            user_id = turn.user_id if len(self.users) > 1 else ""
            own, last[user_id] = last.get(user_id), turn
            is_removed = turn.removed_before or (own and own.removed_after)
            if is_removed or not all(has(one.id) for one in (own, earlier) if one):
                marks[turn.id] = "before"
            elif earlier and own != earlier and "" in (user_id, earlier.user_id):
                marks[turn.id] = "shared"  # the copy may have just one user, who would get both
        return marks

    def marks_left_by(self, log_ids: Collection[int]) -> set[tuple[int, Side]]:
        """Return each turn that stays beside a removed one, and on which side that one lay."""
        marks: set[tuple[int, Side]] = set()
        for user_id in {turn.user_id for turn in self.turns if turn.id in log_ids}:
            ids = [turn.id for turn in self.turns_of(user_id)]
            for earlier, later in pairwise(ids):
                if earlier in log_ids and later not in log_ids:
                    marks.add((later, "before"))
                elif later in log_ids and earlier not in log_ids:
                    marks.add((earlier, "after"))
        rest = Conversation(turn for turn in self.turns if turn.id not in log_ids)
        if len(rest.users) < 2 <= len(self.users):  # or the last user would get the shared turns
            marks.update((turn.id, "shared") for turn in rest.turns)
        return marks
