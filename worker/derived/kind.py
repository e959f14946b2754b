"""What every kind of derived data provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Generic, NamedTuple, TypeVar

import sqlalchemy as sa

from agentaudit.shared.policy.model import NO_POLICY, Policy
from agentaudit.shared.runs.run import Run
from agentaudit.shared.store.rows import among_listed, listed
from agentaudit.shared.store.tables import logs
from agentaudit.shared.system.settings import Settings

Result = TypeVar("Result")


class LogKey(NamedTuple):
    id: int
    position: int


class Task(NamedTuple):
    log_id: int
    ticket: int
    attempts: int
    """How often it was claimed before, by a process that died or failed with it."""
    unchanged: str
    """The words of the version for which its stored data still holds."""


class DerivedKind(ABC, Generic[Result]):
    """Data that is worked out from a log, and can be worked out again."""

    name: str
    in_transaction: bool
    """Whether it is stored with its log. If not, it follows the commit."""
    reads_policy = False

    @abstractmethod
    def version(self, settings: Settings, policy: Policy = NO_POLICY) -> str:
        """Return a word for each part of the work, which changes when its results would."""

    @abstractmethod
    def for_batch(
        self, connection: sa.Connection, settings: Settings, policy: Policy, tasks: Sequence[Task]
    ) -> Callable[[Task], Result]:
        """Return what works out each task's data, with no lock, or raises NoResultFound."""

    def compute_new(self, run: Run) -> Result:
        """Work out the data of a run that is about to be stored, if it is `in_transaction`."""
        raise NotImplementedError

    def store(self, connection: sa.Connection, results: Mapping[LogKey, Result]) -> None:
        """Store what `compute_new` gave."""
        raise NotImplementedError

    @abstractmethod
    def replace(self, connection: sa.Connection, results: Mapping[LogKey, Result]) -> None:
        """Store the data of logs that may have some."""

    @abstractmethod
    def remove(self, connection: sa.Connection, keys: Sequence[LogKey]) -> None:
        """Remove whatever data these logs have."""

    def rows(self, result: Result) -> int:
        """Return about how many rows it takes to store a result."""
        return 1

    def fallback(self, connection: sa.Connection, log_id: int) -> Result | None:
        """Return what to store for a log that breaks `compute`, or None to change nothing."""
        return None

    def is_damaged(self, connection: sa.Connection) -> bool:
        """Return whether the data has faults that replacing it log by log would not fix."""
        return False

    def clear(self, connection: sa.Connection) -> None:
        """Remove the data of all logs. Only a kind that can be damaged needs it."""
        raise NotImplementedError

    def dependents(
        self, connection: sa.Connection, log_ids: Sequence[int], removed: bool = False
    ) -> list[int]:
        """Return the logs whose data changes when these logs arrive, or are `removed`."""
        return []


def read_keys(connection: sa.Connection, log_ids: Sequence[int]) -> list[LogKey]:
    """Return the keys of those logs that exist."""
    rows = connection.execute(_keys(connection.dialect.name), listed(log_ids))
    return list(map(LogKey._make, rows))


@cache
def _keys(database: str) -> sa.Executable:
    return sa.select(logs.c.id, logs.c.position).where(among_listed(database, logs.c.id))
