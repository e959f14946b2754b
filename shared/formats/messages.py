"""Reads chat messages and content blocks, in any provider's or framework's shape."""

import re
from dataclasses import dataclass, field, replace

from agentaudit.shared.runs.calls import WITHHELD, ToolCall, read_tool_call
from agentaudit.shared.runs.chunks import read_chunks
from agentaudit.shared.runs.usage import Usage, fullest_usage
from agentaudit.shared.values import jsontext
from agentaudit.shared.values.aliases import (
    Aliases,
    as_list,
    by_word,
    decoded,
    if_text,
    other_texts,
)
from agentaudit.shared.values.jsontext import Json

_ROLES = by_word(
    user="user human humanmessage user-prompt customer",
    assistant="assistant ai model chatbot bot gpt aimessage aimessagechunk",
    tool="tool function toolmessage toolresult tool-response tool-return observation",
    system="system developer systemmessage system-prompt",
)
_BLOCK_KINDS = by_word(
    text="text input_text output_text refusal summary_text reasoning_text text-content",
    reasoning="reasoning thinking redacted_thinking",
    media="image image_url image-url input_image audio input_audio video file input_file blob uri"
    " document binary",
    call="tool_call tool-call toolCall tool_use function builtin-tool-call dynamic-tool",
    result="tool_result tool-result tool-error tool-return builtin-tool-return retry-prompt"
    " tool_call_response server_tool_call_response function_response",
    approval="mcp_approval_request tool-approval-request tool_approval_request",
    source="source source-url source-document search_result",
    marker="step-start mcp_list_tools",
)
# Built-in tools each have a type of their own, such as `file_search_call`.
_KINDS_BY_SUFFIX = {
    "call": ("_call", "_tool_use"),
    "result": ("_call_output", "_tool_result"),
}
# Gemini's and Bedrock's blocks have no type, only one of these keys.
_KINDS_BY_KEY = by_word(
    call="functionCall function_call toolUse tool_call",
    result="functionResponse function_response toolResult",
    media="inline_data inlineData file_data fileData image",
    reasoning="thought reasoningContent",
)
# The type of the block that lies under each of these keys.
_ENVELOPES = by_word(
    text="message_content citationsContent",
    code_execution_call="executableCode executable_code",
    tool_call="toolCall",
    tool_result="codeExecutionResult code_execution_result",
    hidden_tool_result="toolResponse tool_response",
)
_MESSAGES = Aliases(
    "messages new_message message choices generations candidates contents content output outputs"
    " input inputs update prompt kwargs args"
)
_ROLE = Aliases("role from")
_SPEAKER = Aliases("sender speaker author")  # a role in some exports, and a name in others
_TYPE = Aliases("type block_type part_kind kind")
_CONTENT = Aliases("content contents parts blocks message text value audio.transcript")
_TEXT = Aliases("text content refusal thinking summary reasoning reasoningContent.reasoningText")
_REFUSAL = Aliases("refusal additional_kwargs.refusal")
_REASONING = Aliases(
    "reasoning_content reasoning thinking reasoningText additional_kwargs.reasoning_content"
    " tool_plan"
)
_CALLS = Aliases("tool_calls toolCalls function_call additional_kwargs.tool_calls")
_RESULTS = Aliases("toolResults invalid_tool_calls")
_LISTS = _CALLS.keys | _RESULTS.keys | {"executed_tools"}
_CHUNKS = Aliases("artifact citations annotations results search_results.results")
_MODEL = Aliases(
    "model_name response_metadata.model_name response_metadata.model response.modelId model"
    " model.modelId"
)
_USAGE = Aliases(
    "response_metadata.token_usage response_metadata.usage usage.raw usage_metadata usage"
)
_TIER = Aliases(
    "service_tier response_metadata.service_tier provider_details.service_tier"
    " providerMetadata.openai.serviceTier"
)
_HOST = Aliases("provider_name response_metadata.model_provider model.provider")
_FINISH_REASON = Aliases(
    "finish_reason finishReason stop_reason done_reason response_metadata.finish_reason"
    " response_metadata.stop_reason response_metadata.stopReason response_metadata.done_reason"
    " response_metadata.incomplete_details.reason"
)
_STOPS = by_word(
    blocked="content_filter content-filter content_filtered guardrail_intervened safety"
    " prohibited_content blocklist recitation spii sensitive refusal model_armor image_safety"
    " image_prohibited_content image_recitation",
    failed="length max_tokens max_output_tokens model_length model_context_window_exceeded error"
    " malformed_function_call unexpected_tool_call malformed_response no_image language"
    " malformed_model_output malformed_tool_use server_timeout timeout max_messages"
    " reasoning_deadline_exceeded",
    paused="pause_turn",
)
_AGENT = Aliases("agent name")
_MESSAGE_KEYS = frozenset({"instructions", "executed_tools"}).union(
    *(f.keys for f in (_ROLE, _TYPE, _CONTENT, _REFUSAL, _REASONING, _CALLS, _RESULTS, _AGENT)),
    *(f.keys for f in (_MODEL, _USAGE, _FINISH_REASON)),
    # These repeat the message or its request, or hold the application's private context.
    ("parsed", "request", "rawFinishReason", "staticToolCalls", "staticToolResults"),
    ("dynamicToolCalls", "dynamicToolResults", "sources", "files", "reasoning_details"),
    ("runtimeContext", "toolsContext", "experimental_context"),
)
_BLOCK_KEYS = _TYPE.keys.union(_TEXT.keys, ("parsed", "parsed_output"))
# How frameworks open a tool's result that they send in the user's name.
_OBSERVATIONS = (
    *("Observation:", "OBSERVATION:", "Tool result:", "EXECUTION RESULT of", "<observation>"),
    *("<tool_response>", "<tool_result>", "<function_results>", "<returncode>"),
)
_THINK_OPEN = (  # Open WebUI writes <details type="reasoning"><summary>Thought for 4 seconds
    r"<(think|thinking|thought|reasoning|details)"
    r"(?:(?<!details)>| type=.reasoning[^<>]*+>(?:\s*+<summary>[^<]*+</summary>)?)"
)
_THINK_TAGS = re.compile(rf"{_THINK_OPEN}(.*?)(?:</\1>|\Z)\s*", re.DOTALL)
_THINK_START = re.compile(rf"\s*+(?:{_THINK_OPEN}|<details type=)")
_THINK_END = "\n</think>\n"
# ReAct agents write a thought, and then an action or the answer. smolagents' actions are code.
_REACT_START = re.compile(r"\s*+(?:\*{0,2}Thought:|<code>\n)")
_REACT_ANSWER = re.compile(r"^\*{0,2}(?:Final )?Answer[:：](?:\*\*(?=\s))?", re.MULTILINE)
_REACT_ACTION = re.compile(r"^(?:\*{0,2}Action:|Code:|<code>$|```(?:py|tool_code))", re.MULTILINE)
_ANSWER_IN_CODE = re.compile(
    r"""^final_answer\(\s*(?:answer ?= ?)?("{3}|'{3}|"|')((?:\\.|(?!\1)[^\\])*+)\1\s*\)""",
    re.MULTILINE | re.DOTALL,
)
_ESCAPE = re.compile(r"""\\([n"'\\])""")
_SENTENCE_ENDS = tuple(".!?。！？")


