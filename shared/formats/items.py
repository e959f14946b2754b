"""The items into which every format is translated, and from which the builder makes a run."""

from dataclasses import dataclass, field
from typing import Any

from agentaudit.shared.formats.messages import Message, stop_status
from agentaudit.shared.runs.calls import ToolCall
from agentaudit.shared.runs.steps import Step
from agentaudit.shared.runs.usage import Usage
from agentaudit.shared.values.aliases import is_empty
from agentaudit.shared.values.jsontext import Json


@dataclass
class Question:
    """What the user asked. If the run was given its question, a different text is a step."""

    text: str


@dataclass
class Call:
    """A tool call, or with `is_result` a result that came apart from its call."""

    call: ToolCall
    step: Step = field(default=Step("tool"))
    stored: Json = None
    """Its form in `tool_calls`, if that is not `call.to_json()`."""
    is_result: bool = False


@dataclass
class Chunks:
    """Retrieved chunks, and the step that found them. An object given twice is one chunk."""

    chunks: list[Json]
    step: Step | None = None


@dataclass
class RunSummary:
    """What a format states of the whole run. It outweighs other items, and earlier summaries.

    The fields that are not text are stored as they are, and may still be any Python value.
    """

    answer: str | None = None
    """Empty text says that the run gave no answer, and None says nothing."""
    reasoning: str = ""
    instructions: str = ""
    model_name: str = ""
    references: Any = None
    tool_calls: Any = None
    steps: list[Json] | None = None
    structured_output: Any = None
    raw_output: Any = None
    usage: Any = None
    latency_ms: Any = None


@dataclass
class Ending:
    """What a format says of how the run ended. `finish_reason` is why its model stopped."""

    status: str = ""
    error: str = ""
    finish_reason: str = ""


@dataclass
class Unknown:
    """Content that no format explains. Its `members` go to `metadata`.

    It makes a run `unread` that has no outcome or, with `may_hold_answer`, no answer.
    """

    members: dict[Any, Any] = field(default_factory=dict)
    may_hold_answer: bool = False


Item = Question | Message | Call | Chunks | Step | Usage | RunSummary | Ending | Unknown


def has_outcome(items: list[Item]) -> bool:
    """Return whether the items tell how a run ended."""
    return any(map(_is_outcome, items))


def _is_outcome(item: Item) -> bool:
    match item:
        case Message(role="assistant") if item.text_or_media or stop_status(item.finish_reason):
            return True
        case Message():
            return bool(item.calls or item.results or item.approvals)
        case RunSummary():
            data = (item.structured_output, item.tool_calls)
            return item.answer is not None or not all(map(is_empty, data))
        case Ending():
            return bool(item.status or item.error or stop_status(item.finish_reason))
    return isinstance(item, Call)
