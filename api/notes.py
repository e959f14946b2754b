"""Notes over HTTP. They are enqueued like events, and the worker stores them."""

from datetime import datetime
from typing import Any, Literal

from flask import Blueprint
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from agentaudit.api.access.permissions import reviews, writes
from agentaudit.api.context import caller, database, services
from agentaudit.api.lookup import find_log
from agentaudit.api.replies import JsonReply, json_reply
from agentaudit.shared.intake.notes import NOTE_ID, Note, NoteKind, make_note, read_account
from agentaudit.shared.queue.payloads import NotePayload, job_for
from agentaudit.shared.store.records import notes_as_json
from agentaudit.shared.store.tables import AgentAuditLog
from agentaudit.shared.values import jsontext

blueprint = Blueprint("notes", __name__, url_prefix="/api/v1")

KEY_SECONDS = 10  # feedback must not wait each time for a database that is away


class _OfAnyRun(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    event_id: str | int
    comment: str | None = None
    user_id: str | int | None = Field(
        None, description="Lets erasure find it before its run comes."
    )
    note_id: str | None = Field(
        None, pattern=NOTE_ID, description="Keeps a retry from doubling it."
    )
    at: AwareDatetime | None = Field(None, description="When it was given. By default, now.")


class Feedback(_OfAnyRun):
    """An end user's rating of a run, which need not be stored yet."""

    rating: Literal["up", "down"]


class Score(_OfAnyRun):
    """A program's judgement of a run, which need not be stored yet."""

    name: str = Field(description="The latest score of each name counts.")
    value: Any = Field(description="A number, true, false or a label.")


class Review(BaseModel):
    """A reviewer's verdict on a run."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    verdict: Literal["correct", "wrong", "follow_up"]
    note: str | None = None


class NoteAccepted(BaseModel):
    """The note is on a disk."""

    note_id: str = Field(description="Its status is at /api/v1/events/<note_id>.")


class NoteItem(BaseModel):
    """Feedback has a `rating`, a review a `verdict`, and a score a `name` and a `value`."""

    id: int
    kind: NoteKind
    by: str
    at: datetime
    rating: str | None = None
    comment: str | None = None
    verdict: str | None = None
    note: str | None = None
    name: str | None = None
    value: bool | float | str | None = None
    label: str | None = Field(None, description="OpenTelemetry's word for a score's number.")
    account: dict[str, str] | None = Field(None, description="By single sign-on: issuer and sub.")
    claimed_by: str | None = Field(None, description="In place of `by`, if that is unconfirmed.")
    changed: bool = Field(False, description="Present if the row is not what was sealed.")


class Notes(BaseModel):
    """A log's notes, oldest first."""

    items: list[NoteItem]


@blueprint.post("/feedback")
@writes
def send_feedback(body: Feedback) -> JsonReply[NoteAccepted]:
    """Take an end user's feedback on a run."""
    return _accepted(_take(body, "feedback", body.rating))


@blueprint.post("/scores")
@writes
def send_score(body: Score) -> JsonReply[NoteAccepted]:
    """Take a program's score of a run."""
    return _accepted(_take(body, "score", body.value, body.name))


def _take(body: _OfAnyRun, kind: NoteKind, value: object, name: str | None = None) -> Note:
    app, by = services(), caller().name
    note = make_note(app.redactor, kind, body.event_id, value, body.comment, by, body.user_id, name)
    if body.note_id:
        note["note_id"] = body.note_id
    if body.at:
        note["at"] = body.at.isoformat()
    _enqueue(note, app.vouching_key.read(KEY_SECONDS) if by else None)
    return note


@blueprint.post("/logs/<int:log_id>/reviews")
@reviews
def send_review(log_id: int, body: Review) -> JsonReply[NoteAccepted]:
    """Take a review of a log."""
    return _accepted(enqueue_review(find_log(log_id), body.verdict, body.note))


@blueprint.get("/logs/<int:log_id>/notes")
def list_notes(log_id: int) -> JsonReply[Notes]:
    """List a log's feedback, reviews and scores, oldest first."""
    find_log(log_id)
    items = notes_as_json(database(), services().keys(), [log_id])[log_id]
    return JsonReply(jsontext.dump_bytes({"items": items}))


def enqueue_review(log: AgentAuditLog, verdict: object, text: object) -> Note:
    """Enqueue the caller's review. Raises InvalidEventError or AuditWriteError."""
    note = make_note(services().redactor, "review", log.event_id, verdict, text, caller().name)
    if account := read_account(caller().account, services().redactor):
        note["account"] = account
    _enqueue(note, services().vouching_key.read())
    return note


def _enqueue(note: Note, key: bytes | None) -> None:
    services().outbox.send([job_for(NotePayload.within(caller().scope, note), key)])


def _accepted(note: Note) -> JsonReply[NoteAccepted]:
    return json_reply(NoteAccepted(note_id=note["note_id"]), 202)
