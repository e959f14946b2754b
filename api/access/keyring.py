"""The tokens: read anew for each request, and remembered for when the database is away."""

import logging
import time
from contextlib import suppress
from typing import NoReturn

import sqlalchemy as sa

from agentaudit.api.problems import Problem, database_away
from agentaudit.shared.database import cause_of
from agentaudit.shared.tokens import Token, read_tokens

log = logging.getLogger("agentaudit.api")

WATCH_EVERY_SECONDS = 1
RETRY_AFTER_SECONDS = 5  # longer than one try to connect, so that only `watch` waits for it


class Keyring:
    """Gives tokens by digest, revoked ones included: none at all means that none was ever made."""

    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine
        self._last: dict[str, Token] | None = None
        self._retry_at = 0.0

    def current(self) -> dict[str, Token]:
        """The tokens as of now. Raises a 503 while the database is away."""
        try:
            with self._engine.connect() as connection:
                found = {token.digest: token for token in read_tokens(connection)}
        except sa.exc.SQLAlchemyError as error:
            if not self._retry_at:
                log.error("The database cannot be used (%s).", cause_of(error))
            self._retry_at = time.monotonic() + RETRY_AFTER_SECONDS
            raise database_away() from None
        if self._retry_at:
            log.info("The database is back.")
        self._last, self._retry_at = found, 0.0
        return found

    def last_known(self, digest: str | None) -> dict[str, Token]:
        """As `current`, but a caller who was known before an outage is known during it."""
        last = self._last
        if last is None or (last and digest not in last):
            return self.current()
        if time.monotonic() >= self._retry_at:
            with suppress(Problem):
                return self.current()
        return last

    def watch(self) -> NoReturn:
        """Keep the memory fresh between requests, so that no outage revives a revoked token."""
        while True:
            with suppress(Problem):
                self.current()
            time.sleep(WATCH_EVERY_SECONDS)
