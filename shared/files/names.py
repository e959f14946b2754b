"""Finds the fields of an event in a record, whatever the record calls them."""

import re
import tomllib
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from agentaudit.shared.formats.messages import read_messages
from agentaudit.shared.formats.turns import read_turn
from agentaudit.shared.runs.call_errors import is_no_error
from agentaudit.shared.values.aliases import Aliases, as_list, as_number, decoded, display, label
from agentaudit.shared.values.jsontext import Json
from agentaudit.shared.values.text import free_name
from agentaudit.shared.values.times import fold

Fields = dict[str, Json]

_NAMES = tomllib.loads(Path(__file__).with_name("names.toml").read_text(encoding="utf-8"))
_TOKEN_COUNTS = ("input_tokens", "output_tokens", "total_tokens")
_CONTENT = {"user_input", "answer", "agent_result", "messages"}
_SPEAKERS = ("user", "用户")
_WHOLE_NUMBER = re.compile(r"(\d{1,3}(?:[,.' ]\d{3}){1,4}|\d{1,15})(?:[.,]0{1,2})?")
_WRAPPED_TIME = Aliases("$date.$numberLong $date _seconds seconds")  # MongoDB, Firestore
_TIME_OF_DAY = re.compile(r"[^\d]*\d{1,2}:\d\d")


@lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", fold(name))


_SPELLINGS = {
    field: [_plain(name) for name in (field, *names)] for field, names in _NAMES["fields"].items()
}


def field_named(name: str) -> str | None:
    """Return the field that a column's name stands for."""
    return next(iter(_match_keys((name,))), None)


def is_event(record: Fields) -> bool:
    """Say whether a record is one of our own events or exported logs."""
    return "agent_result" in record or {"stored_at", "final_answer"} <= record.keys()


def holds_messages(value: Json) -> bool:
    return any(read_messages([item]) for item in as_list(decoded(value)))


def turn_in(value: Json) -> Fields:
    """Return the fields of the last turn of the messages in a value."""
    return read_turn(read_messages(value))


def has_content(record: Fields) -> bool:
    """Say whether a record has a question, an answer or a chat under one of the common names."""
    keys = _match_keys(tuple(record))
    return any(_fits(field, keys[field], record[keys[field]]) for field in _CONTENT & keys.keys())


def is_context(key: str) -> bool:
    """Say whether a key tells when or for whom something ran, and so holds for all within it."""
    return field_named(key) in ("created_at", "conversation_id", "user_id", "scenario_id")


def unwrap(record: Fields, chosen: Mapping[str, str]) -> list[Json]:
    """Return the records that this one wraps, if any."""
    if any(path.partition(".")[0] in record for path in chosen.values()):
        return []
    if (rows := _rows_of_columns(record)) or has_content(record):
        return rows
    for name in _NAMES["envelopes"]:
        inner = record.get(name)
        if isinstance(inner, dict) and _CONTENT & _match_keys(tuple(inner)).keys():
            # What stands outside describes the row: Django's `model` is no language model.
            outer = {key: value for key, value in record.items() if key != name}
            context = {key: outer.pop(key) for key in list(outer) if is_context(key)}
            return [context | inner | {free_name("envelope", inner): outer}]
    for name in _NAMES["lists"]:
        items = record.get(name)
        if items and isinstance(items, list) and all(isinstance(item, dict) for item in items):
            return items
    return []


def _rows_of_columns(record: Fields) -> list[Json]:
    """Return the rows of a table that is saved by column, as pandas and Ragas do."""
    columns = {}
    for name, cells in record.items():
        if isinstance(cells, dict) and all(map(str.isdecimal, cells)):
            columns[name] = cells
        elif isinstance(cells, list):
            columns[name] = {str(number): cell for number, cell in enumerate(cells)}
        else:
            return []
    questions = columns.get(_match_keys(tuple(record)).get("user_input", ""), {})
    if any(cells.keys() != questions.keys() for cells in columns.values()):
        return []
    if not all(isinstance(question, str | None) for question in questions.values()):
        return []
    return [{name: cells[row] for name, cells in columns.items()} for row in questions]


def rename(record: Fields, chosen: Mapping[str, str]) -> tuple[Fields, dict[str, str]]:
    """Return the record under our names, and the name that each field had.

    `chosen` gives names, or dotted paths, that override the common ones.
    """
    rest, fields, sources = dict(record), {}, {}
    for field, path in chosen.items():
        key = path if path in record else key_like(path, tuple(record))
        value = record[key] if key else _follow(record, path)
        if key or value is not None:
            fields[field], sources[field] = value, path
            rest.pop(key, None)
    keys = _match_keys(tuple(rest))
    if is_event(record):  # its unknown fields are its metadata
        keys = {field: key for field, key in keys.items() if field == "user_input"}
    has_question = "user_input" in keys or "user_input" in fields
    for field, key in keys.items():
        may_be_question = _plain(key) in _SPEAKERS and not has_question
        if field not in fields and not may_be_question and _fits(field, key, rest[key]):
            fields[field], sources[field] = rest.pop(key), key
    _join_columns(fields)
    _open_payloads(fields, rest, sources)
    for key, value in rest.items():
        name = free_name(key, sources)  # a field that was folded in still has its name
        fields[free_name(name, fields)] = value
    return fields, sources


