"""`send`: the runs in a file, whatever wrote it."""

import gc
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, BinaryIO, TypeVar

import click

from agentaudit.client.audit import open_outbox
from agentaudit.shared.errors import AuditError, AuditWriteError
from agentaudit.shared.files import Options, PathReader, field_named
from agentaudit.shared.queue.jobs import Job, in_batches
from agentaudit.shared.queue.outbox import Outbox
from agentaudit.shared.queue.payloads import EventPayload, job_for
from agentaudit.shared.queue.status import ERASED
from agentaudit.shared.redaction import Redactor
from agentaudit.shared.runs.event import Event
from agentaudit.shared.system.settings import Settings
from agentaudit.shared.values import jsontext

AHEAD_OF_WORKERS = 5000  # jobs; so that a huge file does not fill Redis's memory

T = TypeVar("T")


def _check_encoding(_context: click.Context, _option: click.Option, name: str | None) -> str | None:
    try:
        "a".encode(name or "utf-8")
    except (LookupError, UnicodeError):
        raise click.BadParameter("no such text encoding. Try gbk, big5 or cp1252.") from None
    return name


def _read_fields(
    _context: click.Context, _option: click.Option, pairs: Sequence[str]
) -> dict[str, str]:
    fields = {}
    for pair in pairs:
        ours, _, theirs = pair.partition("=")
        field = field_named(ours)
        if not (field and theirs):
            raise click.BadParameter(
                "give one of our fields and the file's name for it, such as answer=bot_said."
                " Ours include user_input, answer, references, created_at, conversation_id,"
                " user_id, event_id and messages."
            )
        fields[field] = theirs
    return fields


@click.command()
@click.argument("files", type=click.Path(exists=True, allow_dash=True), nargs=-1, required=True)
@click.option("--scenario", metavar="ID", default="", help="The scenario of runs that name none.")
@click.option(
    "--field",
    "fields",
    multiple=True,
    metavar="OURS=THEIRS",
    callback=_read_fields,
    help="The file's name, or dotted path, for one of our fields. Repeatable.",
)
@click.option(
    "--encoding",
    metavar="NAME",
    callback=_check_encoding,
    help="The files' encoding, such as big5.",
)
@click.option("--dry-run", is_flag=True, help="Store nothing, and print the events as JSON Lines.")
@click.option("--wait", is_flag=True, help="Wait until each event is stored or has failed.")
@click.option(
    "--timeout",
    type=click.FloatRange(min=0),
    default=30,
    show_default=True,
    help="Stop waiting after so many seconds in which nothing moved.",
)
def send(
    files: Sequence[str],
    scenario: str,
    fields: dict[str, str],
    encoding: str | None,
    dry_run: bool,
    wait: bool,
    timeout: float,
) -> None:
    """Queue the runs in FILES (- is standard input). Exits with 0 only if all were taken.

    It reads JSON and CSV files, and folders of them: events, flat records, chat messages, OTLP,
    Langfuse, LangSmith, and the transcripts of Claude Code and Codex.
    """
    settings = Settings.load_for_client()
    options = Options(Redactor(settings), scenario, fields, encoding)
    tally: Counter[str] = Counter()
    events = _read(files, settings, options, tally)
    gc.freeze()  # parsing sets off collections, which need not walk what the imports made
    try:
        if dry_run:
            for _, event in events:
                click.echo(jsontext.dump_bytes(event))
                tally["read"] += 1
        else:
            _queue(events, settings, tally, wait, timeout)
    finally:
        counts = ", ".join(f"{count} {state}" for state, count in tally.items())
        click.echo(f"Events: {counts or 'none'}.", err=dry_run)
    raise SystemExit(1 if tally["refused"] or tally["failed"] else 0)


def _queue(
    events: Iterable[tuple[str, Event]],
    settings: Settings,
    tally: Counter[str],
    wait: bool,
    timeout: float,
) -> None:
    outbox = open_outbox(settings, min_timeout=5)
    with tempfile.TemporaryFile() as taken:  # places and redacted ids, for --wait
        for batch in in_batches((place, job_for(EventPayload(event))) for place, event in events):
            _keep_pace(outbox, settings)
            try:
                if settings.server_url:
                    batch = _send_over_http(outbox, batch, tally)
                else:
                    tally[outbox.send([job for _, job in batch])] += len(batch)
            except AuditWriteError as error:
                raise AuditError(f"Stopped at {batch[0][0]}. {error}") from None
            sent = [(place, job.sender.event_id) for place, job in batch]
            taken.write(jsontext.dump_bytes(sent) + b"\n")
        if wait:
            _wait(outbox, taken, tally, timeout)


def _send_over_http(
    outbox: Outbox, batch: list[tuple[str, Job]], tally: Counter[str]
) -> list[tuple[str, Job]]:
    """Return the jobs that the server took. None is spooled: nothing would send it later."""
    refused = outbox.send_without_spooling([job for _, job in batch])
    taken = []
    for place, job in batch:
        if job.id in refused:
            tally["refused"] += 1
            click.echo(f"{place}: {refused[job.id]}", err=True)
        else:
            tally["queued"] += 1
            taken.append((place, job))
    return taken


def _read(
    files: Sequence[str], settings: Settings, options: Options, tally: Counter[str]
) -> Iterator[tuple[str, Event]]:
    """Yield each event with its place. Refusals are reported at once, and formats at the end."""
    reader = PathReader(settings, options, _with_progress)
    for place, result in reader.read(files):
        if isinstance(result, str):
            tally["refused"] += 1
            click.echo(f"{place}: {result}", err=True)
        else:
            yield place, result
    for note in reader.notes():
        click.echo(note, err=True)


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
                now_depth = _depth(outbox, len(batch))
                if now_depth < depth:  # others' events may be ahead of ours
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


def _depth(outbox: Outbox, ours: int) -> int:
    """Return the queue's depth or, where that cannot be seen, how many of our events wait."""
    if health := outbox.health():
        return health.depth
    return ours
