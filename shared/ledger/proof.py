"""One log with its proof: a file that anyone can check with only the public key."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from agentaudit.shared.ledger.checkpoint import Checkpoint
from agentaudit.shared.ledger.leaf import LOG_FIELDS, leaf_format, log_hash
from agentaudit.shared.ledger.merkle import root_from_path
from agentaudit.shared.ledger.trust import TrustedKeys


class Proof(BaseModel):
    """A log, the path from its leaf to a root, and the signed checkpoint of that root."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    format: Literal["agentaudit proof 1"] = "agentaudit proof 1"
    log: dict[str, str | None] = Field(description="Each sealed field, as the text that is hashed")
    leaf_index: int
    path: list[Annotated[str, Field(pattern="^[0-9a-f]{64}$")]] = Field(
        description="The inclusion proof of RFC 9162, section 2.1.3, in hex"
    )
    checkpoint: Checkpoint

    @classmethod
    def read(cls, data: bytes) -> Self:
        """Raises ValueError."""
        proof = cls.model_validate_json(data.decode("utf-8-sig"))
        json.loads(data, object_pairs_hook=_refuse_repeats)
        return proof

    def flaw(self, keys: TrustedKeys) -> str | None:
        """Why this proves nothing, or None if the log is as it was signed."""
        checkpoint = self.checkpoint
        if checkpoint.public_key not in keys:
            return "it names another key than the one given"
        if not keys.have_signed(checkpoint):
            return "its signature is wrong"
        if not checkpoint.start <= self.leaf_index < checkpoint.size:
            return "its checkpoint did not add this leaf"
        if self.log.keys() != set(LOG_FIELDS[leaf_format(self.log)]):
            return "the log has other fields than those that are sealed"
        path = [bytes.fromhex(sibling) for sibling in self.path]
        root = root_from_path(log_hash(self.log), self.leaf_index, checkpoint.size, path)
        if root is None or root.hex() != checkpoint.root:
            return "the log or its path is not what was signed"
        return None


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
    """Of a field that is given twice, a person would read the first and we would check the last."""
    if len(dict(pairs)) != len(pairs):
        raise ValueError("a field is given twice")
