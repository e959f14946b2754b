"""The event: its fields, and the one way in which any value becomes part of one."""

from agentaudit.shared.event.intake import Intake, id_key
from agentaudit.shared.event.model import (
    AgentResult,
    Event,
    Result,
    instructions_of,
    is_failure,
    is_unread,
    unread_warning,
)
from agentaudit.shared.event.parsing import parse_json
from agentaudit.shared.event.serializer import clean

__all__ = [
    "AgentResult",
    "Event",
    "Intake",
    "Result",
    "clean",
    "id_key",
    "instructions_of",
    "is_failure",
    "is_unread",
    "parse_json",
    "unread_warning",
]
