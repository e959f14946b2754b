"""Chats: a list of messages in each record, or one message on each line or row."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from itertools import count

from agentaudit.shared.files.adapters import Adapter, Fit, RawRuns, is_answered
from agentaudit.shared.files.names import (
    Fields,
    has_content,
    holds_messages,
    is_context,
    key_like,
    rename,
)
from agentaudit.shared.files.records import FileOptions, Record, Refusal
from agentaudit.shared.formats.messages import Message, read_messages
from agentaudit.shared.formats.turns import read_turn, split_turns
from agentaudit.shared.runs.event import EVENT_FIELDS, RESULT_FIELDS
from agentaudit.shared.values.aliases import as_list, decoded, label, other_texts
from agentaudit.shared.values.jsontext import Json

# Totals of a whole conversation, which would be counted again with each turn.
_OF_THE_LAST_TURN = ("usage", "latency_ms", "status", "error", "references", "tool_calls", "steps")
_IDS = ("conversation_id", "user_id", "scenario_id")
_PARENT = "parent parent_id parentId parent_message_id parentMessageId parent_message_uuid"
_NO_ANSWER = "no question among these messages has an answer"


@dataclass
class _Chat:
    """A chat's own `fields`, and its messages."""

    line: int
    fields: Fields
    items: list[Json] = field(default_factory=list)  # as they were sent
    messages: list[Message] = field(default_factory=list)
    times: dict[int, Json] = field(default_factory=dict)  # by the `id()` of a message
    places: dict[int | str, int] = field(default_factory=dict)
    """Where each message's turn starts, by its `id()` and by the id that the file gives it."""

    def add(self, item: Json, time: Json, taken: Container[str | None]) -> None:
        """Add a message, without the keys that are `taken` for its time or the chat's ids."""
        if isinstance(item, dict):
            item = {key: value for key, value in item.items() if key not in taken}
        if label(item, "from") == "function_call":  # ShareGPT's
            item = {"role": "assistant", "tool_calls": item.get("value")}
        self.items.append(item)
        for message in read_messages([item]) or [Message("other", unknown=[item])]:
            # A reply that was generated again may follow later turns. It stays with its parent.
            parent = "" if message.question else label(item, _PARENT)
            place = self.places[id(message)] = self.places.get(parent, len(self.messages))
            if own_id := label(item, "id uuid message_id"):
                self.places[own_id] = place
            self.messages.append(message)
            self.times[id(message)] = time

    def runs(self, sources: dict[str, str], options: FileOptions) -> RawRuns | Refusal:
        shared = self.fields.copy()
        totals = {name: shared.pop(name) for name in _OF_THE_LAST_TURN if name in shared}
        if isinstance(shared.get("system"), str):
            shared.setdefault("instructions", shared.pop("system"))
        turns = split_turns(sorted(self.messages, key=lambda one: self.places[id(one)]))
        runs = [shared | read_turn(turn) for turn in turns]
        runs[-1] = totals | runs[-1]
        if not any(map(is_answered, runs)) and (cause := _doubt(runs[0], self.items, options)):
            return Refusal(self.line, cause)
        _add_times(runs, list(map(self._time_of, turns)))
        _add_ids(runs)
        runs = [run if is_answered(run) else run | {"answer": ""} for run in runs]
        return RawRuns(self.line, runs, sources, is_chat=True)

    def _time_of(self, turn: list[Message]) -> Json:
        times = (self.times[id(message)] for message in turn if message.role != "system")
        return next(filter(None, times), None)


class Chats(Adapter):
    name = "chat messages"
    is_run_per_record = True
    guesses_names = True

    def fit(self, record: Record) -> Fit:
        return Fit.SHAPE if "messages" in record.sources and not record.has_result else Fit.NONE

    def add(self, record: Record) -> Iterator[RawRuns | Refusal]:
        chats = [record.fields]
        items = as_list(record.fields["messages"])
        if items and all(map(_is_chat, items)):  # as in a benchmark's results
            chats = [record.fields | rename(item, {})[0] for item in items]
        for fields in chats:
            chat = _Chat(record.line, {k: v for k, v in fields.items() if k != "messages"})
            for item in as_list(decoded(fields["messages"])):
                own, sources = rename(item, {}) if isinstance(item, dict) else ({}, {})
                chat.add(item, own.get("created_at"), [sources.get("created_at")])
            yield chat.runs(record.sources, self.options)


