"""Taking a review from the detail page, and going through a list's unreviewed runs."""

from urllib.parse import urlencode

from flask import redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from agentaudit.api.access.permissions import reviews
from agentaudit.api.admission import give_up_turn
from agentaudit.api.context import database, log_reader
from agentaudit.api.lookup import find_log
from agentaudit.api.notes import enqueue_review
from agentaudit.api.pages.addresses import blueprint, given_query
from agentaudit.api.pages.detail_routes import RejectedReview, next_to_review, render_detail
from agentaudit.api.pages.reviews import remember_review, sent_reviews, take_sent_reviews
from agentaudit.api.problems import problem_of
from agentaudit.shared.errors import AuditWriteError, InvalidEventError
from agentaudit.shared.store.queries import Filters
from agentaudit.shared.store.records import read_notes

_CANDIDATES = 40  # more than a browser remembers as sent
# Werkzeug bounds no plain form, and would write an attached file of over 500 KiB to a disk.
_MAX_FORM_BYTES = 500_000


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
        rejected = RejectedReview(text, problem.description or "")
        return render_detail(log, rejected), problem.code or 500
    give_up_turn()
    remember_review(log_id, note)
    return redirect(next_to_review(log) or url_for(".detail", log_id=log_id, _anchor="notes"), 303)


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
