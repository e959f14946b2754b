"""What a job carries. Anyone may enqueue, so nothing in a job is trusted, and nothing is run.

On the queue a payload is a JSON object of its fields. Its kind is the first field's name.
The web app and the commands vouch for a payload with a key from the database, which agents lack.
Without that, the name on a note or an access is only a claim, and a manifest proves nothing.
"""

import hmac
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from hashlib import sha256
from itertools import filterfalse
from typing import ClassVar, Self, get_args

from pydantic import ValidationError

from agentaudit.shared.access.record import Access
from agentaudit.shared.access.scope import Scope
from agentaudit.shared.errors import AuditError, InvalidEventError
from agentaudit.shared.formats.otlp.spans import MAX_SPAN_LEVELS, TRACE_KEY, Span, redact_spans
from agentaudit.shared.intake.intake import IDS, Intake
from agentaudit.shared.intake.notes import Note, read_note
from agentaudit.shared.queue.jobs import (
    BOOKKEEPING,
    FORMAT,
    FUNCTION,
    NOBODY,
    OUR_SPANS,
    Job,
    Sender,
    pack,
)
from agentaudit.shared.redaction import Redactor
from agentaudit.shared.runs.event import Event
from agentaudit.shared.runs.ids import OPEN_RUN, id_key, read_id
from agentaudit.shared.values import jsontext
from agentaudit.shared.values.jsontext import Json
from agentaudit.shared.values.parsing import parse_json
from agentaudit.shared.values.serializer import clean, is_clean

MAX_JOB_DEPTH = 190  # levels; above any limit that may be set before a replay
VOUCHING = "vouching for jobs"  # the purpose of the key
MAX_BEAT_SECONDS = 5

_OPEN_KEY = re.compile(f"({OPEN_RUN})?{TRACE_KEY.pattern}")


@dataclass(frozen=True)
class UnreadPayload:
    """A payload's JSON as it was found on the queue, and the means to check and redact it."""

    content: dict[str, Json]
    default_id: str
    """For a payload with no id. It is the same each time that the job is taken."""
    intake: Intake
    redactor: Redactor
    is_vouched: bool


@dataclass(frozen=True)
class EventPayload:
    event: Event

    @classmethod
    def read(cls, unread: UnreadPayload) -> Self:
        event = unread.content["event"]
        if not isinstance(event, dict):
            raise _unknown_kind()
        if event.get("event_id") in (None, ""):
            event["event_id"] = unread.default_id
        return cls(unread.intake.from_outside(event))

    @property
    def sender(self) -> Sender:
        return Sender.of(self.event)


@dataclass(frozen=True)
class SpansPayload:
    spans: Json
    scenarios: Json
    """The scenario ids that the sender's token is restricted to, or None for all."""
    sender: ClassVar[Sender] = OUR_SPANS

    @classmethod
    def read(cls, unread: UnreadPayload) -> Self:
        spans = _read_spans(unread.content["spans"], unread.redactor)
        return cls(spans, unread.content.get("scenarios"))


@dataclass(frozen=True)
class LivePayload:
    """What a client says of its open runs. It says more at least every `beat_seconds`."""

    pieces: list[Json]
    """Spans, and events that hold one call each."""
    alive: list[str]
    """The ids of traces, and the `open_run_key` of blocks."""
    beat_seconds: float
    scenarios: Json = None
    relayed: bool = False
    """Whether it came through a web app that says when it is listening."""
    sender: ClassVar[Sender] = OUR_SPANS

    @classmethod
    def read(cls, unread: UnreadPayload) -> Self:
        match unread.content:
            case {
                "pieces": [*pieces],
                "alive": [*alive],
                "beat_seconds": int() | float() as seconds,
            }:
                spans = _read_spans(list(filter(is_span, pieces)), unread.redactor)
                events = map(unread.intake.from_outside, filterfalse(is_span, pieces))
                return cls(
                    [*spans, *events],
                    [key for key in map(str, alive) if _OPEN_KEY.fullmatch(key)],
                    max(0, min(seconds, MAX_BEAT_SECONDS)),
                    unread.content.get("scenarios"),
                    unread.content.get("relayed") is True,
                )
        raise InvalidEventError("send the arrays `pieces` and `alive`, and `beat_seconds`")