class Messages(Adapter):
    """Collects the messages of each conversation. Where they name none, each array is one."""

    name = "chat messages"
    guesses_names = True

    def __init__(self, options: FileOptions) -> None:
        super().__init__(options)
        self._chats: dict[str, _Chat] = {}
        self._sources: dict[str, str] = {}

    def fit(self, record: Record) -> Fit:
        message, _ = _message_in(record)
        # A reply may as well be a whole run's result, as Ollama's and Anthropic's are.
        is_plain = isinstance(record.value.get("role"), str) and "stop_reason" not in record.value
        if is_plain and "content" in message:
            return Fit.SHAPE
        messages = read_messages([message]) if message else []
        if not messages:
            return Fit.NONE
        return Fit.SHAPE if is_plain or messages[0].question else Fit.POSSIBLE

    def add(self, record: Record) -> list[RawRuns]:
        message, rest = _message_in(record)
        fields, sources = record.fields, record.sources
        if message is not record.value:
            fields, sources = rename(message, self.options.fields)
        self._sources |= sources
        key = f"array {record.array}"
        if fields.get("conversation_id"):
            key = f"id {fields['conversation_id']}"
        chat = self._chats.get(key) or self._chats.setdefault(key, _Chat(record.line, {}))
        ids = [name for name in _IDS if name in sources and fields[name]]
        taken = [sources[n] for n in ids if chat.fields.setdefault(n, fields[n]) == fields[n]]
        chat.add(message, fields.get("created_at"), [*taken, sources.get("created_at")])
        if extra := other_texts(rest):
            chat.messages[-1].extra.append(extra)
        return []

    def finish(self) -> Iterator[RawRuns | Refusal]:
        return (chat.runs(self._sources, self.options) for chat in self._chats.values())


def _is_chat(item: Json) -> bool:
    return isinstance(item, dict) and "role" not in item and holds_messages(item.get("messages"))


def _message_in(record: Record) -> tuple[Fields, Fields]:
    """Return what may be a record's message, with its time and ids, and the rest of the row."""
    row = record.value
    if "messages" in record.sources or {"user_input", "answer"} <= record.sources.keys():
        return {}, {}
    key = key_like("message", tuple(row))
    inner = decoded(row[key]) if key and "role" not in row else None
    if not isinstance(inner, dict):
        return (row if "role" in row or "type" in row else {}), {}
    if has_content(row) or len(read_messages([inner])) != 1:
        return {}, {}
    context = {name: value for name, value in row.items() if is_context(name)}
    return inner | context, {k: v for k, v in row.items() if k != key and k not in context}


def _add_times(runs: list[Fields], own: list[Json]) -> None:
    """Date each turn. One with no time of its own stays beside its neighbour."""
    latest = runs[0].get("created_at") or next(filter(None, own), None)
    for run, time in zip(runs, own, strict=True):
        if latest := time or latest:
            run["created_at"] = latest


def _add_ids(runs: list[Fields]) -> None:
    """Number a chat's own id. An open question leaves its number free for when it is answered."""
    numbers = count(1)
    for position, run in enumerate(runs, 1):
        if not run.get("event_id"):
            return
        if not is_answered(run):
            run["event_id"] = f"{run['event_id']}-{position}-unanswered"
        elif (number := next(numbers)) > 1:
            run["event_id"] = f"{run['event_id']}-{number}"


def _doubt(run: Fields, items: list[Json], options: FileOptions) -> str:
    """Return why a chat with no answer is refused. Empty if it plainly holds just a question."""
    for item in items:
        roles = {message.role for message in read_messages([item])}
        if roles and roles <= {"system", "user"}:
            continue
        cause = "a reply is empty, or has a form that is not known"
        if isinstance(item, dict) and roles <= {"other"}:
            cause = f"no role is named among the keys {options.shown(*item)}"
            if isinstance(role := item.get("role", item.get("type")), str):
                cause = f"the role {options.shown(role)} is not known"
        return f"{_NO_ANSWER}: {cause}"
    if unknown := [name for name in run if name not in EVENT_FIELDS | RESULT_FIELDS]:
        advice = f"If one of the keys {options.shown(*unknown)} has it, add --field answer=NAME"
        return f"{_NO_ANSWER}. {advice}"
    return "" if "user_input" in run else "no question was found among these messages"
