"""What the user asked, and how the run ended: with an answer or with an error.

The outermost node that says so is believed, since it is nearest to the user. A model's own
messages come last, because a prompt may be a template and a reply may be reworked.
"""

import re
from dataclasses import dataclass

from agentaudit.shared import jsontext
from agentaudit.shared.formats.otlp.conventions import MEMBERS, WORDS
from agentaudit.shared.formats.otlp.messages import Message, read_messages
from agentaudit.shared.formats.otlp.tree import Node
from agentaudit.shared.formats.values import decoded
from agentaudit.shared.jsontext import Json

_PROMPTS = [re.compile(pattern) for pattern in WORDS["prompts"]]
# An object as Python prints it, or JSON that a limit on length has cut.
_NOT_PROSE = re.compile(r"""[A-Z]\w*\((\w+=|\)\Z)|<[\w. ]+ object\b|\[*\{["']\w+["']:""")


@dataclass
class Ending:
    answer: str = ""
    failure: Node | None = None
    structured: Json = None
    raw: Json = None


def read_question(work: list[Node], chunks: list[dict[str, Json]]) -> str:
    """`work` is the run's own model, tool and retriever nodes, in order."""
    models = [node for node in work if node.kind == "model"]
    for node in work[0].lineage():
        if node.kind in ("agent", "other") and (question := _asked_of(node)):
            return question if node in work[-1].lineage() else _latest(question, models)
    prompt = next(filter(None, (_last_question(model.inputs) for model in models)), "")
    query = work[0].label("query") if work[0].kind == "retriever" else ""
    if query and (not prompt or (query in prompt and _quotes_any(prompt, chunks))):
        return query
    return _unwrapped(_latest(prompt, models)) if prompt else _unread_input(work[0])


def read_ending(last: Node) -> Ending:
    ending = Ending()
    for node in last.lineage():
        if node.failed and not ending.failure:
            ending.failure = node
        if node.kind not in ("agent", "other", "model"):
            continue
        output = node.first("output")
        if ending.raw is None:
            ending.raw = decoded(output)
        if isinstance(structured := decoded(node.first("structured")), dict | list):
            ending.structured = ending.structured or structured
        # Below a failure, only the model's closing words can have been an answer.
        if ending.failure and node.kind != "model" and node is not ending.failure:
            continue
        ending.answer = _answered_by(
            node, output, is_final=not (ending.failure or ending.structured)
        )
        if ending.answer:
            break
    if not ending.answer and not ending.failure:
        # An agent, unlike a model, may end with data in place of words.
        is_data = (
            last.kind != "model" and isinstance(ending.raw, dict) and not read_messages(ending.raw)
        )
        if data := ending.structured or (is_data and ending.raw):
            ending.answer = jsontext.dump(data)
    return ending


def _asked_of(node: Node) -> str:
    if node.inputs and node.inputs[-1].question:
        return node.inputs[-1].question
    # Messages that end otherwise may be only the history, with the question beside them.
    beside = (_plain(value, "question") for value in node.values("input"))
    return next(filter(None, beside), "") or _last_question(node.inputs)


def _answered_by(node: Node, output: Json, is_final: bool) -> str:
    if not node.outputs:
        return _plain(output, "answer")
    closing: list[Message] = []
    for message in reversed(node.outputs):
        if message.role != "assistant":
            break
        closing.append(message)
    if any(message.calls for message in closing) and not (is_final and node.kind == "model"):
        return ""
    # A model's outputs are alternatives, of which the first is used; an agent's are a sequence.
    texts = [message.text.strip() for message in closing if message.text.strip()]
    return texts[-1 if node.kind == "model" else 0] if texts else ""


def _plain(value: Json, field: str) -> str:
    """The text itself, or that of the member which the field is known to go by."""
    content = decoded(value)
    while isinstance(content, dict | list):
        if isinstance(content, list):
            content = content[0] if len(content) == 1 else None
        else:
            content = next(filter(None, map(content.get, MEMBERS[field])), None)
    return content.strip() if isinstance(content, str) and not _NOT_PROSE.match(content) else ""


def _last_question(messages: list[Message]) -> str:
    return next((message.question for message in reversed(messages) if message.question), "")


def _latest(question: str, models: list[Node]) -> str:
    """One trace may hold several turns. Then the last prompt has the first question in it."""
    history = models[-1].inputs if models else []
    answered = asked = False
    for message in history:
        if message.question == question:
            asked = True
        elif asked and message.role == "assistant":
            answered = not message.calls
        elif answered and message.question:
            question = message.question
    return question


def _quotes_any(prompt: str, chunks: list[dict[str, Json]]) -> bool:
    return any(chunk["content"] and chunk["content"] in prompt for chunk in chunks)


def _unwrapped(prompt: str) -> str:
    return next((found[1] for pattern in _PROMPTS if (found := pattern.match(prompt))), prompt)


def _unread_input(first: Node) -> str:
    """Better the input as it was sent than nothing."""
    for node in first.lineage():
        if node.kind != "tool" and (value := node.first("input")) and not node.inputs:
            content = decoded(value)
            return _plain(value, "question") or (
                content if isinstance(content, str) else jsontext.dump(content)
            )
    return ""
