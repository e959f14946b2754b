"""The public keys whose signatures count. They come from a file, never from the database."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from agentaudit.shared.errors import SetupError
from agentaudit.shared.ledger.checkpoint import Checkpoint

_PEM = re.compile(rb"-----BEGIN PUBLIC KEY-----[^-]+-----END PUBLIC KEY-----")
_SIGNATURE = re.compile("[0-9a-f]{128}")


class TrustedKeys:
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
