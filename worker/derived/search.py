"""The search index, as derived data."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import sqlalchemy as sa

from agentaudit.shared.policy.model import NO_POLICY, Policy
from agentaudit.shared.runs.run import Run
from agentaudit.shared.store.integrity.stored import is_index
from agentaudit.shared.store.records import read_comments
from agentaudit.shared.store.rows import columns_named
from agentaudit.shared.store.search import index
from agentaudit.shared.store.search.documents import FIELDS, VERSION, IndexEntry, entry_of
from agentaudit.shared.store.tables import logs
from agentaudit.shared.system.settings import Settings
from agentaudit.worker.derived.kind import DerivedKind, LogKey, Task

_LOG = sa.select(*columns_named(FIELDS)).where(logs.c.id == sa.bindparam("id"))


class SearchIndex(DerivedKind[IndexEntry]):
    name = "search"
    in_transaction = True

    def version(self, settings: Settings, policy: Policy = NO_POLICY) -> str:
        return VERSION

    def for_batch(
        self, connection: sa.Connection, settings: Settings, policy: Policy, tasks: Sequence[Task]
    ) -> Callable[[Task], IndexEntry]:
        return partial(self.compute, connection)

    def compute(self, connection: sa.Connection, task: Task) -> IndexEntry:
        run = Run.from_row(connection.execute(_LOG, {"id": task.log_id}).mappings().one())
        return entry_of(run, read_comments(connection, [task.log_id])[task.log_id])

    def compute_new(self, run: Run) -> IndexEntry:
        return entry_of(run)

    def store(self, connection: sa.Connection, results: Mapping[LogKey, IndexEntry]) -> None:
        index.add(connection, {key.position: entry for key, entry in results.items()})

    def replace(self, connection: sa.Connection, results: Mapping[LogKey, IndexEntry]) -> None:
        self.remove(connection, list(results))
        self.store(connection, results)

    def remove(self, connection: sa.Connection, keys: Sequence[LogKey]) -> None:
        index.remove(connection, [key.position for key in keys if is_index(key.position)])
