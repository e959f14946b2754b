"""A file's records: its JSON objects or CSV rows, before anything knows what they mean."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from agentaudit.shared.errors import InvalidEventError
from agentaudit.shared.files import tables
from agentaudit.shared.files.json_values import Parsed, read_values
from agentaudit.shared.files.names import Fields, holds_messages, rename
from agentaudit.shared.redaction import Redactor
from agentaudit.shared.values import jsontext
from agentaudit.shared.values.serializer import clean

NAME_FIELDS = "Name its fields, as in --field user_input=NAME --field answer=NAME"

_JSON_START = re.compile(r"[\s\ufeff]*(?:(?:#|//|```)[^\r\n]*+\s*+)*(?:\{|\[\s*[\[\]{]|\Z)")
_JSON_LINE = re.compile(r"(?:^|[\r\n])[ \t\ufeff]*[\[{]\s*[\"{}\]]")
_MAX_NAMES_SHOWN = 15
_MAX_NAME_LENGTH = 60


@dataclass(frozen=True)
class FileOptions:
    """What the sender said about a file. `fields` gives the file's name for a field of ours."""

    redactor: Redactor
    scenario: str
    fields: Mapping[str, str]
    encoding: str | None
    is_stream: bool = False

    def shown(self, *names: str) -> str:
        """Return names from the file, fit to print: without secrets or control characters."""
        texts = (self.redactor.text(clean(name)) for name in names[:_MAX_NAMES_SHOWN])
        shown = ", ".join(jsontext.dump(text[:_MAX_NAME_LENGTH])[1:-1] for text in texts)
        if len(names) > _MAX_NAMES_SHOWN:
            return f"{shown}, {len(names) - _MAX_NAMES_SHOWN} more"
        return shown


class Record:
    """One object or row. `fields` is its `value` under our names, and `sources` has theirs."""

    def __init__(self, line: int, value: Fields, array: int, options: FileOptions) -> None:
        self.line = line
        self.value = value
        self.array = array
        self.fields, self.sources = rename(value, options.fields)
        self.has_result = "answer" in self.fields or "agent_result" in self.fields


class Refusal(NamedTuple):
    """Why what starts on a line is not sent."""

    line: int
    cause: str


def parse(
    text: Iterable[str], options: FileOptions, max_bytes: int
) -> tuple[str, Iterator[Parsed]]:
    """Return a text's syntax, JSON or CSV, and its values. Raises InvalidEventError if neither."""
    pieces = iter(text)
    start = next(pieces, "")
    whole = chain([start], pieces)
    if _JSON_START.match(start):
        return "JSON", read_values(whole, max_bytes)
    if header := tables.find_header(start, options.fields):
        return "CSV", tables.read_rows(whole, header, max_bytes)
    if _JSON_LINE.search(start):
        return "JSON", read_values(whole, max_bytes)
    if titles := tables.unknown_titles(start):
        raise no_answer_error(dict.fromkeys(titles), options)
    raise InvalidEventError("this is neither JSON nor CSV with a header row")


def no_answer_error(record: Fields, options: FileOptions) -> InvalidEventError:
    advice = NAME_FIELDS
    if isinstance(record.get("spans"), list):
        advice = "Export these spans as OTLP JSON, or send them to /v1/traces"
    for name, value in record.items():
        if isinstance(value, list) and holds_messages(value[:10]):
            advice = f"If it is a chat, add --field messages={options.shown(name)}"
    keys = options.shown(*record)
    return InvalidEventError(f"no answer was found among the keys {keys}. {advice}")
