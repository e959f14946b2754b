"""Signing in and out."""

import re
from urllib.parse import quote

from flask import Blueprint, Response, current_app, redirect, render_template, request
from flask.typing import ResponseReturnValue

from agentaudit.api.access.access_log import log_access
from agentaudit.api.access.decorators import public
from agentaudit.api.access.guard import guard_of, require_local_request
from agentaudit.shared.store.tokens import READING_ROLES, digest_of

blueprint = Blueprint("access", __name__)

MAX_FORM_BYTES = 64 * 1024

# Browsers read `//host` as another site, and take a backslash for a slash.
_OWN_PATH = re.compile(r"/(?!/)[!-\[\]-~]*")


@blueprint.route("/sign-in", methods=["GET", "POST"])
@public
def sign_in() -> ResponseReturnValue:
    request.max_content_length = MAX_FORM_BYTES
    guard = guard_of(current_app)
    tokens = guard.token_cache.current()
    if not tokens:
        require_local_request()
        return redirect(_destination(), 303)
    if request.method != "POST":
        return _form(None, 200)

    address = request.remote_addr or ""
    if seconds := guard.limiter.seconds_to_wait(address):
        return _form("rate_limited", 429), {"Retry-After": str(seconds)}
    token = tokens.get(digest_of(request.form.get("token", "")))
    if token is None or token.revoked_at:
        guard.limiter.record_failure(address)
        log_access("sign-in refused", token.name if token else None)
        return _form("invalid", 401), {"WWW-Authenticate": "Bearer"}
    if token.role not in READING_ROLES:
        log_access("sign-in refused", token.name)
        return _form("write_only", 403)
    log_access("signed in", token.name)
    response = redirect(_destination(), 303)
    guard.cookies.set(response, token.digest)
    return response


@blueprint.post("/sign-out")
@public
def sign_out() -> ResponseReturnValue:
    response = redirect(f"{quote(request.script_root)}/sign-in", 303)
    guard_of(current_app).cookies.clear(response)
    return response


def _form(problem: str | None, status: int) -> Response:
    return Response(render_template("sign_in.html", problem=problem, next=_destination()), status)


def _destination() -> str:
    """Where to go after signing in: the page that was asked for, if it is one of ours."""
    root = quote(request.script_root)
    wanted = request.values.get("next", "")
    is_ours = _OWN_PATH.fullmatch(wanted) and wanted.startswith(f"{root}/")
    return wanted if is_ours else f"{root}/audit/"
