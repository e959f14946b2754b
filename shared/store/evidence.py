"""Making an evidence file: `collect` it, have the worker seal its digest, then `finish` it."""

import os
import zipfile
from collections.abc import Collection
from datetime import UTC, datetime
from functools import partial
from hashlib import sha256
from itertools import chain
from typing import IO

import sqlalchemy as sa

from agentaudit.shared.access.scope import Scope
from agentaudit.shared.checks.conduct import RunReport
from agentaudit.shared.errors import AuditError
from agentaudit.shared.evidence.manifest import (
    MANIFEST,
    MANIFEST_PROOF,
    TRANSCRIPT,
    Manifest,
    Part,
    describe_gaps,
)
from agentaudit.shared.evidence.omission import Omission
from agentaudit.shared.evidence.transcript import SealedTurn, render_transcript
from agentaudit.shared.ledger.checkpoint import TrustedKeys
from agentaudit.shared.ledger.leaf import EvidenceEntry, dump_entry
from agentaudit.shared.policy.model import Policy
from agentaudit.shared.runs.conversation import Turn
from agentaudit.shared.runs.run import Run
from agentaudit.shared.store.conversations import analysis_of, logs_of
from agentaudit.shared.store.holds import holds_on
from agentaudit.shared.store.integrity.checker import NoProofError, entry_proof_of, proof_of
from agentaudit.shared.store.integrity.verify import Verification
from agentaudit.shared.store.omissions import Places, logs_gone, missing_notes, missing_turns
from agentaudit.shared.store.policies import policy_in_force
from agentaudit.shared.store.records import latest_notes, read_notes
from agentaudit.shared.store.rows import among
from agentaudit.shared.store.spellings import keyed
from agentaudit.shared.store.tables import leaves, logs


class NoLogsError(AuditError):
    """No log has the id that evidence was asked for."""


class EvidenceTooLargeError(AuditError):
    """The evidence is past the limit that its maker set."""


