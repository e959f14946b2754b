"""An audit trail for AI agents. These names, and `agentaudit.testing`, are the public interface.

Each is imported on first use, since this package runs inside other people's apps.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Redis's client needs it, and Python refuses to import it in an exit hook, which may record.
import_module("concurrent.futures.thread")

if TYPE_CHECKING:
    from agentaudit.client.audit import AuditClient as AuditClient
    from agentaudit.shared.errors import AuditError as AuditError
    from agentaudit.shared.errors import AuditWriteError as AuditWriteError
    from agentaudit.shared.errors import SetupError as SetupError
    from agentaudit.shared.explain import explain as explain
    from agentaudit.shared.redaction import redact as redact
    from agentaudit.shared.redaction import register_secret as register_secret
    from agentaudit.shared.runs.event import AgentResult as AgentResult
    from agentaudit.shared.runs.outcomes import EventStatus as EventStatus
    from agentaudit.shared.runs.outcomes import Failure as Failure
    from agentaudit.shared.runs.outcomes import Receipt as Receipt
    from agentaudit.shared.store.tables import AgentAuditLog as AgentAuditLog
    from agentaudit.worker.checking import check as check
    from agentaudit.worker.direct import create_audit_log as create_audit_log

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
    __all__ = sorted(name for names in _HOMES.values() for name in names)

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(import_module(f"{__name__}.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
