"""Growing the ledger, inside a transaction that holds the write lock."""

import logging
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.ledger.checkpoint import batch_hash
from agentaudit.shared.ledger.entry import Entry, dump_entry
from agentaudit.shared.ledger.leaf import entry_hash, log_hash
from agentaudit.shared.ledger.merkle import HASH_BYTES, Frontier, subtrees
from agentaudit.shared.store.integrity.tree import subtree_hashes
from agentaudit.shared.store.tables import checkpoints, leaves, logs
from agentaudit.worker.signing import Signer

log = logging.getLogger("agentaudit.worker")

# Each figure comes from two tables, so that rows edited behind our back cannot stop the writing.
_HEAD: sa.Executable = sa.select(
    *(
        sa.select(
            sa.cast(sa.func.coalesce(sa.func.max(column), 0), sa.BigInteger)
        ).scalar_subquery()
        for column in (checkpoints.c.size, logs.c.id, leaves.c.log_id)
    ),
    sa.select(sa.func.coalesce(sa.func.max(leaves.c.leaf_index), -1) + 1).scalar_subquery(),
    sa.select(checkpoints.c.public_key != sa.bindparam("key"))
    .order_by(checkpoints.c.size.desc())
    .limit(1)
    .scalar_subquery(),
)


class Ledger:
    """Adds leaves. Call `seal` before the transaction commits."""

    def __init__(self, connection: sa.Connection, signer: Signer) -> None:
        self._connection = connection
        self._signer = signer
        head = connection.execute(_HEAD, {"key": signer.public_key}).one()
        signed_size, last_row, last_leaf, size, by_another_key = head
        if by_another_key and not signer.has_warned:
            signer.has_warned = True
            log.warning(
                "The ledger was last signed by another key than this one. Storing goes on. Give"
                " all workers the same signing.key, and keep earlier public keys in signing.pub."
            )
        self._start: int = max(size, signed_size)
        self._tree = Frontier(self._start, subtree_hashes(connection, subtrees(0, self._start)))
        self._leaves: list[dict[str, Any]] = []
        self.next_log_id: int = max(last_row, last_leaf) + 1
        """An erased log keeps its leaf, so its id is never given again."""

    @property
    def size(self) -> int:
        """The number of leaves, and so the index of the next."""
        return self._tree.size

    def add_log(self, row: Mapping[str, Any]) -> None:
        self._add(log_hash(row), log_id=row["id"], entry=None)
        self.next_log_id = row["id"] + 1

    def add_entry(self, entry: Entry) -> int:
        """Add a leaf that holds the entry, and return its index."""
        text = dump_entry(entry)
        self._add(entry_hash(text), log_id=None, entry=text)
        return self._tree.size - 1

    def seal(self) -> None:
        """Store the added leaves, if there are any, with their signed checkpoint."""
        if not self._leaves:
            return
        batch = batch_hash(leaf["hashes"][:HASH_BYTES] for leaf in self._leaves)
        checkpoint = self._signer.sign(self._start, self._tree.size, self._tree.root(), batch)
        self._connection.execute(leaves.insert(), self._leaves)
        self._connection.execute(checkpoints.insert(), vars(checkpoint))

    def _add(self, leaf: bytes, **columns: Any) -> None:
        index = self._tree.size
        self._leaves.append({"leaf_index": index, "hashes": self._tree.append(leaf), **columns})
