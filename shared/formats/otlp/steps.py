"""Translates a turn's nodes into items, in order. Each step holds only what is new in it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from agentaudit.shared.formats.items import Call, Chunks, Item
from agentaudit.shared.formats.messages import Message, read_messages
from agentaudit.shared.formats.otlp.dialogue import Conclusion, awaited_by, plain_text, resumed_with
from agentaudit.shared.formats.otlp.side_calls import quotes
from agentaudit.shared.formats.otlp.tools import ToolUse
from agentaudit.shared.formats.otlp.tree import CONTAINERS, Node, milliseconds
from agentaudit.shared.runs.steps import Step
from agentaudit.shared.values import jsontext
from agentaudit.shared.values.aliases import decoded, if_text, without_empty
from agentaudit.shared.values.jsontext import Json

_MAX_FRAMEWORK_OUTPUT = 2000  # characters
_PRINTED_FIELDS = re.compile(r"""\w+=["'\[{]""")  # such as: content='Hi' additional_kwargs={}


class SpanTimeline:
    """What happened in one turn. Its steps do not repeat its question, answer or instructions."""

    def __init__(
        self,
        nodes: list[Node],
        end: Conclusion,
        chunks: dict[Node, list[Json]],
        question: str,
        instructions: str,
    ) -> None:
        self._nodes = nodes
        self._end = end
        self._chunks = chunks
        self._counted = _counted_nodes(nodes)
        self._question = question
        self._seen = {question, end.answer, instructions}
        self._prompts: dict[Node, list[Message]] = {}
        self._latest_model: Node | None = None
        self.start_ns = min((node.start_ns for node in nodes if node.start_ns), default=0)
        self._children: defaultdict[Node | None, list[Node]] = defaultdict(list)
        for node in nodes:
            self._children[node.parent].append(node)

    def items(
        self, uses: list[ToolUse], around: list[Node], metadata: dict[str, Json]
    ) -> list[Item]:
        """Return the items. They keep the further texts of the spans `around` the turn too."""
        steps = {node: self._own_step(node) for node in self._nodes}
        steps |= {use.runner: self._step("tool", use.runner) for use in uses if use.runner}
        self._note_held(uses, metadata)
        # Last, so that a text which several spans repeat stays with the one that made it.
        for node in around:
            steps[node] = self._with_rest(node, None, {})
        for node in self._nodes:
            steps[node] = self._with_rest(node, steps[node], self._further_content(node))

        timed = [pair for node in (*around, *self._nodes) for pair in self._of(node, steps[node])]
        timed += [(use.when_ns, _call(use, steps)) for use in uses]
        timed.sort(key=lambda pair: pair[0])
        usages = [node.usage for node in self._counted if node.usage]
        return [*_without_repeats([item for _, item in timed]), *usages]

    def _note_held(self, uses: list[ToolUse], metadata: dict[str, Json]) -> None:
        """Note what the log holds in its calls, its errors and its metadata."""
        held = [*metadata.values(), *(use.call.result for use in uses)]
        for data in (decoded(metadata.get("metadata")), *(use.call.arguments for use in uses)):
            held += data.values() if isinstance(data, dict) else [data]
        self._seen.update(map(_key, held))
        self._seen.update(node.error for node in self._nodes if node.outcome)

    def _of(self, node: Node, step: Step | None) -> Iterator[tuple[int, Item]]:
        if node.kind in CONTAINERS and not node.parent and resumed_with(node) is not None:
            yield node.start_ns, Step("approval", output=resumed_with(node))
        for decision in node.approvals:
            yield node.start_ns, Step("approval", node.name, output=decision)

        if step and step.kind == "retrieval":
            yield node.start_ns, Chunks(self._chunks.get(node, []), step)
        elif step and step.kind != "tool":
            yield node.start_ns, step
        if node.kind == "model" and node in self._chunks:
            yield node.start_ns, Chunks(self._chunks[node], Step("retrieval"))

        is_awaited = node is self._end.cause and self._end.status == "paused"
        if is_awaited or self._is_first(node, "paused"):
            yield node.end_ns, Step("approval", node.name, input=awaited_by(node) or node.error)
        elif self._is_first(node, "blocked") and node.kind != "guardrail":
            yield node.end_ns, Step("guardrail", output=node.error or node.first("finish_reason"))

    def _own_step(self, node: Node) -> Step | None:
        has_children = bool(self._children[node])
        match node.kind:
            case "model" if not self._is_repeat(node):
                return self._model_step(node)
            case "retriever" if not self._is_repeat(node):
                query = plain_text(node.data("query"), "question") or node.data("query")
                return self._step("retrieval", node, input=query)
            case "agent" if node.agent_name or not node.within("agent"):
                content = {} if has_children else self._content(node)
                return self._step("agent", node, node.agent_name, **content)
            case "guardrail":
                content = self._content(node)
                if node.outcome == "blocked":
                    content["output"] = node.data("output") or node.error
                return self._step("guardrail", node, **content)
            case "embedding" if not node.aside and not node.within("embedding"):
                return self._step("other", node, model=node.model)
            case "agent" | "chain" if not has_children:
                return self._step("other", node, output=self._framework_output(node))
            case "evaluator" | "unknown" if not has_children:
                return self._step("other", node, **self._content(node))
        is_unknown_part = node.kind in ("evaluator", "unknown") and node.parent
        has_failed = node.kind != "tool" and self._is_first(node, "failed")
        return self._step("other", node) if is_unknown_part or has_failed else None

    def _step(self, kind: str, node: Node, name: str = "", **content: Json) -> Step:
        return Step(
            kind,
            name or _name(node),
            _agent(node),
            error=(node.error or "error") if self._is_first(node, "failed") else "",
            usage=node.usage if kind in ("model", "agent") and node in self._counted else None,
            offset_ms=milliseconds(self.start_ns, node.start_ns),
            duration_ms=milliseconds(node.start_ns, node.end_ns),
            **content,
        )

    def _is_repeat(self, node: Node) -> bool:
        """Return whether another span reports the same call better: a wrapper, or a twin."""
        if node in self._counted or node in self._chunks:
            return False
        if any(child.kind == node.kind for child in self._children[node]):
            return True
        if node.kind == "retriever":
            return bool(node.within("retriever"))
        twin = self._latest_model
        if twin is None or not twin.overlaps(node):
            return False
        is_apart = twin.span["library"] != node.span["library"] or twin is node.parent
        return is_apart and twin.text == node.text

    def _is_first(self, node: Node, outcome: str) -> bool:
        """Return whether an outcome arose in this node, rather than in one below it."""
        if node.outcome != outcome:
            return False
        return not any(child.outcome == outcome for child in self._children[node])

    def _model_step(self, node: Node) -> Step:
        self._latest_model = node
        self._prompts[node] = _since_question(node.inputs, self._question)
        prompt = self._new_text([node.instructions, *_texts(self._prompts[node])])
        said = _texts(node.outputs)
        self._seen.update(said)
        is_answer = node is self._end.author and said == [self._end.answer]
        output: Json = "" if is_answer else "\n\n".join(said)
        if not node.outputs:
            output = node.data("output") or node.unknown_attributes
            self._seen.update(map(_key, node.unknown_attributes.values()))
        reasoning = "\n\n".join(m.reasoning for m in node.outputs if m.reasoning)
        content = {"input": prompt, "output": output, "reasoning": reasoning}
        return self._step("model", node, model=node.model, **content)

    def _content(self, node: Node) -> dict[str, Json]:
        content = {name: self._new(node.data(name)) for name in ("input", "output")}
        if node.first("input") is None and node.first("output") is None:
            content["input"] = self._new(node.unknown_attributes)
        return content

    def _framework_output(self, node: Node) -> Json:
        """Return what a framework's own span made. A long output only restates the run so far."""
        output = self._new(node.data("output"))
        if output == "null" or len(jsontext.dump(output)) > _MAX_FRAMEWORK_OUTPUT:
            return None
        return output

    def _further_content(self, node: Node) -> dict[str, Json]:
        """Return what it says beside its step. A wrapper's data only passes the state on."""
        if node in self._prompts:
            texts = _further_texts(self._prompts[node], node.outputs)
            return {"messages": list(filter(self._is_new, texts))}
        if node.kind not in (*CONTAINERS, "evaluator"):
            return {}
        asked, said = node.data("input"), node.data("output")
        words = {"input": plain_text(asked, "question"), "output": plain_text(said, "answer")}
        return {name: text for name, text in words.items() if not _PRINTED_FIELDS.match(text)}

    def _with_rest(self, node: Node, step: Step | None, content: dict[str, Json]) -> Step | None:
        """Return the node's step, with each text of the node that the log does not hold yet."""
        rest = node.other_attributes() | content
        if node.other_events:
            rest["events"] = list(filter(self._is_new, node.other_events))
        rest = {name: value for name, value in rest.items() if value and self._is_new(value)}
        if not rest:
            return step
        step = step or self._step("other", node)
        if step.kind == "other" and not step.input:
            return replace(step, input=rest)
        return replace(step, extra=rest)

    def _new(self, value: Json) -> Json:
        """Return what is new in a value. Each node of a graph is given the whole state."""
        if not isinstance(value, dict) or read_messages([value | {"messages": None}]):
            return self._new_member(value)
        return without_empty({name: self._new_member(member) for name, member in value.items()})

    def _new_member(self, value: Json) -> Json:
        messages = read_messages(value)
        if messages:
            return self._new_text(_texts(messages[-1:]))
        return value if self._is_new(value) else None

    def _new_text(self, texts: list[str]) -> str:
        return "\n\n".join(filter(self._is_new, filter(None, texts)))

    def _is_new(self, value: Json) -> bool:
        """Return whether the log lacks a value, and note that it now has it."""
        count = len(self._seen)
        self._seen.add(_key(value))
        return len(self._seen) > count


