"""Reading the stored tree."""

from collections.abc import Sequence

import sqlalchemy as sa

from agentaudit.shared.ledger.merkle import HASH_BYTES
from agentaudit.shared.tables import leaves

_HASHES = sa.select(leaves.c.leaf_index, leaves.c.hashes).where(
    leaves.c.leaf_index.in_(sa.bindparam("indexes", expanding=True))
)


def subtree_hashes(connection: sa.Connection, parts: Sequence[tuple[int, int]]) -> list[bytes]:
    """The stored hash of each of `merkle.subtrees`.

    A missing or damaged one reads as zeros. Then proofs fail, as they should, but new logs are
    still stored.
    """
    rows = connection.execute(_HASHES, {"indexes": [last for last, _ in parts]})
    stored = {index: hashes for index, hashes in rows if isinstance(hashes, bytes)}
    return [
        stored.get(last, b"")[height * HASH_BYTES :][:HASH_BYTES].ljust(HASH_BYTES, b"\0")
        for last, height in parts
    ]
