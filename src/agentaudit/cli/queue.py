"""`status` and `failures`: the state of the queue, and its dead letters."""

import dataclasses
from datetime import UTC, datetime, timedelta

import click
from redis import Redis

from agentaudit.shared.errors import AuditError, SetupError
from agentaudit.shared.queue import dead_letters
from agentaudit.shared.queue.connection import check_server, open_redis, translate_redis_errors
from agentaudit.shared.queue.dead_letters import DeadLetter
from agentaudit.shared.queue.health import durability_warnings, is_full, read_health
from agentaudit.shared.queue.jobs import unpack
from agentaudit.shared.queue.spool import redis_spool, waiting_elsewhere
from agentaudit.shared.redaction import Redactor
from agentaudit.shared.runs.ids import id_key
from agentaudit.shared.runs.outcomes import QueueHealth
from agentaudit.shared.store.backlog import count_pending, oldest_new
from agentaudit.shared.store.database import (
    check_ready,
    describe,
    open_database,
    translate_db_errors,
)
from agentaudit.shared.store.facts import KIND
from agentaudit.shared.store.open_runs import count_open_runs
from agentaudit.shared.system.settings import Settings
from agentaudit.shared.values import jsontext
from agentaudit.shared.values.text import printable
from agentaudit.worker.agreement import differing_variable, redis_traits
from agentaudit.worker.removal.early_notes import count_waiting


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def status(as_json: bool) -> None:
    """Show the queue, the workers, the spool and the dead letters.

    Exits with 1 if Redis or the database cannot be used.
    """
    settings = Settings.load()
    own_spool = redis_spool(settings)
    spooled, spool_bytes = own_spool.usage()
    health: QueueHealth | None = None
    early_feedback = open_runs = pending = 0
    errors: list[str] = []
    warnings: list[str] = []
    try:
        with translate_redis_errors(settings):
            redis = open_redis(settings)
            check_server(redis)
            health = read_health(redis)
            warnings = durability_warnings(redis) + _advice(health, settings)
            if is_full(redis):
                warnings.append("Redis is full, so senders spool. Raise its `maxmemory`.")
    except SetupError as error:
        errors.append(str(error))
    warnings += waiting_elsewhere(settings, own_spool)
    engine = open_database(settings, readonly=True)
    try:
        check_ready(engine)
        with translate_db_errors(engine), engine.connect() as connection:
            early_feedback, open_runs = count_waiting(connection), count_open_runs(connection)
            pending = count_pending(connection, KIND)
            warnings += _analysis_advice(oldest_new(connection, KIND), settings)
            if health and differing_variable(engine, redis_traits(settings, redis)):
                errors.append(
                    "This Redis is not the one that the workers last used. Check AUDIT_REDIS_URL."
                )
    except SetupError as error:
        errors.append(str(error))

    if as_json:
        queue = dataclasses.asdict(health) if health else {}
        spool = {"spooled": spooled, "spool_bytes": spool_bytes, "waiting_feedback": early_feedback}
        spool |= {"open_runs": open_runs, "pending_analysis": pending}
        click.echo(jsontext.dump({**queue, **spool, "warnings": warnings, "errors": errors}))
    else:
        lines = _queue_lines(health) if health else {}
        lines |= {"Spool": f"{spooled} events, {spool_bytes} bytes", "Database": describe(engine)}
        lines |= {"Open runs": str(open_runs), "To analyse": str(pending)}
        if early_feedback:
            lines["Feedback"] = f"{early_feedback} waiting for a run that has not come"
        for label, value in lines.items():
            click.echo(f"{label + ':':<14}{value}")
        for warning in warnings:
            click.echo(f"Warning: {warning}")
        for cause in errors:
            click.echo(f"Error: {cause}", err=True)
    raise SystemExit(1 if errors else 0)


def _queue_lines(health: QueueHealth) -> dict[str, str]:
    return {
        "Queue depth": str(health.depth),
        "Lag": f"{health.oldest_seconds:.1f} s",
        "Workers": str(health.workers),
        "Ever stored": str(health.counters["stored"]),
        "Dead letters": str(health.dead_letters),
    }


