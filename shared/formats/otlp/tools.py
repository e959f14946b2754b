"""A run's tool calls, joined from its tool spans and from its models' messages."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from agentaudit.shared import jsontext
from agentaudit.shared.formats.otlp.conventions import WORDS
from agentaudit.shared.formats.otlp.messages import Call, Message, payload, read_messages
from agentaudit.shared.formats.otlp.tree import Node, instant, milliseconds
from agentaudit.shared.formats.values import decoded
from agentaudit.shared.jsontext import Json

# How far a call and its other half may lie apart. It keeps the work linear, under the write lock.
_MAX_AT_ONCE = 100


@dataclass(eq=False)
class _Use:
    call: Call
    when_ns: int  # only for the order
    asker: Node | None = None
    runner: Node | None = None


def read_tool_calls(nodes: list[Node]) -> list[dict[str, Json]]:
    talk = _Talk()
    models = [node for node in nodes if node.kind == "model"]
    for node in models or [node for node in nodes if node.kind == "agent"]:
        talk.read_prompt(node)
        talk.read_reply(node)
    uses = talk.uses
    unrun: defaultdict[str, list[_Use]] = defaultdict(list)
    for use in uses:
        unrun[use.call.name].append(use)
    for node in filter(_is_one_call, nodes):
        call = _read_span(node)
        if match := _request_for(call, unrun[call.name]):
            unrun[call.name].remove(match)
            match.call, match.runner = _joined(call, match.call), node
            match.when_ns = node.start_ns
        else:
            uses.append(_Use(call, node.start_ns, runner=node))
    return [_as_json(use) for use in sorted(uses, key=lambda use: use.when_ns)]


class _Talk:
    """The calls in a run's messages. Each prompt repeats the earlier ones, and adds results."""

    def __init__(self) -> None:
        self.uses: list[_Use] = []
        self._alike: defaultdict[tuple[str, str], list[_Use]] = defaultdict(list)
        self._latest: dict[str, _Use] = {}  # by id

    def read_prompt(self, node: Node) -> None:
        history, turn = _split_at_question(node.inputs)
        repeats: Counter[tuple[str, str]] = Counter()
        for is_current, messages in ((True, turn), (False, history)):
            for call in _with_results(messages):
                if call.name:
                    key = _key(call)
                    alike = self._alike[key]
                    earlier = alike[repeats[key]] if repeats[key] < len(alike) else None
                    repeats[key] += 1
                else:  # a result alone, since the provider keeps the conversation
                    earlier = self._latest.get(call.id)
                if earlier:
                    earlier.call = _joined(earlier.call, call)
                elif is_current:
                    self._add(_Use(call, node.start_ns))

    def read_reply(self, node: Node) -> None:
        for call in _with_results(_split_at_question(node.outputs)[1]):
            # Two instrumentations may report one model call.
            askers = (use.asker for use in self._alike[_key(call)][-_MAX_AT_ONCE:])
            if not any(asker and asker is not node and asker.overlaps(node) for asker in askers):
                self._add(_Use(call, node.end_ns, node))

    def _add(self, use: _Use) -> None:
        self.uses.append(use)
        self._alike[_key(use.call)].append(use)
        self._latest[use.call.id] = use


def _key(call: Call) -> tuple[str, str]:
    """Not the id, which some providers repeat and some instrumentations give only one way."""
    arguments = call.arguments
    if isinstance(arguments, dict):
        arguments = sorted(arguments.items())
    return call.name, jsontext.dump(arguments or None)


