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


def gather(run: Any, earlier: Iterable[Any]) -> Gathered:
    """Return the documents of a run and its earlier turns, each a mapping or an object."""
    turns: list[tuple[int | None, Any]] = [*enumerate(earlier or ()), (None, run)]
    found, size = Gathered(), 0
    if instructions := as_text(_get(run, "instructions")):
        found.documents.append(Document(Source("instructions", 0, 0, 0), instructions, (-1, 0)))
    for number, (turn, one) in reversed(list(enumerate(turns))):
        if size > _ENOUGH_CHARACTERS or len(found.documents) > _ENOUGH_DOCUMENTS:
            found.complete = False
            break
        chunks = _items(_get(one, "references", "retrieved_chunks"))
        calls = _items(_get(one, "tool_calls"))
        if max(len(chunks), len(calls)) > _MAX_ITEMS:
            found.complete = False
        if turn is None:
            found.references = len(chunks)
        question = as_text(_get(one, "user_input"))
        for document in _documents(chunks, calls, question, turn, number):
            found.documents.append(document)
            size += len(document.text)
    return found


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else display(clean(value))


def _get(run: Any, *names: str) -> Any:
    values = (run.get(n) if isinstance(run, Mapping) else getattr(run, n, None) for n in names)
    return next((value for value in values if value is not None), None)


def _items(value: Any) -> list[Json]:
    if not value and isinstance(value, list | tuple | None):
        return []
    alone = isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable)
    items = [value] if alone else list(islice(value, _MAX_ITEMS + 1))
    # A string stays the very string that the caller will slice.
    return [
        raw if isinstance(raw, str) else item for raw, item in zip(items, clean(items), strict=True)
    ]


def _documents(
    references: list[Json], tool_calls: list[Json], question: str, turn: int | None, number: int
) -> Iterator[Document]:
    yield Document(Source("user_input", 0, 0, 0, "text", turn), question, (number, -2))
    for chunk in read_chunks(references):
        place = Source("reference", chunk.index, 0, 0, "text", turn)
        yield Document(place, chunk.text, (number, -1), chunk.title)
    for step, call in enumerate(read_tool_calls(tool_calls)):
        texts: dict[Part, str] = {"arguments": call.arguments_text}
        if call.error:
            texts["error"] = call.error
        # A sub-agent's reply, and a thought that a tool hands back, are a model's own words.
        is_echo = len(call.result_text) > 20 and call.result_text in call.arguments_text
        if call.result_text and not is_echo and not call.sub_agent:
            texts["result"] = call.result_text
        arguments = None
        for part, text in texts.items():
            place = Source("tool_call", call.index, 0, 0, part, turn, step)
            document = Document(place, text, (number, step), call.name, bool(call.error), arguments)
            arguments = arguments or document
            yield document
