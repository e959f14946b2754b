"""Files of events, as people save them: one a line, pretty-printed, or in one JSON array.

Memory holds about one event. A bad event is reported and stepped over, so its neighbours go in.
"""

import io
import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO

from agentaudit.shared.errors import EventTooLargeError, InvalidEventError
from agentaudit.shared.event.decoding import decode_stream
from agentaudit.shared.event.parsing import DECODER, syntax_error, too_deep_error
from agentaudit.shared.event.text import has_surrogate
from agentaudit.shared.jsontext import Json

_BLOCK = 64 * 1024
_LOOK_AHEAD = 256
_ESCAPE_GROWTH = 3  # as \u escapes, an event's text is up to this many times its size
_REMARKS = ("#", "//", "```")
_PACKED = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip or Excel", b"\x28\xb5\x2f\xfd": "zstd"}

_BETWEEN_EVENTS = re.compile(r"[\s,\ufeff\u200b\x00\x1a]*")
_ARRAY_OF_EVENTS = re.compile(r'\[(?:\s*(?:[\w.+-]+|"[^"\n]*")\s*,)*[ \t]*[{\]\n]')
_AFTER_EVENT = re.compile(r'[^\S\n]*(?:[\n{\]\ufeff\u200b\x00\x1a]|\Z|,(?!\s*"[^"\n]*"\s*:))')
_EVENT_START = re.compile(r'\{\s*"(?:event_id|scenario_id|scenario_name|user_input|agent_result)"')
_NEXT_MEMBER = re.compile(r'\s*(?:,\s*\{\s*"|\]\s*\Z|\][ \t]*\n)')
_STRAY_WORD = re.compile(r'[^\n"{}\[\],]+')
_EDGE = re.compile(r"[}\]][\s,\]{]*$|\[?\s*(?:\{|$)")  # a line between pretty-printed events
_TOKEN = re.compile(r'\\["\\]|["{}\[\],\n]')
_REST_OF_LINE = re.compile(r"[^\n]*")
_BLANK = re.compile(r"[\s\ufeff]*")


def read_events(
    stream: BinaryIO, max_event_bytes: int
) -> Iterator[tuple[int, Json | InvalidEventError]]:
    """The line on which each event starts, with its JSON or the reason why it cannot be read.

    The JSON is not yet checked or cleaned: hand it to `Intake.from_outside`.
    """
    read = getattr(stream, "read1", stream.read)  # read1 does not wait for a pipe to fill
    start = read(_BLOCK)
    for signature, kind in _PACKED.items():
        if start.startswith(signature):
            yield 1, InvalidEventError(f"this is a {kind} file; unpack it, or save it as JSON")
            return
    blocks = chain([start], iter(lambda: read(_BLOCK), b"")) if start else iter(())
    text = _Text(decode_stream(filter(None, blocks), max_event_bytes))
    array_line = 0  # where the open array began
    while text.skip(_BETWEEN_EVENTS):
        line, first = text.line, text.buffer[text.position]
        if first == "[" and _ARRAY_OF_EVENTS.match(text.ahead()):
            array_line = line
            text.advance(text.position + 1)
        elif first in "#/`" and text.ahead().startswith(_REMARKS):
            text.skip(_REST_OF_LINE)
        elif first == "]" and array_line:
            array_line = 0
            text.advance(text.position + 1)
        else:
            yield line, _read_event(text, max_event_bytes, in_array=bool(array_line))
    if array_line:
        cause = f"the file ends inside the array begun on line {array_line}; it may be cut short"
        yield text.line, InvalidEventError(cause)


