"""The nodes of one trace become one event. The same spans always give the same event."""

from collections.abc import Iterable
from typing import Any

from agentaudit.shared import jsontext
from agentaudit.shared.formats import read_chunks
from agentaudit.shared.formats.otlp.conventions import WORDS, capture_setting
from agentaudit.shared.formats.otlp.dialogue import Ending, read_ending, read_question
from agentaudit.shared.formats.otlp.tools import read_tool_calls
from agentaudit.shared.formats.otlp.tree import TOKENS, WORK, Node, instant, milliseconds
from agentaudit.shared.formats.values import decoded
from agentaudit.shared.jsontext import Json
from agentaudit.shared.spans import Span

NO_SERVICE = "unknown_service"  # OpenTelemetry's own default
_MAX_METADATA_LENGTH = 1000


def work_in(nodes: list[Node]) -> list[Node]:
    """The run's own model, tool and retriever nodes. Without any, a trace is no agent's run."""
    work = [node for node in nodes if node.kind in WORK]
    own = [node for node in work if not node.aside]
    # A hosted agent makes its model calls out of sight.
    return own or work or [s for s in nodes if s.kind == "agent" and (_model(s) or s.tokens)]


def assemble(nodes: list[Node]) -> dict[str, Any]:
    """An event that lacks only its `event_id`."""
    outermost = sorted(nodes, key=lambda node: (node.aside, node.depth))
    root = next((node for node in outermost if not node.span["parent_id"]), None)
    root = root or next((node for node in outermost if node.span["entry"]), None)
    work = work_in(nodes)
    chunks = _chunks(nodes)
    calls = read_tool_calls(nodes)
    question = read_question(work, chunks) if work else ""
    ending = read_ending(work[-1] if work else outermost[0])
    if root and root.failed:
        ending.failure = root
    calls = _without_answer_tools(calls, ending)
    candidates = (s for s in (*reversed(work), *outermost) if s.kind in ("model", "agent"))
    model = next((node for node in candidates if _model(node)), None)
    start_ns = min((node.start_ns for node in nodes if node.start_ns), default=0)
    scenario_id = _first(node.span["scenario_id"] for node in outermost) or _name(outermost)

    otel = {
        "trace_id": nodes[0].span["trace_id"],
        "incomplete": root is None,
        "span_count": len(nodes),
    } | _present(
        content_missing=_missing_content(work, question, ending),
        root_span=root and root.span["name"],
        service=_first(node.span["service"] for node in outermost),
        response_model=model and model.label("response_model"),
        attributes=root and _own_attributes(root),
    )
    return {
        "scenario_id": scenario_id,
        "scenario_name": _first(node.label("scenario_name") for node in outermost) or scenario_id,
        "user_input": question,
        "agent_result": {
            "answer": ending.answer,
            "references": chunks,
            "tool_calls": calls,
            "structured_output": ending.structured,
            "raw_output": None if ending.raw == ending.answer else ending.raw,
            "model_name": _model(model) if model else "",
            "latency_ms": milliseconds(start_ns, max(node.end_ns for node in nodes)),
            "status": "failed" if ending.failure else "success",
            "error": _cause(ending.failure, nodes) if ending.failure else "",
            "usage": _usage(nodes),
        },
        "conversation_id": _first(node.span["conversation_id"] for node in outermost),
        "user_id": _first(node.span["user_id"] for node in outermost),
        "metadata": {"otel": otel},
        "created_at": instant(start_ns),
    }


def unread(spans: list[Span]) -> dict[str, Any]:
    """The event for spans that `assemble` failed on. It keeps them as they are."""
    spans = sorted(spans, key=lambda span: (span["start_ns"], span["span_id"]))
    named = _first(span["scenario_id"] for span in spans)
    otel = {"trace_id": spans[0]["trace_id"], "incomplete": True, "unread": True}
    return {
        "scenario_id": named or _first(span["service"] for span in spans) or NO_SERVICE,
        "user_input": "",
        "agent_result": {"raw_output": {"spans": spans}, "status": "unknown"},
        "conversation_id": _first(span["conversation_id"] for span in spans),
        "user_id": _first(span["user_id"] for span in spans),
        "metadata": {"otel": otel},
    }


