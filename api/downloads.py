"""Files to save: a log's proof, a conversation's evidence, and an export."""

import io
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Annotated

from flask import Blueprint, Response

from agentaudit.api.access.access_log import recorder
from agentaudit.api.access.reader import NotingReader
from agentaudit.api.admission import give_up_turn
from agentaudit.api.context import Services, caller, database, services
from agentaudit.api.lookup import find_log
from agentaudit.api.openapi import operation, text_parameter
from agentaudit.api.problems import Problem
from agentaudit.api.replies import file_reply
from agentaudit.shared.access.scope import Scope
from agentaudit.shared.ledger.proof import Proof
from agentaudit.shared.queue.accesses import AccessRecorder
from agentaudit.shared.queue.payloads import EvidencePayload, job_for
from agentaudit.shared.store.database import snapshot
from agentaudit.shared.store.evidence import EvidenceTooLargeError, EvidenceWriter, NoLogsError
from agentaudit.shared.store.integrity.checker import NoProofError, proof_of
from agentaudit.shared.store.queries import FilterError, LogReader
from agentaudit.shared.store.queries.exporting import FORMATS
from agentaudit.shared.system.settings import MIB

evidence = Blueprint("evidence", __name__, url_prefix="/api/v1")
integrity = Blueprint("integrity", __name__, url_prefix="/api/v1")

MAX_EVIDENCE_BYTES = 64 * MIB  # it is made in memory, where no erasure can miss it
MAX_VERIFIED_LEAVES = 10_000  # a few seconds' work
SEAL_SECONDS = 15

Lines = Callable[[LogReader], Iterator[bytes]]

_PIECE_BYTES = 64 * 1024


@integrity.get("/logs/<int:log_id>/proof")
@operation(Proof)
def proof(log_id: int) -> Response:
    """Download a log with the proof that it is in the signed ledger."""
    find_log(log_id)
    found = proof_of(database(), services().keys(), log_id)
    if found is None:
        raise NoProofError("this log")
    name = f"log-{log_id}.proof.json"
    return file_reply(found.model_dump_json(indent=2), name, "application/json")


@evidence.get("/evidence")
@operation({"application/zip": None})
def download_evidence(
    conversation_id: Annotated[str, text_parameter("The conversation's id.")] = "",
    user_id: Annotated[str, text_parameter("Only this user's turns of it.")] = "",
) -> Response:
    """Download a conversation's logs, notes, proofs and transcript, as one zip file."""
    if not conversation_id:
        raise FilterError("conversation_id", "is missing")
    ids = {"conversation_id": conversation_id} | ({"user_id": user_id} if user_id else {})
    app, file = services(), io.BytesIO()
    with EvidenceWriter(file, app.keys(), MAX_EVIDENCE_BYTES, MAX_VERIFIED_LEAVES) as writer:
        try:
            with snapshot(app.engine) as connection:
                reader = NotingReader(connection, caller().scope, app.keys())
                reader.collect_evidence(writer, ids, caller().name or "")
        except NoLogsError:
            raise Problem(404, "not_found", "There is no such conversation.") from None
        except EvidenceTooLargeError as error:
            raise Problem(413, "too_large", str(error)) from None
        if not _seal(writer):
            detail = "A worker must seal the evidence, and none has answered. Try again soon."
            raise Problem(503, "not_sealed", detail)
    name = f"evidence-{datetime.now(UTC):%Y%m%d-%H%M%S}.zip"
    return file_reply(file.getvalue(), name, "application/zip")


def _seal(writer: EvidenceWriter) -> bool:
    """Have the worker seal the manifest, and wait for that. Returns False if it did not."""
    app = services()
    health = app.outbox.health()
    if health is None or not health.workers:
        return False
    app.outbox.send([job_for(EvidencePayload(writer.digest), app.vouching_key.read())])
    give_up_turn()
    deadline = time.monotonic() + SEAL_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.05)
        with snapshot(app.engine) as connection:
            if writer.finish(connection):
                return True
    return False


def export_reply(subject: str, format_name: str, lines: Lines) -> Response:
    pieces = _stream(services(), caller().scope, recorder(), lines)
    next(pieces)  # a database that is unavailable must be an error, while there is time to say so
    name = f"audit-{subject}-{datetime.now(UTC):%Y%m%d-%H%M%S}.{format_name}"
    return file_reply(pieces, name, f"{FORMATS[format_name].media_type}; charset=utf-8")


def _stream(app: Services, scope: Scope, access: AccessRecorder, lines: Lines) -> Iterator[bytes]:
    """Yield the export in pieces. It outlives the request, so it has its own connection.

    An error later on breaks the download off, so that a short file never looks whole.
    """
    with app.engine.connect() as connection:
        connection.detach()  # a paused download must not keep one of the pool's from others
        yield b""
        piece = bytearray()
        reader = LogReader(connection, scope, app.keys(), access.record_export)
        for line in lines(reader):
            piece += line
            if len(piece) >= _PIECE_BYTES:
                yield bytes(piece)
                piece.clear()
        yield bytes(piece)
