"""`send`: a file of events, in flat memory."""

import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, BinaryIO, TypeVar

import click

from agentaudit.client.files import read_events
from agentaudit.shared import jsontext
from agentaudit.shared.errors import AuditError, AuditWriteError, InvalidEventError
from agentaudit.shared.event import Intake
from agentaudit.shared.queue.jobs import Job, in_batches
from agentaudit.shared.queue.outbox import Outbox
from agentaudit.shared.queue.status import ERASED
from agentaudit.shared.redaction import Redactor
from agentaudit.shared.settings import Settings

AHEAD_OF_WORKERS = 5000  # jobs; so that a huge file does not fill Redis's memory

T = TypeVar("T")


def _check_encoding(_context: click.Context, _option: click.Option, name: str | None) -> str | None:
    try:
        "a".encode(name or "utf-8")
    except (LookupError, UnicodeError):
        raise click.BadParameter("no such text encoding. Try gbk, big5 or cp1252.") from None
    return name


@click.command()
@click.argument("files", type=click.File("rb"), nargs=-1, required=True)
@click.option(
    "--encoding",
    metavar="NAME",
    callback=_check_encoding,
    help="The files' encoding, such as big5.",
)
@click.option("--wait", is_flag=True, help="Wait until each event is stored or has failed.")
@click.option(
    "--timeout",
    type=click.FloatRange(min=0),
    default=30,
    show_default=True,
    help="Stop waiting after so many seconds in which nothing moved.",
)
def send(files: Sequence[BinaryIO], encoding: str | None, wait: bool, timeout: float) -> None:
    """Queue the events of FILES (- is standard input). Exits with 0 only if all were taken."""
    settings = Settings.load()
    outbox = Outbox(settings, min_timeout=5)
    tally: Counter[str] = Counter()
    with tempfile.TemporaryFile() as taken:  # places and redacted ids, for --wait
        try:
            for batch in in_batches(_read(files, encoding, settings, tally)):
                _keep_pace(outbox, settings)
                try:
                    tally[outbox.send([job for _, job in batch])] += len(batch)
                except AuditWriteError as error:
                    raise AuditError(f"Stopped at {batch[0][0]}. {error}") from None
                sent = [(place, job.sender.event_id) for place, job in batch]
                taken.write(jsontext.dump_bytes(sent) + b"\n")
            if wait:
                _wait(outbox, taken, tally, timeout)
        finally:
            counts = ", ".join(f"{count} {state}" for state, count in tally.items())
            click.echo(f"Events: {counts or 'none'}.")
    raise SystemExit(1 if tally["refused"] or tally["failed"] else 0)


def _read(
    files: Sequence[BinaryIO], encoding: str | None, settings: Settings, tally: Counter[str]
) -> Iterator[tuple[str, Job]]:
    intake = Intake(settings, Redactor(settings))
    for file in files:
        prefix = f"{click.format_filename(file.name)}, " if len(files) > 1 else ""
        values = read_events(file, settings.max_event_bytes, encoding)
        for line, value in _with_progress(values, file):
            try:
                if isinstance(value, InvalidEventError):
                    raise value
                yield f"{prefix}line {line}", Job.for_event(intake.from_outside(value))
            except InvalidEventError as error:
                tally["refused"] += 1
                click.echo(f"{prefix}line {line}: {error}", err=True)


def _with_progress(items: Iterable[T], file: BinaryIO) -> Iterator[T]:
    """The bar follows the file's bytes or, for a pipe, counts events. Only a terminal gets it."""
    if not sys.stderr.isatty():
        yield from items
    elif not file.seekable():
        with click.progressbar(items, label="Sending", show_pos=True, file=sys.stderr) as counted:
            yield from counted
    else:
        size = os.fstat(file.fileno()).st_size
        with click.progressbar(length=size, label="Sending", file=sys.stderr) as bar:
            for item in items:
                bar.update(file.tell() - bar.pos)
                yield item


def _keep_pace(outbox: Outbox, settings: Settings) -> None:
    while health := outbox.health():
        moving = health.workers and health.oldest_seconds < 4 * settings.overdue_seconds
        if health.depth < AHEAD_OF_WORKERS or not moving:
            return
        time.sleep(0.05)


def _wait(outbox: Outbox, taken: IO[bytes], tally: Counter[str], timeout: float) -> None:
    total = tally["queued"] + tally["spooled"]
    taken.seek(0)
    hidden = not sys.stderr.isatty()
    with click.progressbar(length=total, label="Storing", file=sys.stderr, hidden=hidden) as bar:
        for batch in map(jsontext.load, taken):
            last_move, depth = time.monotonic(), sys.maxsize
            while batch := _still_waiting(outbox, batch, tally):
                if (now_depth := _depth(outbox)) < depth:  # others' events may be ahead of ours
                    last_move = time.monotonic()
                elif time.monotonic() - last_move > timeout:
                    raise AuditError(
                        f"Nothing was stored for {timeout:g} s. The events are kept, and wait"
                        " for a worker. `agentaudit status` says what is missing."
                    )
                depth = now_depth
                time.sleep(0.02)
            bar.update(tally["stored"] + tally["failed"] + tally["erased"] - bar.pos)


def _still_waiting(
    outbox: Outbox, batch: list[tuple[str, str]], tally: Counter[str]
) -> list[tuple[str, str]]:
    waiting = []
    statuses = outbox.statuses([event_id for _, event_id in batch])
    for (place, event_id), status in zip(batch, statuses, strict=True):
        if status.error == ERASED:
            tally["erased"] += 1
        elif status.state in ("stored", "failed"):
            tally[status.state] += 1
            if status.error:
                click.echo(f"{place}: {status.error}", err=True)
        else:
            waiting.append((place, event_id))
    return waiting


def _depth(outbox: Outbox) -> int:
    if health := outbox.health():
        return health.depth
    return sys.maxsize
