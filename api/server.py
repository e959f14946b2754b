"""The production server: waitress, changed in how it treats large bodies and idle clients.

A body is not yet redacted, so it must never spill to a temporary file, as waitress would have
it. It stays in memory, which is bounded for one request and for all of them together.
"""

import ctypes
import gc
import heapq
import logging
import platform
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from flask import Flask
from waitress import wasyncore
from waitress.channel import HTTPChannel
from waitress.parser import HTTPRequestParser
from waitress.server import BaseWSGIServer, create_server
from waitress.utilities import Error, RequestEntityTooLarge

from agentaudit.api.access.guard import guard_of
from agentaudit.api.admission import MAX_ADMITTED
from agentaudit.api.bodies import body_limit
from agentaudit.api.problems import MEDIA_TYPE, RETRY_SECONDS, ProblemDetails, safe_traceback
from agentaudit.shared.queue.health import keep_listening
from agentaudit.shared.system.settings import MIB, Settings

SENDER_THREADS = 8  # beside those of the requests that `admission` lets in
MAX_CONNECTIONS = 500
LARGE_BODIES = 8  # memory for this many of the largest size
SMALL_BODY = MIB // 4  # taken even then, so that large ones cannot starve the rest
STALL_SECONDS = 300  # for an answer of which the client reads nothing
LINGER_SECONDS = 20
STOP_SECONDS = 8  # Docker kills after 10

_M_ARENA_MAX = -8  # from malloc.h


def run_server(app: Flask, settings: Settings, listener: socket.socket) -> None:
    """Serve until SIGTERM or Ctrl-C, then finish the requests that have begun."""
    logging.getLogger("waitress").addFilter(_without_users_text)
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # a line for each that waits
    _share_one_heap()
    threading.stack_size(4 * MIB)  # half the usual, since there are many threads
    sockets: dict[int, Any] = {}
    server = create_server(
        app,
        sockets,
        sockets=[listener],
        ident="agentaudit",
        threads=SENDER_THREADS + MAX_ADMITTED,
        connection_limit=sys.maxsize,  # at its limit waitress stops accepting; we make room
        recv_bytes=64 * 1024,
        max_request_body_size=4 * settings.max_body_bytes + MIB,  # with the chunks' framing
        inbuf_overflow=sys.maxsize,
        outbuf_overflow=sys.maxsize,  # nor may a log be left where erasure cannot reach it
        outbuf_high_watermark=MIB,
        clear_untrusted_proxy_headers=False,  # the app must see them, if only to refuse them
    )
    assert isinstance(server, BaseWSGIServer)
    server.channel_class = type("Channel", (_Channel,), {"settings": settings})
    threading.Thread(target=guard_of(app).token_cache.watch, name="tokens", daemon=True).start()
    threading.Thread(target=keep_listening, args=[settings], name="listening", daemon=True).start()
    app.config["IS_LISTENING"] = True

    gc.freeze()  # or else a page now and then waits for a walk of all that the imports made
    sys.setswitchinterval(0.001)  # a sender waits this long for a busy page, at each read and write
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
    while not stopping.is_set():
        wasyncore.loop(0.2, True, sockets, 1)
        _close_idle(sockets)

    wasyncore.dispatcher.close(server)  # its own `close` would also cut off the working threads
    deadline = time.monotonic() + STOP_SECONDS
    while time.monotonic() < deadline and any(map(_is_busy, sockets.values())):
        wasyncore.loop(0.05, True, sockets, 1)


