"""One log, made ready for its page."""

from collections import Counter
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from markupsafe import Markup

from agentaudit.api.context import history_of
from agentaudit.api.pages.answer import draw_answer
from agentaudit.api.pages.sources import Sources
from agentaudit.shared.analysis import MAX_ANSWER_LENGTH, analyze
from agentaudit.shared.attachments import without_attachments
from agentaudit.shared.explain import Sentence
from agentaudit.shared.formats.values import Aliases, decoded, display
from agentaudit.shared.jsontext import Json
from agentaudit.shared.store.tables import AgentAuditLog

MAX_STORED_LENGTH = 200_000  # beyond this, a stored part shows only its opening
OPENING = 20_000

_CONTAINERS = {
    "retrieved_chunks": list,
    "tool_calls": list,
    "usage": dict,
    "metadata": dict,
    "redactions": dict,
}
_TEXTS = [field.name for field in fields(AgentAuditLog) if field.type is str]
PARTS = (
    *("user_input", "final_answer", "error_message", "structured_output", "raw_output"),
    *("retrieved_chunks", "tool_calls", "usage", "metadata"),
)
_TOKENS_IN = Aliases("input_tokens prompt_tokens inputTokens promptTokens prompt_token_count")
_TOKENS_OUT = Aliases(
    "output_tokens completion_tokens outputTokens completionTokens candidates_token_count"
)
_TOKENS = Aliases("total_tokens totalTokens total_token_count")


class Stored(NamedTuple):
    """A part of the log as text, and how many more characters it has."""

    text: str
    left_out: int


class Tokens(NamedTuple):
    total: int
    sent: int | None
    received: int | None


@dataclass(frozen=True)
class DetailView:
    log: AgentAuditLog
    malformed: bool
    """A column holds what the worker never writes."""
    answer: Markup
    answer_left_out: int
    sentences: list[Sentence]
    sources: Sources
    stored: dict[str, Stored]
    readable_output: Stored | None
    """The raw output formatted, if it is JSON held in a string."""
    tokens: Tokens | None
    redactions: dict[str, dict[str, int]]

    @property
    def verdicts(self) -> Counter[str]:
        return Counter(sentence.verdict for sentence in self.sentences)

    @property
    def unsourced(self) -> list[str]:
        spans = (span for sentence in self.sentences for span in sentence.unsourced)
        return list(dict.fromkeys(self.log.final_answer[s.start : s.end] for s in spans))

    @property
    def wrong_citations(self) -> list[str]:
        marks = (mark for s in self.sentences for mark in s.citations if not mark.supports)
        return list(dict.fromkeys(self.log.final_answer[m.start : m.end] for m in marks))

    @property
    def redaction_count(self) -> int:
        return sum(sum(counts.values()) for counts in self.redactions.values())


def build_detail_view(log: AgentAuditLog) -> DetailView:
    light = _lightened(log)
    repairs = _repairs(light)
    shown = replace(light, **repairs)
    analysis = analyze(log, history_of(shown))
    answer = shown.final_answer[:MAX_ANSWER_LENGTH]
    sentences = analysis.sentences
    sources = Sources(shown, analysis.earlier, sentences)
    output = decoded(shown.raw_output)
    return DetailView(
        log=shown,
        malformed=bool(repairs),
        answer=draw_answer(answer, sentences, sources),
        answer_left_out=len(shown.final_answer) - len(answer),
        sentences=sentences,
        sources=sources,
        stored={name: _stored(v) for name in PARTS if not _is_empty(v := getattr(light, name))},
        readable_output=None if output is shown.raw_output else _stored(output),
        tokens=_tokens(shown.usage),
        redactions={
            field: {kind: count for kind, count in counts.items() if isinstance(count, int)}
            for field, counts in shown.redactions.items()
            if isinstance(counts, dict)
        },
    )


def _lightened(log: AgentAuditLog) -> AgentAuditLog:
    return replace(log, **{name: without_attachments(getattr(log, name)) for name in PARTS})


def _repairs(log: AgentAuditLog) -> dict[str, Any]:
    """Return values of the right type for the columns that an edit in the database has damaged."""
    values = {field.name: getattr(log, field.name) for field in fields(log)}
    repairs: dict[str, Any] = {n: str(values[n]) for n in _TEXTS if not isinstance(values[n], str)}
    repairs |= {n: kind() for n, kind in _CONTAINERS.items() if not isinstance(values[n], kind)}
    return repairs


def _is_empty(value: Json) -> bool:
    return value is None or value in ("", [], {})


def _stored(value: Json) -> Stored:
    text = display(value)
    kept = text if len(text) <= MAX_STORED_LENGTH else text[:OPENING]
    return Stored(kept, len(text) - len(kept))


def _tokens(usage: dict[str, Json]) -> Tokens | None:
    counts = (field.number(usage) for field in (_TOKENS, _TOKENS_IN, _TOKENS_OUT))
    total, sent, received = (None if count is None else int(count) for count in counts)
    total = total or (sent or 0) + (received or 0)
    return Tokens(total, sent, received) if total else None