def _key(value: Json) -> str:
    return value if isinstance(value, str) else jsontext.dump(value)


def _call(use: ToolUse, steps: dict[Node, Step | None]) -> Call:
    step = use.runner and steps[use.runner]
    step = step or Step("tool", agent=_agent(use.asker) if use.asker else "")
    return Call(use.call, replace(step, error=use.call.error), use.to_json())


def _texts(messages: list[Message]) -> list[str]:
    texts = (message.text_or_media.strip() for message in messages if message.role != "system")
    return list(filter(None, texts))


def _since_question(prompt: list[Message], question: str) -> list[Message]:
    """Return a prompt from the turn's question on, or its last. Earlier turns have their logs."""
    asked = [n for n, message in enumerate(prompt) if message.question]
    start = next((n for n in reversed(asked) if quotes(prompt[n].text, question)), None)
    if start is None:
        start = max(asked, default=0)
    while start and prompt[start - 1].question:
        start -= 1
    return prompt[start:]


def _further_texts(prompt: list[Message], outputs: list[Message]) -> list[Json]:
    """Return what messages hold beside text and calls, such as blocks of no known kind."""
    messages = prompt + outputs
    found = [block for message in messages for block in message.unknown + message.extra]
    if not any(message.calls for message in prompt):  # so these join no call
        results = (result for message in messages for result in message.results)
        found += [result.error or result.result for result in results if not result.call_id]
    return list(filter(None, map(if_text, found)))


