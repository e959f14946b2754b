"""Reads the downloads of Langfuse and LangSmith, which list a run's parts as a tree.

The parts become spans, so that the reader of traces finds the steps, tool calls and chunks.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator

from agentaudit.shared.errors import InvalidEventError
from agentaudit.shared.files.adapters import Adapter, Fit, RawRuns, is_answered
from agentaudit.shared.files.names import Fields, rename
from agentaudit.shared.files.records import FileOptions, Record
from agentaudit.shared.formats.otlp.documents import events_of, read_spans
from agentaudit.shared.runs.event import Event, is_unread
from agentaudit.shared.runs.usage import fullest_usage
from agentaudit.shared.values import jsontext
from agentaudit.shared.values.aliases import Aliases, as_list, by_word, decoded, without_empty
from agentaudit.shared.values.jsontext import Json
from agentaudit.shared.values.serializer import clean
from agentaudit.shared.values.text import free_name
from agentaudit.shared.values.times import read_time

_TELLTALES = {
    *("run_type", "dotted_order"),  # LangSmith
    *("observations", "parentObservationId", "bookmarked", "htmlPath"),  # Langfuse
}
_CHILDREN = ("observations", "child_runs")
_PARENT = Aliases("parent_run_id parentObservationId traceId")
_KIND = Aliases("run_type type")
_KINDS = by_word(
    LLM="llm generation",
    TOOL="tool",
    RETRIEVER="retriever",
    AGENT="agent",
    EMBEDDING="embedding",
    GUARDRAIL="guardrail",
    EVALUATOR="evaluator",
)
_START = Aliases("start_time startTime timestamp")
_END = Aliases("end_time endTime")
_INPUT = Aliases("inputs input")
_OUTPUT = Aliases("outputs output")
_MODEL = Aliases("model extra.metadata.ls_model_name extra.invocation_params.model")
_USAGE = Aliases("usageDetails usage outputs.llm_output.token_usage outputs.usage_metadata")
_METADATA = Aliases("extra.metadata metadata")
# LangSmith's own `session_id` is the project, so a conversation is named only in the metadata.
_CONVERSATION = Aliases("sessionId metadata.thread_id metadata.session_id metadata.conversation_id")
_USER = Aliases("userId metadata.user_id")
_TOOL_NAME = Aliases("ai.toolCall.name name")
_READ = {"name", "error", "level", "statusMessage"}.union(
    *(names.keys for names in (_KIND, _INPUT, _OUTPUT, _MODEL, _USAGE, _METADATA, _START))
)
# The product's own ids, links, tokens, times and sums, and its copies of the code and of a stream.
_BOOKKEEPING = re.compile(
    r"(^|_)(ids?|path|urls|token|time|at|cost|details)$|(Id|Path|Time|At|Details)$"
    r"|^(dotted_order|status|serialized|events)$"
)
_MAX_DEPTH = 100


class RunTrees(Adapter):
    """Collects the parts of runs. A part may come twice: when it starts, and when it ends."""

    name = "a Langfuse or LangSmith download"
    is_trace = True

    def __init__(self, options: FileOptions) -> None:
        super().__init__(options)
        self._parts: dict[str, Fields] = {}
        self._lines: dict[str, int] = {}

    def fit(self, record: Record) -> Fit:
        part = record.value
        if self.options.fields or _TELLTALES.isdisjoint(part):  # --field asks for flat records
            return Fit.NONE
        return Fit.EXACT if "id" in part or isinstance(part.get("trace"), dict) else Fit.NONE

    def add(self, record: Record) -> list[RawRuns]:
        line, outermost = record.line, record.value
        if isinstance(outermost.get("trace"), dict):
            outermost = outermost["trace"] | {"child_runs": outermost.get("observations")}
        waiting = [(outermost, "")]
        for given, parent in waiting:
            key = str(given.get("id", f"{line}.{len(self._parts)}"))
            part = self._parts.setdefault(key, {})
            part |= without_empty({k: v for k, v in given.items() if k not in _CHILDREN})
            if parent and not _PARENT.label(part):
                part["parent_run_id"] = parent
            self._lines.setdefault(key, line)
            children = (child for name in _CHILDREN for child in as_list(given.get(name)))
            waiting += [(child, key) for child in children if isinstance(child, dict)]
        return []

    def finish(self) -> Iterator[RawRuns]:
        trees = defaultdict(list)
        for key in self._parts:
            trees[self._root_of(key)].append(key)
        for root, keys in trees.items():
            for run in self._read_tree(root, keys):
                yield RawRuns(self._lines[root], [run], check=_check)

    def _root_of(self, key: str) -> str:
        for _ in range(_MAX_DEPTH):
            parent = _PARENT.label(self._parts[key])
            if parent not in self._parts:
                break
            key = parent
        return key

    def _read_tree(self, root: str, keys: list[str]) -> list[Fields]:
        own = _read_root(self._parts[root])
        spans = [_span(self._parts[key], key, root) for key in keys]
        try:
            runs = events_of(read_spans({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}))
        except InvalidEventError:  # it has no model, tool or retriever
            return [own]
        if len(runs) > 1:
            named = ("scenario_id", "conversation_id", "user_id", "metadata")
            shared = {name: own[name] for name in named if name in own}
            return [run | shared | {"scenario_name": own.get("scenario_id")} for run in runs]
        # What the application said went in and came out outranks what its parts suggest.
        result = runs[0]["agent_result"]
        if isinstance(own.get("answer"), str):
            result["answer"] = own["answer"]
        own = {k: v for k, v in own.items() if k not in ("answer", "agent_result", "error")}
        return [{"user_input": runs[0]["user_input"], "agent_result": result} | own]


def _check(event: Event) -> None:
    if is_unread(event) or not is_answered(event["agent_result"]):
        raise InvalidEventError("this run has no answer, tool call or error")


def _read_root(part: Fields) -> Fields:
    content = {"input": decoded(_INPUT.first(part)), "output": decoded(_OUTPUT.first(part))}
    fields = rename(without_empty(content), {})[0]
    named = part | {"metadata": _metadata(part)}
    return without_empty(
        fields
        | {
            "event_id": part.get("id"),
            "scenario_id": part.get("name"),
            "conversation_id": _CONVERSATION.label(named),
            "user_id": _USER.label(named),
            "created_at": _START.first(part),
            "error": _error(part),
            "metadata": _details(part),
        }
    )


def _span(part: Fields, key: str, root: str) -> Fields:
    kind = _KINDS.get(_KIND.label(part).lower(), "CHAIN")
    if kind == "LLM" and "run_type" not in part and not _MODEL.label(part):
        kind = "CHAIN"  # Langfuse also calls the span around a model's call a generation
    attributes = {
        "openinference.span.kind": kind,
        "input.value": _payload(_INPUT.first(part), kind, "input"),
        "output.value": _payload(_OUTPUT.first(part), kind, "output"),
    }
    if key != root and (details := _details(part)):
        attributes["details"] = jsontext.dump(clean(details))
    if kind == "TOOL":
        attributes["tool.name"] = _tool_name(part)
    if kind == "LLM":
        attributes["llm.model_name"] = _MODEL.label(part)
        if usage := fullest_usage([*_USAGE.values(part), _counts(part)]):
            attributes["agentaudit.usage"] = jsontext.dump(usage.to_json())
    start = _nanoseconds(_START.first(part))
    span = {
        "traceId": _hex_id(root, 32),
        "spanId": _hex_id(key, 16),
        "name": str(part.get("name", "")),
        "startTimeUnixNano": start,
        "endTimeUnixNano": max(start, _nanoseconds(_END.first(part))),
        "attributes": [
            {"key": name, "value": {"stringValue": value}}
            for name, value in without_empty(attributes).items()
        ],
    }
    if key != root:
        span["parentSpanId"] = _hex_id(_PARENT.label(part), 16)
    if _error(part):
        span["status"] = {"code": 2, "message": _error(part)}
    return span


def _tool_name(part: Fields) -> str:
    """Return a tool's name. Langfuse keeps Vercel's among the attributes of its span."""
    attributes = _metadata(part).get("attributes")
    if not isinstance(attributes, dict):
        attributes = {}
    return _TOOL_NAME.label(part | attributes)


def _metadata(part: Fields) -> Fields:
    metadata = decoded(_METADATA.first(part))
    if isinstance(metadata, dict):
        return metadata
    return without_empty({"value": metadata})


def _details(part: Fields) -> Fields:
    """Return a part's metadata, and the members that are not read, such as its tags and scores."""
    details = _metadata(part).copy()
    for name, value in part.items():
        is_content = isinstance(value, str | list | dict) and not _BOOKKEEPING.search(name)
        if is_content and name not in _READ:
            details[free_name(name, details)] = value
    return details


def _counts(part: Fields) -> Fields:
    return {name: value for name, value in part.items() if name.lower().endswith("tokens")}


def _payload(value: Json, kind: str, wrapper: str) -> str:
    if kind == "TOOL" and isinstance(value, dict) and value.keys() == {wrapper}:
        value = value[wrapper]  # LangSmith's wrapper around a bare value
    if value is None or isinstance(value, str):
        return value or ""
    return jsontext.dump(clean(value))


def _error(part: Fields) -> str:
    if part.get("level") == "ERROR":
        return str(part.get("statusMessage", "error"))
    return str(part.get("error", ""))


def _hex_id(key: str, length: int) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()[:length]


def _nanoseconds(time: Json) -> int:
    moment = read_time(time)
    return max(0, round(moment.timestamp() * 1e6) * 1000) if moment else 0
