"""Works out what a log's answer rests on, for the page, the JSON route and the worker alike."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from agentaudit.shared.attachments import STAND_IN, without_attachments
from agentaudit.shared.explain import Sentence, explain
from agentaudit.shared.jsontext import Json

MAX_ANSWER_LENGTH = 50_000  # characters


@dataclass(frozen=True)
class Run:
    """The parts of a log that are traced. All offsets in an analysis refer to these values."""

    id: int
    user_input: str
    final_answer: str
    retrieved_chunks: list[Json]
    tool_calls: list[Json]


@dataclass(frozen=True)
class Analysis:
    """What `analyze` found. A source's `turn` is a position in `earlier`."""

    run: Run
    earlier: list[Run]
    sentences: list[Sentence]


def analyze(log: Any, earlier: Iterable[Any] = ()) -> Analysis:
    """Trace a log's answer. Each log is anything with the attributes of `AgentAuditLog`."""
    run = _read_run(log)
    turns = [_read_run(turn) for turn in earlier]
    # An attachment's size is not a figure of the answer.
    answer = STAND_IN.sub(lambda found: " " * len(found[0]), run.final_answer[:MAX_ANSWER_LENGTH])
    sentences = explain(answer, run.retrieved_chunks, run.tool_calls, run.user_input, earlier=turns)
    return Analysis(run, turns, sentences)


def _read_run(log: Any) -> Run:
    """Replace attachments by stand-ins, and repair values that an edit left of a wrong type."""
    return Run(
        id=log.id,
        user_input=_text(log.user_input),
        final_answer=_text(log.final_answer),
        retrieved_chunks=_list(log.retrieved_chunks),
        tool_calls=_list(log.tool_calls),
    )


def _text(value: Any) -> str:
    return str(without_attachments(value))


def _list(value: Any) -> list[Json]:
    items = without_attachments(value)
    return items if isinstance(items, list) else []
