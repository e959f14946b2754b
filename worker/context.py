"""What every part of the worker needs."""

from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from agentaudit.shared.intake.intake import Intake
from agentaudit.shared.queue.payloads import VOUCHING
from agentaudit.shared.redaction import Redactor
from agentaudit.shared.store.database import (
    check_exists,
    is_outdated,
    open_database,
    translate_db_errors,
)
from agentaudit.shared.store.installation import key_for
from agentaudit.shared.system.settings import Settings
from agentaudit.worker.ledger import Signer, require_ledger_key
from agentaudit.worker.migrations import migrate


class WorkerContext:
    """Made once by each process that writes. It reads the signing key, or creates it."""

    def __init__(self, settings: Settings, engine: sa.Engine, signer: Signer | None = None) -> None:
        self.settings = settings
        self.engine = engine
        self.redactor = Redactor(settings)
        self.intake = Intake(settings, self.redactor)
        self.signer = signer or Signer(settings)

    def vouching_key(self) -> bytes:
        with self.engine.connect() as connection:
            return key_for(connection, VOUCHING)


@contextmanager
def open_context(lock_wait: int = 60, *, create: bool = False) -> Iterator[WorkerContext]:
    """Open the database for a command that writes beside the workers, and bring it up to date."""
    settings = Settings.load()
    engine = open_database(settings, create=create, lock_wait=lock_wait)
    try:
        if create:
            with translate_db_errors(engine):
                migrate(engine)
        check_exists(engine)
        with translate_db_errors(engine):
            require_ledger_key(engine, settings)
            if is_outdated(engine):
                migrate(engine)
            yield WorkerContext(settings, engine)
    finally:
        engine.dispose()
