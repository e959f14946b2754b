"""`erase` and `prune`."""

import math
from datetime import UTC, datetime

import click

from agentaudit.cli.common import one_subject, own_settings_option, progress_bar, subject_options
from agentaudit.shared.errors import AuditError
from agentaudit.shared.store.database import write_transaction
from agentaudit.shared.store.holds import require_intact_holds
from agentaudit.shared.values.text import printable
from agentaudit.stack.purge import Purge
from agentaudit.worker.context import WorkerContext, open_context
from agentaudit.worker.removal.clock import note_time
from agentaudit.worker.removal.rows import altered_logs
from agentaudit.worker.removal.selection import Selection

_yes = click.option("--yes", is_flag=True, help="Do not ask first.")
_no_rewrite = click.option(
    "--no-rewrite",
    is_flag=True,
    help="Leave it to a worker to rewrite SQLite's file later.",
)


@click.command()
@subject_options
@click.option("--id", "log_id", type=int, metavar="N", help="One log.")
@_yes
@_no_rewrite
@own_settings_option
def erase(user: str | None, conversation: str | None, log_id: int | None, **options: bool) -> None:
    """Remove the logs of a user or a conversation, or one log, from every file in reach."""
    if [user, conversation, log_id].count(None) != 2:
        raise click.UsageError("Give one of --user, --conversation and --id.")
    with open_context() as context:
        with context.engine.connect() as connection:
            if log_id is not None:
                selection = Selection.of_log(connection, log_id)
            else:
                selection = Selection.of_owner(connection, *one_subject(user, conversation))
        if _remove(context, selection, **options):
            raise AuditError(
                "What is under a hold was not erased. Release it with `agentaudit hold release`,"
                " then run this command again."
            )


@click.command()
@click.option("--older-than", "days", type=float, required=True, metavar="DAYS")
@_yes
@_no_rewrite
@own_settings_option
def prune(days: float, **options: bool) -> None:
    """Remove the logs of runs that happened more than DAYS ago."""
    if not (math.isfinite(days) and days >= 0):
        raise click.BadParameter("it must be 0 or more.", param_hint="--older-than")
    with open_context() as context:
        _remove(context, Selection.older_than(days, "prune"), **options)
        with write_transaction(context.engine) as connection:
            note_time(connection, datetime.now(UTC))  # the operator vouches for the clock


def _remove(
    context: WorkerContext, selection: Selection, yes: bool, no_rewrite: bool, own_settings: bool
) -> bool:
    """Ask, remove and report. Returns whether a hold stood in the way."""
    with context.engine.connect() as connection:
        require_intact_holds(connection, context.signer.trusted_keys())
        is_refused = selection.is_refused(connection)
        count, holds = selection.count(connection), selection.holds(connection)
        altered = altered_logs(connection, context, selection)
    click.echo(f"Logs to remove for good: {count}.")
    for hold, held in holds.items():
        click.echo(f"Logs kept by hold {hold.number} ({printable(hold.reason)}): {held}.")
    if is_refused:
        return True
    if altered:
        click.echo(
            "Warning: these logs were changed after they were stored, and once they are removed"
            f" `verify` reports that for good: {', '.join(map(str, altered[:20]))}"
            f" ({len(altered)} in all). To avoid that, restore them from a backup first.",
            err=True,
        )
    if not count and not holds and selection.owner:
        click.echo("No log has this id. Runs with it that are still on their way will be dropped.")
    if not yes and (count or selection.owner):
        click.confirm("Go on?", abort=True)
    met_hold = _purge(context, selection, count, no_rewrite, own_settings)
    with context.engine.connect() as connection:  # one may have been placed meanwhile
        return met_hold or bool(selection.holds(connection))


def _purge(
    context: WorkerContext, selection: Selection, count: int, no_rewrite: bool, own_settings: bool
) -> bool:
    """Remove and report. Returns whether a hold was met on the way."""
    with Purge(context, selection) as purge:
        if not own_settings:
            purge.require_workers_settings()
        with progress_bar("Removing", count) as bar:
            for removed in purge.remove_logs():
                bar.update(removed)
        click.echo(f"Logs removed: {purge.logs}.")
        if purge.access_records:
            click.echo(f"Batches of access records removed: {purge.access_records}.")
        purge.remove_waiting()
        if purge.jobs:
            click.echo(f"Also taken out of waiting jobs and dead letters: {purge.jobs}.")
        purge.rewrite_files(database=not no_rewrite)
    for note in purge.notes:
        click.echo(note)
    problems = list(purge.left_to_others)
    if purge.left:
        problems += [*purge.left, "Then run this command again, to finish."]
    if problems:
        raise AuditError("\n".join(problems))
    return purge.met_hold
