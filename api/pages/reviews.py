"""A log's notes and holds for a page, and the reviews that this browser has just sent.

A review goes through the queue. Until its fate has been shown, a cookie remembers it, so that
its author sees it at once and learns of a failure on whichever run they have moved on to.
"""

import base64
import time
from collections.abc import Iterable
from typing import Literal, NamedTuple

from flask import Response, after_this_request, request
from pydantic import BaseModel, Field, TypeAdapter

from agentaudit.api.context import caller, database, services
from agentaudit.api.pages.preferences import cookie_path
from agentaudit.shared.evidence.omission import Omission
from agentaudit.shared.intake.notes import NOTE_ID, Note
from agentaudit.shared.store.integrity.checker import changed_records
from agentaudit.shared.store.omissions import missing_notes
from agentaudit.shared.store.records import StoredNote, latest_notes, read_notes, stored_note_ids
from agentaudit.shared.values.text import abridged

MAX_NOTES = 50  # the latest of one log
WAIT_SECONDS = 1.0  # for the worker to store a review, before the next page is shown

_COOKIE = "audit_reviews"
_MAX_COOKIE_BYTES = 3600
_MAX_TEXT = 600  # characters


class LogNotes(NamedTuple):
    """`changed` holds the ids of the notes that differ from what the ledger sealed."""

    notes: list[StoredNote]
    left_out: int
    changed: set[int]
    latest: dict[str, StoredNote]
    """The note of each topic that counts."""
    missing: list[Omission]


class SentReview(BaseModel):
    note_id: str = Field(pattern=NOTE_ID)
    log_id: int
    verdict: str
    by: str
    text: str = ""
    state: Literal["waiting", "stored", "failed", "unknown"] = "waiting"
    error: str = ""


_SENT = TypeAdapter(list[SentReview])


def notes_of(log_ids: Iterable[int]) -> dict[int, LogNotes]:
    found, stored = {}, read_notes(database(), log_ids)
    missing = missing_notes(database(), stored)
    for log_id, notes in stored.items():
        latest = latest_notes(notes)
        recent = {note.id for note in notes[-MAX_NOTES:]}  # no flood of scores hides a verdict
        shown = [one for one in notes if one.id in recent or one is latest.get(one.kind)]
        ids = {note.id for note in (*shown, *latest.values())}
        changed = changed_records(database(), services().keys(), ids) if ids else set()
        found[log_id] = LogNotes(shown, len(notes) - len(shown), changed, latest, missing[log_id])
    return found


def remember_review(log_id: int, note: Note) -> None:
    """Give the worker a moment to store a review, and remember it in the browser."""
    review = SentReview(
        note_id=note["note_id"], log_id=log_id, verdict=note["value"], by=caller().name or ""
    )
    deadline = time.monotonic() + WAIT_SECONDS
    _checked([review])
    while review.state == "waiting" and time.monotonic() < deadline:
        time.sleep(0.03)
        _checked([review])
    if review.state != "stored":
        review.text = abridged(note["text"], _MAX_TEXT)
    # It takes the place of any earlier attempt for this run that may have been lost.
    earlier = [r for r in sent_reviews() if r.log_id != log_id or r.state == "waiting"]
    _write_cookie([*earlier, review])


def take_sent_reviews(log_id: int | None = None) -> list[SentReview]:
    """Return the remembered reviews, and forget those that are settled.

    One that was not kept is told of until its own run's page, `log_id`, has been shown.
    """
    reviews = sent_reviews()
    if reviews:
        settled = [r for r in reviews if r.state == "stored"]
        settled += [r for r in reviews if r.state == "failed" and r.log_id == log_id]
        _write_cookie([review for review in reviews if review not in settled])
    return reviews


def sent_reviews() -> list[SentReview]:
    """Return the caller's remembered reviews, each with its state now."""
    try:
        reviews = _SENT.validate_json(base64.urlsafe_b64decode(request.cookies.get(_COOKIE, "")))
    except ValueError:
        return []
    return _checked([review for review in reviews if review.by == (caller().name or "")])


def _checked(reviews: list[SentReview]) -> list[SentReview]:
    """Update each review's state, and return them."""
    if not reviews:
        return []
    ids = [review.note_id for review in reviews]
    statuses = services().outbox.statuses(ids)
    # The database comes second, and also answers when Redis has lost the status.
    stored = stored_note_ids(database(), ids)
    for review, status in zip(reviews, statuses, strict=True):
        review.error = status.error or ""
        if review.note_id in stored:
            review.state = "stored"
        elif status.state == "queued" or status.state == "spooled":
            review.state = "waiting"
        else:
            review.state = status.state
    return reviews


def _write_cookie(reviews: list[SentReview]) -> None:
    """Keep the reviews that fit. Older ones lose their text first, and then their place."""
    kept = [review.model_copy() for review in reviews]
    for review in kept[:-1]:
        if len(_encoded(kept)) > _MAX_COOKIE_BYTES:
            review.text = ""
    while len(_encoded(kept)) > _MAX_COOKIE_BYTES:
        kept.pop(0)

    @after_this_request
    def set_cookie(response: Response) -> Response:
        response.set_cookie(
            _COOKIE,
            _encoded(kept),
            max_age=None if kept else 0,
            path=cookie_path(),
            secure=request.is_secure,
            httponly=True,
            samesite="Lax",
        )
        return response


def _encoded(reviews: list[SentReview]) -> str:
    text = _SENT.dump_json(reviews, exclude={"__all__": {"state", "error"}}, exclude_defaults=True)
    return base64.urlsafe_b64encode(text).decode()
