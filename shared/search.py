"""The search index: the words of a log, by the log's position."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from agentaudit.shared.event import Event
from agentaudit.shared.shapes import read_chunks, read_tool_calls

_WORD = re.compile(r"\w+")


def document(event: Event) -> str:
    """What is indexed of an event. The worker makes it before it takes the write lock."""
    result = event["agent_result"]
    texts = [event["user_input"], result["answer"], result["error"]]
    texts += (f"{c.name} {c.arguments_text}" for c in read_tool_calls(result["tool_calls"]))
    texts += (f"{c.title} {c.source}" for c in read_chunks(result["references"]))
    return " ".join(_WORD.findall(unicodedata.normalize("NFKC", " ".join(texts)).casefold()))


def add(connection: sa.Connection, documents: Mapping[int, str]) -> None:
    rows = [{"position": position, "words": words} for position, words in sorted(documents.items())]
    connection.execute(sa.text("INSERT INTO log_search VALUES (:position, :words)"), rows)


def remove(connection: sa.Connection, positions: Sequence[int]) -> None:
    rows = [{"position": position} for position in positions]
    connection.execute(sa.text("DELETE FROM log_search WHERE position = :position"), rows)
