"""What the user asked, and how the run ended: with an answer, an error, a pause or a block.

The outermost node that says so is believed, since it is nearest to the user. A model's own
messages come last, because a prompt may be a template and a reply may be reworked.
"""

import re
from dataclasses import dataclass

from agentaudit.shared.formats.builder import ANSWER_TOOLS
from agentaudit.shared.formats.messages import read_messages, split_reasoning
from agentaudit.shared.formats.otlp.conventions import MEMBERS, PATTERNS, WORDS
from agentaudit.shared.formats.otlp.side_calls import quotes
from agentaudit.shared.formats.otlp.tree import CONTAINERS, WORK, Node
from agentaudit.shared.values import jsontext
from agentaudit.shared.values.aliases import display
from agentaudit.shared.values.jsontext import Json

_PROMPTS = [re.compile(pattern) for pattern in WORDS["prompts"]]
# An object as Python prints it, or JSON that a limit on length has cut.
_NOT_PROSE = re.compile(r"""[A-Z]\w*\((\w+=|\)\Z)|<[\w. ]+ object\b|\[*\{["']\w+["']:""")


@dataclass
class Conclusion:
    """How the spans say that a turn ended."""

    status: str = "success"
    answer: str = ""
    cause: Node | None = None
    """The node that failed, paused or blocked the run."""
    author: Node | None = None
    """The model call that wrote the answer, or else the last one."""
    structured: Json = None
    raw: Json = None


def work_in(nodes: list[Node]) -> list[Node]:
    """Return the run's own model, tool and retriever nodes. With none, it is no agent's run."""
    work = [node for node in nodes if node.kind in WORK]
    own = [node for node in work if not node.aside]
    return own or work or list(filter(_runs_without_model, nodes))


def read_question(work: list[Node], side_calls: set[Node], chunks: list[dict[str, Json]]) -> str:
    """Return the user's question. `work` is what `work_in` returns."""
    main = [node for node in work if node not in side_calls]
    question = _first_question(main, chunks)
    if work[0] in side_calls:  # it may have been given the user's words, and have rewritten them
        original = _first_question(work, chunks)
        rewritten = quotes(question, work[0].reply) and not quotes(original, question)
        if original and (rewritten or quotes(question, original)):
            return original
    return question


def stated_question(node: Node) -> str:
    """Return the question that an agent's or a chain's own input holds."""
    if node.inputs and node.inputs[-1].question:
        return node.question
    # Messages that end otherwise may be only the history, with the question beside them.
    beside = (plain_text(node.decode(value), "question") for value in node.values("input"))
    return next(filter(None, beside), "") or node.question


def resumed_with(node: Node) -> Json:
    """Return the reply with which a person resumed a paused run, if this node was given one."""
    return node.member("input", "resume")


def awaited_by(node: Node) -> Json:
    """Return what a node's output says that the run waits for."""
    requests = [request for message in node.outputs[-1:] for request in message.approvals]
    return requests or node.member("output", "awaited") or None


def read_conclusion(nodes: list[Node], work: list[Node], side_calls: set[Node]) -> Conclusion:
    """Return how a turn ended. `work` is what `work_in` returns."""
    main = [node for node in work if node not in side_calls]
    last = main[-1] if main else min(nodes, key=lambda node: node.depth)
    _forgive_early_exit(nodes, last)
    end = _read_lineage(last, {node.reply for node in side_calls})
    if not end.answer and not end.cause:  # some report it on a span of its own, afterwards
        after = (n for n in reversed(nodes) if n.start_ns >= last.end_ns and not n.aside)
        end.answer = next((n.reply for n in after if n.kind in CONTAINERS and n.reply), "")
    if not end.answer and not end.cause:
        end.answer = _answer_as_data(end, last)

    end.author = _author(work, side_calls, end.answer)
    _apply_stop(end, nodes, last)
    return end


def _forgive_early_exit(nodes: list[Node], last: Node) -> None:
    """A caller who stops reading a stream once the answer is whole has not failed the run."""
    if last.kind == "model" and last.reply and (not last.failed or any(last.finish_reasons)):
        for node in nodes:
            if node.failed and PATTERNS["closed"].search(node.error[:200]):
                node.outcome = ""


def _author(work: list[Node], side_calls: set[Node], answer: str) -> Node | None:
    models = [node for node in work if node.kind == "model"]
    authors = [node for node in models if answer and quotes(answer, node.text)]
    authors = [node for node in authors if node not in side_calls or node.text == answer]
    return next(reversed(authors or [node for node in models if node not in side_calls]), None)


def _runs_without_model(node: Node) -> bool:
    """A hosted agent calls its model out of sight, and a blocked or resumed run may call none."""
    if node.kind == "agent" and (node.model or node.usage):
        return True
    if node.kind == "guardrail":
        return node.outcome == "blocked" or any(n.outcome == "blocked" for n in node.ancestors())
    if node.kind not in ("agent", "chain"):
        return False
    if node.outcome in ("paused", "blocked") or resumed_with(node) is not None:
        return True
    has_answer = node.reply or (node.kind == "agent" and plain_text(node.data("output"), "answer"))
    return bool(has_answer and stated_question(node))


