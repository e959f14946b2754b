"""Checking runs with nothing running.

They go through the one write path into a database in memory, and are read back as the worker reads
them. So repeats, late ends, scores and conversations need no logic of their own here.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from os import PathLike, fspath
from typing import Any, get_args

from agentaudit.shared.checks.analysis import Analysis
from agentaudit.shared.checks.checks import run_checks
from agentaudit.shared.checks.policy_file import check_policy, read_policy
from agentaudit.shared.checks.report import Report, ReportedRun, report_run
from agentaudit.shared.errors import AuditError, InvalidEventError
from agentaudit.shared.policy.model import NO_POLICY, Policy
from agentaudit.shared.queue.jobs import BATCH_BYTES, BATCH_JOBS
from agentaudit.shared.redaction.markers import is_pseudonym
from agentaudit.shared.runs.conversation import GAP_KEY, Side
from agentaudit.shared.runs.event import Event
from agentaudit.shared.runs.run import Run
from agentaudit.shared.store.conversations import AnalysisReader
from agentaudit.shared.store.database import open_in_memory
from agentaudit.shared.store.tables import history_gaps
from agentaudit.shared.system.settings import MIB, Settings
from agentaudit.shared.values.text import printable
from agentaudit.shared.values.truncate import size_of
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.derived.analysis import CHECKS_FAILED, read_checked
from agentaudit.worker.ledger import Signer
from agentaudit.worker.migrations import migrate
from agentaudit.worker.writer import Draft, store_logs

log = logging.getLogger("agentaudit")

MAX_BYTES = 1024 * MIB
RUN_BYTES = 2000  # that a run counts beyond its JSON, for its indexes and its line of the report
TOO_LARGE = (
    f"One check takes up to {MAX_BYTES // MIB:,} MiB of runs, since it holds them in memory."
    " Check them in parts, with each conversation whole."
)


def check(events: Iterable[Mapping[str, Any]], policy: str | PathLike[str] | None = None) -> Report:
    """Return the findings that the worker would give these events, as from `capture()`.

    `policy` is a policy file's path, or its text. Raises AuditError for a mistake in either.
    """
    rules = NO_POLICY
    if isinstance(policy, str) and "\n" in policy:
        rules = check_policy(policy, "The policy")
    elif policy:
        rules = read_policy(fspath(policy))
    with closing(Checker(Settings.load_for_client(), rules)) as checker:
        checker.add(_redacted(checker.context, events))
        checker.check()
    return checker.report


def _redacted(context: WorkerContext, events: Iterable[Any]) -> Iterator[tuple[str, Event]]:
    for number, event in enumerate(events):
        try:
            yield f"events[{number}]", context.intake.from_outside(event)
        except InvalidEventError as error:
            raise InvalidEventError(str(error), f"events[{number}]") from None


class Checker:
    def __init__(self, settings: Settings, policy: Policy) -> None:
        engine = open_in_memory()
        migrate(engine)
        self.context = WorkerContext(settings, engine, Signer(settings, is_throwaway=True))
        self.report = Report(policy)
        self._policy = policy
        self._gaps: dict[int, object] = {}
        self.sources: dict[int, tuple[str, str]] = {}
        """By a log's id, its place in the input and the event id that it came with."""

    def close(self) -> None:
        self.context.engine.dispose()

    def add(self, events: Iterable[tuple[str, Event]]) -> None:
        """Take redacted events, each after its place. Raises AuditError past the limit."""
        batch: list[tuple[str, Event]] = []
        taken = stored = 0
        for place, event in events:
            batch.append((place, event))
            taken += size_of(event) + RUN_BYTES
            if taken > MAX_BYTES:
                raise AuditError(TOO_LARGE)
            if len(batch) >= BATCH_JOBS or taken - stored >= BATCH_BYTES:
                self._store(batch)
                batch, stored = [], taken
        self._store(batch)

    def _store(self, batch: list[tuple[str, Event]]) -> None:
        outcomes = store_logs(self.context, [Draft.of(event) for _, event in batch])
        for (place, event), outcome in zip(batch, outcomes, strict=True):
            if outcome.kind == "stored" and outcome.log_id:
                self.sources[outcome.log_id] = place, event["event_id"]
                if (side := event["metadata"].get(GAP_KEY)) in get_args(Side):
                    self._gaps[outcome.log_id] = side
            elif outcome.kind == "failed":
                self.report.refused.append(printable(f"{place}: {outcome.error}"))

    def check(self, count: Callable[[int], object] = int) -> None:
        """Fill in the report, and `count` each run."""
        with self.context.engine.connect() as connection:
            for log_id, side in self._gaps.items():
                connection.execute(history_gaps.insert().values(log_id=log_id, side=side))
            connection.commit()
            reader = AnalysisReader(connection, self._policy)
            for log_id in self.sources:
                self.report.append(self._check(reader, read_checked(connection, log_id)[1]))
                count(1)

    def _check(self, reader: AnalysisReader, run: Run) -> ReportedRun:
        place, given_id = self.sources[run.id]
        # A stored pseudonym depends on this database's key, and would match no receipt.
        event_id = given_id if is_pseudonym(run.event_id) else run.event_id
        try:
            analysis = reader.analysis_of(run)
            return report_run(analysis, run_checks(analysis), event_id, place)
        except Exception as error:  # its text may quote the run
            log.error("The checks of a run failed: %s", type(error).__name__)
            return report_run(Analysis(run), [CHECKS_FAILED], event_id, place)
