"""What a field's name says about its value."""

import re
from collections.abc import Iterable
from enum import Enum
from functools import lru_cache

from agentaudit.shared.redaction.markers import MARKER
from agentaudit.shared.redaction.vocabulary import words

MAX_NAME_LENGTH = 200
_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})|[\W_]+")


class Role(Enum):
    """From the surest name to the least. The less sure, the more random a value must look."""

    ALWAYS = "always"  # named in the user's rules
    PASSWORD = "password"
    COOKIE = "cookie"
    CREDENTIAL = "credential"  # api_key, client_secret
    TOKEN = "token"  # token, secret, auth
    VAGUE = "vague"  # maps_key
    FAINT = "faint"  # key, which is as often a row's or a cache's

    @property
    def kind(self) -> str:
        return self.value if self in (Role.PASSWORD, Role.COOKIE) else "secret"


def normal(name: str) -> str:
    """`X-Api-Key`, `xApiKey` and `x api key` are all `x_api_key`."""
    return "_".join(filter(None, _WORD_BREAK.split(name))).lower()


class Names:
    def __init__(self, secret: Iterable[str] = (), harmless: Iterable[str] = ()) -> None:
        self._secret = tuple(f"_{normal(name)}" for name in secret)
        self._harmless = tuple(f"_{normal(name)}" for name in harmless)
        self._cached = lru_cache(maxsize=8192)(self._role)

    def role(self, name: str) -> Role | None:
        return self._cached(name) if len(name) <= MAX_NAME_LENGTH else None

    def is_excepted(self, name: str) -> bool:
        return bool(self._harmless) and f"_{normal(name)}".endswith(self._harmless)

    def _role(self, name: str) -> Role | None:
        if self.is_excepted(name) or MARKER.search(name):  # a marker's kind names nothing
            return None
        if self._secret and f"_{normal(name)}".endswith(self._secret):
            return Role.ALWAYS
        if not words("any_stem").search(name.lower()):
            return None
        name = "_" + words("name_suffix").sub("", normal(name)[-80:])
        if words("harmless_name").search(name):
            return None
        roles = (role for role in Role if role is not Role.ALWAYS)
        role = next((role for role in roles if words(f"{role.value}_name").search(name)), None)
        return Role.VAGUE if role and words("switch_name").search(name) else role
