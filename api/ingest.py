"""Events over HTTP, and what became of them. These routes only enqueue and ask."""

import re
from typing import Annotated

from flask import Blueprint, Response, current_app
from flask.blueprints import BlueprintSetupState
from pydantic import BaseModel, Field
from werkzeug.routing import PathConverter

from agentaudit.api.access.permissions import any_role, writes
from agentaudit.api.bodies import read_json
from agentaudit.api.context import caller, database, log_reader, services
from agentaudit.api.openapi import operation, text_parameter
from agentaudit.api.problems import Problem
from agentaudit.api.replies import JsonReply, json_reply
from agentaudit.shared.errors import InvalidEventError
from agentaudit.shared.queue.payloads import (
    EventPayload,
    LivePayload,
    UnreadPayload,
    is_span,
    job_for,
)
from agentaudit.shared.queue.status import FIRST_CURSOR
from agentaudit.shared.runs.event import Event, is_unread, unread_warning
from agentaudit.shared.runs.outcomes import EventStatus, State
from agentaudit.shared.store.lookup import find_stored
from agentaudit.shared.store.spellings import with_spellings
from agentaudit.shared.values.jsontext import Json

blueprint = Blueprint("ingest", __name__, url_prefix="/api/v1")

MAX_EVENTS = 10_000  # an event takes far more memory than its shortest spelling, `{}`

_CURSOR = re.compile(r"[0-9]{1,19}-[0-9]{1,19}")


class Accepted(BaseModel):
    """The events are on a disk."""

    event_ids: list[str] = Field(description="In the order sent. A missing id is made up.")
    unread: list[str] = Field([], description="The ids of those with no answer that can be read.")
    warning: str = Field("", description="Why the first of those could not be read.")


class StatusReply(BaseModel):
    """Where an event is. One outside the token's scenarios is `unknown`."""

    event_id: str
    state: State
    log_id: int | None = Field(description="Set once it is stored.")
    error: str | None = Field(description="Why it is not stored, if that is known.")


class FailureReply(BaseModel):
    """An event that is not stored."""

    event_id: str
    scenario_id: str
    error: str
    will_retry: bool = Field(description="If false, it waits for an operator.")


class FailuresReply(BaseModel):
    """A conversation's failures after the cursor, oldest first."""

    items: list[FailureReply]
    next_cursor: str = Field(description="Send it as `cursor` to be given only later failures.")


class _AnyText(PathConverter):
    """Unlike `path`, it may start with a slash and hold a line break."""

    regex = r"[\s\S]+"
    part_isolating = False


@blueprint.record_once
def _add_converter(state: BlueprintSetupState) -> None:
    state.app.url_map.converters["text"] = _AnyText


@blueprint.post("/events")
@operation(Accepted, 202, body=Event | list[Event])
@writes
def send_events() -> Response:
    """Take an event, or an array of them: all or none."""
    events = _read_events(read_json())
    if events:
        services().outbox.send([job_for(EventPayload(event)) for event in events])
    accepted = Accepted(event_ids=[event["event_id"] for event in events])
    unread = list(filter(is_unread, events))
    if unread:
        accepted.unread = [event["event_id"] for event in unread]
        accepted.warning = unread_warning(unread[0])
    return json_reply(accepted.model_dump(exclude_unset=True), 202)


@blueprint.post("/pieces")
@operation(dict, 202, body=dict)
@writes
def send_pieces() -> Response:
    """Take the Python client's live calls, spans and heartbeats. Their form is private."""
    body, app = read_json(), services()
    content = body if isinstance(body, dict) else {}
    given = {"scenarios": caller().scope.scenarios, "relayed": "IS_LISTENING" in current_app.config}
    payload = LivePayload.read(UnreadPayload(content | given, "", app.intake, app.redactor, False))
    for piece in payload.pieces:  # the worker checks a trace, whose scenario may follow from a name
        if not is_span(piece):
            _check_scope(piece, "pieces")
    app.outbox.send([job_for(payload)])
    return json_reply({}, 202)


@blueprint.get("/events/<text:event_id>", merge_slashes=False)
@any_role
def event_status(event_id: str) -> JsonReply[StatusReply]:
    """Tell where an event is."""
    status = _find(event_id)
    shown = services().redactor.identifier(event_id)
    return json_reply(
        StatusReply(event_id=shown, state=status.state, log_id=status.log_id, error=status.error)
    )


@blueprint.get("/failures")
@any_role
def failures(
    conversation_id: Annotated[str, text_parameter("Absent: events sent without one.")] = "",
    cursor: Annotated[str, text_parameter("The next_cursor of an earlier answer.")] = FIRST_CURSOR,
) -> JsonReply[FailuresReply]:
    """List a conversation's events that are not stored."""
    if not _CURSOR.fullmatch(cursor):
        detail = "cursor: send the `next_cursor` of an earlier answer, or none."
        raise Problem(400, "bad_request", detail, place="cursor")
    found, end = services().outbox.failures(conversation_id, cursor)
    _require_redis()
    scope = caller().scope
    allowed = [item for item in found if scope.allows(item.scenario_id, conversation_id)]
    items = [FailureReply(**vars(item)) for item in allowed]
    # A cursor that moved with nothing to show would tell of another scenario's failure.
    return json_reply(FailuresReply(items=items, next_cursor=end if items else cursor))


def _read_events(body: Json) -> list[Event]:
    if not isinstance(body, list):
        return [_read_event(body, "")]
    if len(body) > MAX_EVENTS:
        detail = f"The array holds {len(body)} events. Send at most {MAX_EVENTS} at a time."
        raise Problem(413, "too_large", detail)
    return [_read_event(item, f"[{index}]") for index, item in enumerate(body)]


def _read_event(value: Json, within: str) -> Event:
    try:
        event = services().intake.from_outside(value)
    except InvalidEventError as error:
        raise type(error)(error.cause, f"{within}.{error.place}".strip(".")) from None
    _check_scope(event, within)
    return event


def _check_scope(event: Event, within: str) -> None:
    if not caller().scope.allows(event["scenario_id"], event["conversation_id"]):
        place = f"{within}.scenario_id".strip(".")
        detail = f"{place}: not one of the scenarios that this token is restricted to"
        raise Problem(403, "out_of_scope", detail, place=place)


def _find(event_id: str) -> EventStatus:
    outbox, scope = services().outbox, caller().scope
    # In the order that an event travels, so that one on the move is not missed.
    senders = outbox.spool.senders_of(event_id)
    spooled = any(scope.allows(sender.scenario_id, sender.conversation_key) for sender in senders)
    (noted,) = outbox.statuses([event_id])
    if noted.state not in ("unknown", "spooled") and scope.allows(noted.scenario_id):
        return noted
    if spooled:
        return EventStatus(event_id, "spooled")
    stored = find_stored(database(), event_id)
    scope = with_spellings(database(), scope)
    # A status does not name its conversation, so a scope that has one must see the log itself.
    if stored and (scope.allows(stored.scenario_id) or log_reader().get(stored.log_id or 0)):
        return stored
    _require_redis()
    return EventStatus(event_id, "unknown")


def _require_redis() -> None:
    if not services().outbox.is_available:
        raise Problem(503, "queue_away", "Redis is unavailable. Try again soon.")
