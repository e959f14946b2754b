"""A stream, as far as it was read: its pieces, or its raw text. They are joined into messages."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from agentaudit.shared.formats.adapters import Reader, Translation
from agentaudit.shared.formats.items import Chunks, Ending
from agentaudit.shared.formats.messages import stop_status
from agentaudit.shared.formats.shapes import Shape, all_values, chunk_list, first_value, fitting
from agentaudit.shared.formats.turns import last_turn, read_chat
from agentaudit.shared.runs.steps import Step
from agentaudit.shared.runs.usage import read_usage
from agentaudit.shared.values.aliases import (
    as_list,
    decoded,
    display,
    if_text,
    is_empty,
    without_empty,
)
from agentaudit.shared.values.jsontext import Json

RANK = 10

_Parts = defaultdict[str, list[Json]]
_SAMPLE = 5
_CALL_PARTS = {
    "index": "index contentBlockIndex",
    "id": "id content_block.id start.toolUse.toolUseId start.toolResult.toolUseId",
    "name": "function.name name content_block.name start.toolUse.name",
    "arguments": "function.arguments arguments args delta.partial_json delta.toolUse.input",
    "input": "content_block.input",
    "status": "start.toolResult.status",
    "result": "delta.toolResult",
}
_SERVER_SENT = re.compile(
    r"""\ufeff?\s*+(?:(?::|id:|retry:)[^\r\n]*+[\r\n]++)*+  # comments and ids
    (?: event:[ ]?[\w.:-]++[\r\n]++(?:(?::|id:|retry:)[^\r\n]*+[\r\n]++)*+(?:data|event):
      | data:[ ]?(?:\{[ ]?["}]|\[DONE\])
      | data:[^\r\n]*+(?:\r?\n){2,}+(?:data|event|id):
      | [0-9a-k]:["{[][^\r\n]*+\n[0-9a-k]:["{[]  # Vercel AI SDK 4 has codes in place of `data`
    )""",
    re.VERBOSE,
)
_DATA = re.compile(r"(?:^|\r)[\ufeff ]*data:([^\r\n]*)", re.MULTILINE)
_NEXT_OBJECT = re.compile(r'\}\s*(?=\{")')


def read(result: Any, reader: Reader) -> Translation | None:
    pieces = read_pieces(result)
    if pieces is None:
        pieces = result
    elif len(pieces) == 1 and not _is_stream(pieces):  # a whole reply, sent as one event
        return reader.read_inner(pieces)
    if not _is_stream(pieces):
        return None
    messages, beside = _join(pieces, reader.to_json)
    items = last_turn(read_chat(messages), reader.question)
    if beside["unknown"]:
        items.append(Step("other", output=beside["unknown"]))
    for chunks in beside["references"][-1:]:
        items.append(Chunks(chunk_list(chunks)))
    items += [Ending(error=reader.text(error, "agent_result.error")) for error in beside["error"]]
    return Translation(items, is_state=True)


def read_pieces(value: Any) -> list[Json] | None:
    """Return the pieces in a stream's raw text, given whole, as lines or as it was received.

    Returns None for any other value.
    """
    if type(value) is list and value and type(value[0]) in (str, bytes):
        value = _raw_text(value)
    if type(value) is bytes:
        value = value.decode(errors="replace")
    if type(value) is not str:
        return None
    if _SERVER_SENT.match(value):
        return [decoded(data) for data in _DATA.findall(value) if data.strip() != "[DONE]"]
    if not (value.startswith('{"') and _NEXT_OBJECT.search(value)):
        return None
    *objects, last = _NEXT_OBJECT.split(value)
    pieces = [*(decoded(text + "}") for text in objects), decoded(last)]
    return pieces if _is_stream(pieces) else None  # an answer may be JSON Lines too


def _raw_text(parts: list[Any]) -> str | bytes | None:
    if any(type(part) is not type(parts[0]) for part in parts):
        return None
    newline: Any = "\n" if type(parts[0]) is str else b"\n"
    separator = newline[:0] if any(newline in part for part in parts) else newline
    text: str | bytes = separator.join(parts)
    return text


def _is_stream(value: Any) -> bool:
    """Return whether a value is a list of a stream's pieces, with or without whole messages."""
    if not isinstance(value, list):
        return False
    sample = value[:_SAMPLE] + value[_SAMPLE:][-_SAMPLE:]  # earlier turns may come first
    return any(_shape_of(_without_metadata(item)) for item in sample)


def _join(
    pieces: list[Any], to_json: Callable[[Any], Json]
) -> tuple[list[Json], dict[str, list[Json]]]:
    """Return the stream's messages, and each `references`, `error` and `unknown` beside them."""
    messages: list[Json | _StreamedReply] = []
    beside: dict[str, list[Json]] = {"references": [], "error": [], "unknown": []}
    replies: dict[str, _StreamedReply] = {}  # by id, since parallel branches of a graph interleave
    pieces = list(map(_without_metadata, pieces))
    parts = [_read_piece(piece, to_json) for piece in pieces]
    uses = Counter(str(fields.get("id")) for fields in parts if fields)
    for piece, fields in zip(pieces, parts, strict=True):
        if fields is None and first_value(piece, "role content") is not None:
            messages.append(to_json(piece))
            replies.clear()
            continue
        if fields is None:
            beside["unknown"] += if_text([to_json(piece)]) or []
            continue
        latest = next(reversed(replies), "")
        reply_id = str(fields.get("id") or latest)
        if replies and uses[reply_id] == 1 and replies[latest].goes_on_with(fields):
            reply_id = latest
        if reply_id not in replies or ("opens_message" in fields and replies[reply_id].texts[-1]):
            replies[reply_id] = _StreamedReply()
            messages.append(replies[reply_id])
        reply = replies[reply_id]
        reply.add(fields)
        if "messages" in fields and not (reply.texts[-1] or reply.lists["block"]):
            messages += as_list(fields["messages"])
        for name in fields.keys() & beside:
            beside[name].append(fields[name])
    whole = [item.to_json() if isinstance(item, _StreamedReply) else item for item in messages]
    return list(filter(None, whole)), beside


def _without_metadata(piece: Any) -> Any:
    """Return the first of LangGraph's (piece, metadata) pair, and any other piece as it is."""
    if isinstance(piece, tuple | list) and len(piece) == 2 and isinstance(piece[1], dict):
        return piece[0]
    return piece


def _shape_of(piece: Any) -> Shape | None:
    if piece is None or isinstance(piece, str | int | float | list):
        return None
    return next(fitting("piece", piece), None)


def _read_piece(piece: Any, to_json: Callable[[Any], Json]) -> dict[str, Json] | None:
    shape = _shape_of(piece)
    if shape is None:
        return None
    fields = {}
    inner = first_value(piece, shape.get("within", "."))
    for name in shape.keys() - {"has", "lacks", "within"}:
        found = all_values(inner if shape[name].startswith(".") else piece, shape[name])
        if name in ("text", "reasoning", "whole_text"):
            texts = (text for text in found if isinstance(text, str))
            fields[name] = next(filter(None, texts), "")  # not cleaned: it may be half an emoji
        elif found := [value for value in found if not is_empty(value)]:
            fields[name] = to_json(found[0])
    return without_empty(fields)


class _StreamedReply:
    """One model call, in the making."""

    def __init__(self) -> None:
        self.texts: list[list[str]] = [[]]  # the pieces of each block of text
        self.lists: defaultdict[str, list[Json]] = defaultdict(list)  # by the field of a piece
        self._usage: dict[str, Json] = {}

    def goes_on_with(self, fields: dict[str, Json]) -> bool:
        """Return whether a piece is of this reply, though it has an id of its own."""
        says_more = fields.keys() & {"text", "reasoning", "calls"}
        return "loose_id" in fields and not (self.lists["finish"] and says_more)

    def add(self, fields: dict[str, Json]) -> None:
        self._add_text(fields)
        for part in as_list(fields.get("parts")):
            if texts := all_values(part, "text"):
                said = self.lists["reasoning"] if part.get("thought") else self.texts[-1]
                said.extend(map(display, texts))
            else:
                self.lists["block"].append(part)
                self.texts.append([])
        for name, value in fields.items():
            self.lists[name] += as_list(value)
        if "tier" in fields:
            self._usage["service_tier"] = fields["tier"]
        if "searches" in fields:
            self._usage["web_searches"] = len(as_list(fields["searches"]))
        if isinstance(fields.get("usage"), dict):
            self._usage |= {name: count for name, count in fields["usage"].items() if count}

    def _add_text(self, fields: dict[str, Json]) -> None:
        if "whole_text" in fields:
            self.texts = [[fields["whole_text"]]]
        if "opens_text" in fields:
            self.texts.append([])
        said, text = self.texts[-1], fields.get("text", "")
        if "opens_reasoning" in fields:
            said.append("<think>")
        if "closes_reasoning" in fields:
            said.append("</think>")
        if "may_repeat" in fields and len(said) == 1 and text[:-1].startswith(said[0]):
            said.clear()
        if text:
            said.append(text)

    def to_json(self) -> dict[str, Json]:
        lists = self.lists
        blocks = [*lists["block"], *filter(None, map("".join, self.texts))]
        answered = [call for call in lists["tool_call"] if first_value(call, "observation")]
        fields = {
            "content": blocks,
            "reasoning": "".join(lists["reasoning"]),
            "tool_calls": _join_calls(lists["calls"]) + lists["tool_calls"] + answered,
            "usage": self._usage if read_usage(self._usage) else {},
            **{name: lists[name] for name in ("citations", "executed_tools")},
            "extra": list({display(one): one for one in lists["extra"]}.values()),  # some repeat it
        }
        model, finish = (next(reversed(lists[name]), "") for name in ("model", "finish"))
        if not any(fields.values()) and not stop_status(finish):
            return {}
        return fields | {"role": "assistant", "model": model, "finish_reason": finish}


def _join_calls(fragments: list[Json]) -> list[Json]:
    """A fragment goes on with the latest call of its index, or else of its id, or else of all."""
    calls: list[_Parts] = []
    latest: dict[str, _Parts] = {}
    for fragment in fragments:
        new = without_empty({name: first_value(fragment, at) for name, at in _CALL_PARTS.items()})
        keys = [f"{name} {new[name]}" for name in ("index", "id") if name in new] or [""]
        call = latest.get(keys[0]) or (None if "name" in new else latest.get(keys[-1]))
        if not call or _is_another(new, call):
            calls.append(call := defaultdict(list))
        latest |= dict.fromkeys([*keys, ""], call)
        for name, value in new.items():
            call[name].append(value)
    return [
        {name: call[name][0] for name in ("id", "name", "status") if call[name]}
        | {"arguments": "".join(map(display, call["arguments"] or call["input"])) or {}}
        | {"result": [block for blocks in call["result"] for block in as_list(blocks)] or None}
        for call in calls
    ]


def _is_another(new: dict[str, Json], call: _Parts) -> bool:
    """Some servers give all parallel calls one index, and some give them no ids either."""
    if "name" not in new or not call["name"]:
        return False
    if "id" in new and call["id"]:
        return bool(new["id"] != call["id"][0])
    is_whole = isinstance(decoded(new.get("arguments")), dict) and bool(call["arguments"])
    return is_whole or new["name"] != call["name"][0]
