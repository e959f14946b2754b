"""Reading the stored tree."""

from collections.abc import Sequence

import sqlalchemy as sa

from agentaudit.shared.ledger.merkle import HASH_BYTES, root_of, siblings, subtrees
from agentaudit.shared.store.integrity.stored import any_text
from agentaudit.shared.store.tables import leaves

_HASHES = sa.select(leaves.c.leaf_index, leaves.c.hashes).where(
    leaves.c.leaf_index.in_(sa.bindparam("indexes", expanding=True))
)


def subtree_hashes(connection: sa.Connection, parts: Sequence[tuple[int, int]]) -> list[bytes]:
    """The stored hash of each of `merkle.subtrees`.

    A missing or damaged one reads as zeros. Then proofs fail, as they should, but new logs are
    still stored.
    """
    with any_text(connection):
        rows = connection.execute(_HASHES, {"indexes": [last for last, _ in parts]}).all()
    stored = {index: hashes for index, hashes in rows if isinstance(hashes, bytes)}
    return [
        stored.get(last, b"")[height * HASH_BYTES :][:HASH_BYTES].ljust(HASH_BYTES, b"\0")
        for last, height in parts
    ]


def inclusion_path(connection: sa.Connection, index: int, size: int) -> list[bytes]:
    """The proof that a leaf is in the tree of `size` leaves, in one query."""
    groups = [subtrees(start, end) for start, end in siblings(index, size)]
    hashes = iter(subtree_hashes(connection, [part for group in groups for part in group]))
    return [root_of([next(hashes) for _ in group]) for group in groups]
