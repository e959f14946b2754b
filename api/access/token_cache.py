"""The tokens: read anew for each request, and remembered for a database outage."""

import logging
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import NoReturn

import sqlalchemy as sa

from agentaudit.api.problems import Problem, database_unavailable
from agentaudit.shared.store.database import cause_of
from agentaudit.shared.store.tokens import Token, read_tokens

log = logging.getLogger("agentaudit.api")

TIMEOUT_SECONDS = 5
WATCH_EVERY_SECONDS = 1

Tokens = dict[str, Token]
"""By digest, revoked ones included: none at all means that none was ever made."""


class TokenCache:
    """Reads in a thread, so that a database which hangs cannot hold up every request.

    During an outage only one read is under way at a time, and no sender waits for it.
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
