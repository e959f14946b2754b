"""Gives an expression what it reads: a call, its run, and what came before in the conversation."""

import json
import time
import weakref
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from operator import itemgetter
from threading import RLock
from typing import Protocol, Self

from agentaudit.shared.policy.expressions import (
    Evaluation,
    Expression,
    NoValueError,
    Obstacle,
    expression,
)
from agentaudit.shared.policy.model import Policy, PolicyRule
from agentaudit.shared.runs.calls import Effect
from agentaudit.shared.runs.conversation import History
from agentaudit.shared.runs.run import Run
from agentaudit.shared.values import jsontext
from agentaudit.shared.values.aliases import decoded
from agentaudit.shared.values.jsontext import Json
from agentaudit.shared.values.text import abridged, clean_text

MAX_SECONDS = 0.5  # of CPU time, for one expression in one run
MAX_CALLS = 5000  # in `calls`, of those that the expression may need
MAX_VALUE_LENGTH = 500  # that is shown

_AT_ONCE = 20  # turns that are read

Entries = Iterable[tuple[Hashable, int, Json]]
"""Values, each with the key that finds it and the position of its call."""


class Subject(Protocol):
    """A run within its conversation. It is an `Analysis`."""

    run: Run
    history: History
    policy: Policy
    read_scores: Callable[[int], dict[str, Json]]

    @property
    def counted(self) -> Collection[int]: ...
    def effect(self, position: int) -> Effect: ...
    def is_confirmed(self, position: int) -> bool | None: ...
    def read_turns(self, places: Sequence[int]) -> dict[int, Run]: ...
    def turns_with_calls(self, places: Sequence[int]) -> Iterator[tuple[int, Self]]: ...


