"""The schema's history, run by Alembic."""

from pathlib import Path

import sqlalchemy as sa

from agentaudit.shared.errors import SetupError
from agentaudit.shared.store.backlog import progress
from agentaudit.shared.store.database import (
    REVISION,
    check_server,
    describe,
    revision_of,
    write_transaction,
)
from agentaudit.shared.store.search import documents


def migrate(engine: sa.Engine) -> None:
    """Bring the database to this version's schema. Any number of processes may do so at once."""
    with engine.connect() as connection:
        revision = revision_of(connection)
    if revision != REVISION:
        _upgrade(engine)
    check_server(engine)  # last, since only a database that is up to date can be copied


def _upgrade(engine: sa.Engine) -> None:
    from alembic import command  # slow to import, so an ordinary start does without it
    from alembic.config import Config
    from alembic.util import CommandError

    config = Config()
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    with write_transaction(engine) as connection:
        config.attributes["connection"] = connection
        is_new = not revision_of(connection)
        try:
            command.upgrade(config, "head")
        except CommandError:
            raise SetupError(
                f"The database at {describe(engine)} was made by a newer agentaudit."
                " Upgrade this one."
            ) from None
        if is_new:  # or its first logs would be indexed twice
            search = progress.update().where(progress.c.kind == "search")
            connection.execute(search.values(version=documents.VERSION))
