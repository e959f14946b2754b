"""What several commands need: the database, a file to write, and the terminal."""

import getpass
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING

import click
import sqlalchemy as sa

from agentaudit.shared.store.database import (
    check_ready,
    open_database,
    snapshot,
    translate_db_errors,
)
from agentaudit.shared.store.holds import Subject
from agentaudit.shared.system.settings import Settings

if TYPE_CHECKING:
    from click._termui_impl import ProgressBar


LOCK_WAIT_SECONDS = 60  # a command outwaits a busy worker

own_settings_option = click.option(
    "--own-settings", is_flag=True, help="Go on even if the settings here are not the workers'."
)


def open_engine(settings: Settings, *, readonly: bool = False, create: bool = False) -> sa.Engine:
    """Return an engine that is closed when the command ends."""
    engine = open_database(settings, readonly=readonly, create=create, lock_wait=LOCK_WAIT_SECONDS)
    click.get_current_context().call_on_close(engine.dispose)
    return engine


@contextmanager
def read_snapshot(settings: Settings) -> Iterator[sa.Connection]:
    engine = open_engine(settings, readonly=True)
    check_ready(engine)
    with translate_db_errors(engine), snapshot(engine) as connection:
        yield connection


def progress_bar(label: str, length: int) -> "ProgressBar[int]":
    """Return a bar on standard error, which shows only on a terminal."""
    hidden, step = not sys.stderr.isatty(), max(length // 500, 1)
    return click.progressbar(
        length=length, label=label, file=sys.stderr, hidden=hidden, update_min_steps=step
    )


@contextmanager
def open_output(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that appears only once it is whole, and that only its owner may read."""
    if str(path) == "-" or (path.exists() and not path.is_file()):  # a pipe or a device
        with click.open_file(path, "wb") as stream:
            yield stream
            stream.flush()
        return
    path = path.resolve()
    draft = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with open(draft, "xb", opener=partial(os.open, mode=0o600)) as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def operator_name() -> str:
    """Return the name of the account that runs this command."""
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's uid may have none
        return f"uid {os.getuid()}"


def subject_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command `user` and `conversation`."""
    for name in ("conversation", "user"):
        add = click.option(f"--{name}", metavar="ID", help=f"Every log with this {name}_id.")
        command = add(command)
    return command


def one_subject(user: str | None, conversation: str | None) -> tuple[Subject, str]:
    """Return which of --user and --conversation was given, and its id."""
    if (user is None) == (conversation is None):
        raise click.UsageError("Give one of --user and --conversation.")
    subject: Subject = "conversation" if user is None else "user"
    given = user or conversation
    if not given:  # most likely a shell variable that is not set
        raise click.UsageError(f"The {subject} id is empty.")
    return subject, given
