"""Errors: RFC 9457 problem documents for programs, and a page for people."""

import logging
import traceback
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa
from flask import Response, g, render_template, request
from pydantic import BaseModel, Field
from werkzeug.exceptions import HTTPException

from agentaudit.api.context import services
from agentaudit.shared.errors import AuditWriteError, EventTooLargeError, InvalidEventError
from agentaudit.shared.store.database import cause_of
from agentaudit.shared.store.integrity.checker import NoProofError
from agentaudit.shared.store.queries import FilterError

log = logging.getLogger("agentaudit.api")

MEDIA_TYPE = "application/problem+json"
RETRY_SECONDS = 5

_FOR_PROGRAMS = ("/api/", "/v1/", "/healthz/", "/readyz/", "/metrics/")
_REASONS = {  # of the errors that Flask and Werkzeug raise
    400: "bad_request",
    404: "not_found",
    405: "method_not_allowed",
    413: "too_large",
    500: "server_error",
}


class ProblemDetails(BaseModel):
    """The body of every error under `/api/`."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str = Field(description="The cause, and what to do about it.")
    reason: str = Field(description="A short code that stays the same between releases.")
    place: str | None = Field(None, description="The field at fault, such as `[2].created_at`.")


class Problem(HTTPException):
    """An HTTP error with a stable `reason`. Its detail must not quote the request."""

    def __init__(
        self,
        status: int,
        reason: str,
        detail: str,
        *,
        place: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(detail)
        self.code = status
        self.reason = reason
        self.place = place
        self._headers = {"Retry-After": str(RETRY_SECONDS)} if status == 503 else {}
        self._headers |= headers or {}

    def get_headers(self, *_: Any, **__: Any) -> list[tuple[str, str]]:
        return list(self._headers.items())


def problem_of(error: Exception) -> HTTPException:
    """Return the HTTP error for any exception. One that is our own fault is logged."""
    match error:
        case HTTPException():
            return error
        case EventTooLargeError():
            return Problem(413, "too_large", str(error), place=error.place or None)
        case InvalidEventError():
            return Problem(400, "invalid_event", str(error), place=error.place or None)
        case FilterError():
            return Problem(400, "bad_request", str(error), place=error.parameter)
        case NoProofError():
            return Problem(409, "error", str(error))  # clients may rely on this reason
        case AuditWriteError():
            log.error("%s", error)  # not in the reply, since it names hosts and folders
            detail = "Nothing can be kept now: neither Redis nor the spool takes it. Send it again."
            return Problem(503, "not_kept", detail)
        case sa.exc.OperationalError() | sa.exc.InterfaceError() | sa.exc.TimeoutError():
            cause = services().redactor.text(cause_of(error))
            log.error("The database cannot be used: %s", ascii(cause))
            return database_unavailable()
    log.error("%s failed.\n%s", request.endpoint, safe_traceback(error))
    return Problem(500, "server_error", "The server failed. Its log says where.")


def database_unavailable() -> Problem:
    detail = "The database cannot be read now. Try again soon; `agentaudit status` says why."
    return Problem(503, "database_away", detail)


def safe_traceback(error: BaseException) -> str:
    """Return a traceback without the error's message, which may quote users' text."""
    return "".join(traceback.format_tb(error.__traceback__)) + type(error).__qualname__


def is_for_programs() -> bool:
    """Say whether an error should be JSON. A person who follows a download link gets a page."""
    if not f"{request.path}/".startswith(_FOR_PROGRAMS):
        return False
    has_token = request.headers.get("Authorization", "").lower().startswith("bearer")
    accepted = request.accept_mimetypes
    return has_token or accepted["text/html"] <= accepted["application/json"]


def error_response(error: Exception) -> Response:
    g.pop("shown", None)  # an error shows no log, so it is no access
    problem = problem_of(error)
    status = problem.code or 500
    details = ProblemDetails(
        title=problem.name,
        status=status,
        detail=problem.description or problem.name,
        reason=getattr(problem, "reason", None) or _REASONS.get(status, "error"),
        place=getattr(problem, "place", None),
    )
    headers = [pair for pair in problem.get_headers() if pair[0] != "Content-Type"]
    if is_for_programs():
        body = details.model_dump_json(exclude_none=True)
        return Response(body, status, headers, content_type=MEDIA_TYPE)
    page = render_template(
        "error.html", status=status, reason=details.reason, detail=details.detail
    )
    return Response(page, status, headers)
