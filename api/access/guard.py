"""The check that runs before every route. What it does not allow, it refuses."""

import logging
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn
from urllib.parse import quote

import sqlalchemy as sa
from flask import Flask, current_app, g, redirect, request, url_for
from werkzeug import Response

from agentaudit.api.access.cookies import PERSON, TOKEN, Cookies
from agentaudit.api.access.oidc import Provider, caller_in
from agentaudit.api.access.origins import FIRST_TOKEN, is_cross_site, why_not_local
from agentaudit.api.access.permissions import Permission, permission_for
from agentaudit.api.context import Caller, Services, database
from agentaudit.api.problems import Problem, database_unavailable, is_for_programs
from agentaudit.shared.access.scope import EVERYTHING, NOTHING
from agentaudit.shared.store.database import cause_of
from agentaudit.shared.store.spellings import with_spellings
from agentaudit.shared.store.tokens import Token, digest_of, read_tokens

log = logging.getLogger("agentaudit.api")

TIMEOUT_SECONDS = 5
WATCH_EVERY_SECONDS = 1

Tokens = dict[str, Token]
"""By digest, revoked ones included: none at all means that none was ever made."""

NOBODY = Caller(None, None, NOTHING)
THIS_MACHINE = Caller(None, "review", EVERYTHING)  # until a first token, it may also send

_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")


class TokenCache:
    """The tokens: read anew for each request, and remembered for a database outage.

    It reads in a thread, so that a database which hangs cannot hold up every request. During an
    outage only one read is under way at a time, and no sender waits for it.
    """

    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine
        self._last: Tokens | None = None
        self._unavailable = False
        self._reading: Future[Tokens] | None = None

    def current(self) -> Tokens:
        """Return the tokens as of now. Raises a 503 while the database is unavailable."""
        try:
            if reading := self._start_reading():
                return reading.result(TIMEOUT_SECONDS)
        except sa.exc.SQLAlchemyError as error:
            self._record_outage(cause_of(error))
        except TimeoutError:
            self._record_outage("it does not answer")
        raise database_unavailable()

    def last_known(self, digest: str | None) -> Tokens:
        """Return the current tokens or, during an outage, the last that held this digest."""
        last = self._last
        if last is None or (last and digest not in last):
            return self.current()
        if self._unavailable:
            self._start_reading()
        else:
            with suppress(Problem):
                return self.current()
        return last

    def watch(self) -> NoReturn:
        """Keep the memory fresh between requests, so that no outage revives a revoked token."""
        while True:
            with suppress(Problem):
                self.current()
            time.sleep(WATCH_EVERY_SECONDS)

    def _start_reading(self) -> Future[Tokens] | None:
        if self._unavailable and self._reading and not self._reading.done():
            return None
        reading = self._reading = Future[Tokens]()
        # Not an executor's thread, for which the process would wait at exit.
        threading.Thread(target=self._read, args=(reading,), daemon=True).start()
        return reading

    def _read(self, reading: Future[Tokens]) -> None:
        try:
            with self._engine.connect() as connection:
                found = {token.digest: token for token in read_tokens(connection)}
        except Exception as error:
            reading.set_exception(error)
            return
        if self._unavailable:
            log.info("The database is back.")
        self._last, self._unavailable = found, False
        reading.set_result(found)

    def _record_outage(self, cause: str) -> None:
        if not self._unavailable:
            log.error("The database cannot be used (%s).", cause)
        self._unavailable = True


class Guard:
    def __init__(self, app: Flask, services: Services) -> None:
        self.token_cache = TokenCache(services.engine)
        self.cookies = Cookies(services)
        self.provider = None
        if services.settings.oidc_issuer:
            self.provider = Provider(services.settings)
        app.extensions["agentaudit.guard"] = self
        app.before_request(self._check)

    def _check(self) -> Response | None:
        g.caller = NOBODY
        if request.endpoint is None:  # no route will run: a 404, a 405 or an added slash
            return None
        if request.method not in _SAFE_METHODS and is_cross_site():
            raise Problem(403, "forbidden", "Pages of other sites may not post here.")
        permission = permission_for(current_app, request.endpoint)
        return None if permission is None else self._admit(permission)

    def _admit(self, permission: Permission) -> Response | None:
        found = self._identify(permission)
        if found is None:
            if bearer_token() or is_for_programs():
                raise _unauthorized(bool(bearer_token()))
            return redirect(url_for("access.sign_in", next=_page_to_return_to()), 303)
        if found is not THIS_MACHINE and found.role not in permission.roles:
            g.caller = replace(found, scope=NOTHING)
            role = permission.roles[0]
            detail = f"This needs a `{role}` token: `agentaudit token create NAME --role {role}`."
            raise Problem(403, "forbidden", detail)
        scopes = (found.scope, found.review_scope)
        if "write" not in permission.roles and not all(one.is_everything for one in scopes):
            scope, review_scope = (with_spellings(database(), one) for one in scopes)
            found = replace(found, scope=scope, review_scope=review_scope)
        g.caller = found
        return None

    def _identify(self, permission: Permission) -> Caller | None:
        bearer = bearer_token()
        if permission.shows_logs or (not bearer and self.cookies.has_sign_in()):
            tokens = self.token_cache.current()  # first, since it does not hang with the database
        else:
            tokens = self.token_cache.last_known(digest_of(bearer))
        if not bearer and (person := self._person(permission)):
            return person
        digest = digest_of(bearer) if bearer else self.cookies.get(TOKEN)
        if not tokens and not self.provider:
            require_local_request()
            return THIS_MACHINE
        token = tokens.get(digest or "")
        if token is None or not token.is_active:
            return None
        return Caller(token.name, token.role, token.scope)

    def _person(self, permission: Permission) -> Caller | None:
        """Return whom the identity provider named, with what their groups may do as of now."""
        person = self.provider and self.cookies.get_json(PERSON)
        if not (self.provider and person and person["provider"] == self.provider.name):
            return None
        return caller_in(person, self.provider.grants, permission.roles)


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
        detail, challenge = (
            "The token is wrong, expired or revoked.",
            'Bearer error="invalid_token"',
        )
    else:
        detail, challenge = "Send a token, as `Authorization: Bearer TOKEN`.", "Bearer"
    return Problem(401, "unauthorized", detail, headers={"WWW-Authenticate": challenge})


def _page_to_return_to() -> str:
    """Return the page that was asked for or, for a download or a form, the page that it is on.

    A review's own address stays, since its page then says that the review was not kept.
    """
    is_form = request.method not in _SAFE_METHODS and request.endpoint != "pages.post_review"
    if is_form or request.path.startswith("/api/"):
        referrer = (request.referrer or "").partition("://")[2]
        if referrer.startswith(f"{request.host}/"):
            return referrer.removeprefix(request.host)
    path = quote(request.script_root + request.path)
    query = quote(request.query_string, safe="%&=+")
    return f"{path}?{query}" if query else path
