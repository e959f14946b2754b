"""Reading a job's data. Anyone may enqueue, so nothing in it is trusted, and nothing is run."""

import zlib
from contextlib import suppress

from agentaudit.shared import jsontext
from agentaudit.shared.errors import AuditError, InvalidEventError
from agentaudit.shared.event import clean, id_key, parse_json
from agentaudit.shared.event.intake import IDS
from agentaudit.shared.event.normalize import read_id
from agentaudit.shared.jsontext import Json
from agentaudit.shared.queue.jobs import FORMAT, FUNCTION, NOBODY, Sender, pack
from agentaudit.shared.redaction import Redactor
from agentaudit.shared.settings import Settings

MAX_JOB_DEPTH = 190  # levels; above any limit that may be set before a replay


def unpack(data: bytes, settings: Settings) -> bytes:
    limit = 4 * max(settings.max_event_bytes, settings.max_body_bytes)  # room for JSON's escapes
    try:
        call = zlib.decompressobj().decompress(data, limit + 1)
    except zlib.error:
        call = data  # as RQ reads it
    if len(call) > limit:
        raise InvalidEventError(
            f"The job is larger than {limit} bytes (see AUDIT_MAX_EVENT_BYTES)."
        )
    return call


def read_payload(call: bytes) -> dict[str, Json]:
    """The one argument of the one function that we run."""
    try:
        parsed = parse_json(call)
    except InvalidEventError as error:
        raise InvalidEventError(f"The job is not JSON ({error}).") from None
    match parsed:
        case [str(function), *_] if function != FUNCTION:
            raise InvalidEventError(f"The job names another function than {FUNCTION}.")
        case [_, _, [{"format": int(version)}], _] if version > FORMAT:
            raise InvalidEventError(
                f"The job has format {version}, newer than this worker's {FORMAT}."
                " Upgrade the worker, then replay it."
            )
        case [_, _, [{"event": dict()} | {"spans": list()} as payload], _]:
            return dict(payload)
    raise InvalidEventError("The job holds neither an event nor spans.")


def redacted_remains(data: bytes, settings: Settings, redactor: Redactor) -> tuple[bytes, Sender]:
    """What may be kept of a job that could not be read as an event, and the sender it names."""
    call = unpack(data, settings)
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
