"""Derived data: one list of kinds, which writing, erasing, copying and rebuilding go through."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.runs.run import Run
from agentaudit.shared.store.facts import read_whole_facts
from agentaudit.worker.derived.analysis import LogAnalysis
from agentaudit.worker.derived.backlog import Backlog
from agentaudit.worker.derived.kind import DerivedKind, LogKey, read_keys
from agentaudit.worker.derived.search import SearchIndex
from agentaudit.worker.derived.totals import replace_facts

__all__ = [
    "KINDS",
    "Computed",
    "LogKey",
    "compute",
    "index_comments",
    "recheck_rules",
    "refresh_notes",
    "remove",
    "store",
]

KINDS: list[DerivedKind[Any]] = [SearchIndex(), LogAnalysis()]

Computed = dict[str, Any]
"""One log's results, by the name of their kind."""


def compute(run: Run) -> Computed:
    """Work out the data that is stored with a new log. Call it before taking the write lock."""
    return {kind.name: kind.compute_new(run) for kind in KINDS if kind.in_transaction}


def store(connection: sa.Connection, computed: Mapping[LogKey, Computed]) -> None:
    """Store what `compute` gave, in the transaction that stores the logs."""
    for kind in KINDS:
        if kind.in_transaction:
            kind.store(connection, {key: results[kind.name] for key, results in computed.items()})


def index_comments(connection: sa.Connection, log_ids: Collection[int]) -> None:
    """Have these logs indexed again, with the comments in their notes."""
    Backlog(connection, SearchIndex()).add(log_ids)


def refresh_notes(connection: sa.Connection, log_ids: Sequence[int]) -> None:
    """Count these logs' latest notes. One that has no facts yet gets them with its analysis."""
    replace_facts(connection, read_whole_facts(connection, log_ids))


def recheck_rules(connection: sa.Connection, log_ids: Collection[int]) -> None:
    """Have the policy's rules run again on these logs, whose other findings stand."""
    Backlog(connection, LogAnalysis()).redo(log_ids, "rule:")


def remove(connection: sa.Connection, keys: Sequence[LogKey]) -> None:
    """Remove all derived data of these logs. Call it just before their rows are deleted."""
    log_ids = [key.id for key in keys]
    for kind in KINDS:
        backlog = Backlog(connection, kind)
        dependents = kind.dependents(connection, log_ids, removed=True)
        backlog.add(dependents)
        backlog.discard(log_ids)
        # Theirs goes at once too, since it may quote these logs.
        kind.remove(connection, [*keys, *read_keys(connection, dependents)])
