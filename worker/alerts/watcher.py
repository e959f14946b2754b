"""Checks the alerts and sends their messages, in threads of their own, so storing never waits.

An alert's state and its messages change in one transaction, so a change is told once, whichever
worker sees it. A rule also looks back over the windows that it could not decide in their time.
"""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial

import sqlalchemy as sa
from redis import Redis, RedisError

from agentaudit.shared.errors import SetupError
from agentaudit.shared.queue.health import read_health
from agentaudit.shared.store.database import write_transaction
from agentaudit.shared.store.queries import FilterError, Filters
from agentaudit.shared.store.queries.finder import refuse_unknown_names
from agentaudit.shared.store.tables import alert_messages as messages
from agentaudit.shared.store.tables import alert_states as states
from agentaudit.worker.alerts.checks import FIRING, QUIET, Checks, Reading
from agentaudit.worker.alerts.config import AlertConfig, AlertRule
from agentaudit.worker.alerts.sending import Receiver
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.migrations import migrate
from agentaudit.worker.writer import is_outage

log = logging.getLogger("agentaudit.worker")

STOP_SECONDS = 2

MAX_CLOCK_SKEW = timedelta(minutes=2)
KEPT_FOR = timedelta(days=7)  # a message for an address that is no longer in the file


class Watcher:
    def __init__(
        self, context: WorkerContext, redis: Redis, config: AlertConfig, pages_url: str
    ) -> None:
        _refuse_unknown_names(context.engine, config)
        self._engine = context.engine
        self._redis = redis
        self._config = config
        self._checks = Checks(context, config, config.pages_url or pages_url)
        addresses = enumerate(map(os.path.expandvars, config.notify), start=1)
        receivers = [Receiver(context, redis, number, address) for number, address in addresses]
        self._receivers = {receiver.key: receiver for receiver in receivers}
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        """Start the threads. Each receiver has its own, so a dead one delays no other."""
        tasks: list[Callable[[], None]] = [self._keep_checking]
        tasks += [partial(self._keep_sending, receiver) for receiver in self._receivers.values()]
        self._threads = [threading.Thread(target=t, name="alerts", daemon=True) for t in tasks]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._wake_senders()
        for thread in self._threads:
            thread.join(STOP_SECONDS / len(self._threads))

    def run_once(self) -> None:
        _attempt(self._check)
        for receiver in self._receivers.values():
            _attempt(partial(receiver.send_due, self._config.every))

    def _keep_checking(self) -> None:
        while not self._stopping.is_set():
            _attempt(self._check)
            self._wake_senders()  # also for a retry, and for what another worker left
            self._stopping.wait(self._config.every.total_seconds())

    def _wake_senders(self) -> None:
        for receiver in self._receivers.values():
            receiver.is_due.set()

    def _keep_sending(self, receiver: Receiver) -> None:
        while receiver.is_due.wait() and not self._stopping.is_set():
            receiver.is_due.clear()
            _attempt(partial(receiver.send_due, self._config.every))

    def _check(self) -> None:
        config, now, queue = self._config, datetime.now(UTC), None
        with suppress(RedisError):
            queue = read_health(self._redis)
        stored_until = now - timedelta(seconds=queue.oldest_seconds) if queue else now
        for rule in config.alert:
            _attempt(partial(self._check_rule, rule, now, stored_until))
        if config.checkpoint:
            with self._engine.connect() as connection:
                reading = self._checks.checkpoint(connection, now)
            self._record(reading, now)
        if config.dead_letters and queue:
            self._record(self._checks.dead_letters(queue.dead_letters), now)

    def _check_rule(self, rule: AlertRule, now: datetime, stored_until: datetime) -> None:
        # Its time is the end of the first such window, and its state the last score looked at.
        progress = f"undecided:{rule.name}"
        with self._engine.connect() as connection:
            query = sa.select(states).where(states.c.alert.in_([rule.key, progress]))
            rows = {row.alert: row for row in connection.execute(query)}
            last = rows.get(rule.key)
            end = min(rows[progress].changed_at, now) if progress in rows else stored_until
            if last:  # what came before its last message has been told
                end = max(end, min(last.changed_at, now))
            after = rows[progress].state if progress in rows else ""
            late, seen = self._checks.late_scores(connection, rule, after)
            reading = late or self._checks.window(connection, rule, now)[0]
            if not any(one and one.state == FIRING for one in (last, reading)):
                missed, end = self._checks.look_back(connection, rule, end, stored_until)
                reading = missed or reading
        self._record(reading, now)
        with write_transaction(self._engine) as connection:
            _set_state(connection, progress, seen, end)

    def _record(self, reading: Reading | None, at: datetime) -> None:
        """If the state is new, keep it and queue its message for each receiver."""
        with self._engine.connect() as connection:
            if reading is None or not _is_change(connection, reading, at):
                return
        with write_transaction(self._engine) as connection:
            if not _is_change(connection, reading, at):
                return
            _set_state(connection, reading.alert, reading.state, at)
            connection.execute(messages.delete().where(messages.c.created_at < at - KEPT_FOR))
            message = {name: getattr(reading, name) for name in ("alert", "level", "title", "body")}
            message |= {"created_at": at, "due_at": at}
            rows = [message | {"receiver": key} for key in self._receivers]
            connection.execute(messages.insert(), rows)


def _refuse_unknown_names(engine: sa.Engine, config: AlertConfig) -> None:
    """Only the database knows the rules. While it is away, the worker must start all the same."""
    with suppress(sa.exc.SQLAlchemyError):
        migrate(engine)
        with engine.connect() as connection:
            for rule in config.alert:
                try:
                    refuse_unknown_names(connection, Filters.from_query(rule.among | rule.filter))
                except FilterError as error:
                    raise SetupError(f"The alert {rule.name!r} in AUDIT_ALERTS: {error}") from None


def _attempt(task: Callable[[], None]) -> None:
    try:
        task()
    except Exception as error:
        if not is_outage(error):  # the worker reports that
            log.error("The alerts failed: %s", type(error).__name__)


def _set_state(connection: sa.Connection, alert: str, state: str, at: datetime) -> None:
    connection.execute(states.delete().where(states.c.alert == alert))
    connection.execute(states.insert().values(alert=alert, state=state, changed_at=at))


def _is_change(connection: sa.Connection, reading: Reading, at: datetime) -> bool:
    last = connection.execute(sa.select(states).where(states.c.alert == reading.alert)).first()
    if last is None:
        return reading.state != QUIET
    # Another worker may have counted later than this one. A time far ahead is a wrong clock's.
    is_stale = at <= last.changed_at < datetime.now(UTC) + MAX_CLOCK_SKEW
    return bool(reading.state != last.state and not is_stale)
