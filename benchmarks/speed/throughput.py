"""Runs stored a second. The clock stops when the last row can be read."""

import json
import multiprocessing
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import sqlalchemy as sa
from rq import SimpleWorker
from rq.serializers import JSONSerializer

from agentaudit import AuditClient
from agentaudit.shared.queue import keys
from agentaudit.shared.queue.connection import open_redis
from agentaudit.shared.store.database import open_database
from agentaudit.shared.store.facts import log_facts
from agentaudit.shared.store.tables import logs
from agentaudit.shared.system.settings import Settings
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.worker import BatchWorker
from benchmarks.speed.runs import Source, otlp_bodies, run, runs
from benchmarks.speed.subjects import Subject, own_folder
from tests.servers import AGENTAUDIT, PostgresServer, RedisServer, agentaudit, eventually, stop

_next_run = 0


def fresh(count: int) -> int:
    """The first of `count` run numbers that no measure has used."""
    global _next_run
    _next_run += count
    return _next_run - count


def write_runs(path: Path, count: int, source: Source = run) -> Path:
    with path.open("w", encoding="utf-8") as file:
        for event in runs(count, fresh(count), source):
            file.write(json.dumps(event, ensure_ascii=False) + "\n")
    return path


def _rate(subject: Subject, count: int, rows_each: int, send: Callable[[], object]) -> float:
    if subject.table == logs.name:
        wait_for_analysis(subject)
    goal = subject.rows() + count * rows_each
    start = time.monotonic()
    send()
    eventually(lambda: subject.rows() >= goal or time.sleep(0.05), seconds=900)
    return count / (time.monotonic() - start)


def wait_for_analysis(subject: Subject) -> None:
    analysed = partial(subject.number, f"SELECT count(*) FROM {log_facts.name}")
    eventually(lambda: analysed() == subject.rows() or time.sleep(0.1), seconds=900)


def by_send(subject: Subject, count: int, source: Source = run) -> tuple[float, float]:
    """Runs stored a second, and stored and analysed. The start of the command is on the clock."""
    file = write_runs(subject.database.with_name("runs.jsonl"), count, source)
    stored = _rate(subject, count, 1, lambda: agentaudit("send", file).check_returncode())
    start = time.monotonic() - count / stored
    wait_for_analysis(subject)
    return stored, count / (time.monotonic() - start)


def _agent(count: int, start: int, source: Source, gate: Any) -> None:
    audit, events = AuditClient(), list(runs(count, start, source))
    gate.wait()
    gate.wait()
    for event in events:
        audit.record(**event)


def by_record(subject: Subject, count: int, agents: int, source: Source = run) -> float:
    """Each agent is a process that waits for one receipt before it records the next run."""
    context, share = multiprocessing.get_context("fork"), count // agents
    gate = context.Barrier(agents + 1)
    processes = [
        context.Process(target=_agent, args=(share, fresh(share), source, gate))
        for _ in range(agents)
    ]
    for process in processes:
        process.start()
    gate.wait()
    rate = _rate(subject, share * agents, 1, gate.wait)
    for process in processes:
        process.join()
    return rate


def by_otlp(
    subject: Subject, count: int, spans_each: int, senders: int, source: Source = run
) -> float:
    """Requests are encoded beforehand, so no exporter slows anyone down."""
    bodies = otlp_bodies(count, fresh(count), spans_each, source)
    headers = {"Content-Type": "application/x-protobuf", **subject.headers}

    def post(body: bytes) -> None:
        for _ in range(1000):
            try:
                urlopen(Request(f"{subject.url}/v1/traces", body, headers), timeout=120).close()
                return
            except HTTPError as error:
                if error.code not in (429, 503):
                    raise
                time.sleep(0.2)

    with ThreadPoolExecutor(senders) as pool:
        rows_each = spans_each if subject.table == "spans" else 1
        return _rate(subject, count, rows_each, lambda: list(pool.map(post, bodies)))


def plain_inserts(count: int, source: Source = run) -> float:
    """SQLAlchemy, 100 rows a transaction, into a table of JSON columns on SQLite set as ours is."""
    with own_folder():
        engine = open_database(Settings.load(), create=True)
        events = [
            event["agent_result"] | event | {"at": datetime.now(UTC)}
            for event in runs(count, 0, source)
        ]
        examples = {name: value for event in events for name, value in event.items()}
        del examples["agent_result"]
        rows = [{name: event.get(name) for name in examples} for event in events]
        types = {str: sa.Text, int: sa.Integer, datetime: sa.DateTime}
        columns = (
            sa.Column(name, types.get(type(value), sa.JSON), unique=name == "event_id")
            for name, value in examples.items()
        )
        table = sa.Table(
            "plain", sa.MetaData(), sa.Column("id", sa.Integer, primary_key=True), *columns
        )
        table.create(engine)
        start = time.monotonic()
        for first in range(0, count, 100):
            with engine.begin() as connection:
                connection.exec_driver_sql("BEGIN")
                connection.execute(table.insert(), rows[first : first + 100])
        return count / (time.monotonic() - start)


@contextmanager
def queued(count: int, database_url: str = "", source: Source = run) -> Iterator[Settings]:
    """A migrated database, and a Redis that syncs every write and holds `count` jobs."""
    with own_folder() as folder:
        server = RedisServer(folder / "redis").start()
        try:
            os.environ.update(AUDIT_REDIS_URL=server.url, AUDIT_DATABASE_URL=database_url)
            agentaudit("migrate").check_returncode()
            file = write_runs(folder / "runs.jsonl", count, source)
            agentaudit("send", file).check_returncode()
            yield Settings.load()
        finally:
            server.kill()


def _stored(engine: sa.Engine) -> int:
    with engine.connect() as connection:
        return connection.scalar(sa.select(sa.func.max(logs.c.id))) or 0


def drain(count: int, stock: bool) -> float:
    """One worker empties a full queue into SQLite: ours, or RQ's `SimpleWorker`."""
    with queued(count) as settings:
        redis, engine = open_redis(settings), open_database(settings)
        if stock:
            worker = SimpleWorker([keys.QUEUE_NAME], connection=redis, serializer=JSONSerializer)
            work = partial(worker.work, burst=True, logging_level="WARNING")
        else:
            work = partial(BatchWorker(WorkerContext(settings, engine), redis).work, burst=True)
        start = time.monotonic()
        work()
        seconds = time.monotonic() - start
        assert _stored(engine) == count
        return count / seconds


def drain_to_postgres(postgres: PostgresServer, count: int, workers: int) -> float:
    """Timed from the first tenth of the rows on, by when all the workers have started."""
    with queued(count, postgres.new_database()) as settings:
        engine = open_database(settings)
        processes = [subprocess.Popen([*AGENTAUDIT, "worker"]) for _ in range(workers)]
        try:
            eventually(lambda: _stored(engine) >= count // 10, seconds=300)
            before, start = _stored(engine), time.monotonic()
            eventually(lambda: _stored(engine) == count or time.sleep(0.05), seconds=900)
            return (count - before) / (time.monotonic() - start)
        finally:
            for process in processes:
                stop(process)
            engine.dispose()
