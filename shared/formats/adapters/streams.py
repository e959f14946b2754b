"""A stream, as far as it was read: its pieces, or its raw text. They are joined into messages."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from agentaudit.shared.formats.adapters import Reader, Translation
from agentaudit.shared.formats.items import Chunks, Ending
from agentaudit.shared.formats.messages import stop_status
from agentaudit.shared.formats.shapes import (
    Shape,
    all_values,
    chunk_list,
    first_value,
    fits,
    shapes,
)
from agentaudit.shared.formats.turns import last_turn, read_chat
from agentaudit.shared.runs.steps import Step
from agentaudit.shared.runs.usage import read_usage
from agentaudit.shared.values.aliases import Aliases, as_list, decoded, if_text, without_empty
from agentaudit.shared.values.jsontext import Json

RANK = 10

_SAMPLE = 5
_INDEX = Aliases("index")
_CALL_PARTS = {
    "id": Aliases("id content_block.id"),
    "name": Aliases("function.name name content_block.name"),
    "arguments": Aliases("function.arguments args delta.partial_json"),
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
    messages: list[Json | _Reply] = []
    beside: dict[str, list[Json]] = {"references": [], "error": [], "unknown": []}
    replies: dict[str, _Reply] = {}  # by id, since parallel branches of a graph interleave
    for piece in map(_without_metadata, pieces):
        shape = _shape_of(piece)
        if shape is None and first_value(piece, "role content") is not None:
            messages.append(to_json(piece))
            replies.clear()
            continue
        if shape is None:
            beside["unknown"] += if_text([to_json(piece)]) or []
            continue
        fields = _read_piece(piece, shape, to_json)
        reply_id = str(fields.get("id") or next(reversed(replies), ""))
        if reply_id not in replies:
            replies[reply_id] = _Reply()
            messages.append(replies[reply_id])
        replies[reply_id].add(fields)
        for name in fields.keys() & beside:
            beside[name].append(fields[name])
    whole = [item.to_json() if isinstance(item, _Reply) else item for item in messages]
    return list(filter(None, whole)), beside


def _without_metadata(piece: Any) -> Any:
    """Return the first of LangGraph's (piece, metadata) pair, and any other piece as it is."""
    if isinstance(piece, tuple | list) and len(piece) == 2 and isinstance(piece[1], dict):
        return piece[0]
    return piece


def _shape_of(piece: Any) -> Shape | None:
    if piece is None or isinstance(piece, str | int | float | list):
        return None
    return next((shape for shape in shapes("piece") if fits(piece, shape)), None)


def _read_piece(piece: Any, shape: Shape, to_json: Callable[[Any], Json]) -> dict[str, Json]:
    fields = {}
    for name in shape.keys() - {"has", "lacks"}:
        if name in ("text", "reasoning", "whole_text"):
            texts = [text for text in all_values(piece, shape[name]) if isinstance(text, str)]
            fields[name] = next(filter(None, texts), "")  # not cleaned: it may be half an emoji
        else:
            fields[name] = to_json(first_value(piece, shape[name]))
    return without_empty(fields)


class _Reply:
    """One model call, in the making."""

    def __init__(self) -> None:
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._blocks: list[Json] = []
        self._calls: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(
            lambda: defaultdict(list)
        )
        self._whole_calls: list[Json] = []
        self._extra: list[Json] = []
        self._usage: dict[str, Json] = {}
        self._model = self._finish = ""

    def add(self, fields: dict[str, Json]) -> None:
        self._add_text(fields)
        self._add_calls(fields)
        self._reasoning.append(fields.get("reasoning", ""))
        self._blocks += as_list(fields.get("block"))
        self._extra += as_list(fields.get("extra"))
        self._model = fields.get("model", self._model)
        self._finish = fields.get("finish", self._finish)
        if "tier" in fields:
            self._usage["service_tier"] = fields["tier"]
        if "searches" in fields:
            self._usage["web_searches"] = len(as_list(fields["searches"]))
        if isinstance(fields.get("usage"), dict):
            self._usage |= {name: count for name, count in fields["usage"].items() if count}

    def _add_text(self, fields: dict[str, Json]) -> None:
        if "whole_text" in fields:
            self._text = [fields["whole_text"]]
        if "opens_reasoning" in fields:
            self._text.append("<think>")
        if "closes_reasoning" in fields:
            self._text.append("</think>")
        text = fields.get("text", "")
        if "may_repeat" in fields and len(self._text) == 1 and text[:-1].startswith(self._text[0]):
            self._text.clear()
        if text:
            self._text.append(text)

    def _add_calls(self, fields: dict[str, Json]) -> None:
        self._whole_calls += as_list(fields.get("tool_calls"))
        if first_value(fields.get("tool_call"), "observation"):
            self._whole_calls.append(fields["tool_call"])
        for call in as_list(fields.get("calls")):
            if isinstance(call, dict):
                parts = self._calls[_INDEX.label(call) or _CALL_PARTS["id"].label(call)]
                for name, aliases in _CALL_PARTS.items():
                    parts[name].append(aliases.label(call))

    def to_json(self) -> dict[str, Json]:
        calls: list[Json] = [
            {
                "id": next(filter(None, parts["id"]), ""),
                "name": next(filter(None, parts["name"]), ""),
                "arguments": "".join(parts["arguments"]) or {},
            }
            for parts in self._calls.values()
        ]
        text = "".join(self._text)
        fields = {
            "content": [*self._blocks, text] if self._blocks else text,
            "reasoning": "".join(self._reasoning),
            "tool_calls": calls + self._whole_calls,
            "usage": self._usage if read_usage(self._usage) else {},
            "annotations": self._extra,
        }
        if not any(fields.values()) and not stop_status(self._finish):
            return {}
        return fields | {"role": "assistant", "model": self._model, "finish_reason": self._finish}