def _advice(health: QueueHealth, settings: Settings) -> list[str]:
    advice = []
    if not health.workers:
        advice.append("No worker is alive. Run `agentaudit worker` or `agentaudit up`.")
    elif health.oldest_seconds > settings.overdue_seconds:
        advice.append(
            "The queue is behind. The worker's log says why, if the database is at fault."
        )
    if health.dead_letters:
        advice.append("Some events were not stored. See `agentaudit failures list`.")
    return advice


def _analysis_advice(waiting_since: datetime | None, settings: Settings) -> list[str]:
    overdue = datetime.now(UTC) - timedelta(seconds=settings.overdue_seconds)
    if waiting_since and waiting_since < overdue:
        return ["Analysis is behind. See the worker's log, or add an `agentaudit analyse`."]
    return []


@click.group()
@click.pass_context
def failures(context: click.Context) -> None:
    """List, show, replay or discard the events that could not be stored."""
    settings = Settings.load()
    context.with_resource(translate_redis_errors(settings))
    context.obj = open_redis(settings)


@failures.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
@click.pass_obj
def list_(redis: Redis, as_json: bool) -> None:
    """Print each dead letter, oldest first: time, job, event, scenario and cause."""
    redactor = Redactor(Settings.load())  # a stranger's job may have anything for an id
    letters = _chosen(redis, ())
    for letter in letters:
        fields = redactor.redact(
            {
                "failed_at": letter.failed_at,
                "job_id": letter.id.decode(errors="replace"),
                "event_id": letter.sender.event_id,
                "scenario_id": letter.sender.scenario_id,
                "error": letter.error,
            }
        )
        click.echo(jsontext.dump(fields) if as_json else "  ".join(map(_plain, fields.values())))
    if not letters:
        click.echo("There are no dead letters.", err=True)


@failures.command()
@click.argument("ids", nargs=-1, required=True)
@click.pass_obj
def show(redis: Redis, ids: tuple[str, ...]) -> None:
    """Print what the dead letters with these job or event IDS hold."""
    for letter in _chosen(redis, ids):
        call = unpack(dead_letters.content(redis, letter), Settings.load())
        click.echo(_plain(call.decode(errors="replace")))


@failures.command()
@click.argument("ids", nargs=-1)
@click.pass_obj
def replay(redis: Redis, ids: tuple[str, ...]) -> None:
    """Queue the dead letters with these job or event IDS again, or all of them."""
    count = sum(dead_letters.replay(redis, letter) for letter in _chosen(redis, ids))
    click.echo(f"Queued again: {count}.")


@failures.command()
@click.argument("ids", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Every dead letter, in place of IDS.")
@click.option("--yes", is_flag=True, help="Do not ask first.")
@click.pass_obj
def discard(redis: Redis, ids: tuple[str, ...], everything: bool, yes: bool) -> None:
    """Delete the dead letters with these job or event IDS for good."""
    if everything == bool(ids):
        raise click.UsageError("Give either IDS or --all.")
    letters = _chosen(redis, ids)
    if letters and not yes:
        click.confirm(f"Dead letters to delete for good: {len(letters)}. Go on?", abort=True)
    click.echo(f"Discarded: {sum(dead_letters.discard(redis, letter) for letter in letters)}.")


def _chosen(redis: Redis, ids: tuple[str, ...]) -> list[DeadLetter]:
    letters = sorted(dead_letters.dead_letters(redis), key=lambda letter: letter.failed_at)
    if not ids:
        return letters
    names = {
        letter: {id_key(letter.id.decode(errors="replace")), id_key(letter.sender.event_id)}
        for letter in letters
    }
    for place, given in enumerate(ids, start=1):
        if not any(id_key(given) in known for known in names.values()):
            raise AuditError(
                f"No dead letter has id number {place}. See `agentaudit failures list`."
            )
    wanted = set(map(id_key, ids))
    return [letter for letter in letters if names[letter] & wanted]


def _plain(text: str) -> str:
    return printable(text) or "-"
