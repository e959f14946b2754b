"""The process that builds derived data, apart from the worker that stores runs.

It needs only the database, so any number may run, on any machine. While many logs wait, it forks
more of itself. On Linux it computes at a low priority, so that storing gets the cores first.
"""

import logging
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.process import BaseProcess
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.errors import SetupError
from agentaudit.shared.store.database import open_database, outage_of
from agentaudit.shared.store.tables import logs
from agentaudit.shared.system.settings import Settings
from agentaudit.worker.derived.builder import Builder
from agentaudit.worker.processes import SPARE_SECONDS, StopRequest, stop, tune_garbage_collector

log = logging.getLogger("agentaudit.worker")

PROCESSES = min(os.cpu_count() or 1, 2)
GATHER_SECONDS = 0.5  # between two small batches, so that lone runs share a transaction
LOCK_WAIT_SECONDS = 60  # nobody waits for us, so we outwait a busy worker
NICENESS = 10
POURING = 50  # runs that arrive from one batch to the next

# Elsewhere, a fork is unsafe, and a priority cannot be set for one thread.
_IS_LINUX = sys.platform == "linux"


class Analyser:
    def __init__(self, settings: Settings, processes: int = PROCESSES) -> None:
        self._engine = open_database(settings, lock_wait=LOCK_WAIT_SECONDS)
        self._builder = Builder(settings, self._engine)
        self._most_forks = processes - 1 if _IS_LINUX else 0
        self._forks: list[BaseProcess] = []
        self._last_id = 0
        self._stopping = StopRequest()
        self._trouble = ""

    def work(self, burst: bool = False) -> None:
        """Work until SIGTERM or Ctrl-C, which let the batch finish, or until our parent has gone.

        A burst ends once no log waits, and raises SetupError if some cannot be analysed.
        """
        self._stopping.listen()
        tune_garbage_collector()
        try:
            while not self._stopping:
                if self._turn(burst):
                    self._fork()
                elif burst and not self._builder.is_pending():
                    break
                else:
                    time.sleep(GATHER_SECONDS / 10 if burst else GATHER_SECONDS)
        except sa.exc.SQLAlchemyError as error:
            raise SetupError(outage_of(self._engine, error)) from None
        finally:
            for process in self._forks:
                stop(process)
            self._engine.dispose()

    def _turn(self, burst: bool) -> bool:
        """Build one batch, and return whether more logs wait."""
        try:
            self._builder.build_some(_at_low_priority if _IS_LINUX and not burst else None)
            trouble = self._builder.obstacle
        except sa.exc.SQLAlchemyError as error:
            trouble = outage_of(self._engine, error)
        except Exception as error:  # its text may quote a run
            trouble = f"The analysis failed ({type(error).__name__})."
        if trouble and burst:
            raise SetupError(trouble)
        if trouble and trouble != self._trouble:
            log.error("%s Until that is fixed, runs are not analysed.", trouble)
        self._trouble = trouble
        return self._builder.is_behind and not trouble

    def _fork(self) -> None:
        self._forks = [process for process in self._forks if process.is_alive()]
        if len(self._forks) < self._most_forks:
            self._engine.dispose()  # no connection may cross a fork
            process = multiprocessing.get_context("fork").Process(target=self._help)
            process.start()
            self._forks.append(process)

    def _help(self) -> None:
        needed_at = time.monotonic()
        while not self._stopping and time.monotonic() < needed_at + SPARE_SECONDS:
            if not self._leaves_core() and self._turn(burst=False):
                needed_at = time.monotonic()
            else:
                time.sleep(GATHER_SECONDS)
        self._engine.dispose()

    def _leaves_core(self) -> bool:
        """Say whether runs pour in, while analysers could take every core.

        A low priority does not help a sender or a Redis in another session or container.
        """
        before, self._last_id = self._last_id, self._read_last_id()
        return self._most_forks + 1 >= (os.cpu_count() or 1) and self._last_id - before > POURING

    def _read_last_id(self) -> int:
        with suppress(sa.exc.SQLAlchemyError), self._engine.connect() as connection:
            return connection.scalar(sa.select(sa.func.max(logs.c.id))) or 0
        return self._last_id


def _at_low_priority(compute: Callable[[], Any]) -> Any:
    """Only a thread is lowered: one that holds the write lock must not wait for a core."""
    with ThreadPoolExecutor(1, initializer=os.nice, initargs=(NICENESS,)) as thread:
        return thread.submit(compute).result()
