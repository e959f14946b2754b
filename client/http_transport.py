"""The transport that sends to our web app. It follows no redirect, and uses no proxy."""

import http.client
import re
import ssl
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from functools import partial
from typing import Any, get_args
from urllib.parse import quote, urlencode, urlsplit

from agentaudit.shared.errors import InvalidEventError, SetupError
from agentaudit.shared.queue.jobs import Job
from agentaudit.shared.queue.payloads import parse_call
from agentaudit.shared.queue.spool import folder_name, spellings_of
from agentaudit.shared.queue.transport import RefusedError, Transport, TransportError
from agentaudit.shared.redaction import Redactor
from agentaudit.shared.runs.ids import MAX_EVENT_ID_LENGTH, id_key, read_id
from agentaudit.shared.runs.outcomes import EventStatus, Failure, State
from agentaudit.shared.system.settings import MIB, Settings
from agentaudit.shared.values import jsontext
from agentaudit.shared.values.jsontext import Json

MAX_REPLY_BYTES = 16 * MIB
MAX_DETAIL_LENGTH = 400
MAX_IDLE_CONNECTIONS = 4
MAX_RETRY_AFTER_SECONDS = 3600

_Answer = tuple[int, bytes, float]  # the status, the body, and when we may ask again


def _request_for(job: Job) -> tuple[str, Json]:
    """Return the route that takes a job's payload, and the body to post."""
    with suppress(InvalidEventError, LookupError, TypeError, ValueError):
        kind, content = parse_call(job.call)
        if kind == "event":
            return "/events", dict(content["event"])
        if kind == "pieces":
            return "/pieces", content
        if kind == "note":
            note = content["note"]
            # With its own id and time, a note that is sent again is stored once.
            names = ("event_id", "name", "user_id", "note_id", "at")
            body = {name: note[name] for name in names if name in note} | {"comment": note["text"]}
            if note["kind"] == "score":
                return "/scores", body | {"value": note["value"]}
            return "/feedback", body | {"rating": note["value"]}
    raise RefusedError("The job is damaged, or of a kind that no route takes.")


