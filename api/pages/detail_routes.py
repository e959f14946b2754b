"""The detail page, which shows one run."""

from itertools import pairwise

from flask import Response, abort, render_template, request
from flask.typing import ResponseReturnValue

from agentaudit.api.context import database, log_reader, services
from agentaudit.api.lookup import DeletedError, ErasedError, find_log
from agentaudit.api.pages.blueprint import blueprint
from agentaudit.api.pages.detail import PARTS, build_detail_view
from agentaudit.api.pages.traces import trace_notices
from agentaudit.shared.formats.values import display
from agentaudit.shared.store.integrity.lookup import check_log
from agentaudit.shared.store.queries import Summary


@blueprint.get("/audit/<int:log_id>/")
def detail(log_id: int) -> ResponseReturnValue:
    try:
        log = find_log(log_id)
    except ErasedError as error:
        return render_template("erased.html", log_id=log_id, erased_at=error.erased_at), 410
    except DeletedError:
        return render_template("deleted.html", log_id=log_id, has_key=bool(services().keys())), 410
    reader = log_reader()
    view = build_detail_view(log, request.args.get("finding", ""))
    turns = reader.conversation(view.log)
    return render_template(
        "detail.html",
        view=view,
        integrity=check_log(database(), services().settings, log_id),
        neighbours=_turns_beside(log_id, turns) if turns[1:] else reader.neighbours(view.log),
        turns=turns,
        trace=trace_notices(view.log, reader, database()),
    )


@blueprint.get("/audit/<int:log_id>/<name>.txt")
def log_part(log_id: int, name: str) -> Response:
    """Give one part of a log as it is stored. The page's own text may be cut, or lack images."""
    if name not in PARTS:
        abort(404)
    return Response(display(getattr(find_log(log_id), name)), mimetype="text/plain")


def _turns_beside(log_id: int, turns: list[Summary]) -> tuple[int | None, int | None]:
    """Return the ids of the next turn and the previous one."""
    ids = [turn.id for turn in turns]
    following, preceding = dict(pairwise(ids)), dict(pairwise(reversed(ids)))
    return following.get(log_id), preceding.get(log_id)
