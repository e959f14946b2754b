"""Finds the turns of a conversation's messages, and translates the last one into items."""

from dataclasses import replace

from agentaudit.shared.formats.builder import build
from agentaudit.shared.formats.items import Call, Item, Question, RunSummary
from agentaudit.shared.formats.messages import Message, read_messages
from agentaudit.shared.runs.calls import CallPart, join_results
from agentaudit.shared.runs.steps import Step
from agentaudit.shared.values.aliases import decoded, if_text, without_empty
from agentaudit.shared.values.jsontext import Json

_MIN_QUOTED_LENGTH = 20  # a shorter text may stand within another by chance


def read_chat(items: list[Json]) -> list[Message]:
    """Return the messages of a list. If it has any, its other items are kept as unknown."""
    found = [read_messages(item) for item in items]
    if not any(found):
        return []
    messages = []
    for item, own in zip(items, found, strict=True):
        messages += own or [Message("other", unknown=[item])]
    return messages


def split_turns(messages: list[Message]) -> list[list[Message]]:
    """Return the messages of each turn. Each later turn begins with the system messages so far."""
    turns = []
    system: dict[str, Message] = {}
    starts = [0, *_turn_starts(messages)[1:]]
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=True):
        turn = messages[start:end]
        turns.append([*system.values(), *turn])
        system |= {message.text: message for message in turn if message.role == "system"}
    return turns


def read_turn(messages: list[Message], question: str = "") -> dict[str, Json]:
    """Return the last turn as a record of our own fields, leaving out those that are empty."""
    asked, result, _ = build(last_turn(messages, question))
    status = "" if result["status"] == "success" else result["status"]
    return without_empty({"user_input": asked, **result, "status": status})


def last_turn(messages: list[Message], question: str = "", first_new: int = 0) -> list[Item]:
    """Return the items of the last turn.

    If a message is the `question`, the turn starts there: an agent may go on to prompt itself.
    Messages before `first_new` belong to an earlier run, which this one resumes.
    """
    instructions = _instructions(messages)
    items: list[Item] = [RunSummary(instructions=instructions)] if instructions else []
    start = _last_turn_start(messages, question)
    if not any(message.question for message in messages[:start]):  # a greeting has no other log
        greetings = (message for message in messages[:start] if message.role != "system")
        items += [Step("other", m.role, input=m.text) for m in greetings if m.text]
    while start < len(messages) and (messages[start].question or messages[start].role == "system"):
        message = messages[start]
        if message.question:
            items.append(Question(message.question))
        if further := if_text(message.unknown + message.chunks + message.extra):
            items.append(Step("other", message.role, input=further))
        start += 1
    earlier = join_results(parts_of(messages[start:first_new])).values()
    items += [Call(call) for call in earlier if call.outcome == "unknown"]
    return [*items, *_merge_items(messages[max(start, first_new) :])]


def parts_of(messages: list[Message]) -> dict[int, CallPart]:
    """Return the calls and results in these messages, for `join_results`."""
    parts = []
    for number, message in enumerate(messages):
        parts += [CallPart(call, False, number) for call in message.calls]
        parts += [CallPart(result, True, number) for result in message.results]
    return dict(enumerate(parts))


def is_left_over(value: Json, messages: list[Message], question: str) -> bool:
    """Return whether a value is an earlier turn's answer, which the last turn does not give."""
    start = _last_turn_start(messages, question)
    if not start or question.strip() not in messages[start].question:
        return False
    return _is_given(value, messages[:start]) and not _is_given(value, messages[start:])


def _is_given(value: Json, messages: list[Message]) -> bool:
    replies = [message for message in messages if message.role == "assistant"]
    if not isinstance(value, str):
        arguments = [call.arguments for reply in replies for call in reply.calls]
        return value in arguments or any(decoded(reply.text) == value for reply in replies)
    text = value.strip()
    if len(text) < _MIN_QUOTED_LENGTH:
        return any(text == reply.text.strip() for reply in replies)
    return any(text in reply.text for reply in replies)


def _last_turn_start(messages: list[Message], question: str) -> int:
    starts = _turn_starts(messages)
    asking = [index for index in starts if messages[index].question == question]
    return (asking or starts or [0])[-1]


def _turn_starts(messages: list[Message]) -> list[int]:
    """Return where each turn starts. Questions in a row are one turn."""
    starts = []
    asking = False
    for index, message in enumerate(messages):
        if message.question and not asking:
            starts.append(index)
        if message.role != "system":
            asking = bool(message.question)
    return starts


def _instructions(messages: list[Message]) -> str:
    texts = [message.text for message in messages if message.role == "system"]
    texts += [message.instructions for message in messages if message.instructions][-1:]
    return "\n\n".join(dict.fromkeys(filter(None, texts)))


def _merge_items(messages: list[Message]) -> list[Message]:
    """Join the items of one model call, which OpenAI's Responses lists one by one."""
    groups: list[list[Message]] = []
    for message in messages:
        group = groups[-1] if groups and _is_item(groups[-1][-1]) and _is_item(message) else []
        if group and not (message.text and any(item.text for item in group)):
            group.append(message)
        else:
            groups.append([message])
    return [_merged(group) for group in groups]


def _is_item(message: Message) -> bool:
    return message.role == "assistant" and not message.usage


def _merged(group: list[Message]) -> Message:
    if len(group) == 1:
        return group[0]
    lists = {
        name: [item for message in group for item in getattr(message, name)]
        for name in ("media", "calls", "results", "approvals", "chunks", "unknown", "extra")
    }
    return replace(
        group[0],
        text="".join(message.text for message in group),
        finish_reason=group[-1].finish_reason,
        reasoning="\n\n".join(message.reasoning for message in group if message.reasoning),
        **lists,  # type: ignore[arg-type]
    )