class EvidenceWriter:
    def __init__(
        self,
        file: IO[bytes],
        keys: TrustedKeys,
        max_bytes: int | None = None,
        max_leaves: int | None = None,
    ) -> None:
        """The whole ledger is verified, unless it has more than `max_leaves`."""
        self._archive = zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED)
        self._keys = keys
        self._max_bytes = max_bytes
        self._max_leaves = max_leaves
        self._size = 0
        self._parts: dict[str, Part] = {}
        self._last_leaf = 0
        self.digest = ""
        self.log_ids: list[int] = []
        self.gaps: list[str] = []

    def __enter__(self) -> "EvidenceWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self._archive.close()

    def collect(
        self,
        connection: sa.Connection,
        scope: Scope,
        ids: dict[str, str],
        made_by: str,
    ) -> None:
        """Write every log of the given `user_id` or `conversation_id`, on a `snapshot`."""
        chosen = [logs_of(connection, name, text) for name, text in ids.items()]
        allowed = [logs.c[name].in_(some) for name, some in scope.column_values().items()]
        query = sa.select(logs.c.created_at, logs.c.id, logs.c.position).where(*chosen)
        found = connection.execute(query.where(*allowed))
        places = sorted(Turn(at, log_id, position=position) for at, log_id, position in found)
        self.log_ids = [turn.id for turn in places]
        if not self.log_ids:
            raise NoLogsError("No log has this id.")
        notes = read_notes(connection, self.log_ids)
        turns = [
            SealedTurn(
                self._add_log(connection, log_id),
                [self._add_note(connection, note.id) for note in notes[log_id]],
                {str(note.id) for note in latest_notes(notes[log_id]).values()},
            )
            for log_id in self.log_ids
        ]
        as_stored = {
            name: next(filter(None, (turn.log[name] for turn in turns)), None) for name in ids
        }
        missing = missing_turns(connection, self._keys, places, _gone(connection, ids, turns))
        missing += chain.from_iterable(missing_notes(connection, self.log_ids).values())
        if allowed and connection.execute(query.where(~sa.and_(*allowed)).limit(1)).first():
            missing.append(Omission(cause="scope"))
        self._last_leaf = connection.scalar(sa.select(sa.func.max(leaves.c.leaf_index))) or 0
        scenarios = [keyed(connection, one) for one in scope.scenarios or ()]
        manifest = Manifest(
            missing=missing,
            other_faults=self._other_faults(connection, missing),
            salt=os.urandom(16).hex(),
            made_at=datetime.now(UTC),
            made_by=keyed(connection, made_by),
            user_id=as_stored.get("user_id"),
            conversation_id=as_stored.get("conversation_id"),
            scenarios=None if scope.scenarios is None else scenarios,
            logs=self.log_ids,
            notes=[note.id for some in notes.values() for note in some],
            holds=[hold.number for hold in holds_on(connection, self._keys, self.log_ids)],
        )
        if missing or manifest.other_faults:
            manifest.format = "agentaudit evidence 2"
        self.gaps = list(describe_gaps(manifest))
        report_of = partial(_report, connection, policy_in_force(connection, self._keys).policy)
        self._add(TRANSCRIPT, render_transcript(manifest, turns, report_of))
        manifest.parts = self._parts
        text = manifest.model_dump_json(indent=2).encode()
        self._archive.writestr(MANIFEST, text)
        self.digest = sha256(text).hexdigest()

    def finish(self, connection: sa.Connection) -> bool:
        """Add the manifest's proof. Returns False if its digest has not been sealed yet."""
        entry = dump_entry(EvidenceEntry(kind="evidence", digest=self.digest))
        sealed = (leaves.c.leaf_index > self._last_leaf) & (leaves.c.entry == entry)
        index = connection.scalar(sa.select(leaves.c.leaf_index).where(sealed).limit(1))
        if index is None:
            return False
        proof = entry_proof_of(connection, self._keys, index)
        if proof is None:
            raise NoProofError("the manifest")
        self._archive.writestr(MANIFEST_PROOF, proof.model_dump_json(indent=2))
        return True

    def _other_faults(self, connection: sa.Connection, missing: list[Omission]) -> int | None:
        """Whoever can delete a log can delete whose it was too. Only the ledger still tells."""
        if self._max_leaves is not None and self._last_leaf >= self._max_leaves:
            return None
        named = {each for one in missing if one.what == "turns" for each in one.ids}
        faults = Verification(connection, self._keys).violations()
        # A signed entry says which log a record was on, so `missing` has those that matter.
        return sum(not fault.record and fault.log_id not in named for fault in faults)

    def _add_log(self, connection: sa.Connection, log_id: int) -> dict[str, str | None]:
        proof = proof_of(connection, self._keys, log_id)
        if proof is None:
            raise NoProofError(f"log {log_id}")
        self._add(f"logs/{log_id}.json", proof.model_dump_json(indent=2))
        return proof.log

    def _add_note(self, connection: sa.Connection, note_id: int) -> dict[str, str | None]:
        proof = entry_proof_of(connection, self._keys, note_id)
        if proof is None or proof.record is None:
            raise NoProofError(f"note {note_id}")
        self._add(f"notes/{note_id}.json", proof.model_dump_json(indent=2))
        return proof.record

    def _add(self, name: str, text: str) -> None:
        data = text.encode()
        self._size += len(data)
        if self._max_bytes is not None and self._size > self._max_bytes:
            raise EvidenceTooLargeError(
                f"The evidence is larger than {self._max_bytes} bytes. Use `agentaudit evidence`."
            )
        self._parts[name] = Part(bytes=len(data), sha256=sha256(data).hexdigest())
        self._archive.writestr(name, data)


def _report(connection: sa.Connection, policy: Policy, run: Run) -> RunReport | None:
    """Return what a run did. A turn that it quotes is of its user and scenario, so in the file."""
    if not (run.calls or policy.rules):
        return None
    return RunReport(analysis_of(connection, run, policy))


def _gone(connection: sa.Connection, fields: Collection[str], turns: list[SealedTurn]) -> Places:
    """Return the logs that evidence by these fields would hold, if they were still there."""
    conversations, users = (
        {text for turn in turns if (text := turn.log[name])}
        for name in ("conversation_id", "user_id")
    )
    if "user_id" not in fields:
        return logs_gone(connection, "conversation_id", conversations)
    own = logs_gone(connection, "user_id", users)
    shared = (
        sa.select(logs.c.conversation_id)
        .distinct()
        .where(
            among(connection, logs.c.conversation_id, list(conversations)),
            logs.c.user_id.not_in(["", *users]),
        )
    )
    alone = conversations - set(connection.scalars(shared))  # there, turns with no user count too
    if "conversation_id" in fields:
        own = logs_gone(connection, "conversation_id", conversations, only=own)
    return own | logs_gone(connection, "conversation_id", alone)
