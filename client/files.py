"""Files of events, as people save them."""

from collections.abc import Iterator
from typing import BinaryIO

from agentaudit.shared.errors import InvalidEventError
from agentaudit.shared.event import parse_json
from agentaudit.shared.jsontext import Json


def read_events(
    stream: BinaryIO, max_event_bytes: int
) -> Iterator[tuple[int, Json | InvalidEventError]]:
    """Each event's line number, with its JSON or the reason why it cannot be read."""
    for number, line in enumerate(stream, 1):
        if line.strip():
            try:
                yield number, parse_json(line)
            except InvalidEventError as error:
                yield number, error