@dataclass
class Message:
    """One message. `role` is `system`, `user`, `assistant`, `tool` or `other`."""

    role: str
    text: str = ""
    reasoning: str = ""
    media: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    results: list[ToolCall] = field(default_factory=list)
    approvals: list[Json] = field(default_factory=list)
    chunks: list[Json] = field(default_factory=list)
    unknown: list[Json] = field(default_factory=list)  # blocks of no known kind
    extra: list[Json] = field(default_factory=list)  # further texts of it and of its blocks
    instructions: str = ""  # those in force, where a framework notes them on each message
    agent: str = ""
    model: str = ""
    finish_reason: str = ""
    usage: Usage | None = None

    @property
    def text_or_media(self) -> str:
        return self.text or " ".join(f"[{kind}]" for kind in self.media)

    @property
    def question(self) -> str:
        """What a person asked here. Tools' results also come in the user's name."""
        if self.role != "user" or self.results or self.text.startswith(_OBSERVATIONS):
            return ""
        return self.text_or_media


Memo = dict[bytes, Message]
"""The messages read so far, by their JSON. In a trace, each prompt repeats the ones before."""


def read_messages(value: Json, role: str = "", memo: Memo | None = None) -> list[Message]:
    """Return the messages in a value. With `role`, content that names none is in that role."""
    content = decoded(value)
    if role and are_blocks(content):
        return [read_message({"content": content}, role)]
    found = _find(content, memo)
    if found or not role:
        return found
    if isinstance(content, str):
        return [read_message({"content": value}, role)]
    messages = []
    for item in content if isinstance(content, list) else []:
        fields = item.get("message", item) if isinstance(item, dict) else None
        if isinstance(fields, dict) and (_CONTENT.values(fields) or _CALLS.values(fields)):
            messages.append(read_message(fields, role))
    return messages


