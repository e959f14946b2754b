"""Inserting and deleting the rows of logs, so that long instructions are stored once.

A text stays in its log's row until a second log has it, so one that never repeats costs only its
hash. Then it moves to `shared_text`, until its last log goes. Each leaf seals the text itself.
All of this needs the write lock.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.store.integrity.stored import any_text
from agentaudit.shared.store.tables import logs, shared_texts

MIN_LENGTH = 200  # characters; a shorter text is not worth looking up

_HASH = logs.c.instructions_hash
_SHARED = sa.select(shared_texts).where(shared_texts.c.hash.in_(sa.bindparam("hashes")))
_IN_USE = sa.select(_HASH).where(_HASH.in_(sa.bindparam("hashes"))).distinct()
_CLEAR_COPY = (
    logs.update()
    .where(sa.bindparam("hash") == _HASH, logs.c.instructions == sa.bindparam("text"))
    .values(instructions=None)
)


def insert_logs(connection: sa.Connection, rows: Sequence[Mapping[str, Any]]) -> None:
    """Insert rows that hold their whole instructions."""
    texts = (row["instructions"] for row in rows)
    uses = Counter(text for text in texts if isinstance(text, str) and len(text) >= MIN_LENGTH)
    hashes = {text: _hash_of(text) for text in uses}
    shared = _share(connection, hashes, uses) if uses else {}

    def as_stored(text: str | None) -> dict[str, Any]:
        key = hashes.get(text or "")
        # By the text and not its hash, since the shared one may have been edited.
        is_shared = key in shared and shared[key] == text
        return {"instructions": None if is_shared else text, "instructions_hash": key}

    connection.execute(logs.insert(), [{**row, **as_stored(row["instructions"])} for row in rows])


def delete_logs(connection: sa.Connection, log_ids: Sequence[int]) -> None:
    """Delete the rows, and the shared texts that no other log uses."""
    is_taken = logs.c.id.in_(log_ids)
    theirs = shared_texts.c.hash.in_(sa.select(_HASH).where(is_taken))
    stays = sa.exists().where(
        shared_texts.c.hash == _HASH, logs.c.instructions.is_(None), ~is_taken
    )
    connection.execute(shared_texts.delete().where(theirs, ~stays))
    connection.execute(logs.delete().where(is_taken))


def _share(connection: sa.Connection, hashes: dict[str, int], uses: Counter[str]) -> dict[int, str]:
    """Share the texts that now repeat. Return what is shared under these hashes."""
    with any_text(connection):
        found = connection.execute(_SHARED, {"hashes": list(hashes.values())})
        shared = {row.hash: row.text for row in found}
    if unshared := {key: text for text, key in hashes.items() if key not in shared}:
        in_use = set(connection.scalars(_IN_USE, {"hashes": list(unshared)}))
        new = {key: text for key, text in unshared.items() if key in in_use or uses[text] > 1}
        if rows := [{"hash": key, "text": text} for key, text in new.items()]:
            connection.execute(shared_texts.insert(), rows)
            connection.execute(_CLEAR_COPY, rows)
        shared |= new
    return shared


def _hash_of(text: str) -> int:
    return int.from_bytes(sha256(text.encode()).digest()[:8], signed=True)
