"""A log's proof, as a download. Only the public key is read."""

from flask import Blueprint, Response

from agentaudit.api.context import database, services
from agentaudit.api.lookup import find_log
from agentaudit.api.replies import file_reply
from agentaudit.shared.store.integrity.lookup import NoProofError, proof_of

blueprint = Blueprint("integrity", __name__)


@blueprint.get("/api/v1/logs/<int:log_id>/proof")
def proof(log_id: int) -> Response:
    """Download a log with the proof that it is in the signed ledger."""
    find_log(log_id)
    found = proof_of(database(), services().keys(), log_id)
    if found is None:
        raise NoProofError("this log")
    name = f"log-{log_id}.proof.json"
    return file_reply(found.model_dump_json(indent=2), name, "application/json")