def is_span(piece: Json) -> bool:
    return isinstance(piece, dict) and "span_id" in piece


def _read_spans(spans: Json, redactor: Redactor) -> list[Span]:
    if not isinstance(spans, list):
        raise _unknown_kind()
    if not is_clean(spans, MAX_SPAN_LEVELS):
        spans = clean(spans, MAX_SPAN_LEVELS)
    return redact_spans(spans, redactor)


@dataclass(frozen=True)
class TracePayload:
    """A settled trace or a silent block. Its pieces are in the database, under the key `trace`."""

    trace: str
    scenario_id: str
    conversation: str
    """The `id_key` of the conversation to notify of a failure."""

    @classmethod
    def read(cls, unread: UnreadPayload) -> Self:
        key, *sender = (read_id(unread.content.get(field.name)) for field in fields(cls))
        if not _OPEN_KEY.fullmatch(key):
            raise _unknown_kind()
        return cls(key, *unread.redactor.identifiers(sender))

    @property
    def sender(self) -> Sender:
        return Sender(self.trace, self.scenario_id, self.conversation)


@dataclass(frozen=True)
class NotePayload:
    note: Note
    scenarios: Json = None
    conversation_id: Json = None
    """With `scenarios`, the sender's scope. The run may not have arrived to be checked yet."""

    @classmethod
    def within(cls, scope: Scope, note: Note) -> Self:
        return cls(note, scope.scenarios, scope.conversation_id)

    @classmethod
    def read(cls, unread: UnreadPayload) -> Self:
        content, redactor = unread.content, unread.redactor
        scenarios, conversation_id = content.get("scenarios"), content.get("conversation_id")
        if scenarios is not None:
            scenarios = [redactor.identifier(read_id(each)) for each in scenarios]
        if conversation_id is not None:
            conversation_id = redactor.identifier(read_id(conversation_id))
        note = read_note(content["note"], redactor, unread.default_id)
        if not unread.is_vouched and (note["by"] or note["kind"] == "review"):
            note["claimed_by"], note["by"] = note["by"], ""
            note.pop("account", None)
        return cls(note, scenarios, conversation_id)

    @property
    def scope(self) -> Scope:
        return replace(Scope.of(self.scenarios), conversation_id=self.conversation_id)

    @property
    def sender(self) -> Sender:
        """A note has a status of its own, which its sender's token may read."""
        return Sender(self.note["note_id"], next(iter(self.scenarios or ()), ""), "")


def run_named_by(note_payload: dict[str, Json]) -> dict[str, Json]:
    """Return what a note's payload says of its run, in the fields that erasure goes by."""
    note = note_payload["note"]
    return {
        "event_id": note["event_id"],
        "user_id": note.get("user_id", ""),
        "conversation_id": note_payload.get("conversation_id") or "",
        "created_at": note.get("at"),
    }


@dataclass(frozen=True)
class AccessPayload:
    access: Access
    sender: ClassVar[Sender] = BOOKKEEPING

    @classmethod
    def read(cls, unread: UnreadPayload) -> Self:
        try:
            access = Access.model_validate(unread.content["access"])
        except ValidationError:
            raise _unknown_kind() from None
        name = unread.redactor.identifier(read_id(access.claimed_by or access.by))
        if unread.is_vouched and access.claimed_by is None:
            return cls(access.model_copy(update={"by": name}))
        claim = {"by": "", "claimed_by": name, "account": None, "extent": None}
        return cls(access.model_copy(update=claim))


@dataclass(frozen=True)
class EvidencePayload:
    evidence: str
    """The SHA-256 of a manifest, which the web app has no key to sign."""
    unconfirmed: bool = False
    sender: ClassVar[Sender] = BOOKKEEPING

    @classmethod
    def read(cls, unread: UnreadPayload) -> Self:
        digest = unread.content["evidence"]
        if not (isinstance(digest, str) and re.fullmatch("[0-9a-f]{64}", digest)):
            raise _unknown_kind()
        return cls(digest, not unread.is_vouched or bool(unread.content.get("unconfirmed")))


