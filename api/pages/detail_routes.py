"""The detail page, which shows one run."""

from flask import render_template
from flask.typing import ResponseReturnValue

from agentaudit.api.context import caller, database, log_reader, services
from agentaudit.api.pages.blueprint import blueprint
from agentaudit.api.pages.detail import build_detail_view
from agentaudit.api.pages.traces import trace_notices
from agentaudit.api.problems import Problem
from agentaudit.shared.store.integrity.lookup import check_log, erasure_of


@blueprint.get("/audit/<int:log_id>/")
def detail(log_id: int) -> ResponseReturnValue:
    reader = log_reader()
    log = reader.get(log_id)
    if log is None:
        # Its scenario went with it, so a scoped token cannot be told that it ever was.
        erased_at = (
            erasure_of(database(), services().settings, log_id)
            if caller().scope.is_everything
            else None
        )
        if erased_at is None:
            raise Problem(404, "not_found", "There is no such log.")
        return render_template("erased.html", log_id=log_id, erased_at=erased_at), 410
    view = build_detail_view(log, reader)
    return render_template(
        "detail.html",
        view=view,
        integrity=check_log(database(), services().settings, log_id),
        neighbours=reader.neighbours(view.log),
        turns=reader.conversation(view.log),
        trace=trace_notices(view.log, reader, database()),
    )
