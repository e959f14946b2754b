"""Databases of made-up logs for `benchmarks.scale`, kept in a folder between runs."""

import functools
import itertools
import os
import random
import shutil
import string
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import sqlalchemy as sa

from agentaudit.shared.intake.notes import VALUES, make_note
from agentaudit.shared.queue.payloads import NotePayload
from agentaudit.shared.store.actions import ActionRow, action_keys, key_rows, log_actions
from agentaudit.shared.store.backlog import progress
from agentaudit.shared.store.database import open_database, write_transaction
from agentaudit.shared.store.facts import COMMON, log_facts, log_labels, rare_dimensions
from agentaudit.shared.store.rollups import WIDTHS, rollups
from agentaudit.shared.store.search import index
from agentaudit.shared.store.search.documents import IndexEntry
from agentaudit.shared.store.tables import ID_BITS, logs, position_of
from agentaudit.shared.system.settings import Settings
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.derived.builder import Builder
from agentaudit.worker.migrations import migrate
from agentaudit.worker.records import write_notes
from agentaudit.worker.writer import Draft, store_logs
from tests.servers import PostgresServer, free_port

_random = random.Random(0)
_HAN = [chr(0x4E00 + 7 * step) for step in range(2500)]
ENGLISH = [
    "".join(_random.choices(string.ascii_lowercase, k=_random.randint(3, 9))) for _ in range(20_000)
]
CHINESE = ["".join(_random.choices(_HAN, k=_random.choice((2, 2, 2, 3, 4)))) for _ in range(20_000)]
_ZIPF = list(itertools.accumulate(1 / rank for rank in range(1, 20_001)))

# Words planted in every so many logs, so that a search's share of matches is known.
PLANTED = {3: "refunded 退款", 101: "voucher 优惠券", 1009: "chargeback 拒付申诉"}
TOOLS = ("get_order", "search_policy", "get_user", "book_flight", "cancel_order")
DOCUMENTS = [f"handbook/page-{number}.md" for number in range(200)]
PROMPTS = ("Answer from the handbook.", "Answer briefly, from the handbook.")
MODELS = ("gpt-4o", "gpt-4o-mini", "deepseek-chat", "in-house")  # the last has no known price
RARE = "meta.request_id"

DAY = 10_000  # logs
_EVENLY = (COMMON + 8) * len(DOCUMENTS)  # logs, of which a few rely on no document


def time_of(number):
    day, rest = divmod(number, DAY)
    return datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=day, seconds=8 * rest)


def label_of(number, shared_by=1):
    """A word that only this log, or this group of logs, has."""
    day, rest = divmod(number, DAY)
    return f"d{day:04d}n{rest // shared_by:04d}"


