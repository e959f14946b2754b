"""Ledger entries: the leaves that are not logs. They are never erased, so none names a person."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

RemovalKind = Literal["user", "conversation", "log", "prune", "retention"]


class Removal(BaseModel):
    """Says which logs were erased or pruned."""

    removed_at: datetime
    kind: RemovalKind
    logs: dict[int, int]
    """Each log's id and the index of its leaf, so that no other leaf can pass for it."""
    altered: list[int] = []
    """Logs that did not match the ledger when they went: a removal must not hide an edit."""


Entry = Removal

_ENTRY: TypeAdapter[Entry] = TypeAdapter(Annotated[Entry, Field(discriminator="kind")])


def dump_entry(entry: Entry) -> str:
    return entry.model_dump_json(exclude_defaults=True)


def parse_entry(text: str) -> Entry | None:
    """Return the entry, or None if it is of a kind that a later version added."""
    try:
        return _ENTRY.validate_json(text)
    except ValidationError:
        return None