def read_message(fields: dict[str, Json], role: str) -> Message:
    """Return the message that an object holds, in the given role."""
    message = Message(role, model=_MODEL.label(fields), chunks=_chunks(fields))
    if isinstance(fields.get("instructions"), str):
        message.instructions = fields["instructions"]
    content = next(filter(None, _CONTENT.values(fields)), None)
    if isinstance(content, str) and content.startswith("[{") and are_blocks(decoded(content)):
        content = decoded(content)
    blocks = as_list(content)
    known = _MESSAGE_KEYS | _CHUNKS.keys if message.chunks else _MESSAGE_KEYS
    if role == "tool" and not any(_kind(block) == "result" for block in blocks):
        fields = fields | {"result": content or _CONTENT.first(fields)}
        message.results.append(_result(fields, known))
        return message
    _add_blocks(message, blocks)
    message.text = message.text or _REFUSAL.label(fields)
    if not _LISTS.isdisjoint(fields):
        _add_listed_calls(message, fields)
    for holder in (fields, fields.get("additional_kwargs")):  # LangChain's place for further keys
        if isinstance(holder, dict) and (extra := other_texts(holder, known)):
            message.extra.append(extra)
    if role == "assistant":
        message.text, tagged = split_reasoning(message.text)
        thought = message.reasoning or _REASONING.label(fields)
        if not thought and "reasoning_details" in fields:  # OpenRouter's blocks
            thought = _text({"reasoning": fields["reasoning_details"]})
        message.reasoning = "\n\n".join(dict.fromkeys(filter(None, (thought, tagged))))
        if usage := fullest_usage(_USAGE.values(fields)):
            tier, host = _TIER.label(fields), _HOST.label(fields).partition(".")[0]
            message.usage = usage.noting(service_tier=tier, provider=host)
        message.agent = _AGENT.label(fields)
        message.finish_reason = _FINISH_REASON.label(fields)
    return message


def _add_listed_calls(message: Message, fields: dict[str, Json]) -> None:
    given = _objects(next(filter(None, _CALLS.values(fields)), None))
    calls = [call for call in given if any(call.values())]  # Snowflake sends a blank one
    if calls:  # some repeat them among the blocks
        listed = [read_tool_call(call) for call in calls]
        ids = {call.call_id for call in listed}
        message.calls = [c for c in message.calls if c.call_id and c.call_id not in ids] + listed
    message.results = message.results or list(map(_result, _objects(_RESULTS.first(fields))))
    # Groq's built-in tools. A stream gives each twice, the second time with its result.
    for tool in {str(t.get("index")): t for t in _objects(fields.get("executed_tools"))}.values():
        message.calls.append(read_tool_call({"tool": tool.get("type")} | tool, _CHUNKS.keys))
        message.chunks += _chunks(tool)


def read_reply(value: Json) -> Message | None:
    """Return a model's reply, if the value is one message of its own or a list of blocks."""
    if are_blocks(value):
        message = read_message({"content": value}, "assistant")
    elif isinstance(value, dict) and _role(_without_envelope(value)) == "assistant":
        message = read_message(_without_envelope(value), "assistant")
    else:
        return None
    # A structured answer may be a list such as [{"text": "a"}], or have a `role` of its own.
    is_typed = isinstance(value, dict) or all(map(_TYPE.label, value))
    if is_typed and (message.text or message.reasoning or stop_status(message.finish_reason)):
        return message
    return None


def are_blocks(value: Json) -> bool:
    """Return whether a value is a list of content blocks, all of known kinds."""
    return isinstance(value, list) and bool(value) and all(map(_kind, value))


