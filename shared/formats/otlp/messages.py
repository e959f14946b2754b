"""Chat messages in any provider's or framework's shape, read into one."""

from dataclasses import dataclass, field

from agentaudit.shared.formats.otlp.conventions import (
    EVENT_ROLES,
    MEMBERS,
    PARTS,
    ROLES,
    WORDS,
    member,
)
from agentaudit.shared.formats.values import decoded
from agentaudit.shared.jsontext import Json


@dataclass
class Call:
    """A tool call, or its result, or both once they have been joined."""

    id: str = ""
    name: str = ""
    arguments: Json = None
    result: Json = None
    failed: bool = False


@dataclass
class Message:
    role: str
    text: str = ""
    media: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    results: list[Call] = field(default_factory=list)

    @property
    def question(self) -> str:
        """What a person asked here. Tools' results also come in the user's name."""
        if self.role != "user" or self.results or self.text.startswith(WORDS["observations"]):
            return ""
        return self.text or " ".join(f"[{kind}]" for kind in self.media)


def read_messages(value: Json, role: str = "") -> list[Message]:
    """The messages in a value. With `role`, bare content is taken as a message in that role."""
    content = decoded(value)
    if found := _find(content):
        return found
    if role and (isinstance(content, str) or _are_parts(content)):
        return [read_message({"content": content if _are_parts(content) else value}, role)]
    if role and isinstance(content, list):  # a list of messages that name no role
        return [
            read_message(fields, role)
            for item in content
            if isinstance(item, dict)
            and isinstance(fields := item.get("message", item), dict)
            and (member(fields, "content") or fields.get("tool_calls"))
        ]
    return []


def read_message(fields: dict[str, Json], role: str) -> Message:
    message = Message(role)
    content: Json = next(filter(None, map(fields.get, MEMBERS["content"])), None)
    if isinstance(content, str) and content.startswith("[{") and _are_parts(decoded(content)):
        content = decoded(content)
    if role == "tool" and not (_are_parts(content) and any(_type(p) != "text" for p in content)):
        message.results.append(_result(fields | {"response": content}))
        return message
    _add_parts(message, content if isinstance(content, list) else [content])
    calls = decoded(fields.get("tool_calls") or fields.get("toolCalls"))
    if isinstance(calls, list) and calls:  # some repeat them among the parts
        message.calls = [_call(call) for call in calls if isinstance(call, dict)]
    elif isinstance(call := fields.get("function_call"), dict):
        message.calls.append(_call(call))
    return message


def payload(value: Json) -> Json:
    """Arguments or a result, with any JSON text and any text blocks opened."""
    value = decoded(value)
    if _are_parts(value) and all(_type(part) == "text" for part in value):
        return decoded("\n".join(map(_text, value)))
    return value


def _find(value: Json) -> list[Message]:
    if isinstance(value, list):
        if len(value) == 2 and isinstance(value[0], str) and value[0] in ROLES:
            return [read_message({"content": value[1]}, ROLES[value[0]])]
        return [message for item in value for message in _find(item)]
    if not isinstance(value, dict):
        return []
    fields = _opened(value)
    if role := _role(fields):
        return [read_message(fields, role)]
    if fields.get("call_id") and _type(fields) in ("call", "result"):  # OpenAI's Responses API
        message = Message("assistant" if _type(fields) == "call" else "tool")
        _add_parts(message, [fields])
        return [message]
    for name in MEMBERS["messages"]:
        if name in fields and (found := _find(fields[name])):
            return found
    return []


def _opened(item: dict[str, Json]) -> dict[str, Json]:
    """A message without the envelope that LangChain or a gen_ai.choice event puts around it."""
    if isinstance(inner := item.get("kwargs"), dict) and isinstance(path := item.get("id"), list):
        return {"type": path[-1] if path else None} | inner
    if isinstance(inner := item.get("data"), dict) and "type" in item:
        return {"type": item["type"]} | inner
    if "event.name" in item and isinstance(inner := decoded(item.get("message")), dict):
        return {"event.name": item["event.name"]} | inner
    return item


def _role(fields: dict[str, Json]) -> str:
    if isinstance(role := fields.get("role"), str) and role:
        return ROLES.get(role.lower(), "other")
    if isinstance(event := fields.get("event.name"), str):
        return EVENT_ROLES.get(event, "")
    kind = fields.get("type")
    return ROLES.get(kind.lower(), "") if isinstance(kind, str) and "content" in fields else ""


def _are_parts(value: Json) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_type, value))


def _type(part: Json) -> str:
    """text, call, result, media or thought; or nothing, for what is no part of a message."""
    if not isinstance(part, dict):
        return ""
    if isinstance(inner := part.get("message_content"), dict):
        return _type({"type": "text"} | inner | {"message_content": None})
    if isinstance(kind := part.get("type") or part.get("block_type"), str):
        return PARTS.get(kind, "")
    if isinstance(member(part, "result"), dict):
        return "result"
    if isinstance(member(part, "call"), dict):
        return "call"
    if part.get("thought"):
        return "thought"
    has_only_text = [name for name, value in part.items() if value is not None] == ["text"]
    return "text" if has_only_text else ""


def _add_parts(message: Message, parts: list[Json]) -> None:
    texts = []
    for part in parts:
        match "text" if isinstance(part, str) else _type(part):
            case "text":
                texts.append(_text(part))
            case "call":
                message.calls.append(_call(part))
            case "result":
                message.results.append(_result(part))
            case "media":
                inner = part.get("message_content") or part
                message.media.append(_label(inner.get("modality") or inner.get("type")))
    message.text = "\n".join(filter(None, texts))


def _text(part: Json) -> str:
    if isinstance(part, dict):
        inner = part.get("message_content")
        fields = inner if isinstance(inner, dict) else part
        part = fields.get("text") or fields.get("content") or fields.get("refusal")
    return part if isinstance(part, str) else ""


def _call(fields: dict[str, Json]) -> Call:
    for _ in range(2):  # OpenInference has {tool_call: {function: ...}}
        if isinstance(inner := member(fields, "call"), dict):
            fields = {k: v for k, v in fields.items() if v is not inner} | inner
    arguments = decoded(member(fields, "call_arguments"))
    return Call(_label(member(fields, "call_id")), _label(member(fields, "call_name")), arguments)


def _result(fields: dict[str, Json]) -> Call:
    if isinstance(inner := member(fields, "result"), dict):
        fields = inner
    result = member(fields, "call_result")
    failed = fields.get("is_error") is True or fields.get("status") == "error"
    if "toolCallId" in fields and isinstance(result, dict) and result.keys() == {"type", "value"}:
        failed, result = str(result["type"]).startswith("error"), result["value"]  # Vercel's
    call_id, name = _label(member(fields, "call_id")), _label(member(fields, "call_name"))
    return Call(call_id, name, result=payload(result), failed=failed)


def _label(value: Json) -> str:
    return str(value) if type(value) in (str, int) else ""