class ServerAddress:
    """AUDIT_SERVER_URL, checked and taken apart."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url.strip())
            self.is_https = parts.scheme == "https"
            self.host = (parts.hostname or "").encode("idna").decode()
            self.port = parts.port or (443 if self.is_https else 80)
            is_plain = not (parts.query or parts.fragment or "@" in parts.netloc)
            if not (
                is_plain and parts.scheme in ("http", "https") and re.fullmatch("[!-~]+", self.host)
            ):
                raise ValueError
        except ValueError:
            raise SetupError(
                "AUDIT_SERVER_URL cannot be used. Write it as https://HOST[:PORT][/PREFIX],"
                " and give the token as AUDIT_TOKEN."
            ) from None
        self.prefix = quote(parts.path.rstrip("/"), safe="/%")

    @property
    def spool_names(self) -> list[str]:
        return [folder_name(host, self.port, self.prefix) for host in spellings_of(self.host)]


class _QueueUnavailableError(TransportError):
    """The server answers, but it cannot reach Redis or the database."""


class HttpTransport(Transport):
    def __init__(self, settings: Settings) -> None:
        self._address = ServerAddress(settings.server_url)
        self._redactor = Redactor(settings)
        self._token = settings.token.strip()
        if not re.fullmatch("[!-~]*", self._token):
            raise SetupError("AUDIT_TOKEN holds a space or a character that no token has.")
        self._tls = ssl.create_default_context() if self._address.is_https else None
        self._idle: list[http.client.HTTPConnection] = []
        # What a busy server answered to reads (True) and to writes, and until when that stands.
        self._busy: dict[bool, _Answer] = {}
        weakref.finalize(self, _close_all, self._idle)

    def send(self, jobs: Sequence[Job], timeout: float) -> None:
        events, others = [], []
        for job in jobs:
            route, body = _request_for(job)
            if route == "/events":
                events.append(body)
            else:
                others.append((route, body))
        if events or not others:
            with self._reply("/events", timeout, events) as reply:
                if len(reply["event_ids"]) != len(events):
                    raise ValueError
        for route, body in others:
            self._request(route, timeout, body)

    def statuses(self, event_ids: Sequence[str], timeout: float) -> list[EventStatus]:
        return [self._status(event_id, timeout) for event_id in event_ids]

    def failures(
        self, conversation_id: object, cursor: str, timeout: float
    ) -> tuple[list[Failure], str]:
        query = urlencode({"conversation_id": id_key(conversation_id), "cursor": cursor})
        with suppress(_QueueUnavailableError), self._reply(f"/failures?{query}", timeout) as reply:
            failures = [
                Failure(item["event_id"], item["scenario_id"], item["error"], item["will_retry"])
                for item in reply["items"]
            ]
            return failures, str(reply["next_cursor"])
        return [], cursor

    def download(self, route: str, timeout: float) -> Iterator[bytes]:
        """Yield a file in pieces. Raises TransportError, also if it breaks off."""
        with closing(self._take_connection(timeout)) as connection:
            try:
                connection.request("GET", self._path(route), headers=self._headers())
                response = connection.getresponse()
                if response.status != 200 or not response.getheader("Content-Disposition"):
                    reply = jsontext.load_or_text(response.read(MIB).decode(errors="replace"))
                    detail = reply.get("detail", "") if isinstance(reply, dict) else ""
                    raise self._error_for(response.status, str(detail))
                yield from iter(partial(response.read, 64 * 1024), b"")
                if response.length:  # a proxy announced more
                    raise http.client.IncompleteRead(b"")
            except http.client.IncompleteRead:
                raise TransportError("The download broke off. Try again.") from None
            except (OSError, http.client.HTTPException) as error:
                raise TransportError(_describe_failure(error, timeout)) from None

    def _status(self, event_id: str, timeout: float) -> EventStatus:
        # As it is stored: an id may hold a secret, and a URL ends up in logs.
        stored_id = self._redactor.identifier(read_id(event_id))
        if len(stored_id) > MAX_EVENT_ID_LENGTH or not stored_id:
            stored_id = id_key(event_id)
        route = f"/events/{quote(stored_id, safe='')}"
        with suppress(_QueueUnavailableError), self._reply(route, timeout) as reply:
            if reply["state"] not in get_args(State):
                raise ValueError
            known = {name: reply.get(name) for name in ("log_id", "error", "scenario_id")}
            return EventStatus(event_id, reply["state"], **known)
        return EventStatus(event_id, "unknown")

    @contextmanager
    def _reply(self, route: str, timeout: float, body: Json = None) -> Iterator[Any]:
        """Give the reply to a request. Failing to read it means that the server is not ours."""
        reply = self._request(route, timeout, body)
        try:
            yield reply
        except (LookupError, TypeError, ValueError):
            raise _not_our_server("its answer is not ours") from None

    def _request(self, route: str, timeout: float, body: Json) -> dict[str, Any]:
        """POST the body or, with none, GET. Return the reply's JSON, or raise TransportError."""
        data = None if body is None else jsontext.dump_bytes(body)
        status, content, retry_at = self._busy.get(body is None, (0, b"", 0))
        if time.monotonic() >= retry_at:
            status, content, retry_at = self._exchange(route, data, timeout)
            if status in (429, 503):
                self._busy[body is None] = status, content, retry_at
        try:
            reply = jsontext.load(content)
        except (ValueError, RecursionError):
            reply = None
        if not isinstance(reply, dict):
            raise self._error_for(status, "")
        if status != (200 if body is None else 202):
            raise self._error_for(status, str(reply.get("detail", "")))
        return reply

    def _exchange(self, route: str, data: bytes | None, timeout: float) -> _Answer:
        was_sent = False
        while True:
            connection = self._take_connection(timeout)
            is_reused = connection.sock is not None
            try:
                if is_reused:
                    connection.sock.settimeout(timeout)
                else:
                    connection.connect()
                was_sent = True
                return self._round_trip(connection, route, data)
            except (OSError, http.client.HTTPException) as error:
                connection.close()
                if is_reused and not isinstance(error, TimeoutError):
                    continue  # the server closed it while it was idle; a repeat is harmless
                raise TransportError(
                    _describe_failure(error, timeout),
                    maybe_delivered=was_sent,
                    needs_fix=isinstance(error, ssl.SSLCertVerificationError),
                ) from None

    def _round_trip(
        self, connection: http.client.HTTPConnection, route: str, data: bytes | None
    ) -> _Answer:
        method = "GET" if data is None else "POST"
        # A server may refuse a body before it has read it all. Its answer can still be read.
        with suppress(BrokenPipeError, ConnectionResetError):
            connection.request(method, self._path(route), data, self._headers())
        with connection.getresponse() as response:
            content = response.read(MAX_REPLY_BYTES)
            is_reusable = response.isclosed() and not response.will_close
        if is_reusable and len(self._idle) < MAX_IDLE_CONNECTIONS:
            self._idle.append(connection)
        else:
            connection.close()
        return response.status, content, _retry_at(response.getheader("Retry-After", ""))

    def _path(self, route: str) -> str:
        return f"{self._address.prefix}/api/v1{route}"

    def _headers(self) -> dict[str, str]:
        headers = {"Content-Type": "application/json", "User-Agent": "agentaudit"}
        return headers | {"Authorization": f"Bearer {self._token}"} if self._token else headers

    def _take_connection(self, timeout: float) -> http.client.HTTPConnection:
        with suppress(IndexError):
            return self._idle.pop()
        host, port = self._address.host, self._address.port
        if self._tls:
            return http.client.HTTPSConnection(host, port, timeout=timeout, context=self._tls)
        return http.client.HTTPConnection(host, port, timeout=timeout)

    def _error_for(self, status: int, detail: str) -> TransportError:
        if self._token:
            detail = detail.replace(self._token, "…")
        detail = "".join(filter(str.isprintable, self._redactor.text(detail)[:MAX_DETAIL_LENGTH]))
        cause = f"HTTP {status}: {detail.rstrip('.')}" if detail else f"HTTP {status}"
        if 300 <= status < 400:
            return _not_our_server(f"{cause}, a redirect, which is never followed")
        if status < 300 or status in (404, 405):
            return _not_our_server(cause)
        if status == 401:
            message = f"The audit server refused the token ({cause}). Check AUDIT_TOKEN."
            return TransportError(message, needs_fix=True, affects_all=True)
        if status in (429, 503):
            return _QueueUnavailableError(f"The audit server is busy ({cause}).", affects_all=True)
        if status == 408 or status >= 500:
            return TransportError(f"The audit server failed ({cause}).", maybe_delivered=True)
        return RefusedError(f"The audit server refused it ({cause}).")


def _retry_at(retry_after: str) -> float:
    """Return the monotonic time that a Retry-After means. It holds seconds, or a date."""
    seconds = 0.0
    with suppress(ValueError, OverflowError):
        date = parsedate_tz(retry_after)
        seconds = mktime_tz(date) - time.time() if date else int(retry_after)
    return time.monotonic() + min(seconds, MAX_RETRY_AFTER_SECONDS)


def _describe_failure(error: Exception, timeout: float) -> str:
    if isinstance(error, TimeoutError):
        return (
            f"The audit server did not answer within {timeout:g} s. Check it, or raise"
            " AUDIT_REDIS_TIMEOUT_SECONDS."
        )
    cause = getattr(error, "strerror", None) or type(error).__name__
    return f"The audit server cannot be reached ({cause}). Start it, or check AUDIT_SERVER_URL."


def _not_our_server(cause: str) -> TransportError:
    message = f"AUDIT_SERVER_URL does not lead to the audit server ({cause}). Check it."
    return TransportError(message, needs_fix=True)


def _close_all(connections: list[http.client.HTTPConnection]) -> None:
    for connection in connections:
        connection.close()
