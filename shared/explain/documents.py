"""Gathers the texts that an answer may have come from: this run's first, then earlier turns'."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from agentaudit.shared.event import clean
from agentaudit.shared.explain.passages import Document
from agentaudit.shared.explain.results import Part, Source
from agentaudit.shared.formats import read_chunks, read_tool_calls
from agentaudit.shared.formats.values import display
from agentaudit.shared.jsontext import Json

_MAX_ITEMS = 5_000  # of one list
_ENOUGH_DOCUMENTS = 5_000  # past this, or the next, no further turn is opened
_ENOUGH_CHARACTERS = 10_000_000


@dataclass
class Gathered:
    documents: list[Document] = field(default_factory=list)
    references: int = 0  # how many this run has
    complete: bool = True


def gather(references: Any, tool_calls: Any, user_input: Any, earlier: Iterable[Any]) -> Gathered:
    this = {"references": references, "tool_calls": tool_calls, "user_input": user_input}
    turns: list[tuple[int | None, Any]] = [*enumerate(earlier or ()), (None, this)]
    found, size = Gathered(), 0
    for turn, run in reversed(turns):
        if size > _ENOUGH_CHARACTERS or len(found.documents) > _ENOUGH_DOCUMENTS:
            found.complete = False
            break
        chunks = _items(_get(run, "references", "retrieved_chunks"))
        calls = _items(_get(run, "tool_calls"))
        if max(len(chunks), len(calls)) > _MAX_ITEMS:
            found.complete = False
        if turn is None:
            found.references = len(chunks)
        for document in _documents(chunks, calls, as_text(_get(run, "user_input")), turn):
            if document.text:
                found.documents.append(document)
                size += len(document.text)
    return found


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else display(clean(value))


def _get(run: Any, *names: str) -> Any:
    values = (run.get(n) if isinstance(run, Mapping) else getattr(run, n, None) for n in names)
    return next((value for value in values if value is not None), None)


def _items(value: Any) -> list[Json]:
    if value is None:
        return []
    alone = isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable)
    items = [value] if alone else list(islice(value, _MAX_ITEMS + 1))
    # A string stays the very string that the caller will slice.
    return [
        raw if isinstance(raw, str) else item for raw, item in zip(items, clean(items), strict=True)
    ]


def _documents(
    references: list[Json], tool_calls: list[Json], user_input: str, turn: int | None
) -> Iterator[Document]:
    yield Document(Source("user_input", 0, 0, 0, "text", turn), user_input)
    for chunk in read_chunks(references):
        yield Document(
            Source("reference", chunk.index, 0, 0, "text", turn), chunk.text, chunk.title
        )
    for step, call in enumerate(read_tool_calls(tool_calls)):
        texts: dict[Part, str] = {
            "result": call.result_text,
            "error": call.error,
            "arguments": call.arguments_text,
        }
        for part, text in texts.items():
            yield Document(Source("tool_call", call.index, 0, 0, part, turn, step), text, call.name)
