"""A checkpoint: the worker's signed word on what it added to the tree."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Checkpoint:
    """Says that the signer added the leaves [start, size), after which the tree had this root.

    Every transaction signs one. So no log is ever unsealed, and a leaf that someone slips in
    lies in no signed range, however many checkpoints follow. Hashes and keys are in hex.
    """

    start: int
    size: int
    root: str
    signed_at: str
    public_key: str
    signature: str

    def signed_text(self) -> bytes:
        lines = ("agentaudit checkpoint 1", self.start, self.size, self.root, self.signed_at)
        return "".join(f"{line}\n" for line in lines).encode(errors="replace")
