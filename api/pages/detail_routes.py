"""The detail page, which shows one run, and reviewing on it: one run, or a whole list's."""

from itertools import pairwise
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode

from flask import Response, abort, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from agentaudit.api.access.permissions import reviews
from agentaudit.api.admission import give_up_turn
from agentaudit.api.context import caller, database, log_reader, services
from agentaudit.api.lookup import GoneError, find_log
from agentaudit.api.notes import enqueue_review
from agentaudit.api.pages.addresses import blueprint, given_query
from agentaudit.api.pages.detail import PARTS, build_detail_view, trace_notices
from agentaudit.api.pages.reviews import notes_of, remember_review, sent_reviews, take_sent_reviews
from agentaudit.api.problems import problem_of
from agentaudit.shared.errors import AuditWriteError, InvalidEventError
from agentaudit.shared.intake.notes import MAX_NOTE_LENGTH
from agentaudit.shared.store.holds import holds_on
from agentaudit.shared.store.integrity.checker import check_log
from agentaudit.shared.store.queries import Filters, Summary
from agentaudit.shared.store.queries.filters import cursor_at
from agentaudit.shared.store.records import read_notes
from agentaudit.shared.store.tables import AgentAuditLog, position_of
from agentaudit.shared.values.aliases import display

_CANDIDATES = 40  # more than a browser remembers as sent
# Werkzeug bounds no plain form, and would write an attached file of over 500 KiB to a disk.
_MAX_FORM_BYTES = 500_000


class _RejectedReview(NamedTuple):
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
    return _render_detail(log)


@blueprint.get("/audit/<int:log_id>/<name>.txt")
def log_part(log_id: int, name: str) -> Response:
    """Give one part of a log as it is stored. The page's own text may be cut, or lack images."""
    if name not in PARTS:
        abort(404)
    return Response(display(getattr(find_log(log_id), name)), mimetype="text/plain")


def _render_detail(log: AgentAuditLog, rejected: _RejectedReview | None = None) -> str:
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
        next_url=_next_to_review(log),
        MAX_NOTE_LENGTH=MAX_NOTE_LENGTH,
    )


def _next_to_review(log: AgentAuditLog) -> str | None:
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


@blueprint.post("/audit/<int:log_id>/reviews")
@reviews
def post_review(log_id: int) -> ResponseReturnValue:
    """Take the form. The guard has refused it if another site's page sent it."""
    request.max_content_length = _MAX_FORM_BYTES
    log = find_log(log_id)
    text = request.form.get("note", "").replace("\r\n", "\n").strip()
    try:
        note = enqueue_review(log, request.form.get("verdict"), text)
    except (InvalidEventError, AuditWriteError) as error:
        problem = problem_of(error)
        rejected = _RejectedReview(text, problem.description or "")
        return _render_detail(log, rejected), problem.code or 500
    give_up_turn()
    remember_review(log_id, note)
    return redirect(_next_to_review(log) or url_for(".detail", log_id=log_id, _anchor="notes"), 303)


@blueprint.get("/audit/<int:log_id>/reviews")
def review_not_sent(log_id: int) -> ResponseReturnValue:
    """Lead back to the run. A reviewer whose sign-in had ended comes here after signing in."""
    find_log(log_id)
    queue, back = request.args.get("queue"), request.args.get("back")
    page = url_for(".detail", log_id=log_id, queue=queue, back=back, unsent=1, _anchor="notes")
    return redirect(page)


@blueprint.get("/audit/review")
def review_next() -> ResponseReturnValue:
    """Open the first unreviewed run that meets the list's filters, past their cursor."""
    Filters.refuse_mistakes(request.args, is_form=True)
    query = given_query()
    # A list of runs with a verdict, such as those to follow up, is gone through as it is.
    wanted = query.get("review", ("none",))
    wanted = ("none",) if "none" in wanted else wanted
    filters = Filters.from_query(query | {"review": wanted, "limit": _CANDIDATES})
    query.pop("cursor", None)
    queue = urlencode(query, doseq=True)
    candidates, cursor = log_reader().page_ids(filters)
    if wanted == ("none",):
        candidates = _unreviewed(candidates)
    if candidates:
        return redirect(url_for(".detail", log_id=candidates[0], queue=queue))
    return render_template(
        "review_end.html",
        queue=queue,
        cursor=cursor,
        from_start=not filters.cursor,
        sent=take_sent_reviews(),
    )


def _unreviewed(log_ids: list[int]) -> list[int]:
    """Leave out the runs whose review the filter does not know of yet."""
    reviewed = {review.log_id for review in sent_reviews() if review.state == "waiting"}
    for log_id, notes in read_notes(database(), log_ids).items():
        if any(note.kind == "review" and note.counts for note in notes):
            reviewed.add(log_id)
    return [log_id for log_id in log_ids if log_id not in reviewed]
