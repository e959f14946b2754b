"""Growing and signing the ledger, inside a transaction that holds the write lock.

The signing key is kept outside the database, and only a process that writes logs reads it.
"""

import hmac
import logging
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from agentaudit.shared.errors import SetupError
from agentaudit.shared.ledger.checkpoint import Checkpoint, TrustedKeys, batch_hash
from agentaudit.shared.ledger.leaf import Entry, dump_entry, entry_hash, log_hash
from agentaudit.shared.ledger.merkle import HASH_BYTES, Frontier, subtrees
from agentaudit.shared.store.integrity.stored import last_checkpoint, subtree_hashes
from agentaudit.shared.store.tables import checkpoints, leaves, logs
from agentaudit.shared.system.disk import create_once
from agentaudit.shared.system.settings import Settings

log = logging.getLogger("agentaudit.worker")

# The tree's size and the last log id are each read from two tables, so that rows which someone
# deleted from one of them cannot stop the writing.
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


class Signer:
    """Reads the key, or makes it on first use, and leaves its public half for the readers."""

    def __init__(self, settings: Settings, *, is_throwaway: bool = False) -> None:
        try:
            self._key = Ed25519PrivateKey.generate() if is_throwaway else _private_key(settings)
            if not is_throwaway:
                _publish(self._key, settings)
        except (OSError, ValueError, TypeError, UnsupportedAlgorithm) as error:
            cause = getattr(error, "strerror", "not an Ed25519 key in PEM without a password")
            raise SetupError(
                f"The signing key {settings.signing_key_path} cannot be used ({cause})."
                " Restore it, or check AUDIT_PRIVATE_KEY_DIR and AUDIT_PUBLIC_KEY_DIR."
            ) from None
        self.public_key = self._key.public_key().public_bytes_raw().hex()
        self._public_key_path = settings.public_key_path
        self.has_warned = False  # that the ledger has another signer
        self._hash_key = hmac.digest(self._key.private_bytes_raw(), b"tombstones", "sha256")

    def sign(self, start: int, size: int, root: bytes, batch: str) -> Checkpoint:
        signed_at = datetime.now(UTC).isoformat(timespec="seconds")
        checkpoint = Checkpoint(start, size, root.hex(), batch, signed_at, self.public_key, "")
        return replace(checkpoint, signature=self._key.sign(checkpoint.signed_text()).hex())

    def trusted_keys(self) -> TrustedKeys:
        return TrustedKeys.read_or_empty(self._public_key_path)

    def keyed_hash(self, text: str) -> str:
        """Return a hash that someone with only the database cannot check a guess against."""
        return hmac.digest(self._hash_key, text.encode(), "sha256")[:16].hex()


def require_ledger_key(engine: sa.Engine, settings: Settings) -> None:
    """Raise SetupError unless the ledger's own key is here.

    Under another key, what a command writes would look forged, and match no tombstone.
    """
    with engine.connect() as connection:
        last = last_checkpoint(connection)
    if last and not (
        settings.signing_key_path.exists()
        and last.public_key in TrustedKeys.read(settings.public_key_path)
    ):
        raise SetupError(
            f"The key that signs this ledger is not at {settings.signing_key_path}."
            " Run this where the worker runs, or check AUDIT_PRIVATE_KEY_DIR."
        )


def _private_key(settings: Settings) -> Ed25519PrivateKey:
    fresh = Ed25519PrivateKey.generate().private_bytes(
        pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()
    )
    key = pem.load_pem_private_key(create_once(settings.signing_key_path, fresh), password=None)
    if not isinstance(key, Ed25519PrivateKey):
        raise TypeError
    return key


def _publish(key: Ed25519PrivateKey, settings: Settings) -> None:
    """Add the public key to its file. Earlier keys stay, so what they signed still verifies."""
    public = key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
    if public not in create_once(settings.public_key_path, public, mode=0o644):
        with settings.public_key_path.open("ab") as file:
            file.write(public)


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
