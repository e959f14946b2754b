"""The ledger's leaves, and the bytes of each that are hashed, the same on both databases.

A leaf is a log or an entry. Entries are never erased, so none names a person.
"""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from agentaudit.shared.ledger.merkle import leaf_hash

# Part of the stored format: a later column needs a new format, not a place in this list.
_FIRST_FIELDS = (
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
LOG_FIELDS = {1: _FIRST_FIELDS, 2: (*_FIRST_FIELDS, "instructions", "steps")}
"""The sealed columns of each leaf format."""
SEALED_FIELDS = LOG_FIELDS[2]
RECORD_FIELDS = ("salt", "id", "kind", "key", "log_id", "value", "created_at", "content")
ENTRY_HEADING = b"agentaudit entry 1\n"

RemovalKind = Literal["user", "conversation", "log", "prune", "retention", "release"]
RecordKind = Literal["feedback", "review", "score", "hold", "policy", "access"]


def canonical_text(value: Any) -> str | None:
    """Return a column's value as the text that is sealed. JSON columns are text already."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, datetime):
        return value.astimezone(UTC).replace(tzinfo=None).isoformat(" ", "microseconds")
    return repr(value)


def leaf_format(row: Mapping[str, Any]) -> int:
    """Return a log's leaf format. Filling or clearing the newer columns changes its hash."""
    if row.get("instructions") is None and row.get("steps") is None:
        return 1
    return 2


def log_hash(row: Mapping[str, Any]) -> bytes:
    version = leaf_format(row)
    return _hash_fields(b"agentaudit log %d\n" % version, LOG_FIELDS[version], row)


def record_digest(row: Mapping[str, Any]) -> str:
    """Return the digest by which an entry seals a note, a hold or a batch of accesses."""
    return _hash_fields(b"agentaudit record 1\n", RECORD_FIELDS, row).hex()


def _hash_fields(heading: bytes, names: Sequence[str], row: Mapping[str, Any]) -> bytes:
    """Hash the fields, each as `<length in bytes>:<UTF-8 text>,` or, if null, as `-,`."""
    parts = [heading]
    for name in names:
        text = canonical_text(row[name])
        if text is None:
            parts.append(b"-,")
        else:
            data = text.encode(errors="surrogateescape")
            parts += (b"%d:" % len(data), data, b",")
    return leaf_hash(b"".join(parts))


def entry_hash(entry: str) -> bytes:
    return leaf_hash(ENTRY_HEADING + entry.encode(errors="surrogateescape"))


class Removal(BaseModel):
    """Says which logs and records were erased or pruned, or which hold was released."""

    removed_at: datetime
    kind: RemovalKind
    logs: dict[int, int]
    """Each log's id and the index of its leaf, so that no other leaf can pass for it."""
    altered: list[int] = []
    """Logs that did not match the ledger when they went: a removal must not hide an edit."""
    records: list[int] = []
    altered_records: list[int] = []
    unverified: dict[int, str] = {}
    """By index, the hash of each leaf whose signer was unknown, for `verify` to judge later."""


class RecordEntry(BaseModel):
    """Seals the salted row whose id is this entry's index."""

    kind: RecordKind
    digest: str
    log: int | None = None


class EvidenceEntry(BaseModel):
    """Seals the manifest of an evidence file. If nobody vouched for it, no file checks by it."""

    kind: Literal["evidence", "unconfirmed"]
    digest: str


Entry = Removal | RecordEntry | EvidenceEntry

_ENTRY: TypeAdapter[Entry] = TypeAdapter(Annotated[Entry, Field(discriminator="kind")])


def dump_entry(entry: Entry) -> str:
    return entry.model_dump_json(exclude_defaults=True)


def parse_entry(text: str) -> Entry | None:
    """Return the entry, or None if it is of a kind that a later version added."""
    try:
        return _ENTRY.validate_json(text)
    except ValueError:
        return None
