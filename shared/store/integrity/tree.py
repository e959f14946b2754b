"""Reading the stored tree."""

from collections.abc import Mapping, Sequence
from itertools import chain

import sqlalchemy as sa

from agentaudit.shared.ledger.merkle import HASH_BYTES, root_of, siblings, subtrees
from agentaudit.shared.store.integrity.stored import any_text
from agentaudit.shared.store.rows import among
from agentaudit.shared.store.tables import leaves


def subtree_hashes(connection: sa.Connection, parts: Sequence[tuple[int, int]]) -> list[bytes]:
    """Return the stored hash of each of `merkle.subtrees`.

    A missing or damaged one reads as zeros. Then proofs fail, as they should, but new logs are
    still stored.
    """
    wanted = among(connection, leaves.c.leaf_index, list({last for last, _ in parts}))
    query = sa.select(leaves.c.leaf_index, leaves.c.hashes).where(wanted)
    with any_text(connection):
        rows = connection.execute(query).all()
    stored = {index: hashes for index, hashes in rows if isinstance(hashes, bytes)}
    return [
        stored.get(last, b"")[height * HASH_BYTES :][:HASH_BYTES].ljust(HASH_BYTES, b"\0")
        for last, height in parts
    ]


def inclusion_path(connection: sa.Connection, index: int, size: int) -> list[bytes]:
    """Return the proof that a leaf is in the tree of `size` leaves."""
    return inclusion_paths(connection, {index: size})[index]


def inclusion_paths(connection: sa.Connection, sizes: Mapping[int, int]) -> dict[int, list[bytes]]:
    """Return several leaves' proofs by one query. `sizes` gives each leaf's size of tree."""
    ranges = {index: siblings(index, size) for index, size in sizes.items()}
    groups = {one: subtrees(*one) for one in set(chain.from_iterable(ranges.values()))}
    hashes = iter(subtree_hashes(connection, list(chain.from_iterable(groups.values()))))
    roots = {one: root_of([next(hashes) for _ in group]) for one, group in groups.items()}
    return {index: [roots[one] for one in path] for index, path in ranges.items()}