def _first_question(work: list[Node], chunks: list[dict[str, Json]]) -> str:
    for node in work[0].lineage():
        if node.kind in (*CONTAINERS, "guardrail"):
            if resumed_with(node) is not None:
                return _resumed_question(node, work)
            question = stated_question(node)
            if question:
                return question
    prompt = _asked_of_models([node for node in work if node.kind == "model" and node.question])
    query = plain_text(work[0].data("query"), "question") if work[0].kind == "retriever" else ""
    if query and (not prompt or (query in prompt and _quotes_any(prompt, chunks))):
        return query
    return prompt or _input_as_sent(work[0])


def _asked_of_models(models: list[Node]) -> str:
    """Return the first prompt, or the bare question if that was a template around it."""
    if not models:
        return ""
    prompt = _unwrapped(models[0].question)
    if models[-1].question != models[0].question:
        for message in reversed(models[-1].inputs):
            if quotes(prompt, _unwrapped(message.question)):
                return _unwrapped(message.question)
    return prompt


def _resumed_question(node: Node, work: list[Node]) -> str:
    """Return the question of the paused run if it is still in sight, or else the person's reply."""
    asked = [message.question for message in node.outputs if message.question]
    asked = asked[-1:] or [model.question for model in work if model.question]
    return asked[0] if asked else display(resumed_with(node))


def _read_lineage(last: Node, side_replies: set[str]) -> Conclusion:
    end = Conclusion()
    for node in last.lineage():
        if node.failed and not end.cause:
            end.status, end.cause = "failed", node
        if node.kind not in (*CONTAINERS, "model"):
            continue
        output = node.data("output")
        if end.raw is None:
            end.raw = output
        structured = node.data("structured")
        if isinstance(structured, dict | list):
            end.structured = end.structured or structured
        if node.kind == "model":
            # Words before a tool call are an answer only if the run ends there, and ends well.
            hands_in = any(c.name in ANSWER_TOOLS for m in node.outputs for c in m.calls)
            end.answer = node.reply if end.cause or end.structured or hands_in else node.text
        elif end.cause and node is not end.cause:
            continue  # below a failure, only the model's closing words can have been an answer
        elif not node.outputs:
            end.answer = split_reasoning(plain_text(output, "answer"))[0]
        elif node.reply not in side_replies:  # a grader may leave the last message in a state
            end.answer = node.reply
        if end.answer:
            break
    return end


def _answer_as_data(end: Conclusion, last: Node) -> str:
    """A run may end with data in place of words."""
    data = end.structured
    if not data and isinstance(end.raw, dict) and not read_messages(end.raw):
        is_request = last.kind == "model" and last.calls_tools
        if not is_request and (last.kind != "model" or not last.outputs):
            data = end.raw
    return jsontext.dump(data) if data else ""


def _apply_stop(end: Conclusion, nodes: list[Node], last: Node) -> None:
    """Mark the run as paused or blocked, unless it went on afterwards."""
    drafted = end.author.text if end.author else ""
    for node in reversed(nodes):
        status = "" if 0 < node.end_ns <= last.start_ns else _stop_at(node, drafted)
        if not status:
            continue
        was_withheld = status == "blocked" and node.kind != "model" and end.answer == drafted
        if was_withheld or (status == "paused" and end.answer.startswith("{")):
            end.answer = ""
        end.status, end.cause, end.structured = status, node, None
        return
    if end.status == "success" and not end.answer and _awaits_approval(last):
        end.status, end.cause = "paused", last


def _stop_at(node: Node, drafted: str) -> str:
    """Return `paused` or `blocked` if this node stopped a run whose model wrote `drafted`."""
    if node.kind in (*CONTAINERS, "model") and not node.aside and awaited_by(node):
        return "paused"
    if node.outcome == "blocked" and node.kind == "guardrail":
        only_watches = drafted and any(_says(above, drafted) for above in node.ancestors())
        return "" if only_watches else "blocked"
    return node.outcome if node.outcome in ("paused", "blocked") else ""


def _awaits_approval(last: Node) -> bool:
    """Some agents report a call that needs approval as a tool span that has no result."""
    if last.kind != "tool" or not last.within("agent"):
        return False
    if last.label("tool_name") in ANSWER_TOOLS:
        return False
    has_arguments = last.first("tool_arguments") is not None
    return has_arguments and last.first("tool_result") is None and not last.outputs


def _says(node: Node, text: str) -> bool:
    return text in (node.reply, plain_text(node.data("output"), "answer"))


def plain_text(content: Json, field: str) -> str:
    """Return the text itself, or that of the member which the field is known to go by."""
    while isinstance(content, dict | list):
        if isinstance(content, list):
            content = content[0] if len(content) == 1 else None
        else:
            content = next(filter(None, map(content.get, MEMBERS[field])), None)
    if not isinstance(content, str) or _NOT_PROSE.match(content):
        return ""
    return content.strip()


def _quotes_any(prompt: str, chunks: list[dict[str, Json]]) -> bool:
    return any(chunk["content"] and chunk["content"] in prompt for chunk in chunks)


def _unwrapped(prompt: str) -> str:
    for pattern in _PROMPTS:
        if found := pattern.match(prompt):
            return str(found[1])
    return prompt


def _input_as_sent(first: Node) -> str:
    """Return the input as it was sent, which is better than nothing."""
    for node in first.lineage():
        content = node.data("input")
        if content and node.kind != "tool" and not node.inputs:
            if isinstance(content, str):
                return content
            return plain_text(content, "question") or jsontext.dump(content)
    return ""
