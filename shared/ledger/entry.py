"""Ledger entries: the leaves that are not logs. They are never erased, so none names a person."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter

RemovalKind = Literal["user", "conversation", "log", "prune", "retention", "release"]
RecordKind = Literal["feedback", "review", "hold", "access"]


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


class Record(BaseModel):
    """Seals the salted row whose id is this entry's index."""

    kind: RecordKind
    digest: str
    log: int | None = None


class Evidence(BaseModel):
    """Seals the manifest of an evidence file."""

    kind: Literal["evidence"]
    digest: str


Entry = Removal | Record | Evidence

_ENTRY: TypeAdapter[Entry] = TypeAdapter(Annotated[Entry, Field(discriminator="kind")])


def dump_entry(entry: Entry) -> str:
    return entry.model_dump_json(exclude_defaults=True)


def parse_entry(text: str) -> Entry | None:
    """Return the entry, or None if it is of a kind that a later version added."""
    try:
        return _ENTRY.validate_json(text)
    except ValueError:
        return None
