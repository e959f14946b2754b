"""The check that runs before every route. What it does not allow, it refuses."""

from urllib.parse import quote

from flask import Flask, current_app, g, redirect, request, url_for
from werkzeug import Response

from agentaudit.api.access.cookies import Cookies
from agentaudit.api.access.decorators import Access, access_to
from agentaudit.api.access.origins import FIRST_TOKEN, is_cross_site, why_not_local
from agentaudit.api.access.rate_limit import SignInLimiter
from agentaudit.api.access.token_cache import TokenCache
from agentaudit.api.context import Caller, Services, database
from agentaudit.api.problems import Problem, is_for_programs
from agentaudit.shared.scope import EVERYTHING, NOTHING
from agentaudit.shared.store.tokens import digest_of, with_stored_scenarios

NOBODY = Caller(None, None, NOTHING)
THIS_MACHINE = Caller(None, "review", EVERYTHING)  # until a first token, it may also send

_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")


class Guard:
    def __init__(self, app: Flask, services: Services) -> None:
        self.token_cache = TokenCache(services.engine)
        self.cookies = Cookies(services.settings)
        self.limiter = SignInLimiter()
        app.extensions["agentaudit.guard"] = self
        app.before_request(self._check)

    def _check(self) -> Response | None:
        g.caller = NOBODY
        if request.endpoint is None:  # no route will run: a 404, a 405 or an added slash
            return None
        if request.method not in _SAFE_METHODS and is_cross_site():
            raise Problem(403, "forbidden", "Pages of other sites may not post here.")
        access = access_to(current_app, request.endpoint)
        return None if access is None else self._admit(access)

    def _admit(self, access: Access) -> Response | None:
        bearer = bearer_token()
        digest = digest_of(bearer) if bearer else self.cookies.digest()
        tokens = (
            self.token_cache.current() if access.shows_logs else self.token_cache.last_known(digest)
        )
        if not tokens:
            require_local_request()
            g.caller = THIS_MACHINE
            return None
        token = tokens.get(digest or "")
        if token is None or token.revoked_at:
            if bearer or is_for_programs():
                raise _unauthorized(bool(bearer))
            return redirect(url_for("access.sign_in", next=_page_to_return_to()), 303)
        if token.role not in access.roles:
            g.caller = Caller(token.name, token.role, NOTHING)
            role = access.roles[0]
            detail = f"This needs a `{role}` token: `agentaudit token create NAME --role {role}`."
            raise Problem(403, "forbidden", detail)
        scope = token.scope
        if "write" not in access.roles and scope.has_pseudonym:
            scope = with_stored_scenarios(database(), scope)
        g.caller = Caller(token.name, token.role, scope)
        return None


def guard_of(app: Flask) -> Guard:
    found: Guard = app.extensions["agentaudit.guard"]
    return found


def bearer_token() -> str:
    """Return the request's token. Another scheme belongs to a proxy's sign-in, and is ignored."""
    scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        return ""
    return secret.strip()


def require_local_request() -> None:
    """Refuse other machines. This is the rule until a first token is made."""
    if cause := why_not_local():
        raise Problem(
            403,
            "local_only",
            f"Until a token is made, only this machine is served, and this request {cause}."
            f" Make one with `{FIRST_TOKEN}`.",
        )


def _unauthorized(sent_one: bool) -> Problem:
    if sent_one:
        detail, challenge = "The token is wrong or revoked.", 'Bearer error="invalid_token"'
    else:
        detail, challenge = "Send a token, as `Authorization: Bearer TOKEN`.", "Bearer"
    return Problem(401, "unauthorized", detail, headers={"WWW-Authenticate": challenge})


def _page_to_return_to() -> str:
    """Return the page that was asked for or, for a download or a form, the page that it is on."""
    if request.method not in _SAFE_METHODS or request.path.startswith("/api/"):
        referrer = (request.referrer or "").partition("://")[2]
        if referrer.startswith(f"{request.host}/"):
            return referrer.removeprefix(request.host)
    path = quote(request.script_root + request.path)
    query = quote(request.query_string, safe="%&=+")
    return f"{path}?{query}" if query else path
