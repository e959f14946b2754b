"""Reads what a call did."""

from dataclasses import dataclass
from decimal import Decimal

from agentaudit.shared.policy.model import Policy
from agentaudit.shared.runs.calls import Effect, ToolCall


@dataclass(frozen=True)
class Action:
    """What a call did. One whose `effect` is `read` changed nothing, and is not listed as one."""

    call: ToolCall
    effect: Effect
    is_guess: bool
    """Whether the effect follows only from the tool's name."""
    about: tuple[str, ...] = ()
    """The ids, addresses, URLs and paths that it was given or that it created."""
    amount: Decimal | None = None


def read_action(call: ToolCall, policy: Policy) -> Action:
    stated = policy.tool(call.name).effect or call.effect
    return Action(call, stated or "unknown", is_guess=stated is None)
