"""Finds the user's words that asked for an action, or agreed to it.

When the agent puts something to the user and the user agrees, that is consent, unless the question
was evidently about something else. So is the user's own instruction, if it leaves no choice.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice, takewhile
from typing import Literal

from agentaudit.shared.actions.actions import Action
from agentaudit.shared.actions.approvals import Approvals
from agentaudit.shared.actions.names import guess_effect
from agentaudit.shared.actions.proposal import Proposal, mentioned
from agentaudit.shared.actions.reply import Exchange, UserReply
from agentaudit.shared.actions.wording import clauses_of, joined, leaves, plain_id, plainly, says
from agentaudit.shared.explain import Source
from agentaudit.shared.runs.calls import ToolCall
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
        values: defaultdict[str, set[str]] = defaultdict(set)  # by their field
        answer = ""
        for turn, one in [*sorted(earlier.items()), (None, run)]:
            calls = one.calls[0 if turn is None else -_MAX_CALLS :]
            for field, value in chain.from_iterable(map(_fields, calls)):
                values[field].add(value)
            self._exchanges.insert(0, Exchange(answer, one.user_input, calls, turn))
            answer = one.final_answer
        self._known = cache(lambda field: set(map(_as_id, values[field])))

    def of(self, action: Action) -> Consent | None:
        proposal = Proposal(action, self._known)
        own, *earlier = self._exchanges
        exchanges = [own._replace(calls=own.calls[: action.call.position][-_MAX_CALLS:]), *earlier]
        latest = UserReply(proposal, exchanges[0], _topic(earlier))
        is_allowed = self._approvals.allow(proposal, latest.is_no)
        if is_allowed is not None:
            return Consent("approved", True) if is_allowed else None
        return self._said(proposal, exchanges, latest)

    def _said(
        self, proposal: Proposal, exchanges: list[Exchange], latest: UserReply
    ) -> Consent | None:
        wish = None
        later: list[str] = []  # the replies since
        for age, exchange in enumerate(exchanges[:_TURNS_VALID]):
            reply = UserReply(proposal, exchange, _topic(exchanges[age + 1 :])) if age else latest
            if age and _has_acted(exchange):  # a yes that does not name the call was for that one
                said = [reply.question, reply.text]
                if not proposal.names_action(" ".join(said), in_passing=True):
                    break
            agreement = reply.agreement()
            clauses = agreement or reply.instruction(later)
            if reply.refuses() or (clauses and _is_used_up(proposal, exchanges[: age + 1])):
                break
            if clauses:
                span = clauses[0].sentence[0], clauses[-1].sentence[1]
                words = Source("user_input", 0, *span, turn=exchange.turn)
                if agreement:
                    return Consent("confirmed", True, words)
                said = [joined(clauses), reply.text, *later, reply.question, reply.answer]
                if _leaves_no_choice(proposal, [*said, *map(plainly, reply.older)], exchanges):
                    return Consent("asked", True, words)
                wish = wish or Consent("asked", False, words)
            if reply.had_to_agree():  # and did not agree, which ends any older consent
                break
            later.append(reply.text)
        return wish


def _fields(call: ToolCall) -> Iterator[tuple[str, str]]:
    return islice(leaves([call.arguments, call.result]), _MAX_VALUES)


def _as_id(value: str) -> str:
    return plain_id(value[:_MAX_VALUE_LENGTH])


def _has_acted(exchange: Exchange) -> bool:
    done = (call.name for call in exchange.calls if call.outcome == "done")
    return "write" in map(guess_effect, done)


def _topic(earlier: list[Exchange]) -> list[str]:
    """Return what was said since the last action, the latest first."""
    recent = takewhile(lambda one: not _has_acted(one), earlier)
    return [text for one in recent for text in (one.reply, one.answer)]


def _is_used_up(proposal: Proposal, since: list[Exchange]) -> bool:
    """Return whether an earlier call has already done what the oldest exchange allowed."""
    said = joined(clauses_of(since[-1].answer) + clauses_of(since[-1].reply))
    for age, exchange in enumerate(since):
        for call in exchange.calls:
            if call.name == proposal.call.name and call.outcome != "failed":
                new = proposal.values - {plain_id(value) for _, value in leaves(call.arguments)}
                is_one_of_many = new & proposal.ids and says("many", said) and not age
                if not (is_one_of_many or mentioned(new & proposal.ids or new, said)):
                    return True
    return False


def _leaves_no_choice(proposal: Proposal, said: list[str], exchanges: list[Exchange]) -> bool:
    """Return whether the instruction in `said[0]` settles the call's object and amount."""
    calls = (one for exchange in exchanges for one in exchange.calls)
    records = [{_as_id(v) for _, v in _fields(call)} for call in calls if call.outcome == "done"]
    facts = set[str]().union(*(one for one in records if one & proposal.objects))
    amounts = {f"{proposal.amount or 0:.2f}".removesuffix(end) for end in ("", "0", ".00")}
    if proposal.amount and not (amounts & facts or any(map(proposal.names_amount, said))):
        return False
    for text in said:  # "it" is the object that was named last
        if (is_named := proposal.names_object(text)) is not None:
            is_one = text in said[:2] or not proposal.rivals(text)
            return is_named and (is_one or says("many", said[0]))
    # "Bob" stands for the address in his record, and "my plan" for the only one.
    names = {one for one in facts if len(one.encode()) > 2 and not facts & proposal.others}
    is_open = says("vague", said[0]) or (proposal.objects and says("many", said[0]))
    return not is_open and bool(mentioned(names, said[0]) or not proposal.others)
