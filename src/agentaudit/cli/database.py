"""`migrate`, `backup`, `copy` and `reindex`: the commands that work on the whole database."""

import time
from pathlib import Path

import click
import sqlalchemy as sa

from agentaudit.cli.common import open_engine, own_settings_option, progress_bar
from agentaudit.shared.errors import AuditError, SetupError
from agentaudit.shared.ledger.checkpoint import Checkpoint
from agentaudit.shared.store.database import (
    check_exists,
    describe,
    translate_db_errors,
)
from agentaudit.shared.store.integrity.stored import last_checkpoint
from agentaudit.shared.store.tables import logs
from agentaudit.shared.system.settings import Settings
from agentaudit.worker import migrations
from agentaudit.worker.agreement import price_traits, require_agreement
from agentaudit.worker.copying import back_up, copy_database
from agentaudit.worker.derived import KINDS
from agentaudit.worker.derived.builder import Builder
from agentaudit.worker.ledger import Signer

POLL_SECONDS = 0.2

_SIZE = sa.select(sa.func.count(), sa.func.max(logs.c.id))


@click.command()
def migrate() -> None:
    """Set up the database and the signing key, or bring them up to date."""
    settings = Settings.load()
    engine = open_engine(settings, create=True)
    with translate_db_errors(engine):
        migrations.migrate(engine)
    Signer(settings)
    click.echo(f"The database at {describe(engine)} is up to date.")


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
def backup(file: Path) -> None:
    """Write the SQLite database to a new FILE, while everything runs."""
    settings = Settings.load()
    engine = open_engine(settings, readonly=True)
    check_exists(engine)
    if engine.name != "sqlite":
        raise AuditError("This command is for SQLite. Back up PostgreSQL with pg_dump.")
    back_up(engine, file)
    click.echo(
        f"Backed up to {file}. It holds no key: keep a copy of {settings.signing_key_path} and"
        f" {settings.public_key_path} apart from it."
    )


@click.command()
@click.argument("url")
def copy(url: str) -> None:
    """Copy the database into the empty one at URL, as from SQLite to PostgreSQL.

    Stop the workers first. Give a password as PGPASSWORD, so that no process list shows it.
    """
    settings = Settings.load()
    source = open_engine(settings, readonly=True)
    check_exists(source)
    try:
        elsewhere = settings.model_copy(update={"database_url": url or "none"})
        target = open_engine(elsewhere, create=True)
        with translate_db_errors(source), source.connect() as connection:
            total = connection.execute(sa.select(sa.func.count()).select_from(logs)).scalar_one()
        with progress_bar("Copying", total) as bar:
            copy_database(source, target, bar.update)
    except SetupError as error:
        raise SetupError(str(error).replace("AUDIT_DATABASE_URL", "the URL")) from None
    if _head(source) != _head(target):
        raise AuditError(
            "The database was written to meanwhile, so the copy lacks the latest changes."
            " Stop the workers, and copy into a new database."
        )
    click.echo(
        f"Copied to {describe(target)}. Logs: {total}. Set AUDIT_DATABASE_URL to it, keep the"
        " same keys, and run `agentaudit verify`."
    )


def _head(engine: sa.Engine) -> Checkpoint | None:
    with translate_db_errors(engine), engine.connect() as connection:
        return last_checkpoint(connection)


@click.command()
@own_settings_option
def reindex(own_settings: bool) -> None:
    """Rebuild all derived data while everything runs: search, findings and totals.

    If it is interrupted, the worker finishes the job.
    """
    settings = Settings.load()
    engine = open_engine(settings)
    check_exists(engine)
    with translate_db_errors(engine):
        migrations.migrate(engine)
        if not own_settings:
            require_agreement(engine, price_traits(settings))
        builder = Builder(settings, engine)
        builder.start_rebuilds(everything=True)
        with engine.connect() as connection:
            total, last_id = connection.execute(_SIZE).one()
        _build_all(builder, last_id or 0, total * len(KINDS))
    if builder.passed_over:
        raise AuditError(
            "Some logs could not be read, and were passed over. Their ids are above."
            " Run `agentaudit verify`."
        )
    click.echo(f"Rebuilt the derived data. Logs: {total}.")


def _build_all(builder: Builder, last_id: int, steps: int) -> None:
    with progress_bar("Rebuilding", steps) as bar:
        while builder.is_pending(last_id):
            before = builder.built
            if not builder.build_some():  # a worker has claimed the rest
                if builder.obstacle:
                    raise AuditError(builder.obstacle)
                time.sleep(POLL_SECONDS)
            bar.update(builder.built - before)