class _Text:
    """A window on a stream of text, which knows its line and column."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self.buffer = ""
        self.position = 0
        self.line = 1
        self.column = 0
        self._pieces = pieces
        self._newlines = io.IncrementalNewlineDecoder(None, translate=True)

    @property
    def held(self) -> int:
        return len(self.buffer) - self.position

    def read_more(self, wanted: int = 1) -> bool:
        """Add `wanted` characters, or fewer if an event may have ended. False at the end."""
        pieces = []
        for piece in self._pieces:
            pieces.append(piece := self._newlines.decode(piece))
            wanted -= len(piece)
            if wanted <= 0 or piece.endswith("}\n"):
                break
        more = "".join(pieces)
        if more:
            self.buffer = self.buffer[self.position :] + more
            self.position = 0
        return bool(more)

    def ahead(self, offset: int = 0) -> str:
        """The next few characters, without waiting for more than the rest of a line."""
        while True:
            start = self.position + offset
            text = self.buffer[start : start + _LOOK_AHEAD]
            if len(text) == _LOOK_AHEAD or "\n" in text or not self.read_more():
                return text

    def place(self, position: int) -> tuple[int, int]:
        """The line and the column, from 0, of a position that is still ahead."""
        last = self.buffer.rfind("\n", self.position, position)
        if last < 0:
            return self.line, self.column + position - self.position
        return self.line + self.buffer.count("\n", self.position, position), position - last - 1

    def advance(self, position: int) -> None:
        self.line, self.column = self.place(position)
        self.position = position

    def skip(self, run: re.Pattern[str]) -> bool:
        """Pass a run of characters. False if nothing follows it."""
        while True:
            if match := run.match(self.buffer, self.position):
                self.advance(match.end())
            if self.held:
                return True
            if not self.read_more():
                return False

    def next_line(self) -> str:
        """Move to the text of the next line that has any, and give its start. "" at the end."""
        self.skip(_REST_OF_LINE)
        self.skip(_BLANK)
        return self.ahead().partition("\n")[0]

    def next_token(self) -> str:
        """Move to the next mark of syntax or line end, and say which. "" at the end."""
        while not (token := _TOKEN.search(self.buffer, self.position)):
            self.advance(max(self.position, len(self.buffer) - 1))  # it may begin an escape
            if not self.read_more():
                self.advance(len(self.buffer))
                return ""
        self.advance(token.start())
        return token[0]


def _read_event(text: _Text, limit: int, *, in_array: bool) -> Json | InvalidEventError:
    line = text.line
    parsed = _parse(text, limit)
    if isinstance(parsed, InvalidEventError):
        unreadable = has_surrogate(text.ahead().partition("\n")[0])
        broken = not isinstance(parsed, EventTooLargeError)
        last_line = _step_over(text, in_array=in_array, broken=broken)
        if unreadable and broken:
            return _encoding_error()
        if last_line > line:
            return type(parsed)(f"{parsed.cause} (lines {line} to {last_line} are left out)")
        return parsed
    value, length = parsed
    unreadable = has_surrogate(text.buffer[text.position : text.position + length])
    text.advance(text.position + length)
    return _encoding_error() if unreadable else value


def _parse(text: _Text, limit: int) -> tuple[Json, int] | InvalidEventError:
    """The value that starts here, and its length."""
    while True:
        try:
            value, end = DECODER.raw_decode(text.buffer, text.position)
        except RecursionError:
            return too_deep_error()
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated") or len(text.buffer) - error.pos < 16:
                if text.held > limit * _ESCAPE_GROWTH:
                    cause = f"the event is over the limit of {limit} bytes (AUDIT_MAX_EVENT_BYTES)"
                    return EventTooLargeError(cause)
                if text.read_more(min(text.held, limit)):  # doubling keeps the retries linear
                    continue
            return _syntax_error(text, error.msg, error.pos)
        if end > len(text.buffer) - 3 and type(value) is not dict and text.read_more():
            continue  # a number may go on
        length = end - text.position
        if not _AFTER_EVENT.match(text.ahead(length)):
            return _syntax_error(text, "more text follows the value", text.position + length)
        return value, length


def _syntax_error(text: _Text, problem: str, position: int) -> InvalidEventError:
    # The parser reads a line that was cut short on into the next event, and faults that one.
    line_end = text.buffer.find("\n", text.position, position)
    if line_end >= 0:
        following = text.buffer[line_end : line_end + _LOOK_AHEAD].lstrip("\n")
        if following[:1] in ("", "{") or _EVENT_START.match(following.lstrip()):
            problem, position = "the line ends before the event does", line_end
    before = text.buffer[max(0, position - _LOOK_AHEAD) : position]
    if before.rstrip().endswith(",") and text.buffer.startswith(("}", "]"), position):
        problem = "remove the comma before the closing bracket"
    line, column = text.place(position)
    return syntax_error(problem, line, column + 1)


def _step_over(text: _Text, *, in_array: bool, broken: bool) -> int:
    """Move past an event that cannot be parsed, and return its last line.

    Its brackets and quotes may not pair up, so layout is trusted where there is any: the event
    ends before the next line that is indented no further than it was.
    """
    last_line, margin, opening = text.line, text.column, text.ahead()
    if in_array and _step_over_member(text, broken=broken):
        return last_line
    line = text.next_line()
    if opening[0] not in "{[" or _EVENT_START.match(line):
        return last_line
    closing = "}" if opening[0] == "{" else "]"
    pretty = opening.startswith("{\n") and line.startswith('"')
    # JSON printed with no indentation has only its brackets to go by.
    unindented = pretty and text.column <= margin
    depth = 1
    while line:
        if unindented and not line.startswith('{"'):
            depth += line.rstrip().endswith(("{", "[")) - line.startswith(("}", "]"))
            ends = depth == 0
        elif text.column > margin or line[0] == '"' or (pretty and not _EDGE.match(line)):
            ends = False
        elif not (ends := line[0] == closing):
            break
        last_line = text.line
        if ends:
            text.advance(text.position + 1)
            break
        line = text.next_line()
    return last_line


def _step_over_member(text: _Text, *, broken: bool) -> bool:
    """Move to an array's next member if it is on this line; else to the line's end, and say so."""
    if word := _STRAY_WORD.match(text.ahead()):
        text.advance(text.position + word.end())
        return True
    depth, quoted, previous = 0, False, ""
    own = _EVENT_START.match(text.ahead())
    while (token := text.next_token()) not in ("", "\n"):
        # Its brackets may be wrong, so it also ends where a member opens in the same way.
        if broken and token == "{" and previous in (",", "}"):
            start = _EVENT_START.match(text.ahead())
            if start and (previous == "}" or not own or own[0] == start[0]):
                return True
        text.advance(text.position + len(token))
        previous = token
        if token == '"':
            quoted = not quoted
        elif not quoted and token in "{}[]":
            depth += 1 if token in "{[" else -1
            if depth <= 0 and (not broken or _NEXT_MEMBER.match(text.ahead())):
                return True
    return False


def _encoding_error() -> InvalidEventError:
    return InvalidEventError("the text is not UTF-8, UTF-16 or GBK; save the file as UTF-8")
