"""One log or entry with its proof: a file that anyone can check with only the public key."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from agentaudit.shared.ledger.checkpoint import Checkpoint, TrustedKeys
from agentaudit.shared.ledger.leaf import (
    LOG_FIELDS,
    RECORD_FIELDS,
    RecordEntry,
    entry_hash,
    leaf_format,
    log_hash,
    parse_entry,
    record_digest,
)

Hash = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class _ProofFile(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    @classmethod
    def read(cls, data: bytes) -> Self:
        """Parse a proof. Raises ValueError."""
        proof = cls.model_validate_json(data.decode("utf-8-sig"))
        json.loads(data, object_pairs_hook=_refuse_repeats)
        return proof


class Proof(_ProofFile):
    """A log, the path from its leaf to a root, and the signed checkpoint of that root."""

    format: Literal["agentaudit proof 1"] = "agentaudit proof 1"
    log: dict[str, str | None] = Field(description="Each sealed field, as the text that is hashed")
    leaf_index: int
    path: list[Hash] = Field(description="The inclusion proof of RFC 9162, section 2.1.3, in hex")
    checkpoint: Checkpoint

    def flaw(self, keys: TrustedKeys) -> str | None:
        """Return why this proves nothing, or None if the log is as it was signed."""
        if self.log.keys() != set(LOG_FIELDS[leaf_format(self.log)]):
            return "the log has other fields than those that are sealed"
        return _inclusion_flaw(self, "log", log_hash(self.log), keys)


class EntryProof(_ProofFile):
    """The same for an entry, with the record that it seals if it has one."""

    format: Literal["agentaudit entry proof 1"] = "agentaudit entry proof 1"
    record: dict[str, str | None] | None
    entry: str
    leaf_index: int
    path: list[Hash]
    checkpoint: Checkpoint

    def flaw(self, keys: TrustedKeys) -> str | None:
        """Return why this proves nothing, or None if all of it is as it was signed."""
        if self.record is not None:
            entry = parse_entry(self.entry)
            if self.record.keys() != set(RECORD_FIELDS) or not isinstance(entry, RecordEntry):
                return "the record has other fields than those that are sealed"
            if record_digest(self.record) != entry.digest:
                return "the record is not what was signed"
        return _inclusion_flaw(self, "entry", entry_hash(self.entry), keys)


def _inclusion_flaw(
    proof: Proof | EntryProof, what: str, leaf: bytes, keys: TrustedKeys
) -> str | None:
    checkpoint = proof.checkpoint
    if checkpoint.public_key not in keys:
        return "it names another key than the one given"
    if not keys.have_signed(checkpoint):
        return "its signature is wrong"
    if not checkpoint.start <= proof.leaf_index < checkpoint.size:
        return "its checkpoint did not add this leaf"
    if not checkpoint.includes(proof.leaf_index, leaf, list(map(bytes.fromhex, proof.path))):
        return f"the {what} or its path is not what was signed"
    return None


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
    """Of a field that is given twice, a person would read the first and we would check the last."""
    if len(dict(pairs)) != len(pairs):
        raise ValueError("a field is given twice")
