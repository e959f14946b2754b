"""An audit trail for AI agents. These names, and `agentaudit.testing`, are the public interface.

Each is imported on first use, since this package runs inside other people's apps.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Redis's client needs it, and Python refuses to import it in an exit hook, which may record.
import_module("concurrent.futures.thread")

if TYPE_CHECKING:
    from agentaudit.client.audit import AuditClient
    from agentaudit.shared.errors import AuditError, AuditWriteError, SetupError
    from agentaudit.shared.explain import explain
    from agentaudit.shared.redaction import redact, register_secret
    from agentaudit.shared.runs.event import AgentResult
    from agentaudit.shared.runs.outcomes import EventStatus, Failure, Receipt
    from agentaudit.shared.store.tables import AgentAuditLog
    from agentaudit.worker.checking import check
    from agentaudit.worker.direct import create_audit_log

__all__ = [
    "AgentAuditLog",
    "AgentResult",
    "AuditClient",
    "AuditError",
    "AuditWriteError",
    "EventStatus",
    "Failure",
    "Receipt",
    "SetupError",
    "check",
    "create_audit_log",
    "explain",
    "redact",
    "register_secret",
]

_HOMES = {
    "shared.explain": ("explain",),
    "client.audit": ("AuditClient",),
    "shared.errors": ("AuditError", "AuditWriteError", "SetupError"),
    "shared.runs.event": ("AgentResult",),
    "shared.runs.outcomes": ("EventStatus", "Failure", "Receipt"),
    "shared.redaction": ("redact", "register_secret"),
    "shared.store.tables": ("AgentAuditLog",),
    "worker.checking": ("check",),
    "worker.direct": ("create_audit_log",),
}

if not TYPE_CHECKING:  # else a type checker would accept any name

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(import_module(f"{__name__}.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
