"""A checkpoint: the worker's signed word on what it added to the tree."""

from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256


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


def batch_hash(leaf_hashes: Iterable[bytes]) -> str:
    return sha256(b"".join(leaf_hashes)).hexdigest()
