"""Claude Code's and Codex's own telemetry, which follows no convention.

Their log events need no trace, so they are given one. Spans and events then become one thread.
"""

from collections import defaultdict
from hashlib import sha256

from agentaudit.shared.formats.items import Ending
from agentaudit.shared.formats.otlp.conventions import capture_setting, kind_of
from agentaudit.shared.formats.otlp.spans import ID_FIELDS, LOG_RECORD, Span, turn_id
from agentaudit.shared.formats.otlp.tree import instant
from agentaudit.shared.formats.sessions import STOPPED, AgentThread
from agentaudit.shared.runs.calls import read_tool_call
from agentaudit.shared.runs.steps import Step
from agentaudit.shared.runs.usage import read_usage
from agentaudit.shared.values.aliases import label, other_texts
from agentaudit.shared.values.jsontext import Json

_PROGRAMS = {"claude_code": "claude-code", "codex": "codex"}
_WITHHELD = ("<REDACTED>", "[REDACTED]")
_SHARED = ("user.", "terminal.", "app.", "event.", "auth", "originator", "slug", "body")
_MODEL_KINDS = ("llm_request", "api_request", "api_error", "assistant_response", "sse_event")
_CODEX_WORK = ("codex.user_prompt", "codex.sse_event", "codex.tool_result")
_SPAN_ARGUMENTS = ("full_command", "file_path", "skill_name", "subagent_type")
_OUTCOME = ("output", "content", "success", "duration_ms")
_MAIN_SOURCES = ("repl_main_thread", "sdk")
# The providers' own names for the counts, which say whether the input includes the cache.
_COUNTS = {
    "input_tokens": "input_tokens input_token_count",
    "output_tokens": "output_tokens output_token_count",
    "cache_read_input_tokens": "cache_read_tokens",
    "cache_creation_input_tokens": "cache_creation_tokens",
    "cached_tokens": "cached_token_count",
}


def place_event(content: dict[str, Json], trace_id: str) -> tuple[str, str]:
    """Return the name of one of these programs' events, and its trace's id. Empty if it is none."""
    name = label(content, "event.name")
    if name.startswith("codex."):  # nothing but their order tells its turns apart
        group, trace_id = label(content, "conversation.id"), ""
    elif label(content, "body").startswith("claude_code."):
        name, group = content["body"], label(content, "prompt.id session.id")
    else:
        return "", ""
    return name, trace_id if trace_id.strip("0") else sha256(group.encode()).hexdigest()[:32]


def is_progress(content: dict[str, Json]) -> bool:
    """Return whether an event only says that a piece of a reply came. Codex sends one for each."""
    kind = label(content, "event.kind")
    return kind not in ("", "response.completed") and "error.message" not in content


def begins_with_prompt(spans: list[Span]) -> bool:
    """Return whether Codex was asked anew before it did more, though the words may be withheld."""
    names = (span["name"] for span in spans if span["name"] in _CODEX_WORK)
    return next(names, "") == "codex.user_prompt"


def read_session(spans: list[Span], key: str) -> list[dict[str, Json]] | None:
    """Return the events of spans in order, or None unless they are one of these programs'."""
    own = [span for span in spans if span["name"].partition(".")[0] in _PROGRAMS]
    others = (span for span in spans if span["name"].partition(".")[0] not in _PROGRAMS)
    if not own or any(kind_of(span["attributes"]) != "unknown" for span in others):
        return None
    program = own[0]["name"].partition(".")[0]
    reader = _TelemetryReader(_PROGRAMS[program], spans)
    thread = reader.read(spans)
    ids = {name: label(span, name) for name in ID_FIELDS for span in spans if label(span, name)}
    events = []
    for turn in thread.turns:
        if turn.question.startswith("/") and not turn.steps:
            continue  # a command to the program itself
        otel: dict[str, Json] = {"trace_id": spans[0]["trace_id"], "incomplete": False}
        if not (turn.question and reader.has_events):
            otel["content_missing"] = capture_setting(program)
        own_id = turn_id(key, sha256(turn.key.encode()).hexdigest()[:16])
        events.append(
            {"user_id": ""} | turn.fields() | ids | {"event_id": own_id, "metadata": {"otel": otel}}
        )
    return events


