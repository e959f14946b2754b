"""Limits on costly requests, so that they can never take the threads of ordinary senders.

The server has a thread for each request that is admitted here, and more for the rest.
"""

from collections.abc import Iterator
from threading import Semaphore

from flask import Flask, Response, current_app, g, request

from agentaudit.api.access.permissions import permission_for
from agentaudit.api.problems import Problem, error_response

MAX_READS = 32
RUNNING_READS = 3  # more would only share one interpreter, and slow the senders in it
MAX_LARGE_BODIES = 16
RUNNING_LARGE_BODIES = 2  # each takes several times its size in memory
MAX_DOWNLOADS = 12  # each holds a thread for as long as its client takes
MAX_SIGN_INS = 8  # each may wait for the identity provider
MAX_ADMITTED = MAX_READS + MAX_LARGE_BODIES + MAX_DOWNLOADS + MAX_SIGN_INS

NO_ROOM = "no_room"
"""The server's header on a request whose body it dropped. A client's would be in upper case."""


class _Limit:
    """Admits some requests of one kind, of which a few run while the rest wait their turn."""

    def __init__(self, kind: str, admitted: int, running: int) -> None:
        self.busy = f"Too many {kind} are under way. Try again soon."
        self.places = Semaphore(admitted)
        self.turns = Semaphore(running)

    def enter(self) -> None:
        """Take a place and wait for a turn. Both are given back when the request ends."""
        if not self.places.acquire(blocking=False):
            raise Problem(503, "busy", self.busy)
        g.place = self.places
        self.turns.acquire()
        g.turn = self.turns


class Admission:
    """Register it after the guard, so that a request which is refused there takes no place."""

    def __init__(self, app: Flask) -> None:
        self.large_bodies = _Limit("large bodies", MAX_LARGE_BODIES, RUNNING_LARGE_BODIES)
        self._reads = _Limit("requests for logs", MAX_READS, RUNNING_READS)
        self._downloads = _Limit("downloads", MAX_DOWNLOADS, MAX_DOWNLOADS)
        self._sign_ins = _Limit("sign-ins", MAX_SIGN_INS, MAX_SIGN_INS)
        app.extensions["agentaudit.admission"] = self
        app.before_request(self._admit)
        app.after_request(self._admit_download)
        app.teardown_request(_leave)

    def _admit(self) -> None:
        if f"HTTP_{NO_ROOM}" in request.environ:
            raise Problem(503, "busy", self.large_bodies.busy)
        permission = request.endpoint and permission_for(current_app, request.endpoint)
        if request.blueprint == "access":
            self._sign_ins.enter()
        elif permission and (permission.shows_logs or request.blueprint == "pages"):
            self._reads.enter()

    def _admit_download(self, response: Response) -> Response:
        if not (response.is_streamed and "place" in g):
            return response
        _leave(None)
        if not self._downloads.places.acquire(blocking=False):
            response.close()
            return error_response(Problem(503, "busy", self._downloads.busy))
        pieces = self._download(response.iter_encoded(), response.response)
        next(pieces)  # a generator that has not begun would not clean up when it is closed
        response.response = pieces
        return response

    def _download(self, pieces: Iterator[bytes], source: object) -> Iterator[bytes]:
        """Make each piece in a reader's turn. None is held while the client is waited for."""
        try:
            yield b""
            while True:
                with self._reads.turns:
                    piece = next(pieces, None)
                if piece is None:
                    return
                yield piece
        finally:
            self._downloads.places.release()
            if hasattr(source, "close"):
                source.close()


def admit_large_body() -> None:
    """Wait for the turn of a request whose body has proved large, unless it has a place."""
    if "place" not in g:
        current_app.extensions["agentaudit.admission"].large_bodies.enter()


def give_up_turn() -> None:
    """Let the next request run. Call it before a long wait that takes no CPU."""
    if "turn" in g:
        g.pop("turn").release()


def _leave(_: BaseException | None) -> None:
    give_up_turn()
    if "place" in g:
        g.pop("place").release()
