"""Limits on the requests that read, so that they can never take the threads of those that send.

The server has a thread for each request that is admitted here, and more for the rest.
"""

import threading
from collections.abc import Iterator

from flask import Flask, Response, current_app, g, request

from agentaudit.api.access.decorators import access_to
from agentaudit.api.problems import Problem, error_response

RUNNING_READS = 3  # more would only share one interpreter, and slow the senders in it
MAX_READS = 32  # running or waiting for their turn
MAX_DOWNLOADS = 12  # each holds a thread for as long as its client takes
MAX_SIGN_INS = 8  # each may wait for the identity provider
MAX_ADMITTED = MAX_READS + MAX_DOWNLOADS + MAX_SIGN_INS


class Admission:
    """Register it after the guard, so that a request which is refused there takes no place."""

    def __init__(self, app: Flask) -> None:
        self._turns = threading.Semaphore(RUNNING_READS)
        self._reads = threading.Semaphore(MAX_READS)
        self._downloads = threading.Semaphore(MAX_DOWNLOADS)
        self._sign_ins = threading.Semaphore(MAX_SIGN_INS)
        app.before_request(self._admit)
        app.after_request(self._admit_download)
        app.teardown_request(self._release)

    def _admit(self) -> None:
        if request.blueprint == "access":
            _take(self._sign_ins, "sign-ins")
            g.admitted = [self._sign_ins]
        elif _is_read():
            _take(self._reads, "requests for logs")
            self._turns.acquire()
            g.admitted = [self._turns, self._reads]

    def _admit_download(self, response: Response) -> Response:
        if not (response.is_streamed and "admitted" in g):
            return response
        self._release(None)
        if not self._downloads.acquire(blocking=False):
            response.close()
            return error_response(_busy("downloads"))
        pieces = self._download(response.iter_encoded(), response.response)
        next(pieces)  # a generator that has not begun would not clean up when it is closed
        response.response = pieces
        return response

    def _download(self, pieces: Iterator[bytes], source: object) -> Iterator[bytes]:
        """Make each piece in a turn of its own. None is held while the client is waited for."""
        try:
            yield b""
            while True:
                with self._turns:
                    piece = next(pieces, None)
                if piece is None:
                    return
                yield piece
        finally:
            self._downloads.release()
            if hasattr(source, "close"):
                source.close()

    def _release(self, _: BaseException | None) -> None:
        for semaphore in g.pop("admitted", ()):
            semaphore.release()


def _is_read() -> bool:
    access = request.endpoint and access_to(current_app, request.endpoint)
    return bool(access and (access.shows_logs or request.blueprint == "pages"))


def _take(places: threading.Semaphore, what: str) -> None:
    if not places.acquire(blocking=False):
        raise _busy(what)


def _busy(what: str) -> Problem:
    return Problem(503, "busy", f"Too many {what} are under way. Try again soon.")
