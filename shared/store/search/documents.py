"""Which texts of a run are searched."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, get_args

from agentaudit.shared.runs.run import Run
from agentaudit.shared.store.search.words import terms_of, words_of
from agentaudit.shared.values.aliases import as_list, decoded
from agentaudit.shared.values.jsontext import Json
from agentaudit.shared.values.text import clean_text

VERSION = "2"
"""Change it when `entry_of` gives other words or tools, and the worker rebuilds the index."""

MAX_TOOL_NAME_LENGTH = 256  # PostgreSQL refuses long index keys
MAX_RESULT_LENGTH = 20_000  # characters of a tool's result that are indexed

SearchedField = Literal[
    "user_input",
    "final_answer",
    "error_message",
    "tool_calls",
    "retrieved_chunks",
    "steps",
    "notes",
]
FIELDS: tuple[SearchedField, ...] = get_args(SearchedField)[:-1]
"""Those that are columns of a log."""

_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4})+")
_APART = " · "  # so that no phrase runs from one value into the next


class IndexEntry(NamedTuple):
    words: str
    """Each with a space before it. They decide a match; the terms only find candidates."""
    terms: str
    tools: frozenset[str]


def entry_of(run: Run, comments: Iterable[str] = ()) -> IndexEntry:
    """Return what is indexed of a run. It needs only the `FIELDS`."""
    words = words_of(text for _, text in texts_of(run, comments, deep=False))
    tools = frozenset(call.name[:MAX_TOOL_NAME_LENGTH] for call in run.calls if call.name)
    return IndexEntry(" " + " ".join(words), terms_of(words), tools)


def texts_of(run: Run, comments: Iterable[str], deep: bool) -> Iterator[tuple[SearchedField, str]]:
    """Yield what a search looks at. What only a `deep` one looks at is too bulky to index."""
    yield "user_input", _whole(run.user_input)
    yield "final_answer", _whole(run.final_answer)
    yield "error_message", _whole(run.error_message)
    for comment in comments:
        yield "notes", comment
    for call in run.calls:
        yield "tool_calls", f"{call.name} {_whole([call.arguments, call.error])}"
        values = (text for key, text in _leaves(call.result) if key is not None)
        yield "tool_calls", _APART.join(values)[:MAX_RESULT_LENGTH]
        if deep:
            yield "tool_calls", _whole(call.result)
    for chunk in run.chunks:
        yield "retrieved_chunks", f"{chunk.title} {chunk.source}"
        if deep:
            yield "retrieved_chunks", _whole(chunk.text if chunk.known else chunk.raw)
    has_extra = any(isinstance(step, dict) and "extra" in step for step in as_list(run.steps))
    for step in run.timeline if deep or has_extra else ():  # which is slow to read
        for key, text in _leaves([step.input, step.output, step.extra] if deep else step.extra):
            if key is not None and (deep or key.endswith("command")):
                yield "steps", text


def _whole(value: Json) -> str:
    return " ".join(text for _, text in _leaves(value))


def _leaves(value: Json) -> Iterator[tuple[str | None, str]]:
    """Yield each value under its key, and each key under None, as a person reads them.

    In JSON text, `\\n` would join a word, and Chinese is often escaped.
    """
    pending: list[tuple[str | None, Json]] = [("", value)]
    while pending:
        key, value = pending.pop()
        if isinstance(value, str) and "\\" in value and isinstance(value := decoded(value), str):
            value = _ESCAPES.sub(lambda found: clean_text(json.loads(f'"{found[0]}"')), value)
        if isinstance(value, dict):
            for name, member in reversed(value.items()):
                pending += ((str(name), member), (None, name))
        elif isinstance(value, list):
            pending += ((key, member) for member in reversed(value))
        elif value is not None:
            yield key, str(value)
