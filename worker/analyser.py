"""The process that builds derived data, apart from the worker that stores runs.

It needs only the database, so any number may run, on any machine. While many logs wait, it forks
more of itself. On Linux it computes at a low priority, so that storing gets the cores first.
"""

import gc
import logging
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.process import BaseProcess
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.errors import SetupError
from agentaudit.shared.store.database import open_database, outage_of
from agentaudit.shared.system.settings import Settings
from agentaudit.worker.derived.builder import Builder

log = logging.getLogger("agentaudit.worker")

PROCESSES = min(os.cpu_count() or 1, 2)
GATHER_SECONDS = 0.5  # between two small batches, so that lone runs share a transaction
SPARE_SECONDS = 10  # that a forked process waits for more work before it ends
STOP_SECONDS = 10
LOCK_WAIT_SECONDS = 60  # nobody waits for us, so we outwait a busy worker
NICENESS = 10

# Elsewhere, a fork is unsafe, and a priority cannot be set for one thread.
_IS_LINUX = sys.platform == "linux"


class Analyser:
    def __init__(self, settings: Settings, processes: int = PROCESSES) -> None:
        self._engine = open_database(settings, lock_wait=LOCK_WAIT_SECONDS)
        self._builder = Builder(settings, self._engine)
        self._most_forks = processes - 1 if _IS_LINUX else 0
        self._forks: list[BaseProcess] = []
        self._stopping = False
        self._trouble = ""

    def work(self, burst: bool = False) -> None:
        """Work until SIGTERM or Ctrl-C, which let the batch finish, or until our parent has gone.

        A burst ends once no log waits, and raises SetupError if some cannot be analysed.
        """
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._request_stop)
        tune_garbage_collector()
        try:
            while not self._should_stop():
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
        while not self._should_stop() and time.monotonic() < needed_at + SPARE_SECONDS:
            if self._turn(burst=False):
                needed_at = time.monotonic()
            else:
                time.sleep(GATHER_SECONDS)
        self._engine.dispose()

    def _request_stop(self, *_: object) -> None:
        self._stopping = True

    def _should_stop(self) -> bool:
        parent = multiprocessing.parent_process()
        return self._stopping or bool(parent and not parent.is_alive())


class OwnAnalyser:
    """The analyser that a worker starts, and starts again if it dies."""

    def __init__(self, main: Callable[[], None]) -> None:
        self._main = main
        self._process: BaseProcess | None = None

    def keep_running(self) -> bool:
        if self._process and not self._process.is_alive():
            log.warning("The analyser ended (%s). Starting it again.", self._process.exitcode)
            self._process = None
        if not self._process:
            # A fork would inherit the locks of the worker's threads.
            process = multiprocessing.get_context("spawn").Process(target=self._main)
            process.start()
            self._process = process
        return False

    def stop(self) -> None:
        if self._process:
            stop(self._process)


def stop(process: BaseProcess) -> None:
    process.terminate()
    process.join(STOP_SECONDS)
    process.kill()
    process.join()


def tune_garbage_collector() -> None:
    gc.freeze()  # a batch sets off collections, which need not walk what the imports made
    gc.set_threshold(50_000)


def _at_low_priority(compute: Callable[[], Any]) -> Any:
    """Only a thread is lowered: one that holds the write lock must not wait for a core."""
    with ThreadPoolExecutor(1, initializer=os.nice, initargs=(NICENESS,)) as thread:
        return thread.submit(compute).result()
