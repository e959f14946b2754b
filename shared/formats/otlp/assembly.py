"""A trace's spans become one event for each turn. The same spans always give the same events."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from agentaudit.shared.formats.builder import ANSWER_TOOLS, build
from agentaudit.shared.formats.items import Ending, Item, RunSummary, Unknown
from agentaudit.shared.formats.messages import read_messages
from agentaudit.shared.formats.otlp.coding_agents import begins_with_prompt, read_session
from agentaudit.shared.formats.otlp.conventions import WORDS, capture_setting
from agentaudit.shared.formats.otlp.dialogue import read_conclusion, read_question, work_in
from agentaudit.shared.formats.otlp.retrieval import read_retrieval
from agentaudit.shared.formats.otlp.side_calls import (
    find_side_calls,
    gives_verdict,
    looks_like_side_call,
)
from agentaudit.shared.formats.otlp.spans import (
    LOG_RECORD,
    UNENDED,
    Span,
    is_at_work,
    latest_forms,
    turn_id,
)
from agentaudit.shared.formats.otlp.steps import SpanTimeline
from agentaudit.shared.formats.otlp.tools import read_tool_uses
from agentaudit.shared.formats.otlp.tree import Node, instant, milliseconds, read_tree
from agentaudit.shared.formats.otlp.turns import TracedTurn, find_turns
from agentaudit.shared.runs.event import INTERRUPTED
from agentaudit.shared.runs.scores import is_score
from agentaudit.shared.values.aliases import without_empty
from agentaudit.shared.values.jsontext import Json

log = logging.getLogger("agentaudit")

NO_SERVICE = "unknown_service"  # OpenTelemetry's own default
_MAX_METADATA_LENGTH = 1000
_MAX_METADATA_ITEMS = 128  # as many as OpenTelemetry lets a span have, by default
_SCORE_FIELDS = {
    "gen_ai.evaluation.name": "name",
    "gen_ai.evaluation.score.value": "value",
    "gen_ai.evaluation.score.label": "label",
    "gen_ai.evaluation.explanation": "comment",
}


@dataclass
class AssembledTrace:
    events: list[dict[str, Any]]
    """Each has the `event_id` of a later turn, and is not redacted again yet.

    There are none if the spans only carry evaluations of a run.
    """
    kinds: set[str]
    """The kinds of work in it. With none, it is no agent's run."""
    is_side_call: bool = False
    """Whether it holds only calls like a title maker's, which may belong to an earlier run."""
    is_new_turn: bool = False
    """Whether its sender says that it begins a turn."""
    scores: dict[str, list[Json]] = field(default_factory=dict)
    """By the id of the span that they judge, which may have come earlier."""
    turn_of: dict[str, int] = field(default_factory=dict)
    """By a span's id, the place of its event."""


def assemble_trace(spans: list[Span], key: str, is_silent: bool = True) -> AssembledTrace:
    """Return the events of a trace's spans. Spans that cannot be read are kept as they are.

    If it `is_silent` and has not ended, it is interrupted. Otherwise this is only a part of it.
    """
    try:
        return _assemble(latest_forms(spans), key, is_silent)
    except MemoryError:
        raise
    except Exception as error:  # its text may quote a span
        log.error("A trace could not be read (%s), and is stored raw.", type(error).__name__)
        return AssembledTrace([_unread_event(spans, key)], {"unknown"})


def in_order(spans: list[Span]) -> list[Span]:
    return sorted(spans, key=lambda span: (span["start_ns"], span["span_id"]))


def _assemble(spans: list[Span], key: str, is_silent: bool) -> AssembledTrace:
    spans, evaluations = _without_evaluations(spans)
    scores = {
        span_id: valid
        for span_id, found in evaluations.items()
        if (valid := list(filter(is_score, map(_score, found))))
    }
    if session := read_session(spans, key):
        is_new_turn = begins_with_prompt(spans)
        return AssembledTrace(session, {"model"}, is_new_turn=is_new_turn, scores=scores)
    is_silent &= not all(LOG_RECORD in span["attributes"] for span in spans)  # they have no root
    nodes = read_tree(spans)
    work = work_in(nodes)
    if not work and all(span["span_id"] in evaluations for span in spans):
        return AssembledTrace([], set(), scores=scores)
    side_calls = find_side_calls(nodes)
    turns = find_turns(nodes, side_calls)
    events: list[dict[str, Any]] = []
    turn_of: dict[str, int] = {}
    kept: set[Node] = set()  # of the spans that several turns share, each in its first
    for turn in turns:
        around = [node for node in turn.shared if node not in kept]
        kept.update(around)
        event = _TurnReader(turn, side_calls, turn is turns[-1], is_silent).event(around)
        event["event_id"] = turn_id(key, turn.nodes[0].span["span_id"])
        for name in ("conversation_id", "user_id"):  # they may be set only once, at the start
            if events and not event[name]:
                event[name] = events[-1][name]
        judged = list(evaluations) if turn is turns[-1] else [n.span["span_id"] for n in turn.nodes]
        found = (one for span_id in judged for one in evaluations.pop(span_id, ()))
        if rest := [x for x in found if x.keys() - _SCORE_FIELDS or not is_score(_score(x))]:
            event["metadata"]["otel"]["evaluations"] = rest
        turn_of |= {node.span["span_id"]: len(events) for node in (*turn.shared, *turn.nodes)}
        events.append(event)
    is_side_call = all(n.text and looks_like_side_call(n) and gives_verdict(n) for n in work)
    kinds = {node.kind for node in work}
    return AssembledTrace(events, kinds, is_side_call, scores=scores, turn_of=turn_of)


