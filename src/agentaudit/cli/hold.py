"""`hold add`, `hold list` and `hold release`."""

import click

from agentaudit.cli.common import (
    one_subject,
    operator_name,
    own_settings_option,
    read_snapshot,
    subject_options,
)
from agentaudit.shared.ledger.checkpoint import TrustedKeys
from agentaudit.shared.store.holds import (
    checked_holds,
    count_held,
    read_holds,
    require_intact_holds,
)
from agentaudit.shared.system.settings import Settings
from agentaudit.shared.values.text import printable
from agentaudit.worker.agreement import redaction_traits, require_agreement
from agentaudit.worker.context import open_context
from agentaudit.worker.holds import place_hold, release_hold


@click.group()
def hold() -> None:
    """Keep the logs of a conversation or a user from erasure, pruning and retention."""


@hold.command()
@subject_options
@click.option("--reason", required=True, metavar="TEXT", help="Why they must be kept.")
@own_settings_option
def add(conversation: str | None, user: str | None, reason: str, own_settings: bool) -> None:
    """Place a hold, which covers later runs too, and print its number."""
    subject, given = one_subject(user, conversation)
    with open_context() as context:
        if not own_settings:  # the id and the reason are stored
            require_agreement(context.engine, redaction_traits(context.settings))
        number = place_hold(context, subject, given, reason, operator_name())
        with context.engine.connect() as connection:
            count = sum(
                count_held(connection, h) for h in read_holds(connection) if h.number == number
            )
    click.echo(number)
    if count:
        click.echo(f"Logs under this hold: {count}.", err=True)
    else:
        click.echo(f"Warning: no log has this {subject} id yet. Check its spelling.", err=True)


@hold.command("list")
def list_holds() -> None:
    """List the holds in force."""
    settings = Settings.load()
    keys = TrustedKeys.read_or_empty(settings.public_key_path)
    with read_snapshot(settings) as connection:
        holds = checked_holds(connection, keys)
        if not holds:
            click.echo("No hold is in force.")
        for each in holds:
            if each.changed:
                click.echo(f"{each.number}  changed: it is not what the ledger sealed")
                continue
            count = count_held(connection, each)
            click.echo(
                printable(
                    f"{each.number}  {each.subject} {each.subject_id}  logs: {count}"
                    f"  since {each.at:%Y-%m-%dT%H:%M:%SZ} by {each.by}: {each.reason}"
                )
            )
        require_intact_holds(connection, keys)


@hold.command()
@click.argument("number", type=int)
def release(number: int) -> None:
    """Release a hold. Its logs can then be erased, and retention applies to them."""
    with open_context() as context:
        release_hold(context, number)
    click.echo(f"Hold {number} is released.")
