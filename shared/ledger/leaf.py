"""The canonical form of a leaf: the bytes that are hashed, the same on both databases."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from agentaudit.shared.ledger.merkle import leaf_hash

# Part of the stored format: a later column needs a new heading, not a place in this list.
LOG_HEADING = b"agentaudit log 1\n"
SEALED_FIELDS = (
    "salt",
    "id",
    "position",
    "event_id",
    "created_at",
    "stored_at",
    "scenario_id",
    "scenario_name",
    "conversation_id",
    "user_id",
    "status",
    "model_name",
    "latency_ms",
    "user_input",
    "final_answer",
    "error_message",
    "structured_output",
    "retrieved_chunks",
    "tool_calls",
    "raw_output",
    "usage",
    "metadata",
    "redactions",
)
ENTRY_HEADING = b"agentaudit entry 1\n"


def canonical_text(value: Any) -> str | None:
    """A column's value as the text that is sealed. JSON columns are text already."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, datetime):
        return value.astimezone(UTC).replace(tzinfo=None).isoformat(" ", "microseconds")
    return repr(value)


def log_hash(row: Mapping[str, Any]) -> bytes:
    """Hash a log. Each field is `<length in bytes>:<UTF-8 text>,` and a null is `-,`."""
    parts = [LOG_HEADING]
    for name in SEALED_FIELDS:
        text = canonical_text(row[name])
        if text is None:
            parts.append(b"-,")
        else:
            data = text.encode(errors="surrogateescape")
            parts += (b"%d:" % len(data), data, b",")
    return leaf_hash(b"".join(parts))


def entry_hash(entry: str) -> bytes:
    return leaf_hash(ENTRY_HEADING + entry.encode(errors="surrogateescape"))