def _split_at_question(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    start = max((n for n, message in enumerate(messages) if message.question), default=0)
    return messages[:start], messages[start:]


def _with_results(messages: list[Message]) -> list[Call]:
    calls: list[Call] = []
    unanswered: list[int] = []
    for message in messages:
        for call in message.calls:
            unanswered.append(len(calls))
            calls.append(call)
        for result in message.results:
            recent = unanswered[-_MAX_AT_ONCE:]
            place = next((n for n in recent if _answers(result, calls[n])), None)
            if place is not None:
                del unanswered[recent.index(place) - len(recent)]
                calls[place] = _joined(calls[place], result)
            elif result.id:
                calls.append(Call(result.id, result=result.result, failed=result.failed))
    return calls


def _answers(result: Call, call: Call) -> bool:
    return result.id == call.id if result.id and call.id else result.name in ("", call.name)


def _joined(better: Call, other: Call) -> Call:
    # A span may give a lone argument without its name.
    named = isinstance(better.arguments, dict) or other.arguments is None
    return Call(
        better.id or other.id,
        better.name or other.name,
        better.arguments if named else other.arguments,
        other.result if better.result is None else better.result,
        better.failed or other.failed,
    )


def _is_one_call(node: Node) -> bool:
    """A wrapper and what it wraps, or a client and its server, may each report the same call."""
    if node.kind != "tool" or _name(node) in WORDS["not_tools"]:
        return False
    outer = node.aside and next((s for s in node.ancestors() if s.kind != "other"), None)
    return not (outer and outer.kind == "tool" and _name(outer) == _name(node))


def _name(node: Node) -> str:
    return node.label("tool_name") or node.span["name"].removeprefix("execute_tool ")


def _read_span(node: Node) -> Call:
    call = Call(node.label("tool_call_id"), _name(node), _arguments(node.first("tool_arguments")))
    result = payload(node.first("tool_result"))
    if result is None:  # some report a call as a message in and a message out
        given = [part for m in node.inputs for part in (*m.calls, *m.results)]
        if given and call.arguments is None:
            call.arguments = given[0].result if given[0].arguments is None else given[0].arguments
        for message in node.outputs[:1]:
            call.result = message.results[0].result if message.results else decoded(message.text)
    elif isinstance(result, dict):
        return _joined(call, _opened(result, call.name))
    else:
        call.result = result
    return call


def _arguments(value: Json) -> Json:
    """Without the envelope that a tracing decorator puts around a function's arguments."""
    arguments = decoded(value)
    if not isinstance(arguments, dict):
        return arguments
    if "input_str" in arguments and "kwargs" in arguments:
        return arguments.get("inputs") or decoded(arguments["input_str"])
    is_envelope = arguments.keys() <= {"args", "kwargs", "sanitize_inputs_outputs"}
    if is_envelope and isinstance(named := arguments.get("kwargs"), dict):
        positional = arguments.get("args")
        return named if not positional else arguments if named else positional
    return arguments


def _opened(result: dict[str, Json], name: str) -> Call:
    """A result without the framework's record around it."""
    if "raw_output" in result and "tool_name" in result:  # LlamaIndex
        return Call(result=payload(result["raw_output"]), failed=result.get("is_error") is True)
    if result.get("name") == name and result.keys() <= {"id", "name", "response"}:  # Gemini
        return Call(str(result.get("id") or ""), result=result.get("response"))
    if result.keys() <= {"output", "kwargs"} and "kwargs" in result:  # OpenLLMetry
        inner = payload(result.get("output"))
        return _opened(inner, name) if isinstance(inner, dict) else Call(result=inner)
    holders = (result, result.get("data"), result.get("kwargs"))
    if any(isinstance(holder, dict) and "tool_call_id" in holder for holder in holders):
        for message in read_messages(result):
            for found in message.results:
                return found
    return Call(result=result)


def _request_for(call: Call, requests: list[_Use]) -> _Use | None:
    def likeness(use: _Use) -> tuple[bool, bool]:
        asked = use.call.arguments
        lone = list(asked.values()) if isinstance(asked, dict) else None
        same_arguments = asked == call.arguments or lone in ([call.arguments], call.arguments or ())
        return bool(call.id) and use.call.id == call.id, same_arguments

    return max(requests[:_MAX_AT_ONCE], key=likeness, default=None)


def _as_json(use: _Use) -> dict[str, Json]:
    call, node = use.call, use.runner
    result, error = call.result, None
    if node and node.failed:
        error = node.error or "error"
    elif call.failed:
        result, error = None, result or "error"
    return {
        "id": call.id or None,
        "name": call.name,
        "arguments": call.arguments,
        "result": result,
        "error": error,
        "started_at": node and instant(node.start_ns),
        "duration_ms": node and milliseconds(node.start_ns, node.end_ns),
    }
