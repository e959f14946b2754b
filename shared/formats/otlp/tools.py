"""A run's tool calls, joined from its tool spans and from its models' messages."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from agentaudit.shared.formats.messages import Message, read_messages
from agentaudit.shared.formats.otlp.conventions import WORDS
from agentaudit.shared.formats.otlp.side_calls import quotes
from agentaudit.shared.formats.otlp.tree import Node, instant, milliseconds
from agentaudit.shared.formats.turns import parts_of
from agentaudit.shared.runs.calls import (
    CallPart,
    ToolCall,
    join_results,
    name_and_arguments,
    pair_results,
    read_tool_call,
)
from agentaudit.shared.values import jsontext
from agentaudit.shared.values.aliases import decoded, without_empty
from agentaudit.shared.values.jsontext import Json

# How many calls may lie between two reports of one call. It keeps the work linear.
_MAX_AT_ONCE = 100


@dataclass(eq=False)
class ToolUse:
    """A call, with the model that asked for it and the span that ran it, where known."""

    call: ToolCall
    when_ns: int  # only for the order
    asker: Node | None = None
    runner: Node | None = None

    def to_json(self) -> dict[str, Json]:
        call, node = self.call, self.runner
        item = {
            "id": call.call_id or None,
            "name": call.name,
            "arguments": call.arguments,
            "result": call.result,
            "error": call.error or None,
            "started_at": node and instant(node.start_ns),
            "duration_ms": node and milliseconds(node.start_ns, node.end_ns),
        }
        return item | without_empty(
            {"returned": call.returned or None, "sub_agent": call.sub_agent, "extra": call.extra}
        )


def read_tool_uses(nodes: list[Node], side_calls: set[Node]) -> list[ToolUse]:
    """Return each tool call once, in order."""
    collector = _CallCollector()
    models = [node for node in nodes if node.kind == "model" and node not in side_calls]
    for node in models or [node for node in nodes if node.kind == "agent"]:
        collector.read_prompt(node)
        collector.read_reply(node)
    uses = _with_spans(collector.uses, list(filter(_is_one_call, nodes)))
    _mark_sub_agents(uses, models)
    return sorted(uses, key=lambda use: use.when_ns)


def _with_spans(requests: list[ToolUse], spans: list[Node]) -> list[ToolUse]:
    """Join each span to the call that a model asked for, as its result."""
    runs = [ToolUse(_read_span(node), node.start_ns, runner=node) for node in spans]
    if not (requests and runs):
        return requests + runs
    ids = {use.call.call_id for use in requests}
    names = {use.call.name for use in requests}
    # A handoff's span is called "handoff to Sales", and its call `transfer_to_sales`.
    beside = {(u.asker.parent, _last_word(u.call.name)): u.call.name for u in requests if u.asker}
    parts = [CallPart(replace(use.call, result=None, error=""), False) for use in requests]
    for node, run in zip(spans, runs, strict=True):
        name, call_id = run.call.name, run.call.call_id
        if name not in names and not node.label("tool_name"):
            name = beside.get((node.parent, _last_word(name)), name)
        # A span may have an id of the framework's own, which says nothing of the model's.
        call = ToolCall(0, name, run.call.arguments, call_id=call_id if call_id in ids else "")
        parts.append(CallPart(call, True))

    uses = dict(enumerate(requests + runs))
    for asked, ran in pair_results(dict(enumerate(parts))):
        request, run = uses[asked], uses.pop(ran)
        if run.call.name == request.call.name:
            request.call = _merged(run.call, request.call)
        else:
            request.call = _merged(request.call, replace(run.call, arguments=None))
        request.runner, request.when_ns = run.runner, run.when_ns
    return list(uses.values())


def _last_word(name: str) -> str:
    return "".join(re.findall(r"[^\W_]+", name.lower())[-1:])


def _mark_sub_agents(uses: list[ToolUse], models: list[Node]) -> None:
    """Mark each call whose result is the reply of a model that ran inside it."""
    by_runner = {use.runner: use for use in uses if use.runner}
    for model in models:
        agent = model.agent_name
        for above in model.ancestors() if model.aside and model.reply else ():
            use = by_runner.get(above)
            if use and _repeats(use.call, model.reply):
                use.call = replace(use.call, sub_agent=agent or use.call.name)
            agent = agent or above.agent_name


def _repeats(call: ToolCall, reply: str) -> bool:
    if call.result == decoded(reply):
        return True
    text = call.result_text
    # A tool may also have a model write its query, and return that beside the rows.
    return len(text) < 2 * len(reply) + 100 and any(
        quotes(text, form) for form in (reply, jsontext.dump(reply)[1:-1])
    )


class _CallCollector:
    """The calls in a run's messages. Each prompt repeats the earlier ones, and adds results."""

    def __init__(self) -> None:
        self.uses: list[ToolUse] = []
        self._alike: defaultdict[tuple[str, str], list[ToolUse]] = defaultdict(list)
        self._latest: dict[str, ToolUse] = {}  # by id

    def read_prompt(self, node: Node) -> None:
        history, turn = _split_at_question(node.inputs)
        repeats: Counter[tuple[str, str]] = Counter()
        for is_current, messages in ((True, turn), (False, history)):
            for call in _calls_in(messages):
                if call.name:
                    key = name_and_arguments(call)
                    alike = self._alike[key]
                    earlier = alike[repeats[key]] if repeats[key] < len(alike) else None
                    repeats[key] += 1
                else:  # a result alone, since the provider keeps the conversation
                    earlier = self._latest.get(call.call_id)
                if earlier:
                    earlier.call = _merged(earlier.call, call)
                elif is_current:
                    self._add(ToolUse(call, node.start_ns))

    def read_reply(self, node: Node) -> None:
        for call in _calls_in(_split_at_question(node.outputs)[1]):
            # Two instrumentations may report one model call.
            askers = (use.asker for use in self._alike[name_and_arguments(call)][-_MAX_AT_ONCE:])
            if not any(asker and asker is not node and asker.overlaps(node) for asker in askers):
                self._add(ToolUse(call, node.end_ns, node))

    def _add(self, use: ToolUse) -> None:
        self.uses.append(use)
        self._alike[name_and_arguments(use.call)].append(use)
        self._latest[use.call.call_id] = use


