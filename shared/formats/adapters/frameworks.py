"""A framework's own result, as an object or as its JSON, by the shapes in shapes.toml.

Only the parts that a shape names are touched. The rest of a result object may lead to a model's
client and its keys, or to the application's whole state.
"""

from dataclasses import replace
from typing import Any

from agentaudit.shared.formats.adapters import Reader, Translation
from agentaudit.shared.formats.builder import text_in
from agentaudit.shared.formats.items import (
    Call,
    Chunks,
    Ending,
    Item,
    Question,
    RunSummary,
    Unknown,
    has_outcome,
)
from agentaudit.shared.formats.messages import Message, are_blocks, read_messages
from agentaudit.shared.formats.shapes import (
    Shape,
    all_values,
    chunk_list,
    first_value,
    fitting,
    get_member,
    public_members,
)
from agentaudit.shared.formats.turns import is_left_over, last_turn, read_chat
from agentaudit.shared.runs.calls import read_tool_calls
from agentaudit.shared.runs.event import RESULT_FIELDS
from agentaudit.shared.runs.steps import Step
from agentaudit.shared.runs.usage import read_usage
from agentaudit.shared.values.aliases import as_list, as_number, display, if_text
from agentaudit.shared.values.jsontext import Json

RANK = 100

_ERROR_PREFIX = "**ERROR**"  # RAGFlow sends an error as the answer


def read(result: Any, reader: Reader) -> Translation | None:
    """Return the first reading that tells how the run ended, else the first that has anything."""
    if isinstance(result, BaseException):
        return _read_exception(result, reader)
    partial = None
    for shape in fitting("result", result):
        found = _ShapeReader(result, shape, reader).read()
        if _is_conclusive(found.items):
            return found
        if found.items and not partial:
            partial = found
    return partial


def _read_exception(error: BaseException, reader: Reader) -> Translation:
    """Read the run that an exception ended, if it carries one, as the OpenAI Agents SDK's do."""
    run = reader.read_inner(get_member(error, "run_data"))
    items = run.items if run else []
    check = get_member(error, "guardrail_result") or error
    if get_member(check, "guardrail") is not None:
        step = _guardrail_step(check, reader)
        items = [*(item for item in items if item != step), step, Ending("blocked")]
    return Translation(items)


def _guardrail_step(check: Any, reader: Reader) -> Step:
    name = first_value(check, "guardrail.name guardrail.guardrail_function.__name__()")
    output = first_value(check, "output")
    return Step("guardrail", display(reader.to_json(name)), output=reader.to_json(output))


def _is_conclusive(items: list[Item]) -> bool:
    """A shape that finds where the answer should be, and none there, is the right one too."""
    return has_outcome(items) or any(
        (isinstance(item, Unknown) and item.may_hold_answer)
        or (isinstance(item, Message) and (item.unknown or item.reasoning))
        for item in items
    )


