"""Whether a log is as it was stored, and its proof. Only the public key is read."""

from datetime import datetime

import sqlalchemy as sa
from flask import Blueprint, Response, abort, has_app_context

from agentaudit.api.context import caller, database, services
from agentaudit.shared.errors import SetupError
from agentaudit.shared.ledger.leaf import SEALED_FIELDS, canonical_text
from agentaudit.shared.ledger.proof import Proof
from agentaudit.shared.ledger.trust import TrustedKeys
from agentaudit.shared.settings import Settings
from agentaudit.shared.store.integrity.checker import Integrity, IntegrityChecker
from agentaudit.shared.store.integrity.stored import LEAVES, Leaf, any_text, is_index, stored_log
from agentaudit.shared.store.integrity.tree import inclusion_path
from agentaudit.shared.store.tables import leaves

__all__ = ["Integrity", "Proof", "check_log", "erasure_of", "integrity"]

integrity = Blueprint("integrity", __name__)


def check_log(connection: sa.Connection, settings: Settings, log_id: int) -> Integrity:
    """Hash the row as it is stored now, and check its proof and the signature."""
    keys = _trusted_keys(settings)
    with any_text(connection):
        if (row := stored_log(connection, log_id)) is None:
            return Integrity("changed", "missing")
        found = IntegrityChecker(connection, keys or TrustedKeys()).check_log(row)
    return (
        Integrity("unverifiable", "no_key") if found.reason == "unknown_key" and not keys else found
    )


def erasure_of(connection: sa.Connection, log_id: int) -> datetime | None:
    """When the log was erased or pruned, if a signed entry says so."""
    keys = _trusted_keys(services().settings if has_app_context() else Settings.load())
    if not (keys and is_index(log_id)):
        return None
    with any_text(connection):
        row = connection.execute(LEAVES.where(leaves.c.log_id == log_id)).first()
        removal = IntegrityChecker(connection, keys).removal_of(Leaf(*row)) if row else None
    return removal.removed_at if removal else None


@integrity.get("/api/v1/logs/<int:log_id>/proof")
def proof(log_id: int) -> Response:
    """Download a log with the proof that it is in the signed ledger."""
    connection, scope = database(), caller().scope
    keys = _trusted_keys(services().settings) or TrustedKeys()
    with any_text(connection):
        row = stored_log(connection, log_id)
        if row is None or not scope.allows(row["scenario_id"], row["conversation_id"]):
            abort(404, "There is no such log.")
        checker, index = IntegrityChecker(connection, keys), row["leaf_index"]
        checkpoint = (
            checker.checkpoint_of(index) if checker.check_log(row).state == "intact" else None
        )
    found = checkpoint and Proof(
        log={name: canonical_text(row[name]) for name in SEALED_FIELDS},
        leaf_index=index,
        path=[sibling.hex() for sibling in inclusion_path(connection, index, checkpoint.size)],
        checkpoint=checkpoint,
    )
    if not found or found.flaw(keys):
        abort(409, "The ledger gives no valid proof for this log. Run `agentaudit verify`.")
    return Response(
        found.model_dump_json(indent=2),
        mimetype="application/json",
        headers={"Content-Disposition": f'attachment; filename="log-{log_id}.proof.json"'},
    )


def _trusted_keys(settings: Settings) -> TrustedKeys | None:
    try:
        return TrustedKeys.read(settings.public_key_path)
    except SetupError:
        return None
