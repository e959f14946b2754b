"""Finds the user's words that asked for an action, or agreed to it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from agentaudit.shared.actions.actions import Action
from agentaudit.shared.actions.approvals import Approvals
from agentaudit.shared.actions.proposal import Proposal, plain_id
from agentaudit.shared.actions.reply import Exchange, Reply
from agentaudit.shared.actions.wording import leaves
from agentaudit.shared.explain import Source
from agentaudit.shared.runs.run import Run

TURNS_READ = 20  # before a run, to learn what is being spoken of
_TURNS_VALID = 4  # a yes holds in its own turn, and while the agent asks for three details
_MAX_CALLS = 100  # the latest of each turn
_MAX_VALUES = 1000  # of each call
_MAX_VALUE_LENGTH = 300


@dataclass(frozen=True)
class Consent:
    kind: Literal["approved", "confirmed", "asked"]
    """By an approval step, by a yes to the agent's question, or by the user's own request."""
    is_agreed: bool
    """False for a request that left the agent to choose what to act on."""
    words: Source | None = None
    """Where the user said it. An approval step has no words."""


class Consents:
    """Reads consent for a run's calls, from it and from the turns just before it."""

    def __init__(self, run: Run, earlier: Mapping[int, Run], paused: Run | None) -> None:
        self._approvals = Approvals(run, paused)
        self._exchanges: list[Exchange] = []  # the latest first
        self._known: defaultdict[str, set[str]] = defaultdict(set)
        answer = ""
        for turn, one in [*sorted(earlier.items()), (None, run)]:
            records = []
            for call in one.calls[0 if turn is None else -_MAX_CALLS :]:
                given = islice(leaves([call.arguments, call.result]), _MAX_VALUES)
                fields = [(field, plain_id(value[:_MAX_VALUE_LENGTH])) for field, value in given]
                for field, value in fields:
                    self._known[field].add(value)
                records.append((call, {value for _, value in fields}))
            self._exchanges.insert(0, Exchange(answer, one.user_input, records, turn))
            answer = one.final_answer

    def of(self, action: Action) -> Consent | None:
        proposal = Proposal(action, self._known)
        own, *earlier = self._exchanges
        exchanges = [own._replace(calls=own.calls[: action.call.position][-_MAX_CALLS:]), *earlier]
        latest = Reply(proposal, exchanges, 0)
        is_allowed = self._approvals.allow(proposal, latest.is_no)
        if is_allowed is not None:
            return Consent("approved", True) if is_allowed else None
        wish = None
        for age in range(min(len(exchanges), _TURNS_VALID)):
            reply = Reply(proposal, exchanges, age) if age else latest
            found = reply.confirmation() or reply.request()
            if reply.refuses() or (found and reply.is_used_up()):
                break
            if found:
                kind, is_agreed, clauses = found
                span = clauses[0].sentence[0], clauses[-1].sentence[1]
                words = Source("user_input", 0, *span, turn=exchanges[age].turn)
                if is_agreed:
                    return Consent(kind, True, words)
                wish = wish or Consent("asked", False, words)
            if reply.holds_back():
                break
        return wish