def _name(outermost: list[Node]) -> str:
    """The agent's name if someone gave it one, else the service's."""
    default = ""
    for node in sorted((s for s in outermost if not s.aside), key=lambda s: s.kind != "agent"):
        name = node.label("agent_name")
        if not name and node.kind == "agent":
            name = node.label("name_of_agent_span")
        if name and name.lower() not in WORDS["default_names"]:
            return name
        default = default or name
    services = (node.span["service"] for node in outermost)
    return _first(s for s in services if not s.startswith(NO_SERVICE)) or default or NO_SERVICE


def _model(node: Node) -> str:
    return node.label("request_model") or node.label("response_model")


def _cause(failure: Node, nodes: list[Node]) -> str:
    """A web framework's span often says only that it failed. A node below it knows why."""
    if failure.exception or failure.span["status_message"]:
        return failure.error
    below = (node for node in reversed(nodes) if node.failed and failure in node.ancestors())
    return _first(node.error for node in below) or failure.error or "error"


def _chunks(nodes: list[Node]) -> list[dict[str, Json]]:
    """What the retrievers returned. One that wraps another has the last word."""
    chunks: dict[str, dict[str, Json]] = {}
    reported: set[Node] = set()
    for node in nodes:
        if node.kind != "retriever" or not reported.isdisjoint(node.ancestors()):
            continue
        found = (decoded(value) for value in node.values("documents"))
        for chunk in read_chunks(next((v for v in found if isinstance(v, list)), node.found)):
            reported.add(node)
            fields = chunk.raw if isinstance(chunk.raw, dict) else {}
            if isinstance(fields.get("document"), dict):
                fields = fields["document"]
            text = chunk.text if chunk.known else ""
            # The GenAI conventions give only an id and a score.
            rest = None if chunk.known else chunk.raw
            chunks.setdefault(
                jsontext.dump([fields.get("id"), chunk.source, chunk.text]),
                {
                    "content": text,
                    "title": chunk.title,
                    "source": chunk.source,
                    "score": chunk.score,
                    "id": fields.get("id"),
                    "metadata": rest or decoded(fields.get("metadata")) or {},
                },
            )
    return list(chunks.values())


def _usage(nodes: list[Node]) -> dict[str, int]:
    """Each model call once, though its parents repeat it or two instrumentations report it."""
    counts = {node: node.tokens for node in nodes if node.tokens}
    repeating: set[Node] = set()
    for node in counts:
        through_tool = False
        for above in node.ancestors():
            through_tool |= above.kind == "tool"
            if not (through_tool and above.kind == "model"):  # then its count is its own
                repeating.add(above)
    totals = [0, 0, 0]
    previous: dict[tuple[int, ...], Node] = {}
    for node, tokens in counts.items():
        twin = previous.get(tokens)
        is_twin = twin and twin.span["library"] != node.span["library"] and twin.overlaps(node)
        if node not in repeating and not is_twin:
            previous[tokens] = node
            totals = [total + count for total, count in zip(totals, tokens, strict=True)]
    return dict(zip(TOKENS, totals, strict=True)) if counts else {}


def _without_answer_tools(calls: list[dict[str, Json]], ending: Ending) -> list[dict[str, Json]]:
    """A closing call that hands in the answer would look like its source."""
    if not calls or calls[-1]["name"] not in WORDS["answer_tools"] or calls[-1]["error"]:
        return calls
    if not ending.answer and (arguments := calls[-1]["arguments"]):
        values = list(arguments.values()) if isinstance(arguments, dict) else [arguments]
        is_text = len(values) == 1 and isinstance(values[0], str)
        ending.answer = values[0] if is_text else jsontext.dump(arguments)
    return calls[:-1]


def _missing_content(work: list[Node], question: str, ending: Ending) -> str:
    models = [node for node in work if node.kind in ("model", "agent")]
    if not models:
        return ""
    last = models[-1]
    said = any(m.text or any(call.arguments is not None for call in m.calls) for m in last.outputs)
    if question and (ending.answer or ending.failure or said):
        return ""
    return capture_setting(last.span["library"])


def _own_attributes(root: Node) -> dict[str, Json]:
    """What the application added to the root, such as a route or a tenant."""
    return {
        name: value
        for name, value in root.attributes.items()
        if not name.startswith(WORDS["not_metadata"]) and len(str(value)) <= _MAX_METADATA_LENGTH
    }


def _present(**fields: Json) -> dict[str, Json]:
    return {name: value for name, value in fields.items() if value}


def _first(texts: Iterable[str]) -> str:
    return next(filter(None, texts), "")
