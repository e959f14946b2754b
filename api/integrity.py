"""A log's proof, as a download. Only the public key is read."""

from flask import Blueprint, Response, abort

from agentaudit.api.context import database, log_reader, services
from agentaudit.shared.ledger.trust import TrustedKeys
from agentaudit.shared.store.integrity.lookup import proof_of

integrity = Blueprint("integrity", __name__)


@integrity.get("/api/v1/logs/<int:log_id>/proof")
def proof(log_id: int) -> Response:
    """Download a log with the proof that it is in the signed ledger."""
    if log_reader().get(log_id) is None:
        abort(404, "There is no such log.")
    keys = TrustedKeys.read_or_empty(services().settings.public_key_path)
    found = proof_of(database(), keys, log_id)
    if found is None:
        abort(409, "The ledger gives no valid proof for this log. Run `agentaudit verify`.")
    return Response(
        found.model_dump_json(indent=2),
        mimetype="application/json",
        headers={"Content-Disposition": f'attachment; filename="log-{log_id}.proof.json"'},
    )
