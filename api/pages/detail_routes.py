"""The detail page, which shows one run."""

from itertools import pairwise
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode

from flask import Response, abort, render_template, request, url_for
from flask.typing import ResponseReturnValue

from agentaudit.api.context import caller, database, log_reader, services
from agentaudit.api.lookup import GoneError, find_log
from agentaudit.api.pages.addresses import blueprint
from agentaudit.api.pages.detail import PARTS, build_detail_view, trace_notices
from agentaudit.api.pages.reviews import notes_of, take_sent_reviews
from agentaudit.shared.intake.notes import MAX_NOTE_LENGTH
from agentaudit.shared.store.holds import holds_on
from agentaudit.shared.store.integrity.checker import check_log
from agentaudit.shared.store.queries import Summary
from agentaudit.shared.store.queries.filters import cursor_at
from agentaudit.shared.store.tables import AgentAuditLog, position_of
from agentaudit.shared.values.aliases import display


class RejectedReview(NamedTuple):
    """A review that could not be enqueued. Its form is shown again."""

    text: str
    error: str


@blueprint.get("/audit/<int:log_id>/")
def detail(log_id: int) -> ResponseReturnValue:
    try:
        log = find_log(log_id)
    except GoneError as gone:
        known = {"log_id": log_id, "erased_at": gone.erased_at, "has_key": bool(services().keys())}
        return render_template("gone.html", **known), 410
    return render_detail(log)


@blueprint.get("/audit/<int:log_id>/<name>.txt")
def log_part(log_id: int, name: str) -> Response:
    """Give one part of a log as it is stored. The page's own text may be cut, or lack images."""
    if name not in PARTS:
        abort(404)
    return Response(display(getattr(find_log(log_id), name)), mimetype="text/plain")


def render_detail(log: AgentAuditLog, rejected: RejectedReview | None = None) -> str:
    reader = log_reader()
    view = build_detail_view(log, request.args.get("finding", ""))
    turns = reader.turns_around(log)
    sent = take_sent_reviews(log.id)  # first, so that a review just stored is among the notes
    notes = notes_of({log.id, *(turn.id for turn in turns)})
    return render_template(
        "detail.html",
        view=view,
        integrity=check_log(database(), services().settings, log.id),
        neighbours=_turns_beside(log.id, turns) if turns[1:] else reader.neighbours(log),
        turns=turns,
        trace=trace_notices(log),
        holds=holds_on(database(), services().keys(), [log.id]),
        log_notes=notes[log.id],
        notes_by_log=notes,
        sent=sent,
        rejected=rejected,
        next_url=next_to_review(log),
        MAX_NOTE_LENGTH=MAX_NOTE_LENGTH,
    )


def next_to_review(log: AgentAuditLog) -> str | None:
    """Return where a reviewer goes after this run.

    `queue` holds the filters of their list, and `back` its run that they left to look at this one.
    """
    if not (request.args.get("queue") and caller().may_review):
        return None
    if (back := request.args.get("back", log.id, int)) != log.id:
        return url_for(".detail", log_id=back, queue=request.args["queue"])
    cursor = cursor_at(position_of(log.created_at, log.id), newer=False)
    query = [*parse_qsl(request.args["queue"]), ("cursor", cursor)]
    return f"{url_for('.review_next', tz=None)}?{urlencode(query)}"


def _turns_beside(log_id: int, turns: list[Summary]) -> tuple[int | None, int | None]:
    """Return the ids of the next turn and the previous one."""
    ids = [turn.id for turn in turns]
    following, preceding = dict(pairwise(ids)), dict(pairwise(reversed(ids)))
    return following.get(log_id), preceding.get(log_id)