def split_reasoning(text: str) -> tuple[str, str]:
    """Return a model's answer, and what it wrote before it in `<think>` tags or as `Thought:`."""
    answer, tagged = _split_tags(text)
    if not _REACT_START.match(answer):
        return answer, tagged
    answer, thought = _split_react(answer)
    return answer, "\n\n".join(filter(None, (tagged, thought)))


def _split_tags(text: str) -> tuple[str, str]:
    if _THINK_START.match(text):
        thoughts = [thought.strip() for _, thought in _THINK_TAGS.findall(text)]
        return _THINK_TAGS.sub("", text).strip(), "\n\n".join(filter(None, thoughts))
    # Some chat templates put the opening tag in the prompt.
    if _THINK_END in text and text.count("think>") == 1:
        reasoning, _, answer = text.partition(_THINK_END)
        return answer.strip(), reasoning.strip()
    return text, ""


def _split_react(text: str) -> tuple[str, str]:
    """An action gives no answer, unless it is code that hands one in as plain text."""
    label = _REACT_ANSWER.search(text)
    action = _REACT_ACTION.search(text)
    if label and not (action and action.start() < label.start() and "Final" not in label[0]):
        return text[label.end() :].strip(), text[: label.start()].strip()
    if not action or not ("Thought:" in text or "final_answer(" in text):
        return text, ""
    code = _ANSWER_IN_CODE.match(text, max(text.rfind("final_answer("), 0))
    if not code:
        return "", text
    answer = _ESCAPE.sub(lambda escape: escape[1].replace("n", "\n"), code[2])
    return answer.strip(), text[: code.start()].strip()


def stop_status(finish_reason: Json) -> str:
    """Return `blocked` for a filtered reply, `failed` for one cut off, `paused`, or nothing."""
    return _STOPS.get(str(finish_reason).lower(), "")


def _find(value: Json, memo: Memo | None) -> list[Message]:
    if isinstance(value, list):
        if len(value) == 2 and isinstance(value[0], str) and value[0] in _ROLES:
            return [read_message({"content": value[1]}, _ROLES[value[0]])]
        return [message for item in value for message in _find(item, memo)]
    if not isinstance(value, dict):
        return []
    fields = _without_envelope(value)
    if fields.get("kind") == "request":  # pydantic-ai: each part is a message
        shared = {"instructions": fields.get("instructions")}
        parts = [part | shared for part in _objects(fields.get("parts"))]
        return [_read_item(part, "tool") or read_message(part, _role(part)) for part in parts]
    role = _role(fields)
    if role and memo is not None:
        key = jsontext.dump_bytes(fields)
        return [memo.get(key) or memo.setdefault(key, read_message(fields, role))]
    if role:
        return [read_message(fields, role)]
    item = "type" in fields and _read_item(fields, "assistant")
    if item:
        return [item]
    for inner in _MESSAGES.values(fields):
        found = _find(inner, memo)
        if found:
            return found
    return []


def _read_item(fields: dict[str, Json], role: str) -> Message | None:
    """Read a block that stands among messages, as in OpenAI's Responses."""
    kind = _kind(fields)
    if kind in ("", "text", "media", "source") or fields.get("type") == "function":
        return None
    outer = {name: fields.get(name) for name in ("agent", "model", "instructions")}
    return read_message(outer | {"content": [fields]}, "tool" if kind == "result" else role)


def _without_envelope(item: dict[str, Json]) -> dict[str, Json]:
    """Return a message without the envelope of LangChain's two serialized forms."""
    path = item.get("id")
    if isinstance(item.get("kwargs"), dict) and path and isinstance(path, list):
        return {"type": path[-1], **item["kwargs"]}
    if isinstance(item.get("data"), dict) and "type" in item:
        return {"type": item["type"], **item["data"]}
    return item


def _role(fields: dict[str, Json]) -> str:
    role = _ROLE.label(fields).strip().lower()
    if role in _ROLES:
        return _ROLES[role]
    speaker = "" if role else _SPEAKER.label(fields).lower()
    if speaker in _ROLES and _CONTENT.values(fields):
        return _ROLES[speaker]
    if fields.get("kind") == "response" and "parts" in fields:
        return "assistant"
    kind = _TYPE.label(fields).lower()
    if "content" in fields and kind in _ROLES:
        return _ROLES[kind]
    if "part_kind" in fields or (isinstance(fields.get("role"), str) and _CONTENT.values(fields)):
        return "other"
    return ""


