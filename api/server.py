"""The production server: waitress, changed in how it treats large bodies and idle clients.

A body is not yet redacted, so it must never spill to a temporary file, as waitress would have
it. It stays in memory, which is bounded for one request and for all of them together.

Waitress reads a whole request before it gives it a thread, so a slow sender holds none. But it has
no setting to bound all bodies together, to let a client read a refusal, or to make room at its
limit of connections. `_Request` and `_Channel` add these, to classes that are not public.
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
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any

from flask import Flask
from waitress import wasyncore
from waitress.channel import HTTPChannel
from waitress.parser import HTTPRequestParser
from waitress.server import BaseWSGIServer, create_server
from waitress.utilities import RequestEntityTooLarge

from agentaudit.api.access.guard import guard_of
from agentaudit.api.admission import MAX_ADMITTED, NO_ROOM
from agentaudit.api.bodies import body_limit
from agentaudit.api.problems import safe_traceback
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
    server.channel_class = partial(_Channel, settings)  # type: ignore[assignment]
    by_descriptor: Any = server.active_channels  # its stub has the wrong type
    channels = by_descriptor.values()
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
        _close_idle(channels)

    wasyncore.dispatcher.close(server)  # its own `close` would also cut off the working threads
    deadline = time.monotonic() + STOP_SECONDS
    while time.monotonic() < deadline and any(channel.is_busy for channel in channels):
        wasyncore.loop(0.05, True, sockets, 1)


def _share_one_heap() -> None:
    """Stop glibc from giving each thread a heap, which keeps the largest body that it ever read."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def _close_idle(channels: Collection["_Channel"]) -> None:
    """Close the connections that are overdue and, past the limit, those idle the longest."""
    now = time.time()
    for channel in [one for one in channels if one.is_overdue(now)]:
        channel.handle_close()
    idle = (one for one in channels if not one.requests)
    excess = len(channels) - MAX_CONNECTIONS
    for channel in heapq.nsmallest(excess, idle, key=lambda one: one.last_activity):
        channel.handle_close()


class _Request(HTTPRequestParser):
    """Gives up on a body as soon as it is known to be too much.

    The app gets the request without it, and refuses it in the format of its route.
    """

    headers: dict[str, str]

    def __init__(self, channel: "_Channel") -> None:
        super().__init__(channel.adj)
        self._channel = channel

    def received(self, data: bytes) -> int:
        used = super().received(data)
        size = len(self.body_rcv) if self.body_rcv else 0
        limit = body_limit(self._channel.settings, getattr(self, "path", ""))
        if max(self.content_length, size) > limit or isinstance(self.error, RequestEntityTooLarge):
            self.headers["CONTENT_LENGTH"] = str(limit + 1)
        elif size > SMALL_BODY and self._channel.is_memory_full():
            self.headers |= {"CONTENT_LENGTH": "0", NO_ROOM: "1"}
        else:
            return used
        self.close()
        self.error, self.body_rcv, self.body_bytes_received = None, None, 0
        self.headers["CONNECTION"] = "close"
        self.expect_continue, self.completed = False, True
        self._channel.refused_at = time.time()
        return len(data)


class _Channel(HTTPChannel):
    """A connection. Once a body is refused, it stays open a while and discards the rest of it.

    Most clients read the answer only when they have sent everything. Had we closed, they would
    see a reset connection in place of the 413, and send the same body again.
    """

    refused_at: float | None = None

    def __init__(self, settings: Settings, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.settings = settings

    def parser_class(self, _: object) -> _Request:  # type: ignore[override]
        return _Request(self)

    def received(self, data: bytes) -> bool:
        return not self.refused_at and super().received(data)

    def handle_close(self) -> None:
        if self.refused_at and self.will_close and self.socket:  # the refusal has been sent
            self.will_close = False
            with suppress(OSError):
                self.socket.shutdown(socket.SHUT_WR)
                return
        super().handle_close()

    @property
    def is_busy(self) -> bool:
        return bool(self.request or self.requests or self.total_outbufs_len)

    def is_overdue(self, now: float) -> bool:
        if self.refused_at and not self.is_busy:
            return now > self.refused_at + LINGER_SECONDS
        return bool(self.total_outbufs_len) and now > self.last_activity + STALL_SECONDS

    def is_memory_full(self) -> bool:
        """Say whether the large bodies of all connections are over their limit."""
        channels: Any = self.server.active_channels
        requests = (
            one for each in channels.values() for one in (each.request, *each.requests) if one
        )
        sizes = (request.body_bytes_received for request in requests)
        held: int = sum(size for size in sizes if size > SMALL_BODY)
        return held > LARGE_BODIES * self.settings.max_body_bytes


def _without_users_text(record: logging.LogRecord) -> bool:
    """Keep the path and the message out of waitress's log of an error in a streamed answer."""
    if record.exc_info and record.exc_info[1]:
        record.msg, record.args = "An answer broke off.\n%s", (safe_traceback(record.exc_info[1]),)
        record.exc_info = record.exc_text = None
    return True