def _split_at_question(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    start = max((n for n, message in enumerate(messages) if message.question), default=0)
    return messages[:start], messages[start:]


def _calls_in(messages: list[Message]) -> list[ToolCall]:
    """Return the calls with their results. A result with no call has only its id, and no name."""
    if not any(message.calls or message.results for message in messages):
        return []
    parts = parts_of(messages)
    calls = join_results(parts).items()
    return [
        replace(call, name="") if parts[place].is_result else call
        for place, call in calls
        if call.call_id or not parts[place].is_result
    ]


def _merged(better: ToolCall, other: ToolCall) -> ToolCall:
    """Return one call, of two reports of it."""
    # A span may give a lone argument without its name.
    named = isinstance(better.arguments, dict) or other.arguments is None
    outcome = better if better.outcome != "unknown" else other
    return replace(
        outcome,
        call_id=better.call_id or other.call_id,
        name=better.name or other.name,
        arguments=better.arguments if named else other.arguments,
        error=better.error or other.error,
        extra=other.extra | better.extra,
    )


def _is_one_call(node: Node) -> bool:
    """A wrapper and what it wraps, or a client and its server, may each report the same call."""
    if node.kind != "tool" or _name(node) in WORDS["not_tools"]:
        return False
    outer = node.aside and next(
        (s for s in node.ancestors() if s.kind not in ("chain", "unknown")), None
    )
    return not (outer and outer.kind == "tool" and _name(outer) == _name(node))


def _name(node: Node) -> str:
    return node.label("tool_name") or node.name.removeprefix("execute_tool ")


def _read_span(node: Node) -> ToolCall:
    name, arguments = _name(node), _arguments(node.data("tool_arguments"))
    result = node.data("tool_result")
    call = _read_result(result, name)
    if result is None:  # some report a call as a message in and a message out
        given = [part for message in node.inputs for part in (*message.calls, *message.results)]
        if given and arguments is None:
            arguments = given[0].result if given[0].arguments is None else given[0].arguments
        for message in node.outputs[:1]:
            call = message.results[0] if message.results else _read_result(message.text, name)
    return replace(
        call,
        call_id=node.label("tool_call_id") or call.call_id,
        name=name,
        arguments=arguments,
        error=(node.error or call.error or "error") if node.failed else call.error,
    )


def _arguments(arguments: Json) -> Json:
    """Return arguments without the envelope that a tracing decorator puts around them."""
    if not isinstance(arguments, dict):
        return arguments
    if "input_str" in arguments and "kwargs" in arguments:
        return arguments.get("inputs") or decoded(arguments["input_str"])
    is_envelope = arguments.keys() <= {"args", "kwargs", "sanitize_inputs_outputs"}
    if is_envelope and isinstance(named := arguments.get("kwargs"), dict):
        positional = arguments.get("args")
        return named if not positional else arguments if named else positional
    return arguments


def _read_result(result: Json, name: str) -> ToolCall:
    """Read a result, without the record that a framework may have put around it."""
    if isinstance(result, dict):
        is_llamaindex = "raw_output" in result and "tool_name" in result
        if is_llamaindex:
            return read_tool_call(
                {"result": result["raw_output"], "is_error": result.get("is_error")}
            )
        if result.get("name") == name and result.keys() <= {"id", "name", "response"}:  # Gemini
            return read_tool_call(result)
        if result.keys() <= {"output", "kwargs"} and "kwargs" in result:  # OpenLLMetry
            return _read_result(decoded(result.get("output")), name)
        holders = (result, result.get("data"), result.get("kwargs"))
        if any(isinstance(holder, dict) and "tool_call_id" in holder for holder in holders):
            for message in read_messages(result):
                if message.results:
                    return message.results[0]
    return read_tool_call({"result": result})