def made_up_event(number):
    """About 1 KB, English or Chinese, with words as unevenly frequent as a language's."""
    chance = random.Random(number)
    words, space = (CHINESE, "") if number % 2 else (ENGLISH, " ")

    def text(length):
        return space.join(chance.choices(words, cum_weights=_ZIPF, k=length))

    scenario = "legacy" if number < 300 else f"scenario-{chance.randrange(8)}"
    failed = chance.random() < 0.05
    planted = " ".join(word for every, word in PLANTED.items() if number % every == 0)
    ids = {"order_id": f"order-{label_of(number, 50)}", "store_id": f"store-{number % 7}"}
    call = {"name": chance.choice(TOOLS), "arguments": ids, "result": text(8)}
    if chance.random() < 0.1:
        call["result"] = "Error: the service is unavailable."
    [source] = chance.choices(DOCUMENTS, cum_weights=_ZIPF[: len(DOCUMENTS)])
    if number < _EVENLY:  # so that none is rare in the day that is copied
        source = DOCUMENTS[number // 2 % len(DOCUMENTS)]
    quoted, other = text(10), text(10)
    answer = f"{quoted}. {other}."
    if chance.random() < 0.1:
        answer += f" It costs ${chance.randrange(100, 999)}."
    return {
        "event_id": f"event-{label_of(number)}",
        "scenario_id": scenario,
        "scenario_name": scenario.title(),
        "conversation_id": f"conversation-{label_of(number, 5)}",
        "user_id": f"user-{label_of(number, 50)}",
        "created_at": time_of(number).isoformat(),
        "user_input": f"{text(6)} {label_of(number)}?",
        "metadata": {"release": f"r{number % 3}", "request_id": label_of(number)},
        "agent_result": {
            "answer": f"{answer} {planted}",
            "references": [
                {"title": text(2), "source": source, "content": f"{quoted}. {other}. {planted}"}
            ],
            "instructions": PROMPTS[number % 5 == 0],
            "tool_calls": [call] if number % 3 == 0 else [],
            "structured_output": {},
            "raw_output": "",
            "steps": [],
            "model_name": chance.choice(MODELS),
            "latency_ms": round(chance.lognormvariate(7, 0.5)),
            "status": "failed" if failed else "success",
            "error": "The model timed out." if failed else "",
            "usage": {"input_tokens": 300, "output_tokens": 40},
        },
    }


class Filler:
    """Adds the next logs through the worker's write path and its analysis."""

    def __init__(self, settings, analyses=True):
        self._analyses = analyses
        self.engine = open_database(settings, create=True, lock_wait=60)
        migrate(self.engine)
        self._context = WorkerContext(settings, self.engine)
        self._builder = Builder(settings, self.engine)
        with self.engine.connect() as connection:
            self.count = connection.scalar(sa.select(sa.func.max(logs.c.id))) or 0

    def add(self, count):
        numbers = range(self.count, self.count + count)
        store_logs(self._context, [Draft.of(made_up_event(number)) for number in numbers])
        self._add_notes(numbers)
        while self._analyses and self._builder.build_some():
            pass
        self.count += count

    def _add_notes(self, numbers):
        notes = []
        for number in numbers:
            for kind, every in (("feedback", 23), ("review", 47)):
                if number % every == 0:
                    value = VALUES[kind][number % len(VALUES[kind])]
                    event_id = f"event-{label_of(number)}"
                    notes.append(
                        NotePayload(make_note(self._context.redactor, kind, event_id, value))
                    )
        if notes:
            with write_transaction(self.engine) as connection:
                write_notes(connection, self._context, notes)

    def fill(self, size, copying, searchable):
        """With `copying`, all days but the first and the last are copies of the first.

        Unless `searchable`, the copies have no search words, which take most of the time.
        """
        self._builder.start_rebuilds()
        with self.engine.connect() as connection:
            if self.count and connection.scalar(sa.select(sa.func.max(progress.c.rebuild_id))):
                raise RuntimeError("Another version filled this folder. Use a new one.")
        self.add(0)  # which analyses what an earlier run left waiting
        was_short = self.count < size
        while self.count < size:
            if copying and self.count % DAY == 0 and DAY <= self.count <= size - 2 * DAY:
                self._copy_first_day(searchable)
            else:
                self.add(min(DAY // 4, size - self.count))
            print(f"\r{self.engine.name}: {self.count:,} of {size:,}", end="", file=sys.stderr)
        print(file=sys.stderr)
        if self.engine.name == "postgresql":  # as autovacuum would within a minute
            with self.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as db:
                db.exec_driver_sql("VACUUM ANALYZE" if was_short else "VACUUM")

    def _copy_first_day(self, searchable):
        """Add a day with its own ids, times and labels, and all derived data, but in no ledger."""
        day = self.count // DAY
        old, new = label_of(0)[:6], label_of(self.count)[:6]
        shift = position_of(time_of(self.count), self.count) - position_of(time_of(0), 0)
        labelled = (
            "event_id",
            "conversation_id",
            "user_id",
            "user_input",
            "tool_calls",
            "metadata",
        )
        columns = dict(logs.c.items()) | {
            **{name: sa.func.replace(logs.c[name], old, new) for name in labelled},
            "id": logs.c.id + self.count,
            "position": logs.c.position + shift,
            "scenario_id": sa.func.replace(logs.c.scenario_id, "legacy", "retired"),
            "created_at": logs.c.created_at + sa.literal(timedelta(days=day))
            if self.engine.name == "postgresql"
            else sa.func.strftime("%Y-%m-%d %H:%M:%S.000000", logs.c.created_at, f"+{day} days"),
        }
        copies = sa.select(*columns.values()).where(logs.c.id <= DAY).order_by(logs.c.id)
        documents = {
            position + shift: IndexEntry(words.replace(old, new), terms.replace(old, new), tools)
            for position, (words, terms, tools) in (
                _first_documents() if searchable else {}
            ).items()
        }
        with write_transaction(self.engine) as connection:
            if self.engine.name == "postgresql":
                connection.exec_driver_sql("SET LOCAL gin_pending_list_limit = '128MB'")
                connection.exec_driver_sql("SET LOCAL work_mem = '256MB'")
            connection.execute(logs.insert().from_select(list(columns), copies))
            index.add(connection, documents)
            self._copy_derived(connection, shift, old, new, searchable)
        self.count += DAY

    def _copy_derived(self, connection, shift, old, new, searchable):
        first = int(time_of(0).timestamp())
        end = position_of(time_of(DAY), 0)
        changes = {
            "position": lambda column: column + shift,
            "log_id": lambda column: column + self.count,
            "start": lambda column: column + (shift >> ID_BITS),
            "value": lambda column: sa.func.replace(column, old, new),
            "ids": lambda column: sa.func.replace(column, old, new),
            "scenario_id": lambda column: sa.func.replace(column, "legacy", "retired"),
        }
        cells = sa.and_(
            rollups.c.dimension.in_(_first_dimensions(self.engine)),
            rollups.c.width.in_(WIDTHS),
            rollups.c.start.between(first, first + 86_399),
        )
        of_logs = [log_facts, log_labels, log_actions] + [index.log_tools] * (not searchable)
        for table, chosen in (
            *((table, table.c.position < end) for table in of_logs),
            (
                rare_dimensions,
                (rare_dimensions.c.dimension == RARE) & (rare_dimensions.c.position < end),
            ),
            (rollups, cells),
        ):
            columns = [changes.get(column.name, lambda same: same)(column) for column in table.c]
            connection.execute(
                table.insert().from_select(table.c, sa.select(*columns).where(chosen))
            )
        copied = log_actions.select().where(
            log_actions.c.position >= position_of(time_of(self.count), 0)
        )
        keys = sorted(key_rows(map(ActionRow._make, connection.execute(copied))))
        connection.execute(action_keys.insert(), [{"key": k, "position": at} for k, at in keys])
        connection.execute(progress.update().values(newest_id=self.count + DAY))


@functools.cache
def _first_dimensions(engine):
    with engine.connect() as connection:
        rare = connection.scalars(sa.select(rare_dimensions.c.dimension).distinct()).all()
        assert rare == [RARE], "the copies of a rare label would have to be common"
        return connection.scalars(sa.select(rollups.c.dimension).distinct()).all()


@functools.cache
def _first_documents():
    return {
        position_of(time_of(n), n + 1): Draft.of(made_up_event(n)).computed["search"]
        for n in range(DAY)
    }


def fill(settings, size, copying, searchable):
    Filler(settings).fill(size, copying, searchable)


def keep_ingesting(settings, rate, analyses, ready, stop):
    """Store `rate` logs a second, in two transactions."""
    filler = Filler(settings, analyses)
    ready.set()
    due = time.monotonic()
    while not stop.wait(max(0, (due := due + 0.5) - time.monotonic())):
        filler.add(max(1, rate // 2))


class KeptPostgres(PostgresServer):
    """A cluster with default settings that stays in `folder`."""

    def __init__(self, folder):
        if not folder.exists():
            super().__init__(parent=folder.parent)
            self.folder.rename(folder)
        self.folder, self.port = folder, free_port()
        self._user = "nobody" if os.geteuid() == 0 else None
        self._options = (
            f"-c listen_addresses=127.0.0.1 -c port={self.port} -c unix_socket_directories="
        )

    def database(self, name, copy_of=None):
        """Return the URL of a database, which is made if it is missing or is to be a new copy."""
        import psycopg

        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            if copy_of:
                connection.execute(f"DROP DATABASE IF EXISTS {name}")
                connection.execute(f"CREATE DATABASE {name} TEMPLATE {copy_of}")
            with suppress(psycopg.errors.DuplicateDatabase):
                connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)


def settings_for(folder, size, postgres, redis_url):
    url = postgres.database(f"logs_{size}") if postgres else ""
    data_dir = _data_dir(folder, size, postgres)
    return Settings(data_dir=data_dir, database_url=url, redis_url=redis_url)


def settings_of_copy(folder, size, postgres, redis_url):
    data_dir = _data_dir(folder, "copy", postgres)
    shutil.rmtree(data_dir, ignore_errors=True)
    shutil.copytree(_data_dir(folder, size, postgres), data_dir)
    url = postgres.database("logs_copy", copy_of=f"logs_{size}") if postgres else ""
    return Settings(data_dir=data_dir, database_url=url, redis_url=redis_url)


def _data_dir(folder, name, postgres):
    return folder / f"{'postgresql' if postgres else 'sqlite'}-{name}"
