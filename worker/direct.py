"""`create_audit_log`: storing a run at once, with no queue."""

from typing import Any

from sqlalchemy.orm import Session

from agentaudit.shared.errors import AuditError, AuditWriteError
from agentaudit.shared.store.database import write_transaction
from agentaudit.shared.store.tables import AgentAuditLog
from agentaudit.worker.context import WorkerContext, open_context
from agentaudit.worker.writer import Draft, write_logs

LOCK_WAIT_SECONDS = 10  # no queue stands behind this call, so it outwaits a busy worker


def create_audit_log(
    scenario_id: str, scenario_name: str, user_input: str, agent_result: Any
) -> AgentAuditLog:
    """Redact a run and store it, through the worker's write path. Raises AuditWriteError."""
    fields = {
        "scenario_id": scenario_id,
        "scenario_name": scenario_name,
        "user_input": user_input,
        "agent_result": agent_result,
    }
    try:
        with open_context(LOCK_WAIT_SECONDS) as context:
            return _store(context, fields)
    except Exception as error:  # only our own messages are known to hold no secret
        cause = error if isinstance(error, AuditError) else type(error).__name__
    raise AuditWriteError(f"The run was not stored. {cause}")


def _store(context: WorkerContext, fields: dict[str, Any]) -> AgentAuditLog:
    draft = Draft.of(context.intake.from_agent(fields))
    with write_transaction(context.engine) as connection, Session(connection) as session:
        [outcome] = write_logs(connection, context, [draft])
        return session.get_one(AgentAuditLog, outcome.log_id)
