"""Alembic runs this file. `migrate` has opened the transaction and holds the write lock."""

from alembic import context

# A table of our own name, since the database may hold another program's migrations too.
context.configure(
    connection=context.config.attributes["connection"], version_table="agentaudit_version"
)
context.run_migrations()