def _name(node: Node) -> str:
    """A graph's node, such as `grade`, says more than the class of the model in it."""
    parent = node.parent
    if node.kind == "model" and parent and parent.kind == "chain" and parent.parent:
        return parent.name if parent.first("input") else node.name
    return node.name


def _agent(node: Node) -> str:
    names = (above.agent_name for above in (node, *node.ancestors()))
    return next(filter(None, names), "")


def _counted_nodes(nodes: list[Node]) -> set[Node]:
    """Return one node for each model call's tokens, though parents or twins repeat them."""
    reporting = [node for node in nodes if node.usage]
    repeating: set[Node] = set()
    for node in reporting:
        through_tool = False
        for above in node.ancestors():
            through_tool |= above.kind == "tool"
            if not (through_tool and above.kind == "model"):  # then its count is its own
                repeating.add(above)
    counted: set[Node] = set()
    previous: dict[object, Node] = {}
    for node in reporting:
        twin = previous.get(node.usage)  # two instrumentations may report one call
        is_twin = twin and twin.span["library"] != node.span["library"] and twin.overlaps(node)
        if node not in repeating and not is_twin:
            previous[node.usage] = node
            counted.add(node)
    return counted


def _without_repeats(items: list[Item]) -> Iterator[Item]:
    """Drop a step with nothing new after one of its name, as when each streamed piece is a span."""
    names = set()
    for item in items:
        if not isinstance(item, Step):
            yield item
            continue
        is_bare = item.kind == "other" and not (item.input or item.output or item.error)
        if not (is_bare and item.name in names):
            yield item
        names.add(item.name)
