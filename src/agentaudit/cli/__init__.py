"""The `agentaudit` command. Each sub-command is imported only when it is run."""

import logging
import sys
from importlib import import_module
from typing import Any

import click

from agentaudit.shared.errors import AuditError

# Command: the module here that defines it, in the order of the help.
COMMANDS = {
    "up": "up",
    "demo": "demo",
    "worker": "worker",
    "analyse": "worker",
    "serve": "serve",
    "migrate": "database",
    "send": "send",
    "check": "check",
    "status": "queue",
    "failures": "queue",
    "token": "token",
    "policy": "policy",
    "export": "export",
    "verify": "ledger",
    "checkpoint": "ledger",
    "check-proof": "ledger",
    "evidence": "evidence",
    "access": "evidence",
    "hold": "hold",
    "erase": "removal",
    "prune": "removal",
    "backup": "database",
    "copy": "database",
    "reindex": "database",
    "redact": "redact",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(
            import_module(f"{__name__}.{COMMANDS[cmd_name]}"), cmd_name.replace("-", "_")
        )
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except AuditError as error:
            raise click.ClickException(str(error)) from None
        except BrokenPipeError:
            raise  # click ends quietly
        except OSError as error:
            place = f"{error.filename}: " if error.filename else ""
            raise click.ClickException(f"{place}{error.strerror or error}") from None


@click.group(cls=_Commands)
@click.version_option(package_name="agentaudit")
def main() -> None:
    """An audit trail for AI agents. Settings are AUDIT_* environment variables."""
    log_to_stderr()


def log_to_stderr() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(
        logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s", "%Y-%m-%dT%H:%M:%S%z")
    )
    logging.basicConfig(handlers=[handler])
    logging.getLogger("agentaudit").setLevel(logging.INFO)
