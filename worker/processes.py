"""The processes that a worker starts beside itself."""

import gc
import logging
import multiprocessing
import signal
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess

log = logging.getLogger("agentaudit.worker")

SPARE_SECONDS = 10  # that an extra process waits for more work before it ends
STOP_SECONDS = 10


class ChildProcess:
    """Runs `main` for as long as it is needed, and starts it again if it dies."""

    def __init__(
        self, name: str, main: Callable[[], None], is_needed: Callable[[], bool] = lambda: True
    ) -> None:
        self._name, self._main, self._is_needed = name, main, is_needed
        self._process: BaseProcess | None = None
        self._needed_at = 0.0

    def look_after(self) -> bool:
        if self._process and not self._process.is_alive():
            log.warning("The %s ended (%s).", self._name, self._process.exitcode)
            self._process = None
        if self._is_needed():
            self._needed_at = time.monotonic()
            if not self._process:
                self._start()
        elif time.monotonic() > self._needed_at + SPARE_SECONDS:
            self.stop()
        return False

    def _start(self) -> None:
        # A fork would inherit the locks of the worker's threads.
        process = multiprocessing.get_context("spawn").Process(target=self._main)
        # It inherits this, so that a Ctrl-C during its imports prints no traceback.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            process.start()
        finally:
            signal.signal(signal.SIGINT, handler)
        self._process = process

    def stop(self) -> None:
        if self._process:
            stop(self._process)
        self._process = None


def stop(process: BaseProcess) -> None:
    process.terminate()
    process.join(STOP_SECONDS)
    process.kill()
    process.join()


class StopRequest:
    """Is true after SIGTERM or Ctrl-C, or once the worker that started this process has gone."""

    def __init__(self) -> None:
        self._is_asked = False

    def listen(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self.ask)

    def ask(self, *_: object) -> None:
        self._is_asked = True

    def __bool__(self) -> bool:
        parent = multiprocessing.parent_process()
        return self._is_asked or bool(parent and not parent.is_alive())


def tune_garbage_collector() -> None:
    gc.freeze()  # a batch sets off collections, which need not walk what the imports made
    gc.set_threshold(50_000)
