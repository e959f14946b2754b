"""Connecting to Redis, and plain words for what goes wrong with it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.exceptions import NoScriptError
from redis.retry import Retry

from agentaudit.shared.errors import SetupError
from agentaudit.shared.queue.keys import LUA_NAMES
from agentaudit.shared.redaction import Redactor
from agentaudit.shared.settings import Settings


def open_redis(settings: Settings, timeout: float = 5) -> Redis:
    """Return a client that has not connected yet, and that tries each command once."""
    try:
        redis = Redis.from_url(
            settings.effective_redis_url,
            socket_timeout=timeout,
            socket_connect_timeout=timeout,
            retry=Retry(NoBackoff(), 0),
            protocol=2,
        )
        pool = redis.connection_pool
        pool.connection_class(**pool.connection_kwargs)  # refuses an option that does not suit it
    except (ValueError, TypeError):
        raise SetupError(
            "AUDIT_REDIS_URL cannot be used. Write it as redis://:PASSWORD@HOST:6379/0,"
            " rediss://… or unix:///path/to/redis.sock."
        ) from None
    return redis


def check_version(redis: Redis) -> None:
    info: Any = redis.info("server")
    version = str(info["redis_version"])
    if tuple(map(int, version.split(".")[:2])) < (6, 2):
        raise SetupError(f"Redis {version} is too old. Use 6.2 or later, or Valkey.")


def describe_outage(settings: Settings, error: Exception) -> str:
    """Return one line with the cause and the cure."""
    cause = Redactor(settings).text(" ".join(str(error).split()).rstrip("."))
    if settings.redis_url:
        return f"Redis cannot be used ({cause}). Start or fix it, or check AUDIT_REDIS_URL."
    return (
        f"The Redis of this data folder cannot be used ({cause})."
        " Run `agentaudit up`, or check AUDIT_DATA_DIR and AUDIT_REDIS_URL."
    )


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
