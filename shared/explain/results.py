"""What `explain` returns. Offsets count characters, as Python's slices do."""

from dataclasses import dataclass
from typing import Any, Literal

from agentaudit.shared.runs.run import Run

Verdict = Literal["supported", "unsupported", "no_claim"]
MatchDegree = Literal["close", "calculated", "loose"]
Reason = Literal["wording", "figure", "conflict"]
Kind = Literal["reference", "tool_call", "user_input", "instructions"]
Part = Literal["text", "result", "arguments", "error"]
ArgumentKind = Literal["id", "address", "figure"]
Why = Literal[
    "same_wording",  # close: a source says it in much the same words
    "same_values",  # close: its values are those of a tool's result
    "user_said",  # close or loose: it repeats what the user said, and nothing else confirms it
    "arithmetic",  # calculated: a figure follows from others, as `calculations` shows
    "reworded",  # loose: its words are in the sources, but not together
    "partly_found",  # loose: some of its words are in no source
    "not_found",  # wording: too little of it is in the sources
    "empty_field",  # wording: the field that it speaks of is null
    "may_differ",  # wording: a source seems to say otherwise, but may speak of something else
    "figure_not_found",  # figure: a number, date, time or id is in no source
    "other_value",  # conflict: the source gives another value for the same thing
    "other_sign",  # conflict: the source's figure has the opposite sign
    "other_currency",  # conflict: the source's amount is in another currency
    "opposite",  # conflict: the source says the opposite
    "user_guess",  # conflict: the figure is the user's, and a tool or document gives another
    "failed_call",  # conflict: it reports as done what a failed call did not do
]
Doubt = Literal[
    "several",  # more than one passage could have given the figure
    "unrelated",  # some passages have the figure, but none seems to be about this call
]


class _Item:
    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


@dataclass(frozen=True)
class TextRange(_Item):
    start: int
    end: int


@dataclass(frozen=True)
class Source(_Item):
    """A passage of a chunk, a tool call's display text (`part`), the question or the instructions.

    `index` is the item's place in the stored list, and 0 for the question and the instructions.
    `turn` is None for this run, or a position in `earlier`. One stored message may hold several
    tool calls, so `step` gives the call's position among the run's calls.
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
class Operand(_Item):
    """A figure within a calculation's `expression`, and the passage that gives it."""

    start: int
    end: int
    source: Source


@dataclass(frozen=True)
class Calculation(_Item):
    """A figure of the answer that equals an `expression` of sourced figures: `122 + 121`."""

    start: int
    end: int
    expression: str
    operands: tuple[Operand, ...]


@dataclass(frozen=True)
class Sentence(_Item):
    """A span of the answer, and where it came from.

    `risk` is the chance that a person would mark it as unsourced or wrong. A supported sentence
    has a `match`, an unsupported one a `reason`, and both a `why`. `missing` holds the words of a
    loose or unsupported sentence that are in no source. `complete` is False if text was left
    unread that might change the verdict.
    """

    start: int
    end: int
    verdict: Verdict
    sources: tuple[Source, ...] = ()
    unsourced: tuple[TextRange, ...] = ()
    citations: tuple[Citation, ...] = ()
    reason: Reason | None = None
    complete: bool = True
    match: MatchDegree | None = None
    risk: float = 0.0
    why: Why | None = None
    missing: tuple[TextRange, ...] = ()
    calculations: tuple[Calculation, ...] = ()


@dataclass(frozen=True)
class Argument(_Item):
    """An id, address or figure in the `arguments_text` of the call at `step`, and its origin.

    It has a `source` only if that is known. If not, `doubt` says why, or else is None: nothing
    before the call has the value.
    """

    step: int
    start: int
    end: int
    kind: ArgumentKind
    source: Source | None
    doubt: Doubt | None = None


@dataclass(frozen=True)
class Attribution:
    """Where an answer's sentences and a run's arguments came from."""

    sentences: list[Sentence]
    arguments: list[Argument]
    earlier: dict[int, Run]
    """The earlier turns that were read, by their place."""
    complete: bool
    """False if a limit left some of their text out."""
