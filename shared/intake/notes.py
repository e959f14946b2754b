"""A note: a judgement of a run. It is an end user's feedback, a review, or a program's score."""

import os
import re
from datetime import UTC, datetime
from typing import Literal, NotRequired, TypedDict

from agentaudit.shared.errors import InvalidEventError
from agentaudit.shared.redaction import Redactor, pseudonym
from agentaudit.shared.runs.ids import MAX_EVENT_ID_LENGTH, read_id
from agentaudit.shared.runs.scores import MAX_SCORE_LENGTH, checked_score
from agentaudit.shared.values.jsontext import Json
from agentaudit.shared.values.text import clean_text
from agentaudit.shared.values.times import parse_utc_time

NoteKind = Literal["feedback", "review", "score"]

NOTE_ID = "^note-[0-9a-f]{32}$"  # unlike an event id, since both have a status
MAX_NOTE_LENGTH = 20_000  # characters
VALUES = {"feedback": ("up", "down"), "review": ("correct", "wrong", "follow_up")}
FIELD_NAMES = {
    "feedback": ("rating", "comment"),
    "review": ("verdict", "note"),
    "score": ("value", "comment"),
}
"""What each kind calls its value and its text."""


class Note(TypedDict):
    """A note on its way to the database, as plain JSON."""

    note_id: str
    event_id: str
    kind: NoteKind
    value: Json
    text: str
    by: str
    at: str
    name: NotRequired[str]
    """What a score measures."""
    label: NotRequired[str]
    """A word for a score's number, such as `pass`."""
    account: NotRequired[dict[str, str]]
    """The `issuer` and `sub` of a reviewer who used single sign-on."""
    claimed_by: NotRequired[str]
    """In place of `by`, if the web app did not vouch for the note."""
    user_id: NotRequired[str]
    """Whose feedback it is, so that it can be erased even if its run never comes."""


def make_note(
    redactor: Redactor,
    kind: NoteKind,
    event_id: object,
    value: object,
    text: object = "",
    by: str | None = None,
    user_id: object = None,
    name: object = None,
) -> Note:
    """Return a new note, checked and redacted. Raises InvalidEventError."""
    if isinstance(text, str) and len(text) > MAX_NOTE_LENGTH:
        cause = f"is {len(text)} characters long, over the limit of {MAX_NOTE_LENGTH}"
        raise InvalidEventError(cause, FIELD_NAMES[kind][1])
    fields = {"event_id": event_id, "kind": kind, "value": value, "text": text, "by": by}
    if user_id not in (None, ""):
        fields["user_id"] = user_id
    return read_note(fields | {"name": name}, redactor, default_id=os.urandom(16).hex())


def read_note(fields: Json, redactor: Redactor, default_id: str) -> Note:
    """Return the note that a job holds, checked and redacted. Raises InvalidEventError."""
    if not isinstance(fields, dict) or fields.get("kind") not in tuple(FIELD_NAMES):
        raise InvalidEventError("must be feedback, a review or a score", "note")
    kind = fields["kind"]
    value_name, text_name = FIELD_NAMES[kind]
    if kind in VALUES and fields.get("value") not in VALUES[kind]:
        raise InvalidEventError(f"must be one of: {', '.join(VALUES[kind])}", value_name)
    text = fields.get("text")
    if not isinstance(text, str | None):
        raise InvalidEventError("must be text", text_name)
    event_id = read_id(fields.get("event_id"))
    if not event_id:
        raise InvalidEventError("is missing", "event_id")
    if len(event_id) > MAX_EVENT_ID_LENGTH:
        event_id = pseudonym(event_id)
    note_id = read_id(fields.get("note_id"))
    note = Note(
        note_id=note_id if re.fullmatch(NOTE_ID, note_id) else f"note-{default_id}",
        event_id=redactor.identifier(event_id),
        kind=kind,
        value=fields.get("value"),
        text=redactor.text(clean_text(text or "")),
        by=redactor.identifier(read_id(fields.get("by"))),
        at=_time_of(fields.get("at")).isoformat(),
    )
    if kind == "score":
        # As a pair, since a name such as `password` may be all that gives its value away.
        score = redactor.redact(checked_score(fields))
        note["name"], note["value"] = score.values()
        if fields.get("label"):
            note["label"] = redactor.text(clean_text(str(fields["label"])))[:MAX_SCORE_LENGTH]
    for name in ("claimed_by", "user_id"):
        if name in fields:
            note[name] = redactor.identifier(read_id(fields[name]))
    if account := read_account(fields.get("account"), redactor):
        note["account"] = account
    return note


def read_account(given: Json, redactor: Redactor) -> dict[str, str] | None:
    """Return a person's `issuer` and `sub`, redacted like any id, if `given` has them."""
    if not isinstance(given, dict):
        return None
    return {name: redactor.identifier(read_id(given.get(name))) for name in ("issuer", "sub")}


def _time_of(given: object) -> datetime:
    """Return the sender's time, but none in the future, which would outrank every later note."""
    now = datetime.now(UTC)
    try:
        return min(parse_utc_time(given), now)
    except ValueError:
        return now