def _share_one_heap() -> None:
    """Stop glibc from giving each thread a heap, which keeps the largest body that it ever read."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def _close_idle(sockets: dict[int, Any]) -> None:
    """Break off stalled answers and, past the limit, close the connections idle the longest."""
    stalled_since = time.time() - STALL_SECONDS
    idle: list[_Channel | _Lingering] = []
    for client in list(sockets.values()):
        if isinstance(client, _Lingering):
            idle.append(client)
        elif isinstance(client, _Channel):
            if client.total_outbufs_len and client.last_activity < stalled_since:
                client.handle_close()
            elif not client.requests:
                idle.append(client)
    excess = len(sockets) - MAX_CONNECTIONS
    for client in heapq.nsmallest(excess, idle, key=lambda client: client.last_activity):
        client.handle_close()


class _Busy(Error):
    code = 503
    reason = "Service Unavailable"

    def to_response(self, ident: str | None = None) -> tuple[str, list[tuple[str, str]], Any]:
        details = ProblemDetails(title=self.reason, status=503, detail=self.body, reason="busy")
        headers = [("Content-Type", MEDIA_TYPE), ("Retry-After", str(RETRY_SECONDS))]
        return f"503 {self.reason}", headers, details.model_dump_json(exclude_none=True).encode()


class _Request(HTTPRequestParser):
    """Gives up on a body as soon as it is known to be too much."""

    headers: dict[str, str]
    cut_short = False

    def __init__(self, channel: "_Channel") -> None:
        super().__init__(channel.adj)
        self._settings = channel.settings
        self._sockets = channel._map

    @property
    def size(self) -> int:
        return len(self.body_rcv) if self.body_rcv else 0

    def received(self, data: bytes) -> int:
        used = super().received(data)
        limit = body_limit(self._settings, getattr(self, "path", ""))
        size = max(self.content_length, self.size)
        if size > limit or isinstance(self.error, RequestEntityTooLarge):
            # The app answers, in its route's own format. The length is all that it needs.
            self.error = None
            self.headers["CONTENT_LENGTH"] = str(limit + 1)
        elif self.size > SMALL_BODY and self._held() > LARGE_BODIES * self._settings.max_body_bytes:
            self.error = _Busy("Too many large bodies are arriving at once. Send it again.")
        else:
            return used
        self.close()
        self.body_rcv, self.body_bytes_received = None, 0
        self.headers["CONNECTION"] = "close"
        self.expect_continue = False
        self.completed = self.cut_short = True
        return len(data)

    def _held(self) -> int:
        channels = [found for found in self._sockets.values() if isinstance(found, _Channel)]
        sizes = (request.body_bytes_received for c in channels for request in _requests_of(c))
        return sum(size for size in sizes if size > SMALL_BODY)


class _Channel(HTTPChannel):
    settings: Settings
    _map: dict[int, Any]
    _lingers = False

    def parser_class(self, _: object) -> _Request:  # type: ignore[override]
        return _Request(self)

    def service(self) -> None:
        self._lingers = getattr(self.requests[0], "cut_short", False)
        super().service()

    def handle_close(self) -> None:
        if self._lingers and self.connected and self.socket:
            with suppress(OSError):
                self.socket.shutdown(socket.SHUT_WR)
                _Lingering(self.socket.dup(), self._map)
        super().handle_close()


class _Lingering(wasyncore.dispatcher):
    """Discards the rest of a refused body.

    Most clients read the answer only when they have sent everything. Had we closed, they would
    see a reset connection in place of the 413, and send the same body again.
    """

    def __init__(self, connection: socket.socket, sockets: Any) -> None:
        super().__init__(connection, sockets)
        self.last_activity = time.time()
        self._deadline = time.monotonic() + LINGER_SECONDS

    def readable(self) -> bool:
        if time.monotonic() < self._deadline:
            return True
        self.close()
        return False

    def writable(self) -> bool:
        return False

    def handle_read(self) -> None:
        self.recv(MIB)

    def handle_close(self) -> None:
        self.close()


def _is_busy(channel: object) -> bool:
    return isinstance(channel, _Channel) and bool(
        _requests_of(channel) or channel.total_outbufs_len
    )


def _requests_of(channel: _Channel) -> list[HTTPRequestParser]:
    return [request for request in (channel.request, *channel.requests) if request]


def _without_users_text(record: logging.LogRecord) -> bool:
    """Keep the path and the message out of waitress's log of an error in a streamed answer."""
    if record.exc_info and record.exc_info[1]:
        record.msg, record.args = "An answer broke off.\n%s", (safe_traceback(record.exc_info[1]),)
        record.exc_info = record.exc_text = None
    return True
