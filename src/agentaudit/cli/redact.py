"""`agentaudit redact`: standard input without its secrets."""

import sys

import click

from agentaudit.shared.redaction import Redactor
from agentaudit.shared.settings import Settings


@click.command()
def redact() -> None:
    """Copy standard input to standard output without its secrets."""
    click.echo(Redactor(Settings.load()).text(sys.stdin.read()), nl=False)
