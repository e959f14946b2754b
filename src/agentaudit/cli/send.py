"""`send`: the runs in a file, whatever wrote it."""

import gc
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import IO

import click

from agentaudit.cli.reading import file_options, read_events
from agentaudit.client.audit import open_outbox
from agentaudit.shared.errors import AuditError, AuditWriteError
from agentaudit.shared.files import FileOptions
from agentaudit.shared.queue.jobs import Job, in_batches
from agentaudit.shared.queue.outbox import Outbox
from agentaudit.shared.queue.payloads import EventPayload, job_for
from agentaudit.shared.queue.status import ERASED
from agentaudit.shared.redaction import Redactor
from agentaudit.shared.runs.event import Event
from agentaudit.shared.system.settings import Settings
from agentaudit.shared.values import jsontext

AHEAD_OF_WORKERS = 5000  # jobs; so that a huge file does not fill Redis's memory


@click.command()
@file_options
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
    options = FileOptions(Redactor(settings), scenario, fields, encoding)
    tally: Counter[str] = Counter()
    events = read_events(files, settings, options, tally)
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
                health = outbox.health()  # over HTTP, the queue cannot be seen
                now_depth = health.depth if health else len(batch)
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