def _score(evaluation: dict[str, Json]) -> dict[str, Json]:
    """Return an evaluation as an export lists a score. With no number, its label is its value."""
    if isinstance(evaluation.get("body"), dict):  # where an older SDK puts an event's fields
        evaluation = evaluation["body"] | evaluation
    score = {ours: evaluation[name] for name, ours in _SCORE_FIELDS.items() if name in evaluation}
    if "value" not in score:
        score["value"] = score.pop("label", None)
    return score | {"kind": "score"}


def _without_evaluations(spans: list[Span]) -> tuple[list[Span], dict[str, list[Json]]]:
    """Set evaluations apart, by the id of their span. A judge's error is not the run's."""
    kept: list[Span] = []
    evaluations: dict[str, list[Json]] = {}
    for span in in_order(spans):
        found = [event for event in span["events"] if event["name"] in WORDS["evaluation_events"]]
        if not found:
            kept.append(span)
            continue
        is_record = LOG_RECORD in span["attributes"]
        judged = span["parent_id"] if is_record else span["span_id"]
        evaluations.setdefault(judged, []).extend(event["attributes"] for event in found)
        if not is_record:
            others = [e for e in span["events"] if e["name"] not in WORDS["evaluation_events"]]
            kept.append({**span, "events": others})
    return kept, evaluations


class _TurnReader:
    def __init__(
        self, turn: TracedTurn, side_calls: set[Node], is_last: bool, is_silent: bool
    ) -> None:
        self._nodes = nodes = turn.nodes
        side_calls = side_calls.intersection(nodes)
        self._uses = read_tool_uses(nodes, side_calls)
        self._outermost = sorted(nodes, key=lambda n: (n.aside, n.depth)) + turn.shared[::-1]
        self._root = root = _root_of(self._outermost)
        self._is_last = is_last
        self._work = work = work_in(nodes)
        self._chunks = read_retrieval(nodes)
        chunks = [chunk for found in self._chunks.values() for chunk in found]
        self._question = read_question(work, side_calls, chunks) if work else ""
        self._end = end = read_conclusion(nodes, work, side_calls)
        if end.status == "paused" and end.cause and not end.cause.span["end_ns"]:
            end.status, end.cause = "success", None  # the tool never ended, and waits for nobody
        ends_with_root = root not in turn.shared or (is_last and not end.answer)
        if root and root.failed and ends_with_root and end.status in ("success", "failed"):
            end.status, end.cause = "failed", root
        is_open = root is None or any(is_at_work(node.span) for node in self._outermost)
        self._is_interrupted = is_silent and is_last and is_open
        self._note_what_ended()
        hands_in = any(use.call.name in ANSWER_TOOLS and use.call.arguments for use in self._uses)
        self._has_ending = bool(end.answer or end.cause or hands_in)

    def _note_what_ended(self) -> None:
        end = self._end
        if self._is_interrupted and end.author and end.author.calls_tools:
            end.answer = ""  # words before a call
        for use in self._uses:
            node = use.runner
            if node and node.end_ns and not node.outcome and end.status != "paused":
                use.call = replace(use.call, returned=use.call.result is None)

    def event(self, around: list[Node]) -> dict[str, Any]:
        end, outermost = self._end, self._outermost
        author = end.author.lineage()[::-1] if end.author else []
        speakers = [node for node in (*author, *outermost) if node.kind in ("model", "agent")]
        model = next((node for node in speakers if node.model), None)
        otel = self._otel(model)
        instructions = _first(node.instructions for node in author or speakers)
        timeline = SpanTimeline(self._nodes, end, self._chunks, self._question, instructions)
        summary = RunSummary(
            answer=end.answer,
            instructions=instructions,
            model_name=model.model if model else "",
            structured_output=end.structured,
            raw_output=None if end.raw == end.answer else end.raw,
            latency_ms=milliseconds(timeline.start_ns, max(node.end_ns for node in self._nodes)),
        )
        if end.author and otel.get("unread"):
            summary.raw_output = {"spans": [end.author.span]}
        items = timeline.items(self._uses, around, otel.get("attributes", {}))
        return self._ids() | {
            "user_input": self._question,
            "agent_result": build([summary, *items, *self._ending()]).result,
            "metadata": {"otel": otel},
            "created_at": instant(timeline.start_ns),
        }

    def _ids(self) -> dict[str, str]:
        outermost = self._outermost
        scenario_id = _first(node.span["scenario_id"] for node in outermost) or _name(outermost)
        return {
            "scenario_id": scenario_id,
            "scenario_name": _first(n.label("scenario_name") for n in outermost) or scenario_id,
            "conversation_id": _first(node.span["conversation_id"] for node in outermost),
            "user_id": _first(node.span["user_id"] for node in outermost),
        }

    def _ending(self) -> list[Item]:
        end, author = self._end, self._end.author
        error = _error(end.cause, self._nodes) if end.status == "failed" and end.cause else ""
        if error or self._is_interrupted:
            return [Ending(INTERRUPTED if self._is_interrupted else "failed", error)]
        # With no question, the sender leaves all text out, and an empty reply says nothing.
        if end.status != "success" or end.answer or not (author and self._question):
            return [Ending(end.status)]
        items: list[Item] = [Ending(finish_reason=str(one)) for one in author.finish_reasons]
        if any(reply.reasoning for reply in author.replies) and not author.calls_tools:
            items.append(Unknown(may_hold_answer=True))
        return items

    def _otel(self, model: Node | None) -> dict[str, Json]:
        root, spans = self._root, [node.span for node in self._outermost]
        otel: dict[str, Json] = {
            "trace_id": spans[0]["trace_id"],
            "incomplete": self._is_last and (root is None or UNENDED in root.span["attributes"]),
            "span_count": len(spans),
            "root_span": root and root.name,
            "service": _first(span["service"] for span in spans),
            "service_version": _first(span.get("service_version", "") for span in spans),
            "response_model": model and model.label("response_model"),
            "attributes": root and _own_attributes(root),
        }
        if self._hides_reply():
            otel["unread"] = True
        elif self._lacks_content():
            otel["content_missing"] = capture_setting(self._work[-1].span["library"])
        return without_empty(otel)

    def _hides_reply(self) -> bool:
        """Return whether the last model call seems to hold a reply under a name we do not know."""
        author = self._end.author
        if self._has_ending or author is None or author.outputs:
            return False
        messages = read_messages(author.first("output"))
        if messages and not any(message.unknown for message in messages):
            return False  # they were understood, and the sender left their text out
        texts = (value for value in author.unknown_attributes.values() if isinstance(value, str))
        has_prose = any(" " in text or not text.isascii() for text in texts)
        return has_prose or bool(author.data("output"))

    def _lacks_content(self) -> bool:
        models = [node for node in self._work if node.kind in ("model", "agent")]
        if not models or UNENDED in models[-1].span["attributes"]:
            return False
        outputs = models[-1].outputs
        said = any(m.text or any(call.arguments is not None for call in m.calls) for m in outputs)
        return not (self._question and (self._has_ending or said))