def _kind(block: Json) -> str:
    if not isinstance(block, dict):
        return ""
    block = _opened(block)
    name = _TYPE.label(block)
    if not name:
        for key, kind in _KINDS_BY_KEY.items():
            if block.get(key):
                return kind
        keys = {key for key, value in block.items() if value is not None}
        return "text" if keys - {"thoughtSignature", "thought_signature"} == {"text"} else ""
    if name in _BLOCK_KINDS:
        return _BLOCK_KINDS[name]
    if name.startswith("tool-") and "toolCallId" in block:  # Vercel's, as shown in a browser
        return "call"
    return next((kind for kind, ends in _KINDS_BY_SUFFIX.items() if name.endswith(ends)), "")


def _opened(block: dict[str, Json]) -> dict[str, Json]:
    for key in _ENVELOPES.keys() & block.keys():
        if isinstance(inner := block[key], dict):
            return {"type": _ENVELOPES[key]} | inner
    return block


def _add_blocks(message: Message, blocks: list[Json]) -> None:
    said: dict[str, list[str]] = {"text": [], "reasoning": []}
    for block in blocks:
        if isinstance(block, str):
            said["text"].append(block)
            continue
        kind = _kind(block)
        if not kind:
            message.unknown.append(block)
            continue
        block = _opened(block)
        chunks = _chunks(block)
        message.chunks += chunks
        if kind not in said:
            _add_block(message, kind, block)
            continue
        said[kind].append(_text(block))
        if extra := other_texts(block, _BLOCK_KEYS | _CHUNKS.keys if chunks else _BLOCK_KEYS):
            message.extra.append(extra)
    message.text = _join(list(filter(None, said["text"])), message.role)
    message.reasoning = "\n\n".join(filter(None, said["reasoning"]))


def _add_block(message: Message, kind: str, block: dict[str, Json]) -> None:
    match kind:
        case "media":
            message.media.append(str(block.get("modality") or _TYPE.label(block) or "file"))
            message.extra += if_text([block]) or []
        case "call":
            message.calls.append(read_tool_call(block, _MESSAGE_KEYS))
        case "result":
            message.results.append(_result(block))
        case "approval":
            message.approvals.append(block)
        case "source":
            message.chunks.append(block)


def _join(texts: list[str], role: str) -> str:
    """Join text blocks. A model splits its sentences wherever a citation begins or ends."""
    if role != "assistant":
        return "\n".join(texts)
    pieces: list[str] = []
    for text in texts:
        if pieces and pieces[-1].endswith(_SENTENCE_ENDS) and text[0].isalpha():
            pieces.append("\n")
        pieces.append(text)
    return "".join(pieces)


def _text(block: dict[str, Json]) -> str:
    text = next(filter(None, _TEXT.values(block)), "")
    if isinstance(text, str):
        return text
    return "\n\n".join(filter(None, map(_TEXT.label, _objects(text))))


def _result(fields: dict[str, Json], known: frozenset[str] = _MESSAGE_KEYS) -> ToolCall:
    call = read_tool_call(fields, known)
    if fields.get("part_kind") == "retry-prompt":
        return replace(call, result=None, error=call.error or call.result_text)
    if fields.get("type") == "hidden_tool_result" and call.outcome == "unknown":
        return replace(call, result=WITHHELD)
    return call


def _chunks(fields: dict[str, Json]) -> list[Json]:
    """Return the retrieved documents that a message or a block carries beside its content."""
    lists = _CHUNKS.values(fields)
    if fields.get("type") == "web_search_tool_result":
        lists.append(fields.get("content"))
    items = [item for listed in lists for item in _objects(listed)]
    if all(item.keys() >= {"start", "sources"} for item in items):
        # Cohere's citations. Their `text` is the answer's own, and so no source.
        items = [source for item in items for source in _objects(item["sources"])]
    return items if any(chunk.known for chunk in read_chunks(items)) else []


def _objects(value: Json) -> list[dict[str, Json]]:
    return [item for item in as_list(decoded(value or None)) if isinstance(item, dict)]
