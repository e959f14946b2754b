"""Signed cookies. Each has a random id, by which every copy of it can be ended."""

import hashlib
import logging
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import quote

from flask import request
from itsdangerous import BadData, TimestampSigner, base64_decode, base64_encode
from werkzeug import Response

from agentaudit.api.context import Services
from agentaudit.shared.queue.payloads import SignOutPayload, job_for
from agentaudit.shared.store.tokens import SIGN_IN_SECONDS, has_signed_out
from agentaudit.shared.system.disk import create_once
from agentaudit.shared.values import jsontext
from agentaudit.shared.values.jsontext import Json

log = logging.getLogger("agentaudit.api")


class Cookie(NamedTuple):
    name: str
    seconds: int


TOKEN = Cookie("agentaudit_sign_in", SIGN_IN_SECONDS)  # a token's hash
PERSON = Cookie("agentaudit_person", SIGN_IN_SECONDS)  # whom the identity provider named
ATTEMPT = Cookie("agentaudit_attempt", 600)  # a sign-in that has gone to the provider


class Cookies:
    def __init__(self, services: Services) -> None:
        self._key_path = services.settings.key_dir / "cookie.key"
        self._new_key = os.urandom(32)
        self._sign_outs = _SignOuts(services)

    def get(self, cookie: Cookie) -> str | None:
        for cookie_id, value in self._signed(cookie):
            if cookie is ATTEMPT or cookie_id not in self._sign_outs:
                return value
        return None

    def get_json(self, cookie: Cookie) -> Json:
        value = self.get(cookie)
        return value and jsontext.load(base64_decode(value))

    def set(self, response: Response, cookie: Cookie, value: str) -> None:
        signed = self._signer(cookie).sign(f"{os.urandom(16).hex()}:{value}").decode()
        response.set_cookie(cookie.name, signed, max_age=cookie.seconds, **_attributes())

    def set_json(self, response: Response, cookie: Cookie, value: Json) -> None:
        self.set(response, cookie, base64_encode(jsontext.dump_bytes(value)).decode())

    def clear(self, response: Response, *cookies: Cookie) -> None:
        for cookie in cookies:
            if cookie.name in request.cookies:
                response.delete_cookie(cookie.name, **_attributes())

    def has_sign_in(self) -> bool:
        return TOKEN.name in request.cookies or PERSON.name in request.cookies

    def sign_out(self, response: Response) -> None:
        """End this browser's sign-in, for every copy of its cookie. Raises AuditWriteError."""
        for cookie in (TOKEN, PERSON):
            for sign_in_id, _ in self._signed(cookie):
                self._sign_outs.add(sign_in_id)
        self.clear(response, TOKEN, PERSON)

    def _signed(self, cookie: Cookie) -> Iterator[tuple[str, str]]:
        """Yield the id and the value of each such cookie that we signed and has not expired."""
        for signed in request.cookies.getlist(cookie.name):  # another app on this host may set one
            with suppress(BadData):
                text = self._signer(cookie).unsign(signed, max_age=cookie.seconds).decode()
                cookie_id, has_id, value = text.partition(":")
                if has_id:  # one without could not be ended
                    yield cookie_id, value

    def _signer(self, cookie: Cookie) -> TimestampSigner:
        return TimestampSigner(self._key, salt=cookie.name, digest_method=hashlib.sha256)

    @cached_property
    def _key(self) -> bytes:
        try:
            key = create_once(self._key_path, self._new_key)
            if len(key) >= len(self._new_key):
                return key
            cause = "it is too short"
        except OSError as error:
            cause = str(error.strerror)
        log.warning("%s cannot be used (%s), so a restart ends sign-ins.", self._key_path, cause)
        return self._new_key


class _SignOuts:
    """The sign-ins that have been ended before their time.

    The web app cannot write to the database, so a sign-out goes through the queue, where every
    web app sees it at once. A file covers the case that Redis fails before a worker has stored it.
    """

    def __init__(self, services: Services) -> None:
        self._services = services
        self._folder = services.settings.data_dir / "signed-out"

    def add(self, sign_in_id: str) -> None:
        """Raises AuditWriteError if neither Redis nor the spool takes it."""
        if self._is_noted(sign_in_id):
            return
        self._services.outbox.send([job_for(SignOutPayload(sign_in_id))])
        with suppress(OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            (self._folder / sign_in_id).touch()
            for path in self._folder.iterdir():
                if path.stat().st_mtime < time.time() - SIGN_IN_SECONDS:
                    path.unlink()

    def __contains__(self, sign_in_id: str) -> bool:
        """Look in the order in which a sign-out travels, so that none slips past."""
        if self._is_noted(sign_in_id):
            return True
        [status] = self._services.outbox.statuses([SignOutPayload(sign_in_id).sender.event_id])
        if status.state != "unknown":
            return True
        # Not the request's connection, which it would hold while it waits for its turn.
        with self._services.engine.connect() as connection:
            return has_signed_out(connection, sign_in_id)

    def _is_noted(self, sign_in_id: str) -> bool:
        with suppress(OSError):
            return (self._folder / sign_in_id).exists()
        return False


def _attributes() -> dict[str, Any]:
    # Lax, so that a link from a chat or a mail opens its log.
    return {
        "path": quote(request.script_root) or "/",
        "secure": request.is_secure or (request.origin or "").startswith("https://"),
        "httponly": True,
        "samesite": "Lax",
    }
