"""What `explain` returns. Offsets count characters, as Python's slices do."""

from dataclasses import dataclass
from typing import Any, Literal

Verdict = Literal["supported", "unsupported", "no_claim"]
Reason = Literal["wording", "figure", "conflict"]
Kind = Literal["reference", "tool_call", "user_input"]
Part = Literal["text", "result", "arguments", "error"]


class _Item:
    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


@dataclass(frozen=True)
class TextRange(_Item):
    start: int
    end: int


@dataclass(frozen=True)
class Source(_Item):
    """A passage of `Chunk.text`, of a tool call's display text (`part`), or of the question.

    `index` is the item's place in the stored list, and 0 for the question. `turn` is None for
    this run, or a position in `earlier`. One stored message may hold several tool calls, so
    `step` gives the call's position in `read_tool_calls`.
    """

    kind: Kind
    index: int
    start: int
    end: int
    part: Part = "text"
    turn: int | None = None
    step: int | None = None


@dataclass(frozen=True)
class Citation(_Item):
    """A mark that the agent wrote. `index` is the reference meant, or None if there is none."""

    start: int
    end: int
    index: int | None
    supports: bool


@dataclass(frozen=True)
class Sentence(_Item):
    """A span of the answer, and where its wording came from.

    `reason` says why it is unsupported: too little of its `wording` was found, a `figure` is in
    no source, or a source is in `conflict` with it. `complete` is False if a size limit left
    text unread that might change the verdict.
    """

    start: int
    end: int
    verdict: Verdict
    sources: tuple[Source, ...] = ()
    unsourced: tuple[TextRange, ...] = ()
    citations: tuple[Citation, ...] = ()
    reason: Reason | None = None
    complete: bool = True