class _ShapeReader:
    def __init__(self, result: Any, shape: Shape, reader: Reader) -> None:
        self._result = result
        self._shape = shape
        self._reader = reader
        self._read: list[Any] = []
        self._left_over: set[str] = set()  # paths to an earlier turn's answer

    def read(self) -> Translation:
        shape = self._shape
        inner = first_value(self._result, shape.get("inside", ""))
        opened = None if inner is None else self._reader.read_inner(inner)
        turn = opened.items if opened else self._turn()
        replies = [item for item in turn if isinstance(item, Message) and item.role == "assistant"]
        ending = self._ending()
        summary = self._summary(turn, replies, ending)
        items = [*self._question(), *self._calls(), *turn, *self._chunks(), *self._interventions()]
        items += [item for item in (summary, ending) if any(vars(item).values())]
        claimed = self._left_over.union(shape.get("claims", "").split())
        found = Translation(items, {}, shape.get("state", False), claimed)
        omitted = shape.get("omit", "").split()
        if self._is_unanswered(turn):
            items.append(RunSummary(answer=""))
        if not items or "*" in omitted:
            return found
        found.rest = public_members(self._result)
        if _is_conclusive(items):
            found.rest = self._rest(found.rest, omitted, inner, opened)
        if not found.is_state and "messages" in shape and shape["messages"] not in omitted:
            for reply in replies:  # it is whole in `raw_output`
                reply.extra = []
        return found

    def _is_unanswered(self, turn: list[Item]) -> bool:
        """Return whether the messages end with a question, and nothing else may hold its answer."""
        is_asked = any(isinstance(i, Question) and self._reader.question in i.text for i in turn)
        if not is_asked or any(isinstance(item, Message | Unknown) for item in turn):
            return False
        state = public_members(self._result) if self._shape.get("state") else {}
        return not if_text(self._reader.to_json(self._rest(state, [*RESULT_FIELDS], None, None)))

    def _rest(
        self, members: dict[str, Any], omitted: list[str], inner: Any, opened: Translation | None
    ) -> dict[str, Any]:
        was_read = set(map(id, self._read)) if self._shape.get("state") else set()
        is_opened = opened and _is_conclusive(opened.items)
        return {
            name: opened.rest if opened and is_opened and value is inner else value
            for name, value in members.items()
            if name not in omitted and id(value) not in was_read
        }

    def _values(self, key: str) -> list[Any]:
        paths = self._shape.get(key)
        if paths and self._left_over:
            paths = " ".join(path for path in paths.split() if path not in self._left_over)
        return all_values(self._result, paths) if paths else []

    def _get(self, key: str) -> Json:
        """Return the first value under the shape's key that is not empty, as JSON."""
        for value in self._values(key):
            if not isinstance(value, str | list | tuple | dict) or value:
                self._read.append(value)
                return self._reader.to_json(value)
        return None

    def _text(self, key: str) -> str:
        for value in self._values(key):
            if isinstance(value, str) and value:
                self._read.append(value)
                return self._reader.text(value, key)
        return ""

    def _turn(self) -> list[Item]:
        if "messages" not in self._shape:
            return []
        messages = read_messages(self._get("history"), "user") + self._messages()
        self._add_causes(messages)
        first_new = self._get("first_new")
        question = self._reader.question
        items = last_turn(messages, question, first_new if type(first_new) is int else 0)
        if not items:
            self._read.clear()
        if "persists" in self._shape and (_last_text(items) or self._values("persists")):
            for path in f"{self._shape['answer']} {self._shape['structured_output']}".split():
                value = self._reader.to_json(first_value(self._result, path))
                if value is not None and is_left_over(value, messages, question):
                    self._left_over.add(path)
                    items.append(Unknown(may_hold_answer=True))
        return items

    def _messages(self) -> list[Message]:
        shape = self._shape
        if "item" in shape:
            items = as_list(first_value(self._result, shape["messages"]))
            return read_chat([self._item(item, shape["item"]) for item in items])
        value = as_list(self._get("messages"))
        if shape["messages"] == "." and are_blocks(value):
            return read_messages(value, "assistant")
        if "role" in shape:
            value = [{"role": shape["role"]} | item for item in value if isinstance(item, dict)]
        return read_chat(value)

    def _item(self, item: Any, paths: Shape) -> Json:
        message = self._reader.to_json(first_value(item, paths["message"]))
        if not isinstance(message, dict):
            return message
        for name in paths.keys() - {"message"}:
            value = first_value(item, paths[name])
            if isinstance(value, str) or (name == "output" and value is not None):
                message[name] = self._reader.to_json(value)
        return message

    def _add_causes(self, messages: list[Message]) -> None:
        """Add the causes of failed calls. As JSON, a JavaScript error is an empty object."""
        results = (r for message in read_messages(self._get("results")) for r in message.results)
        causes = {result.call_id: result.error for result in results if result.error}
        for message in messages if causes else []:
            message.results = [
                replace(result, error=causes.get(result.call_id, result.error))
                for result in message.results
            ]

    def _question(self) -> list[Item]:
        """A text that is not the question which was given stays among the rest."""
        given = self._reader.question
        if given and given not in (v for v in self._values("user_input") if isinstance(v, str)):
            return []
        text = self._text("user_input")
        return [Question(text)] if text else []

    def _calls(self) -> list[Item]:
        """Return the calls that are listed apart from the messages. They came before the answer."""
        calls = read_tool_calls(self._get("tool_calls"))
        return [Call(call, stored=None if call.known else call.result) for call in calls]

    def _chunks(self) -> list[Item]:
        for value in self._values("references"):
            if chunks := chunk_list(value):
                self._read.append(value)
                return [Chunks(self._reader.to_json(chunks))]
        return []

    def _interventions(self) -> list[Step]:
        checks = [check for listed in self._values("guardrails") for check in as_list(listed)]
        steps = [_guardrail_step(check, self._reader) for check in checks]
        return steps + [Step("approval", input=asked) for asked in as_list(self._get("approvals"))]

    def _ending(self) -> Ending:
        stops = [status for status in ("paused", "blocked", "failed") if any(self._values(status))]
        return Ending(
            status=stops[-1] if stops else self._text("status"),
            error=self._reader.text(self._get("error") or None, "agent_result.error"),
            finish_reason=display(self._get("finish")),
        )

    def _summary(self, turn: list[Item], replies: list[Message], ending: Ending) -> RunSummary:
        answer, structured = self._output(turn)
        said = answer or (replies[-1].text if replies else "")
        if said.startswith(_ERROR_PREFIX):
            answer, ending.error = "", said
            for reply in replies[-1:]:
                reply.text = reply.text.removeprefix(said)
        model, total = self._text("model_name"), read_usage(self._get("usage"))
        searches = len(as_list(self._get("searches")))
        total = total and total.noting(service_tier=self._text("tier"), web_searches=searches)
        usages = list(map(read_usage, as_list(self._get("usages")))) or [total]
        for number, reply in enumerate(replies):
            reply.model = reply.model or model
            if len(usages) == len(replies):
                reply.usage = usages[number] or reply.usage
        seconds = as_number(self._get("seconds"))
        return RunSummary(
            answer=answer or None,
            instructions=self._text("instructions"),
            model_name=model,
            structured_output=None if ending.status == "paused" else structured,
            usage=total and total.to_json(),
            latency_ms=round(seconds * 1000, 3) if seconds else None,
        )

    def _output(self, turn: list[Item]) -> tuple[str, Json]:
        """Return the answer and the structured output that the result names."""
        answer, output = self._text("answer"), self._get("output")
        structured = self._get("structured_output") or None
        if isinstance(output, str):
            answer = output
        elif output is not None:
            structured = output
        if isinstance(named := get_member(structured, "answer"), str):
            answer = named
        elif not (answer or _last_text(turn)):
            answer = text_in(output)  # a workflow's author names its output
        return answer, structured


def _last_text(items: list[Item]) -> str:
    """Return the answer so far."""
    for item in reversed(items):
        if isinstance(item, RunSummary) and item.answer:
            return item.answer
        if isinstance(item, Message) and item.role == "assistant":
            return item.text
    return ""
