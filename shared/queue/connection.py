"""Connecting to Redis, checking that it suits us, and describing what goes wrong with it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from redis import Redis, RedisError, ResponseError, Sentinel
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.exceptions import NoPermissionError, NoScriptError
from redis.retry import Retry

from agentaudit.shared.errors import SetupError
from agentaudit.shared.queue.keys import LUA_NAMES
from agentaudit.shared.redaction import Redactor
from agentaudit.shared.system.settings import Settings

REDIS_PORT = 6379
SENTINEL_PORT = 26379
_WRONG_URL = (
    "AUDIT_REDIS_URL cannot be used. Write it as redis://:PASSWORD@HOST:6379/0, rediss://…,"
    " redis+sentinel://:PASSWORD@HOST:26379,HOST:26379/NAME/0 or unix:///path/redis.sock."
)

EVEN_WHEN_FULL = "redis.call('DEL', UNUSED)\n"
"""Lets a script run on a full Redis, which refuses a script only at its first write."""


class _Redis(Redis):
    def execute_command(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().execute_command(*arguments, **options)  # type: ignore[no-untyped-call]
        except ResponseError as error:
            # A failover may leave our connections open to what is now a replica. Versions word
            # that refusal differently, so any refusal makes the next command connect anew.
            if not isinstance(error, NoScriptError):
                self.connection_pool.disconnect(inuse_connections=False)
            raise


def open_redis(settings: Settings, timeout: float = 5) -> Redis:
    """Return a client that has not connected yet, and that tries each command once."""
    url = settings.effective_redis_url
    options = {
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "retry": Retry(NoBackoff(), 0),
        "protocol": 2,
        "max_connections": 2**31,  # one for each thread, however many there are
    }
    try:
        if is_sentinel(url):
            redis = _through_sentinel(url, options)
        else:
            redis = _Redis.from_url(url, **options)
        pool = redis.connection_pool
        pool.connection_class(**pool.connection_kwargs)  # refuses an option that does not suit it
    except (ValueError, TypeError):
        raise SetupError(_WRONG_URL) from None
    return redis


def is_sentinel(url: str) -> bool:
    return url.startswith(("redis+sentinel://", "rediss+sentinel://"))


def redis_address(settings: Settings) -> tuple[list[tuple[str, int]], str]:
    """Return what tells this Redis from others: its hosts if any, and its database or socket."""
    url = settings.effective_redis_url
    try:
        if is_sentinel(url):
            hosts, name, options = _parse_sentinel_url(url)
        else:
            options = parse_url(url)  # type: ignore[no-untyped-call]
            name = options.get("path", "")
            hosts = [(options.get("host", "localhost"), options.get("port", REDIS_PORT))]
    except ValueError:
        raise SetupError(_WRONG_URL) from None
    database = f"/{options['db']}" if options.get("db") else ""
    return [] if "path" in options else hosts, name + database


def _parse_sentinel_url(url: str) -> tuple[list[tuple[str, int]], str, dict[str, Any]]:
    """Return the Sentinels' addresses, the primary's name, and the options to connect with."""
    authority, _, path = url.partition("://")[2].partition("/")
    credentials, _, hosts = authority.rpartition("@")
    path, _, query = path.partition("?")
    name, _, database = path.partition("/")
    addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
    if not (name and all(address.hostname for address in addresses)):
        raise ValueError
    plain_url = f"redis://{credentials}@primary/{database}?{query}"
    options = parse_url(plain_url)  # type: ignore[no-untyped-call]
    del options["host"]
    return [(str(a.hostname), a.port or SENTINEL_PORT) for a in addresses], unquote(name), options


def _through_sentinel(url: str, options: dict[str, Any]) -> Redis:
    hosts, name, url_options = _parse_sentinel_url(url)
    primary = options | url_options
    if url.startswith("rediss"):
        primary["ssl"] = True
    sentinel = options | {key: value for key, value in primary.items() if key.startswith("ssl")}
    for key in ("username", "password"):
        sentinel[key] = primary.pop(f"sentinel_{key}", None)
    redis: Redis = Sentinel(hosts, sentinel_kwargs=sentinel).master_for(name, _Redis, **primary)
    return redis


def describe_outage(settings: Settings, error: Exception) -> str:
    """Return one line with the cause and the cure."""
    cause = Redactor(settings).text(_cause_of(error))
    if settings.redis_url:
        return f"Redis cannot be used ({cause}). Start or fix it, or check AUDIT_REDIS_URL."
    return (
        f"The Redis of this data folder cannot be used ({cause})."
        " Run `agentaudit up`, or check AUDIT_DATA_DIR and AUDIT_REDIS_URL."
    )


def _cause_of(error: Exception) -> str:
    """Return Redis's own words, without the place in our script where it stopped."""
    return " ".join(str(error).partition(" script: ")[0].split()).rstrip(".")


@contextmanager
def translate_redis_errors(settings: Settings) -> Iterator[None]:
    try:
        yield
    except RedisError as error:
        raise SetupError(describe_outage(settings, error)) from None


class Script:
    """Lua that knows our keys by name. Redis runs it as one step, which no kill can split."""

    def __init__(self, body: str) -> None:
        self._source = LUA_NAMES + body
        self._sha = hashlib.sha1(self._source.encode(), usedforsecurity=False).hexdigest()

    def __call__(self, redis: Redis, *arguments: Any) -> Any:
        try:
            return redis.evalsha(self._sha, 0, *arguments)
        except NoScriptError:
            return redis.eval(self._source, 0, *arguments)


_READ_OUR_KEYS = Script("return redis.call('EXISTS', QUEUE, LEASES)")


def check_server(redis: Redis) -> None:
    """Raise SetupError, with the cause and the cure, if the queue cannot work on this server."""
    version, mode = _version_and_mode(redis)
    if version and tuple(map(int, version.split(".")[:2])) < (6, 2):
        raise SetupError(f"Redis {version} is too old. Use 6.2 or later, or Valkey.")
    if mode == "cluster":
        raise SetupError(
            "Redis runs in cluster mode, where the queue's scripts cannot reach all their keys."
            " Set AUDIT_REDIS_URL to a server with `cluster-enabled no`, alone or under Sentinel."
        )
    if mode == "sentinel":
        raise SetupError(
            "AUDIT_REDIS_URL names a Sentinel. Write it as redis+sentinel://HOST:26379/NAME."
        )
    try:
        _READ_OUR_KEYS(redis)
    except ResponseError as error:
        cause = _cause_of(error)
        cure = "Use a server whose Lua scripts may reach keys that they have not declared."
        if isinstance(error, NoPermissionError) or "ACL" in cause or "can't access" in cause:
            cure = "Give its user `+@all -@dangerous ~rq:* ~agentaudit:*`."
        raise SetupError(f"Redis does not run the queue's scripts ({cause}). {cure}") from None


def _version_and_mode(redis: Redis) -> tuple[str, str]:
    with suppress(ResponseError):
        info: Any = redis.info("server")
        return str(info["redis_version"]), info.get("redis_mode") or info.get("server_mode", "")
    with suppress(ResponseError):  # an ACL may forbid INFO, but never HELLO
        reply = redis.execute_command("HELLO", 2)  # type: ignore[no-untyped-call]
        hello = dict(zip(reply[::2], reply[1::2], strict=True))
        return hello[b"version"].decode(), hello[b"mode"].decode()
    return "", ""
