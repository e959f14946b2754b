"""A checkpoint, in which the worker signs what it added to the tree, and the keys that check it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Self

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from agentaudit.shared.errors import SetupError
from agentaudit.shared.ledger.merkle import root_from_path

_PEM = re.compile(rb"-----BEGIN PUBLIC KEY-----[^-]+-----END PUBLIC KEY-----")
_SIGNATURE = re.compile("[0-9a-f]{128}")


@dataclass(frozen=True)
class Checkpoint:
    """Says that the signer added the leaves [start, size), after which the tree had this root.

    Every transaction signs one. So no log is ever unsealed, and a leaf that someone slips in
    lies in no signed range, however many checkpoints follow. `batch` is the hash of those
    leaves alone, so that damage elsewhere casts no doubt on them. Hashes and keys are in hex.
    """

    start: int
    size: int
    root: str
    batch: str
    signed_at: str
    public_key: str
    signature: str

    def signed_text(self) -> bytes:
        fields = (self.start, self.size, self.root, self.batch, self.signed_at)
        lines = ("agentaudit checkpoint 1", *fields)
        return "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace")

    def includes(self, index: int, leaf_hash: bytes, path: Sequence[bytes]) -> bool:
        """Say whether an inclusion proof leads from this leaf to the root."""
        root = root_from_path(leaf_hash, index, self.size, path)
        return root is not None and root.hex() == self.root


def batch_hash(leaf_hashes: Iterable[bytes]) -> str:
    return sha256(b"".join(leaf_hashes)).hexdigest()


class TrustedKeys:
    """The public keys whose signatures count. They come from a file, never from the database."""

    def __init__(self, keys: Iterable[Ed25519PublicKey] = ()) -> None:
        self._keys = {key.public_bytes_raw().hex(): key for key in keys}

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            found = [load_pem_public_key(block) for block in _PEM.findall(path.read_bytes())]
            if keys := [key for key in found if isinstance(key, Ed25519PublicKey)]:
                return cls(keys)
            raise ValueError
        except (OSError, ValueError, UnsupportedAlgorithm) as error:
            cause = getattr(error, "strerror", "no Ed25519 public key in PEM")
            raise SetupError(
                f"The public key {path} cannot be used ({cause})."
                " Restore it, or check AUDIT_PUBLIC_KEY_DIR."
            ) from None

    @classmethod
    def read_or_empty(cls, path: Path) -> Self:
        try:
            return cls.read(path)
        except SetupError:
            return cls()

    @classmethod
    def named_by(cls, checkpoint: Checkpoint) -> Self:
        """Trust the key of a checkpoint that the user vouches for. Raises ValueError."""
        return cls([Ed25519PublicKey.from_public_bytes(bytes.fromhex(checkpoint.public_key))])

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, public_key: object) -> bool:
        return public_key in self._keys

    def have_signed(self, checkpoint: Checkpoint) -> bool:
        """Check the signature. The fields may hold anything that an editor can write."""
        key, signature = self._keys.get(checkpoint.public_key), checkpoint.signature
        if not (key and isinstance(signature, str) and _SIGNATURE.fullmatch(signature)):
            return False
        try:
            key.verify(bytes.fromhex(signature), checkpoint.signed_text())
        except InvalidSignature:
            return False
        return type(checkpoint.start) is int and type(checkpoint.size) is int
