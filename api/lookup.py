"""Finds the log that a route names, or says what became of it."""

from datetime import datetime

from agentaudit.api.context import caller, database, log_reader, services
from agentaudit.api.problems import Problem
from agentaudit.shared.store.integrity.checker import erasure_of, is_missing
from agentaudit.shared.store.tables import AgentAuditLog


class GoneError(Problem):
    """The log was erased or, with no `erased_at`, deleted."""

    def __init__(self, erased_at: datetime | None) -> None:
        self.erased_at = erased_at
        if erased_at:
            detail = f"This log was erased at {erased_at:%Y-%m-%dT%H:%M:%SZ}."
            super().__init__(404, "erased", detail)
        else:
            detail = "This log was stored and is gone, with no erasure that can be verified."
            super().__init__(404, "deleted", f"{detail} Run `agentaudit verify`.")


def find_log(log_id: int) -> AgentAuditLog:
    """Return the log if the caller may see it. Raises Problem."""
    log = log_reader().get(log_id)
    if log is not None:
        return log
    # A log that is gone has no scenario left, so a restricted token is told nothing of it.
    if caller().scope.is_everything:
        erased_at = erasure_of(database(), services().settings, log_id)
        if erased_at or is_missing(database(), log_id):
            raise GoneError(erased_at)
    raise Problem(404, "not_found", "There is no such log.")
