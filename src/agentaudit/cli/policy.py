"""`policy apply`, `policy show` and `policy starter`."""

from difflib import get_close_matches
from importlib.resources import files
from pathlib import Path

import click

from agentaudit.cli.common import operator_name, own_settings_option, read_snapshot
from agentaudit.shared.checks.policy_file import check_policy, read_policy_text
from agentaudit.shared.errors import AuditError
from agentaudit.shared.ledger.checkpoint import TrustedKeys
from agentaudit.shared.policy.model import Policy, fits
from agentaudit.shared.store.policies import applied_policies, tool_names
from agentaudit.shared.system.settings import Settings
from agentaudit.shared.values.text import printable
from agentaudit.worker.agreement import redaction_traits, require_agreement
from agentaudit.worker.context import open_context
from agentaudit.worker.policies import apply_policy


@click.group()
def policy() -> None:
    """Your own rules, and what you say of your tools."""


@policy.command()
@click.argument("file", type=click.Path(path_type=Path))
@own_settings_option
def apply(file: Path, own_settings: bool) -> None:
    """Check a policy and put it in force, for old logs too."""
    text = read_policy_text(file)
    with open_context(create=True) as context:
        if not own_settings:  # or a secret that only their rules know could be stored
            require_agreement(context.engine, redaction_traits(context.settings))
        checked = check_policy(text, str(file), context.redactor.text)
        number = apply_policy(context, text, operator_name())
        with context.engine.connect() as connection:
            _point_out_tools(checked, tool_names(connection))
    if number is None:
        click.echo("This policy is in force already.")
    else:
        click.echo(f"Policy {number} is in force. Rules: {len(checked.rules)}. See /audit/policy.")


@policy.command()
@click.argument("number", type=int, required=False)
def show(number: int | None) -> None:
    """Print the policy in force, or an earlier one. Who applied each goes to standard error."""
    settings = Settings.load()
    keys = TrustedKeys.read_or_empty(settings.public_key_path)
    with read_snapshot(settings) as connection:
        applied = {one.number: one for one in applied_policies(connection, keys)}
    for one in reversed(applied.values()):
        said = f"Policy {one.number} was applied at {one.at:%Y-%m-%dT%H:%M:%SZ} by {one.by}."
        click.echo(f"Policy {one.number} is changed." if one.changed else printable(said), err=True)
    if number is not None and number not in applied:
        raise AuditError(f"There is no policy {number}.")
    if not applied:
        click.echo("No policy is in force.", err=True)
        return
    shown = applied[max(applied) if number is None else number]
    if shown.changed:
        raise AuditError(shown.fault)
    click.echo(shown.text, nl=False)


@policy.command()
def starter() -> None:
    """Print a policy for coding agents, to start from."""
    click.echo(files("agentaudit.shared.policy").joinpath("starter.toml").read_bytes(), nl=False)


def _point_out_tools(checked: Policy, known: list[str]) -> None:
    named = [*checked.tools, *(name for rule in checked.rules for name in rule.tools)]
    for name in dict.fromkeys(named):
        if not any(fits(tool, [name]) for tool in known):
            hint = "".join(
                f" Did you mean {one}?" for one in get_close_matches(name, known, 1, 0.8)
            )
            click.echo(printable(f"Warning: no log has a call to {name}.{hint}"), err=True)
