"""Finds the user's words that asked for an action, or agreed to it."""

from dataclasses import dataclass
from typing import Literal

from agentaudit.shared.explain import Source


@dataclass(frozen=True)
class Consent:
    kind: Literal["approved", "confirmed", "asked"]
    """By an approval step, by a yes to the agent's question, or by the user's own request."""
    is_agreed: bool
    """False for a request that left the agent to choose what to act on."""
    words: Source | None = None
    """Where the user said it. An approval step has no words."""
