"""`export`: the logs that meet the list's filters, in flat memory."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlencode

import click

from agentaudit.cli.common import open_engine, open_output, operator_name, own_settings_option
from agentaudit.client.http_transport import HttpTransport
from agentaudit.shared.access.scope import EVERYTHING
from agentaudit.shared.errors import AuditError
from agentaudit.shared.ledger.checkpoint import TrustedKeys
from agentaudit.shared.queue.accesses import AccessRecorder
from agentaudit.shared.queue.connection import open_redis
from agentaudit.shared.queue.outbox import Outbox
from agentaudit.shared.queue.payloads import VOUCHING
from agentaudit.shared.queue.transport import TransportError
from agentaudit.shared.redaction import Redactor
from agentaudit.shared.store.database import check_ready, translate_db_errors
from agentaudit.shared.store.facts import META
from agentaudit.shared.store.installation import key_for
from agentaudit.shared.store.queries import FilterError, Filters, LogReader
from agentaudit.shared.store.queries.exporting import FORMATS
from agentaudit.shared.system.settings import Settings
from agentaudit.worker.agreement import redis_traits, require_agreement

MAX_SILENCE_SECONDS = 600  # a deep search may read many logs between two matches

_ALIASES = {
    "q": ("--search", "-q"),
    "scenario_id": ("--scenario",),
    "model_name": ("--model",),
    "conversation_id": ("--conversation",),
    "user_id": ("--user",),
}


def _options_for(name: str) -> tuple[str, ...]:
    """Return a filter's options. The first is named like its parameter in a URL."""
    option = name.replace("_", "-")
    if Filters.model_fields[name].annotation == bool | None:
        return (f"--{option}/--not-{option}",)
    return (f"--{option}", *_ALIASES.get(name, ()))


OPTIONS = {n: _options_for(n) for n in Filters.model_fields if n not in ("limit", "cursor")}


def _filter_options(command: Callable[..., None]) -> Callable[..., None]:
    for name, options in reversed(OPTIONS.items()):
        field = Filters.model_fields[name]
        kind: dict[str, Any] = {
            "multiple": True,
            "metavar": "KEY=VALUE" if name == "meta" else None,
        }
        if field.annotation in (bool, bool | None):
            kind = {"is_flag": True, "default": None}
        command = click.option(name, *options, **kind, help=field.description)(command)
    return command


@click.command()
@click.option(
    "format_name", "--format", type=click.Choice(list(FORMATS)), default="jsonl", show_default=True
)
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    default="-",
    help="A file to write, in place of standard output.",
)
@own_settings_option
@_filter_options
def export(format_name: str, output: Path, own_settings: bool, **query: Any) -> None:
    """Write the logs that meet the filters, oldest first. `send` takes JSON Lines back.

    A repeated filter means any of its values. With AUDIT_SERVER_URL and a read token in
    AUDIT_TOKEN, it asks that server.
    """
    filters, settings = _read_filters(query), Settings.load_for_client()
    if settings.server_url:
        return _download(settings, {"format": format_name, **Filters.parameters_of(query)}, output)
    settings = Settings.load()
    engine = open_engine(settings, readonly=True)
    check_ready(engine)
    if not own_settings:  # or the record of this export would reach no worker
        with translate_db_errors(engine), open_redis(settings, timeout=2) as redis:
            require_agreement(engine, redis_traits(settings, redis))
    redactor, keys = Redactor(settings), TrustedKeys.read_or_empty(settings.public_key_path)
    name = redactor.identifier(operator_name())
    with translate_db_errors(engine), engine.connect() as connection, open_output(output) as file:
        key = key_for(connection, VOUCHING)
        access = AccessRecorder(Outbox(settings, min_timeout=2), name, "command", key)
        reader = LogReader(connection, EVERYTHING, keys, access.record_export)
        hidden = file.isatty() or not sys.stderr.isatty()
        with click.progressbar(
            reader.stream(filters),
            label="Exporting",
            show_pos=True,
            file=sys.stderr,
            hidden=hidden,
            update_min_steps=100,
        ) as logs:
            _write(file, FORMATS[format_name].write(logs, filters.zone))


def _download(settings: Settings, query: dict[str, Any], output: Path) -> None:
    route = f"/export?{urlencode(query, doseq=True)}"
    try:
        with open_output(output) as file:
            _write(file, HttpTransport(settings).download(route, MAX_SILENCE_SECONDS))
    except TransportError as error:
        raise AuditError(f"The export from AUDIT_SERVER_URL failed. {error}") from None


def _write(file: IO[bytes], pieces: Iterable[bytes]) -> None:
    """A pipe's reader never sees our exit code, so what is cut short ends in a broken line."""
    written = 0
    try:
        for piece in pieces:
            written += file.write(piece)
    except Exception:
        file.write(b"{The export failed here.\n" if written else b"")
        raise


def _read_filters(query: dict[str, Any]) -> Filters:
    for pair in query.pop("meta"):
        key, equals, value = pair.partition("=")
        if not equals:
            raise AuditError("--meta: should be KEY=VALUE")
        query[META + key] = (*query.get(META + key, ()), value)
    try:
        Filters.refuse_mistakes(query)
        return Filters.from_query(query)
    except FilterError as error:
        option = OPTIONS[error.parameter.partition(".")[0]][0]
        raise AuditError(f"{option}: {error.cause}") from None