@lru_cache(maxsize=256)
def key_like(name: str, keys: tuple[str, ...]) -> str:
    """Return the key that is this name but for case and punctuation. Empty if none is."""
    return next((key for key in keys if _plain(key[:100]) == _plain(name)), "")


@lru_cache(maxsize=256)
def answer_keys(keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if _plain(key[:100]) in _SPELLINGS["answer"]]


@lru_cache(maxsize=256)
def _match_keys(keys: tuple[str, ...]) -> dict[str, str]:
    """Return the best key for each field. A key serves one field."""
    unused = {_plain(key[:100]): key for key in reversed(keys)}
    found = {}
    for field, spellings in _SPELLINGS.items():
        spelling = next((spelling for spelling in spellings if spelling in unused), None)
        if spelling is not None:
            found[field] = unused.pop(spelling)
    return found


def _fits(field: str, key: str, value: Json) -> bool:
    if field == "messages":
        return holds_messages(value)
    if field in ("conversation_id", "user_id", "scenario_id", "model_name"):
        return not isinstance(value, dict | list)
    if field == "references" and key == "context":  # an object there describes the request
        return not isinstance(value, dict)
    if field == "created_at" and key != field:  # `time` may be how long the run took
        return not 0 <= (as_number(value) or -1) < 10_000
    return True


def _follow(value: Json, path: str) -> Json:
    for key in path.split("."):
        value = decoded(value)
        if isinstance(value, dict):
            value = value.get(key)
        elif isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", key):
            value = next(iter(value[int(key) :]), None)
        else:
            return None
    return value


def _join_columns(fields: Fields) -> None:
    """Put what a table spreads over columns, or spells in its own way, as an event has it."""
    if isinstance(fields.get("created_at"), dict):
        fields["created_at"] = _WRAPPED_TIME.first(fields["created_at"]) or fields["created_at"]
    if "error" in fields and is_no_error(str(fields["error"])):
        del fields["error"]
    time = fields.get("created_at") or ""
    if "date" in fields and _TIME_OF_DAY.match(str(time or "0:00")):
        fields["created_at"] = f"{fields.pop('date')} {time}".strip()
    if "latency_seconds" in fields and "latency_ms" not in fields:
        seconds = fields.pop("latency_seconds")
        if seconds not in (None, ""):
            fields["latency_ms"] = f"{str(seconds).removesuffix('s')}s"
    if "usage" not in fields and not fields.keys().isdisjoint(_TOKEN_COUNTS):
        fields["usage"] = {
            name: _count(fields.pop(name)) for name in _TOKEN_COUNTS if name in fields
        }


def _open_payloads(fields: Fields, rest: Fields, sources: dict[str, str]) -> None:
    """Find the question and the result where a record holds a whole request and its reply."""
    if sources.get("user_input", "input") == "input" and label(rest, "instruction"):
        about = display(fields.get("user_input") or "")  # Alpaca's form: a task, and its text
        fields["user_input"] = f"{rest.pop('instruction')}\n\n{about}".strip()
    elif sources.get("user_input", "user_input") != "user_input":
        _open_input(fields, rest, sources["user_input"])
    has_answer = "answer" in fields or "agent_result" in fields
    if "messages" in sources and has_answer and "user_input" not in fields:  # a gateway's log
        fields["user_input"] = turn_in(fields["messages"]).get("user_input", "")
    is_foreign = sources.get("answer", "answer") not in ("answer", "final_answer")
    if is_foreign and _is_result(fields["answer"]) and "agent_result" not in fields:
        fields["agent_result"] = decoded(fields.pop("answer"))


def _is_result(answer: Json) -> bool:
    """Say whether this is a framework's result. JSON text with no message in it is an answer."""
    return isinstance(answer, dict | list) or bool(read_messages(answer))


def _count(value: Json) -> Json:
    """Return the whole number that a cell spells, such as `1,200` or `1200.0`."""
    whole = _WHOLE_NUMBER.fullmatch(fold(str(value)))
    if whole:
        return int(re.sub(r"\D", "", whole[1]))
    return value


def _open_input(fields: Fields, rest: Fields, name: str) -> None:
    """Find the question within a request or a chain's inputs, and keep those whole beside it."""
    given = fields["user_input"]
    if read_messages(given):  # a database keeps a request as JSON text
        given = decoded(given)
    if not isinstance(given, dict | list):
        return
    turn = turn_in(given)
    question = turn.get("user_input")
    if not question and isinstance(given, dict):
        question = rename(given, {})[0].get("user_input")
        if not question and len(given) == 1:
            (question,) = given.values()
    if isinstance(question, str):
        fields["user_input"] = question
        rest[name] = given
    if "instructions" in turn:
        fields.setdefault("instructions", turn["instructions"])
