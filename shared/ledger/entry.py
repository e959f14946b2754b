"""The entry that a removal leaves in the ledger. It names logs, and never a person."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel

Kind = Literal["user", "conversation", "log", "prune", "retention"]


class Removal(BaseModel):
    removed_at: datetime
    kind: Kind
    logs: dict[int, int]
    """Each log's id and the index of its leaf, so that no other leaf can pass for it."""
    altered: list[int] = []
    """Logs that did not match the ledger when they went: a removal must not hide an edit."""
