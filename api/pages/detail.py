"""One log, made ready for its page."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from markupsafe import Markup

from agentaudit.api.context import changed_turns, database, log_reader
from agentaudit.api.pages.answer import draw_answer
from agentaudit.api.pages.sources import Sources
from agentaudit.api.pages.steps import StepList, Timeline, build_step_list, call_timeline
from agentaudit.shared.checks.analysis import MAX_ANSWER_LENGTH, Analysis
from agentaudit.shared.formats.sessions import STOPPED
from agentaudit.shared.runs.linked import first_event_id
from agentaudit.shared.runs.run import Run
from agentaudit.shared.store.lookup import linked_ids
from agentaudit.shared.store.tables import AgentAuditLog
from agentaudit.shared.values.aliases import decoded, display
from agentaudit.shared.values.attachments import without_base64
from agentaudit.shared.values.jsontext import Json

MAX_STORED_LENGTH = 200_000  # beyond this, a stored part shows only its opening
OPENING = 20_000
MAX_LINKS = 10

PARTS = (
    *("user_input", "instructions", "final_answer", "error_message", "structured_output"),
    *("raw_output", "retrieved_chunks", "tool_calls", "steps", "usage", "metadata"),
)


class StoredText(NamedTuple):
    """A part of the log as text, and how many more characters it has."""

    text: str
    left_out: int


class TraceNotices(NamedTuple):
    """What the page says of a run that came in pieces, as a trace's spans or as live calls."""

    incomplete: bool
    unread: bool
    was_stopped: bool
    content_setting: str
    is_addition: bool
    earlier_ids: list[int]
    later_ids: list[int]


@dataclass(frozen=True)
class DetailView:
    log: Run
    malformed: bool
    """A column holds what the worker never writes."""
    analysis: Analysis
    answer: Markup
    answer_left_out: int
    sources: Sources
    steps: StepList
    timeline: Timeline
    focus: str
    """The id of the place at which the page opens, if any."""
    stored: dict[str, StoredText]
    readable_output: StoredText | None
    """The raw output formatted, if it is JSON held in a string."""
    redactions: dict[str, dict[str, int]]

    @property
    def degrees(self) -> Counter[str]:
        return Counter(statement.degree for statement in self.sources.statements)

    @property
    def wrong_citations(self) -> list[str]:
        marks = (mark for s in self.analysis.sentences for mark in s.citations if not mark.supports)
        return list(dict.fromkeys(self.analysis.run.final_answer[m.start : m.end] for m in marks))

    @property
    def redaction_count(self) -> int:
        return sum(sum(counts.values()) for counts in self.redactions.values())


def build_detail_view(log: AgentAuditLog, finding: str = "") -> DetailView:
    """Analyse a log and draw its parts. The page opens at the named finding, if the log has it."""
    parts = {name: without_base64(getattr(log, name)) for name in PARTS}
    report = log_reader().report(log)
    analysis, shown = report.analysis, report.analysis.run
    sources = Sources(report, changed_turns(analysis))
    sources.draw()
    focus = sources.findings.get(finding, "")
    answer = shown.final_answer[:MAX_ANSWER_LENGTH]
    output = decoded(shown.raw_output)
    return DetailView(
        log=shown,
        malformed=bool(log.malformed),
        analysis=analysis,
        answer=draw_answer(answer, sources.statements, focus=focus),
        answer_left_out=len(shown.final_answer) - len(answer),
        sources=sources,
        steps=build_step_list(analysis, sources),
        timeline=call_timeline(shown, sources.calls),
        focus=focus,
        stored={name: _stored(value) for name, value in parts.items() if not _is_empty(value)},
        readable_output=None if output is shown.raw_output else _stored(output),
        redactions=_redaction_counts(shown.redactions),
    )


def trace_notices(log: AgentAuditLog) -> TraceNotices:
    """Read the notices from the log's metadata, which anyone may have sent."""
    otel = log.metadata.get("otel") if isinstance(log.metadata, dict) else None
    otel = otel if isinstance(otel, dict) else {}
    setting, linked = otel.get("content_missing"), linked_ids(database(), log.id)
    return TraceNotices(
        incomplete=otel.get("incomplete") is True,
        unread=otel.get("unread") is True,
        was_stopped=log.error_message == STOPPED.error,
        content_setting=setting[:500] if isinstance(setting, str) else "",
        is_addition=first_event_id(log.event_id) != log.event_id,
        earlier_ids=[other for other in linked if other < log.id][-MAX_LINKS:],
        later_ids=[other for other in linked if other > log.id][-MAX_LINKS:],
    )


def _redaction_counts(redactions: dict[str, Json]) -> dict[str, dict[str, int]]:
    found = {}
    for field, counts in redactions.items():
        if isinstance(counts, dict):
            found[field] = {kind: count for kind, count in counts.items() if type(count) is int}
    return found


def _is_empty(value: Json) -> bool:
    return value is None or value in ("", [], {})


def _stored(value: Json) -> StoredText:
    text = display(value)
    if len(text) <= MAX_STORED_LENGTH:
        return StoredText(text, 0)
    return StoredText(text[:OPENING], len(text) - OPENING)