class _TelemetryReader:
    """Claude Code may tell of a call twice, by a span and by an event. Their ids join them."""

    def __init__(self, program: str, spans: list[Span]) -> None:
        self._thread = AgentThread(program, spans[0]["trace_id"])
        self._asked_by = ""  # the span or the event, whichever came first
        self.has_events = any(LOG_RECORD in span["attributes"] for span in spans)
        self._has_results = any(span["name"].endswith(".tool_result") for span in spans)
        self._running: set[str] = set()
        self._phases: defaultdict[str, dict[str, Json]] = defaultdict(dict)  # by a tool's span
        for span in spans:
            if span["name"].startswith("claude_code.tool."):
                self._phases[span["parent_id"]] |= span["attributes"]

    def read(self, spans: list[Span]) -> AgentThread:
        thread, has_root = self._thread, False
        for span in spans:
            kind, key = span["name"].partition(".")[2], span["span_id"]
            told = self._phases[key] | span["attributes"]
            for event in span["events"]:
                told |= event["attributes"]
            told = {name: value for name, value in told.items() if value not in _WITHHELD}
            thread.move_to(told.get("event.timestamp") or instant(span["start_ns"]))
            if kind in ("user_prompt", "interaction"):
                has_root |= kind == "interaction"
                self._ask(key, kind, told)
            elif kind in ("tool", "tool_result", "tool_decision"):
                self._add_call(key, kind, told)
            elif kind in _MODEL_KINDS:
                self._add_reply(key, kind, told)
            elif not kind.startswith("tool."):
                thread.note(key, _details(told), span["name"])
        if has_root:
            thread.finish()
        return thread

    def _ask(self, key: str, kind: str, told: dict[str, Json]) -> None:
        question, turns = label(told, "prompt user_prompt"), self._thread.turns
        if not question and "command_name" in told:
            question = f"/{told['command_name']}"
        if self._asked_by in ("", kind):
            self._thread.ask(key, question)
            self._asked_by, self._running = kind, set()
        else:
            turns[-1].question = turns[-1].question or question

    def _add_reply(self, key: str, kind: str, told: dict[str, Json]) -> None:
        source = label(told, "query_source")
        is_main = "agent_id" not in told and (not source or source.startswith(_MAIN_SOURCES))
        usage = read_usage({name: label(told, names) for name, names in _COUNTS.items()})
        if error := label(told, "error error.message"):
            if is_main:  # a later reply shows that it was tried again
                self._thread.stop(key, Ending("failed", error))
            else:
                self._thread.add(key, Step("other", source, error=error))
        elif usage or kind == "assistant_response":
            part = Step(
                "model", model=label(told, "model"), output=label(told, "response"), usage=usage
            )
            is_final = not self._running and not told.get("response.has_tool_call")
            self._thread.reply(
                label(told, "request_id") or key, part, is_final if is_main else None
            )

    def _add_call(self, key: str, kind: str, told: dict[str, Json]) -> None:
        call_id, decision = label(told, "tool_use_id call_id"), label(told, "decision")
        is_refused = decision in ("reject", "denied", "abort")
        is_told_later = kind == "tool_decision" or (kind == "tool" and self._has_results)
        if is_told_later and not (call_id or is_refused):
            return
        given = {name: told[name] for name in _SPAN_ARGUMENTS if name in told}
        fields: dict[str, Json] = {
            "name": label(told, "tool_name"),
            "id": call_id or key,
            "arguments": label(told, "tool_input arguments tool_parameters") or given,
        }
        self._thread.call(read_tool_call(fields))
        self._running.add(fields["id"])
        if is_refused or kind != "tool_decision":
            self._running.remove(fields["id"])
            outcome = {name: told[name] for name in _OUTCOME if name in told}
            refusal = f"It was not allowed ({decision})."
            error = refusal if is_refused else label(told, "error error_type")
            self._thread.result(read_tool_call(fields | outcome | {"error": error}))
        if decision == "abort" or label(told, "source") == "user_abort":
            self._thread.stop(key, STOPPED)


def _details(told: dict[str, Json]) -> dict[str, Json]:
    return other_texts({k: value for k, value in told.items() if not k.startswith(_SHARED)})
