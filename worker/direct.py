"""`create_audit_log`: storing a run at once, with no queue."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session

from agentaudit.shared.errors import AuditError, AuditWriteError
from agentaudit.shared.settings import Settings
from agentaudit.shared.store.database import (
    check_ready,
    open_database,
    translate_db_errors,
    write_transaction,
)
from agentaudit.shared.store.tables import AgentAuditLog
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.signing import require_ledger_key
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
        settings = Settings.load()
        engine = open_database(settings, lock_wait=LOCK_WAIT_SECONDS)
        try:
            return _store(settings, engine, fields)
        finally:
            engine.dispose()
    except Exception as error:  # only our own messages are known to hold no secret
        cause = error if isinstance(error, AuditError) else type(error).__name__
    raise AuditWriteError(f"The run was not stored. {cause}")


def _store(settings: Settings, engine: sa.Engine, fields: dict[str, Any]) -> AgentAuditLog:
    check_ready(engine)
    require_ledger_key(engine, settings)
    context = WorkerContext(settings, engine)
    draft = Draft.of(context.intake.from_agent(fields))
    with (
        translate_db_errors(engine),
        write_transaction(engine) as connection,
        Session(connection) as session,
    ):
        [outcome] = write_logs(connection, context, [draft])
        return session.get_one(AgentAuditLog, outcome.log_id)
