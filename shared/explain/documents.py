"""Gathers the texts that an answer may have come from: this run's first, then earlier turns'."""

from collections.abc import Iterable, Iterator, Mapping
from weakref import WeakKeyDictionary

from agentaudit.shared.explain.passages import Document
from agentaudit.shared.explain.results import Part, Source
from agentaudit.shared.runs.calls import WITHHELD
from agentaudit.shared.runs.run import Run
from agentaudit.shared.values.cache import TextCache

MAX_ITEMS = 5_000  # of one list

_ENOUGH_DOCUMENTS = 5_000  # past this, or the next, no further turn is opened
_ENOUGH_CHARACTERS = 10_000_000
_MIN_ECHO_LENGTH = 20

# What a run gave as an earlier turn, and its place then. Each later turn needs the same again.
_GIVEN: WeakKeyDictionary[Run, tuple[int, list[Document]]] = WeakKeyDictionary()


def own_documents(run: Run, place: int) -> list[Document]:
    """Return the documents of the run that is traced, which has so many turns before it."""
    instructions = [_instructions(run.instructions)] if run.instructions else []
    return [*instructions, *_documents(run, place)]


def documents_of(run: Run, place: int) -> list[Document]:
    """Return the documents of an earlier turn. Its answer and instructions are never sources."""
    known, documents = _GIVEN.get(run, (None, []))
    return documents if known == place else keep_as_earlier(run, place, _documents(run, place))


def keep_as_earlier(run: Run, place: int, documents: Iterable[Document]) -> list[Document]:
    """Keep a run's own documents, and all that was read of them, for the turns after it."""
    sources = [one for one in documents if one.place.kind != "instructions"]
    for document in sources:
        document.make_earlier()
    _GIVEN[run] = place, sources
    return sources


def gather(own: list[Document], earlier: Mapping[int, Run]) -> tuple[list[Document], bool]:
    """Return the documents to read, the latest turn's first, and whether they are all."""
    documents = own.copy()
    size = sum(len(document.text) for document in own)
    for place in sorted(earlier, reverse=True):
        if size > _ENOUGH_CHARACTERS or len(documents) > _ENOUGH_DOCUMENTS:
            return documents, False
        given = documents_of(earlier[place], place)
        documents += given
        size += sum(len(document.text) for document in given)
    return documents, True


def is_too_long(run: Run) -> bool:
    """Return whether a run has more chunks or calls than are read."""
    return max(len(run.chunks), len(run.calls)) > MAX_ITEMS


def has_evidence(run: Run) -> bool:
    """Return whether a run has a chunk, a tool result or a search that found nothing."""
    if any(chunk.text for chunk in run.chunks):
        return True
    if any(c.error or (c.result not in (None, WITHHELD) and not c.sub_agent) for c in run.calls):
        return True
    # A search with no query on record may have had its results left out too.
    searches = (step for step in run.timeline if step.kind == "retrieval")
    return any(step.input and not (step.output or step.chunks) for step in searches)


@TextCache
def _instructions(text: str) -> Document:
    return Document(Source("instructions", 0, 0, 0), text, (-1, 0))


def _documents(run: Run, number: int) -> Iterator[Document]:
    yield Document(Source("user_input", 0, 0, 0), run.user_input, (number, -2))
    for chunk in run.chunks[: MAX_ITEMS + 1]:
        place = Source("reference", chunk.index, 0, 0)
        yield Document(place, chunk.text, (number, -1), chunk.title)
    for step, call in enumerate(run.calls[: MAX_ITEMS + 1]):
        texts: dict[Part, str] = {"arguments": call.arguments_text}
        if call.error:
            texts["error"] = call.error
        # A sub-agent's reply, and a thought that a tool hands back, are a model's own words.
        result = call.result_text
        is_echo = len(result) > _MIN_ECHO_LENGTH and result in call.arguments_text
        if result and not is_echo and not call.sub_agent:
            texts["result"] = result
        arguments, tool = None, call.name.rpartition("__")[2]  # mcp__server__tool
        for part, text in texts.items():
            place = Source("tool_call", call.index, 0, 0, part, None, step)
            document = Document(place, text, (number, step), tool, bool(call.error), arguments)
            arguments = arguments or document
            yield document