def _root_of(outermost: list[Node]) -> Node | None:
    """Return the span with no parent, or else the one whose parent is in another service."""
    roots = [node for node in outermost if not node.span["parent_id"]]
    return next(iter(roots or (node for node in outermost if node.span["entry"])), None)


def _unread_event(spans: list[Span], key: str) -> dict[str, Any]:
    spans = in_order(spans)
    named = _first(span["scenario_id"] for span in spans)
    otel = {"trace_id": spans[0]["trace_id"], "incomplete": True, "unread": True}
    return {
        "event_id": turn_id(key, spans[0]["span_id"]),
        "scenario_id": named or _first(span["service"] for span in spans) or NO_SERVICE,
        "user_input": "",
        "agent_result": {"answer": "", "raw_output": {"spans": spans}, "status": "unread"},
        "conversation_id": _first(span["conversation_id"] for span in spans),
        "user_id": _first(span["user_id"] for span in spans),
        "metadata": {"otel": otel},
    }


def _name(outermost: list[Node]) -> str:
    """Return the agent's name if someone gave it one, else the service's."""
    default = ""
    for node in sorted((n for n in outermost if not n.aside), key=lambda n: n.kind != "agent"):
        name = node.agent_name
        if name and name.lower() not in WORDS["default_names"]:
            return name
        default = default or name
    services = (node.span["service"] for node in outermost)
    return _first(s for s in services if not s.startswith(NO_SERVICE)) or default or NO_SERVICE


def _error(failure: Node, nodes: list[Node]) -> str:
    """Return why the run failed. A web framework's span often says only that it did."""
    if failure.exception or failure.span["status_message"]:
        return failure.error
    below = (node for node in reversed(nodes) if node.failed and failure in node.ancestors())
    return _first(node.error for node in below) or failure.error or "error"


def _own_attributes(root: Node) -> dict[str, Json]:
    """Return what the application added to the root, such as a route or a tenant."""
    attributes = islice(root.unknown_attributes.items(), _MAX_METADATA_ITEMS)
    return {name: value for name, value in attributes if len(str(value)) <= _MAX_METADATA_LENGTH}


def _first(texts: Iterable[str]) -> str:
    return next(filter(None, texts), "")