@dataclass(frozen=True)
class SignOutPayload:
    sign_out: str
    """The sign-in's random id, which only its cookie holds."""

    @classmethod
    def read(cls, unread: UnreadPayload) -> Self:
        sign_in_id = read_id(unread.content["sign_out"])
        if not re.fullmatch("[0-9a-f]{32}", sign_in_id):
            raise _unknown_kind()
        return cls(sign_in_id)

    @property
    def sender(self) -> Sender:
        """It has a status, from which every web app learns of it before a worker has stored it."""
        return Sender(f"sign-out-{self.sign_out}", "", "")


Payload = (
    EventPayload
    | SpansPayload
    | LivePayload
    | TracePayload
    | NotePayload
    | AccessPayload
    | EvidencePayload
    | SignOutPayload
)
KINDS: dict[str, type[Payload]] = {fields(kind)[0].name: kind for kind in get_args(Payload)}


def job_for(payload: Payload, key: bytes | None = None) -> Job:
    """Return a new job that carries a payload, which must be redacted already.

    With the key for `VOUCHING`, the caller vouches for it.
    """
    content = vars(payload)
    if key and isinstance(payload, NotePayload | AccessPayload | EvidencePayload):
        content = content | {"vouched": _voucher(jsontext.load(jsontext.dump(content)), key)}
    return Job.carrying(content, payload.sender)


def read_payload(
    call: bytes, job_id: bytes, intake: Intake, redactor: Redactor, read_key: Callable[[], bytes]
) -> Payload:
    """Return a job's payload, checked and redacted. Raises InvalidEventError."""
    kind, content = parse_call(call)
    default_id = sha256(job_id).hexdigest()[:32]
    given = ascii(content.get("vouched"))
    is_vouched = "vouched" in content and hmac.compare_digest(
        given, ascii(_voucher(content, read_key()))
    )
    return KINDS[kind].read(UnreadPayload(content, default_id, intake, redactor, is_vouched))


def _voucher(content: dict[str, Json], key: bytes) -> str:
    """Sign all of a payload. That includes its own id and time, so a copy adds nothing."""
    signed = {name: value for name, value in content.items() if name not in ("format", "vouched")}
    return hmac.digest(key, jsontext.dump_bytes(signed), "sha256").hex()


def parse_call(call: bytes) -> tuple[str, dict[str, Json]]:
    """Return the kind and the JSON of a job's payload, unchecked. Raises InvalidEventError."""
    match _parse(call):
        case [str(function), *_] if function != FUNCTION:
            raise InvalidEventError(f"The job names another function than {FUNCTION}.")
        case [_, _, [{"format": int(version)}], _] if version > FORMAT:
            raise InvalidEventError(
                f"The job has format {version}, newer than this worker's {FORMAT}."
                " Upgrade the worker, then replay it."
            )
        case [_, _, [dict(content)], _]:
            for kind in KINDS:
                if kind in content:
                    return kind, content
    raise _unknown_kind()


def _parse(call: bytes) -> Json:
    with suppress(ValueError):  # what we write is strict JSON, which is far quicker to read
        return jsontext.load(call)
    try:
        return parse_json(call)
    except InvalidEventError as error:
        raise InvalidEventError(f"The job is not JSON ({error}).") from None


def _unknown_kind() -> InvalidEventError:
    return InvalidEventError(f"The job holds neither {' nor '.join(KINDS)}.")


def redact_unreadable(call: bytes, redactor: Redactor) -> tuple[bytes, Sender]:
    """Return the data that may be kept of a job that could not be read, and the sender it names."""
    try:
        parsed = clean(parse_json(call), MAX_JOB_DEPTH)
    except AuditError:
        # One stand-in a byte: an escape such as \x94 would glue itself to a key and hide it.
        return pack(redactor.text(call.decode(errors="replace")).encode()), NOBODY
    sender = NOBODY
    with suppress(LookupError, TypeError, AttributeError):
        event = parsed[2][0]["event"]
        # Pseudonyms, not markers, so that two people are still two after a replay.
        ids = {name: redactor.identifier(read_id(event.get(name))) for name in IDS}
        event.update({name: text for name, text in ids.items() if text})
        conversation = ids["conversation_id"]
        sender = Sender(ids["event_id"], ids["scenario_id"], conversation and id_key(conversation))
    return pack(jsontext.dump_bytes(redactor.redact(parsed))), sender