@dataclass
class _Shelf:
    """Values by key, each after the place of its turn or call, in order."""

    values: defaultdict[Hashable, list[tuple[int, Json]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    turn_ids: list[int] = field(default_factory=list)

    def before(self, key: Hashable, place: int, most: int) -> list[tuple[int, Json]]:
        values = self.values.get(key, [])
        end = bisect_left(values, place, key=itemgetter(0))
        return values[max(end - most, 0) : end]


@dataclass
class CallMemory:
    """What expressions have read of a history. Its turns share it, so each turn is read once."""

    shelves: defaultdict[Hashable, _Shelf] = field(default_factory=lambda: defaultdict(_Shelf))
    lock: RLock = field(default_factory=RLock)


class Evaluator:
    """A `position` of None stands for the whole run."""

    def __init__(self, subject: Subject, memory: CallMemory) -> None:
        self._subject: Subject = weakref.proxy(subject)  # which keeps this, and may be large
        self._memory = memory
        self._own: dict[Hashable, _Shelf] = {}
        self._earlier: dict[Hashable, _Shelf] = {}
        self._seconds: defaultdict[Expression, float] = defaultdict(float)
        self._fields: dict[tuple[int | None, str], Json] = {}
        self._read: set[int] = set()
        self.quoted: set[int] = set()
        """The places of the earlier turns that `values` has drawn on."""

    def rulings(self, rule: PolicyRule) -> dict[int | None, bool | Obstacle]:
        """Return whether a rule was broken, or why that is unknown, wherever it applies."""
        rulings: dict[int | None, bool | Obstacle] = {}
        for position in rule.places(self._subject.run, self._subject.counted):
            try:
                value = self._evaluate(expression(rule.when), position)
                rulings[position] = value if isinstance(value, bool) else "error"
            except NoValueError as error:
                rulings[position] = error.obstacle
        return rulings

    def values(self, rule: PolicyRule, position: int | None) -> dict[str, str]:
        """Return what a rule read, as text, by the words in which it asked for it."""
        whole = expression(rule.when)
        values: dict[str, str] = {}
        for words, part in whole.parts.items():
            with suppress(NoValueError):
                self._read = set()
                value = self._evaluate(part, position, shared_with=whole)
                text = value if isinstance(value, str) and value else _dump(value)
                text = abridged(text, MAX_VALUE_LENGTH)
                is_alias = words.isidentifier() and text in values.values()
                is_shown_in_parts = isinstance(value, dict) and f"{words}." in whole.text
                if not (is_alias or is_shown_in_parts):
                    values[words] = text
                self.quoted.update(() if isinstance(value, bool) else self._read)
        return values

    def amount(self, text: str, position: int) -> Decimal | None:
        """Return what a tool's `amount` gives for a call, if that is a number."""
        with suppress(NoValueError, ArithmeticError):
            value = self._evaluate(expression(text), position)
            if type(value) in (int, float, str) and abs(amount := Decimal(str(value))) < 10**15:
                return amount
        return None

    def _evaluate(
        self, one: Expression, position: int | None, shared_with: Expression | None = None
    ) -> Json:
        run, payer = self._subject.run, shared_with or one
        variables = {"run": self._record(one, None), "run.created_at": run.created_at}
        if position is not None:
            variables["call"] = self._record(one, position)
        end = len(run.calls) if position is None else position
        deadline = time.thread_time() + MAX_SECONDS - self._seconds[payer]
        evaluation = Evaluation(
            partial(self._calls, one, end), partial(self._latest, end), deadline
        )
        try:
            return one.evaluate(variables, evaluation)
        finally:
            self._seconds[payer] = MAX_SECONDS - (evaluation.deadline - time.thread_time())

    def _record(self, one: Expression, position: int | None) -> dict[str, Json]:
        """Return `run` or `call`, with only what an expression reads, since all is copied."""
        record = {}
        for name, keys in one.reads["run" if position is None else "call"].items():
            with suppress(NoValueError):  # it is then missing
                value = self._field(position, name)
                if isinstance(value, dict) and keys is not None:
                    value = {key: value[key] for key in keys & value.keys()}
                record[name] = value
        return record

    def _field(self, position: int | None, name: str) -> Json:
        if (position, name) not in self._fields:
            value = self._of_run(name) if position is None else self._of_call(position, name)
            self._fields[position, name] = _safe(value)
        if name == "previous_answer":
            self._read.update(range(len(self._subject.history.turns))[-1:])
        return self._fields[position, name]

    def _of_run(self, name: str) -> Json:
        run, history = self._subject.run, self._subject.history
        match name:
            case "answer":
                return run.final_answer
            case "previous_answer":
                is_last = history.turns[-1:] == (history.previous,) and "erased" not in history.gaps
                if history.gaps and not is_last:
                    raise NoValueError("gap")
                turns = self._subject.read_turns(range(len(history.turns))[-1:])
                return "".join(turn.final_answer for turn in turns.values())
            case "chunks":
                shown = ("text", "title", "source", "score")
                return [{key: getattr(chunk, key) for key in shown} for chunk in run.chunks]
            case "scores":
                return self._subject.read_scores(run.id)
            case "created_at":  # the library takes a time only as a variable of its own
                return {}
        return getattr(run, name)

    def _of_call(self, position: int, name: str) -> Json:
        if name == "effect":
            return self._subject.effect(position)
        if name == "confirmed":
            if (is_confirmed := self._subject.is_confirmed(position)) is None:
                raise NoValueError("gap")
            return is_confirmed
        value = getattr(self._subject.run.calls[position], name)
        if name == "result" and isinstance(value, str):
            value = jsontext.load_or_text(value)
        return {} if name == "arguments" and value is None else decoded(value)

    def _calls(self, one: Expression, end: int) -> list[Json]:
        def entries(turn: Evaluator) -> Entries:
            records = ((at, turn._record(one, at)) for at in sorted(turn._subject.counted))
            return ((None, at, call) for at, call in records if one.may_need(call, deadline))

        deadline = time.thread_time() + MAX_SECONDS
        name = (one, self._subject.policy.calls_digest)
        own = self._in_run(name, entries).before(None, end, MAX_CALLS + 1)
        earlier = self._in_history(name, entries, None, MAX_CALLS + 1)
        if len(earlier) + len(own) > MAX_CALLS:
            raise NoValueError("gap")
        return list(map(itemgetter(1), earlier + own))

    def _latest(self, end: int, key: str, value: Json) -> Json:
        def entries(turn: Evaluator) -> Entries:
            for call in turn._subject.run.calls:
                if call.outcome == "done":
                    for found in _objects(turn._field(call.position, "result")):
                        if isinstance(found.get(key), str | int | float):
                            yield _id(found[key]), call.position, found

        found = self._in_run(key, entries).before(_id(value), end, 1)
        found = found or self._in_history(key, entries, _id(value), 1)
        if not found:
            raise NoValueError("no_record")
        return found[0][1]

    def _in_run(self, name: Hashable, entries: Callable[["Evaluator"], Entries]) -> _Shelf:
        if name not in self._own:
            shelf = _Shelf()
            for key, position, value in entries(self):
                shelf.values[key].append((position, value))
            self._own[name] = shelf
        return self._own[name]

    def _in_history(
        self, name: Hashable, entries: Callable[["Evaluator"], Entries], key: Hashable, most: int
    ) -> list[tuple[int, Json]]:
        """Return the last values under a key in the earlier turns, reading those that are new."""
        history = self._subject.history
        if history.gaps:
            raise NoValueError("gap")
        if name not in self._earlier:
            ids = [turn.id for turn in history.turns]
            with self._memory.lock:
                shelf = self._memory.shelves.pop(name, _Shelf())  # a failure must leave no half
                if shelf.turn_ids[: len(ids)] != ids[: len(shelf.turn_ids)]:  # a turn came late
                    shelf = _Shelf()
                for start in range(len(shelf.turn_ids), len(ids), _AT_ONCE):
                    places = range(start, min(start + _AT_ONCE, len(ids)))
                    for place, turn in self._subject.turns_with_calls(places):
                        for found_by, _, value in entries(Evaluator(turn, self._memory)):
                            shelf.values[found_by].append((place, value))
                    shelf.turn_ids += ids[start : places.stop]
                self._earlier[name] = self._memory.shelves[name] = shelf
        found = self._earlier[name].before(key, len(history.turns), most)
        self._read.update(map(itemgetter(0), found))
        return found


def _objects(value: Json) -> Iterator[dict[str, Json]]:
    """Yield the objects at any depth, also of JSON that is held as text, each after its parts."""
    if isinstance(value, str) and (inner := decoded(value)) is not value:
        value = _safe(inner)
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _objects(member)
    if isinstance(value, dict):
        yield value


def _id(value: str | float) -> str:
    """Spell 551, 551.0 and "551" alike, since a model and a tool often differ in that."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _safe(value: Json) -> Json:
    """Return a value as the library can take it: with clean text, and integers of 64 bits."""
    if isinstance(value, dict):
        return {clean_text(key): _safe(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(_safe, value))
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        return str(value)
    return clean_text(value) if isinstance(value, str) else value


def _dump(value: Json) -> str:
    try:
        plain = json.loads(jsontext.dump(value))
    except ValueError:  # such as a type
        return str(value)
    # The library gives a map's keys in another order each time.
    text = json.dumps(plain, sort_keys=True, ensure_ascii=False, separators=(",", ":"))
    return text.strip('"') or '""'
