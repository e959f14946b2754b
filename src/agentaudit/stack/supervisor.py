"""Starts processes in order, restarts one that dies, and ends them all in reverse."""

import ctypes
import logging
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from agentaudit.shared.errors import SetupError

log = logging.getLogger("agentaudit.up")

STOP_SECONDS = 15
MAX_PAUSE_SECONDS = 4
PR_SET_PDEATHSIG = 1


class ProgramFailedError(Exception):
    """A program ended before it was ready. It has printed its own cause."""


@dataclass
class Program:
    name: str
    command: Sequence[str]
    is_ready: Callable[[], bool]
    exit_reason: Callable[[], str] = str
    """Why it ended, for a program that does not print that itself."""


@dataclass
class _Child:
    program: Program
    process: subprocess.Popen[bytes]
    started_at: float
    pause: float = 0
    restart_at: float | None = None


def our_command(*arguments: str) -> list[str]:
    # -P: a folder called `agentaudit` in the working directory must not be taken for us.
    return [sys.executable, "-P", "-m", "agentaudit", *arguments]


class Supervisor:
    """A context manager. SIGTERM and SIGHUP end it as Ctrl-C does."""

    def __init__(self) -> None:
        self._children: list[_Child] = []

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, signal.default_int_handler)
        return self

    def __exit__(self, *_: object) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        for child in reversed(self._children):
            child.process.terminate()
            try:
                child.process.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                child.process.kill()
                child.process.wait()

    def start(self, *programs: Program) -> None:
        """Start the programs side by side, and return when all are ready."""
        children = [_Child(program, _spawn(program), time.monotonic()) for program in programs]
        self._children += children
        for child in children:
            while not child.program.is_ready():
                if child.process.poll() is not None:
                    if reason := child.program.exit_reason():
                        raise SetupError(f"{child.program.name} did not start: {reason}")
                    raise ProgramFailedError
                time.sleep(0.02)

    def watch(self) -> None:
        while True:
            for child in self._children:
                if child.process.poll() is not None:
                    self._restart(child)
            time.sleep(0.1)

    def _restart(self, child: _Child) -> None:
        now = time.monotonic()
        if child.restart_at is None:
            # One that keeps dying is given more and more time.
            short_lived = now - child.started_at < 2 * MAX_PAUSE_SECONDS
            child.pause = min(2 * child.pause + 0.1, MAX_PAUSE_SECONDS) if short_lived else 0
            child.restart_at = now + child.pause
            log.warning(
                "%s ended (%d). Starting it again.", child.program.name, child.process.returncode
            )
        if now >= child.restart_at:
            child.process, child.started_at, child.restart_at = _spawn(child.program), now, None


def _spawn(program: Program) -> subprocess.Popen[bytes]:
    # In a group of its own, so that Ctrl-C reaches only us and the order of stopping holds. Not in
    # a session of its own: Linux may share the cores among sessions, whatever their priorities.
    # On Linux the kernel ends it even if we are killed.
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    return subprocess.Popen(
        program.command,
        stdin=subprocess.DEVNULL,
        process_group=0,
        preexec_fn=prctl and (lambda: prctl(PR_SET_PDEATHSIG, signal.SIGTERM)),
    )
