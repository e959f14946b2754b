"""A sign-in is a signed cookie that names a token by its hash. The server keeps nothing."""

import hashlib
import logging
import os
from functools import cached_property
from typing import Any
from urllib.parse import quote

from flask import request
from itsdangerous import BadData, TimestampSigner
from werkzeug import Response

from agentaudit.shared.disk import create_once
from agentaudit.shared.settings import Settings

log = logging.getLogger("agentaudit.api")

NAME = "agentaudit_sign_in"
LIFETIME_SECONDS = 12 * 3600


class Cookies:
    def __init__(self, settings: Settings) -> None:
        self._key_path = settings.key_dir / "cookie.key"
        self._new_key = os.urandom(32)

    def digest(self) -> str | None:
        """The hash of the token that this request's sender signed in with."""
        for value in request.cookies.getlist(NAME):  # another app on this host may have set one
            try:
                return self._signer.unsign(value, max_age=LIFETIME_SECONDS).decode()
            except BadData:
                continue
        return None

    def set(self, response: Response, digest: str) -> None:
        value = self._signer.sign(digest).decode()
        response.set_cookie(NAME, value, max_age=LIFETIME_SECONDS, **_attributes())

    def clear(self, response: Response) -> None:
        response.delete_cookie(NAME, **_attributes())

    @cached_property
    def _signer(self) -> TimestampSigner:
        try:
            key = create_once(self._key_path, self._new_key)
            cause = None if len(key) >= len(self._new_key) else "it is too short"
        except OSError as error:
            cause = error.strerror
        if cause:
            log.warning(
                "%s cannot be used (%s), so a restart ends sign-ins.", self._key_path, cause
            )
            key = self._new_key
        return TimestampSigner(key, salt=NAME, digest_method=hashlib.sha256)


def _attributes() -> dict[str, Any]:
    # Lax, so that a link from a chat or a mail opens its log.
    return {
        "path": quote(request.script_root) or "/",
        "secure": request.is_secure or (request.origin or "").startswith("https://"),
        "httponly": True,
        "samesite": "Lax",
    }
