"""Files of JSON values, as people save them: one a line, pretty-printed, or in one array.

Memory holds about one value. A bad one is reported and skipped, so that its neighbours go in.
"""

import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from agentaudit.shared.errors import EventTooLargeError, InvalidEventError
from agentaudit.shared.files.text import encoding_error
from agentaudit.shared.values.jsontext import Json
from agentaudit.shared.values.parsing import DECODER, syntax_error, too_deep_error
from agentaudit.shared.values.text import has_surrogate

_LOOK_AHEAD = 256
_ESCAPE_GROWTH = 3  # as \u escapes, an event's text is up to this many times its size

_CONTENT = re.compile(r"[^\s,\ufeff\u200b\x00\x1a]")
_LINE_END = re.compile(r"\n")
_COMMENT = re.compile("#|//|```")
_ARRAY_START = re.compile(r"\[\s*[{\]]")
_AFTER_VALUE = re.compile(r'[^\S\n]*(?:[\n{\]\ufeff\u200b\x00\x1a]|\Z|,(?!\s*"[^"\n]*"\s*:))')
_TRAILING_COMMA = re.compile(r",\s*[}\]]\Z")
_EVENT_START = r'\{\s*"(?:event_id|scenario_id|scenario_name|user_input|agent_result)"'


class Parsed(NamedTuple):
    """A value or why it cannot be read, the line on which it starts, and which array it is in."""

    line: int
    value: Json | InvalidEventError
    array: int = 0


def read_values(pieces: Iterable[str], max_bytes: int) -> Iterator[Parsed]:
    text = _TextCursor(pieces)
    arrays = 0
    array_line = 0  # where the open array began
    try:
        while text.skip_to(_CONTENT):
            if text.starts_with(_COMMENT):
                text.skip_to(_LINE_END)
            elif text.starts_with(_ARRAY_START):
                arrays, array_line = arrays + 1, text.line
                text.advance(text.position + 1)
            elif array_line and text.buffer[text.position] == "]":
                array_line = 0
                text.advance(text.position + 1)
            else:
                yield Parsed(text.line, _read_value(text, max_bytes, bool(array_line)), arrays)
    except InvalidEventError as error:
        yield Parsed(text.line, error)
    if array_line:
        cause = f"the file ends inside the array begun on line {array_line}; it may be cut short"
        yield Parsed(text.line, InvalidEventError(cause))


class _TextCursor:
    """The part of a stream of text that is being read, and its place in the whole."""

    def __init__(self, pieces: Iterable[str]) -> None:
        self.buffer = ""
        self.position = 0
        self.line = 1
        self.column = 0
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        self._pieces = map(newlines.decode, pieces)

    def read_more(self, wanted: int = 1) -> bool:
        """Add at least `wanted` characters, or all that are left. Return False if none were."""
        pieces = []
        for piece in self._pieces:
            pieces.append(piece)
            wanted -= len(piece)
            if wanted <= 0:
                break
        if any(pieces):
            self.buffer = self.buffer[self.position :] + "".join(pieces)
            self.position = 0
        return any(pieces)

    def place(self, position: int) -> tuple[int, int]:
        """Return the line, and the column from 0, of a position that is still ahead."""
        newline = self.buffer.rfind("\n", self.position, position)
        if newline < 0:
            return self.line, self.column + position - self.position
        return self.line + self.buffer.count("\n", self.position, position), position - newline - 1

    def advance(self, position: int) -> None:
        self.line, self.column = self.place(position)
        self.position = position

    def starts_with(self, pattern: re.Pattern[str]) -> bool:
        return bool(pattern.match(self.buffer, self.position))

    def skip_to(self, pattern: re.Pattern[str]) -> bool:
        """Move to the pattern's next match, or to the end. Return whether it was found."""
        while True:
            match = pattern.search(self.buffer, self.position)
            undecided = max(self.position, len(self.buffer) - _LOOK_AHEAD)
            if not match or match.start() >= undecided:
                self.advance(undecided)
                if self.read_more():
                    continue
            self.advance(match.start() if match else len(self.buffer))
            return bool(match)


def _read_value(text: _TextCursor, max_bytes: int, in_array: bool) -> Json | InvalidEventError:
    first_line = text.line
    try:
        value, end = _parse(text, max_bytes)
    except InvalidEventError as error:
        _skip_value(text, in_array)
        if text.line == first_line:
            return error
        return type(error)(f"{error.cause} (lines {first_line} to {text.line} are left out)")
    is_readable = not has_surrogate(text.buffer[text.position : end])
    text.advance(end)
    return value if is_readable else encoding_error()


def _parse(text: _TextCursor, max_bytes: int) -> tuple[Json, int]:
    """Return the value that starts here, and where it ends."""
    while True:
        problem = ""
        try:
            value, end = DECODER.raw_decode(text.buffer, text.position)
        except RecursionError:
            raise too_deep_error() from None
        except json.JSONDecodeError as error:
            problem, end = error.msg, error.pos
        if problem.startswith("Unterminated") or len(text.buffer) - end < _LOOK_AHEAD:
            held = len(text.buffer) - text.position
            if held > max_bytes * _ESCAPE_GROWTH:
                cause = f"the event is over the limit of {max_bytes} bytes (AUDIT_MAX_EVENT_BYTES)"
                raise EventTooLargeError(cause)
            if text.read_more(min(held, max_bytes)):  # doubling keeps the retries linear
                continue
        if not problem and _AFTER_VALUE.match(text.buffer, end):
            return value, end
        # The parser reads a line that was cut short on into the next value, and faults that one.
        following = _next_value(text, in_array=False).search(text.buffer, text.position + 1)
        if problem and following and following.start() < end:
            problem, end = "the line ends before the event does", following.start()
        if problem and _TRAILING_COMMA.search(text.buffer, max(0, end - _LOOK_AHEAD), end + 1):
            problem = "remove the comma before the closing bracket"
        line, column = text.place(end)
        raise syntax_error(problem or "more text follows the value", line, column + 1)


def _skip_value(text: _TextCursor, in_array: bool) -> None:
    pattern = _next_value(text, in_array)
    text.advance(text.position + 1)
    text.skip_to(pattern)


def _next_value(text: _TextCursor, in_array: bool) -> re.Pattern[str]:
    """Return a pattern for what follows a value whose brackets and quotes may not pair up.

    Layout is trusted: the next value is on a line that is indented no further than this one.
    """
    margin = min(text.column, _LOOK_AHEAD // 2)
    if text.buffer.startswith("{\n", text.position):
        return re.compile(rf'\n[ \t]{{0,{margin}}}[^\s"}}]|\n[ \t]*{_EVENT_START}')
    pattern = rf"\n[ \t]{{0,{margin}}}\S|\n[ \t]*{_EVENT_START}|\n\Z"
    if in_array:
        pattern += rf"|,[ \t]*{_EVENT_START}|\]\s*\Z"
    return re.compile(pattern)
