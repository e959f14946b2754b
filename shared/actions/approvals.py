"""Reads what an approval step decided about a call."""

from collections.abc import Iterator

from agentaudit.shared.actions.proposal import Proposal
from agentaudit.shared.actions.wording import is_field, leaves, says
from agentaudit.shared.runs.calls import ToolCall
from agentaudit.shared.runs.linked import pair_calls
from agentaudit.shared.runs.run import Run
from agentaudit.shared.values.aliases import as_list
from agentaudit.shared.values.jsontext import Json

_MAX_STEPS = 200  # approvals of one run
_MAX_REFUSAL_LENGTH = 400
_TOOL_FIELDS = {"name", "tool", "tool_name", "toolName"}
_CALL_FIELDS = {"call_id", "tool_call_id", "toolCallId"}
_REQUEST_FIELDS = {"approval_request_id", "approvalId"}

Fields = list[tuple[str, str]]


def was_stopped(run: Run, call: ToolCall) -> bool:
    """Return whether a framework says that it did not let a call run."""
    told = [(call.error or call.result_text)[:_MAX_REFUSAL_LENGTH]]
    if call.error:  # pydantic-ai gives the reviewer's own words, and `outcome: denied` beside them
        told += (" ".join(one) for one in leaves(run.tool_calls[call.index]) if one[0] == "outcome")
    return says("not_run", " ".join(told).lower())


class Approvals:
    """The requests for approval in a run and in the paused run before it, and their replies."""

    def __init__(self, run: Run, paused: Run | None) -> None:
        self._run = run
        self._tools = {call.name for call in run.calls}
        self._resumed = _requests(paused) if paused else []
        waiting = [call for call in paused.calls if call.outcome == "unknown"] if paused else []
        self._continued = pair_calls(run.calls, waiting) if waiting else range(len(run.calls))
        requests = self._resumed + _requests(run)
        self._replies: list[tuple[Fields, list[bool]]] = []
        for asked, reply in list(_replies(run))[:_MAX_STEPS]:
            fields = list(leaves(reply))
            ids = {value for field, value in fields if field in _REQUEST_FIELDS}
            answered = [one for one in requests if ids & {value for _, value in one}]
            # A bare reply, such as `true`, answers what the paused run waited for.
            subjects = [asked] if asked[1:] else answered or self._resumed or [asked]
            self._replies += [(one + fields, _decisions(fields)) for one in subjects]

    def allow(self, proposal: Proposal, user_said_no: bool) -> bool | None:
        """Return whether a call was allowed, or None if nothing was decided."""
        decided = [said for about, said in self._replies if said and self._cover(about, proposal)]
        if decided:  # in a list of decisions, the refused calls say so themselves
            return any(decided[-1]) and not was_stopped(self._run, proposal.call)
        is_awaited = any(self._cover(request, proposal) for request in self._resumed)
        is_awaited &= proposal.call.position in self._continued
        if is_awaited and proposal.call.outcome != "unknown":
            # Most frameworks keep no other trace of a yes.
            return not (user_said_no or was_stopped(self._run, proposal.call))
        return None

    def _cover(self, fields: Fields, proposal: Proposal) -> bool:
        call = proposal.call
        if call.call_id and (ids := {value for field, value in fields if field in _CALL_FIELDS}):
            return call.call_id in ids
        tools = {v for field, v in fields if field in _TOOL_FIELDS or v in self._tools} - {""}
        text = " ".join(
            value for field, value in fields if not is_field("decision", field) or not field
        )
        text = text.lower()
        is_action = call.name in tools if tools else proposal.names_action(text) is not False
        return is_action and proposal.names_object(text) is not False


def _requests(run: Run) -> list[Fields]:
    steps = [step for step in run.timeline if step.kind == "approval" and step.input]
    return [list(leaves(step.input)) for step in steps[:_MAX_STEPS]]


def _replies(run: Run) -> Iterator[tuple[Fields, Json]]:
    """Yield each reply, after what its step says was asked."""
    for step in run.timeline:
        asked = [("", step.name), *leaves(step.input)] if step.kind == "approval" else []
        # OpenAI's and Vercel's replies are kept as steps that we did not understand.
        for reply in as_list(step.output) if asked or not step.name else ():
            if asked or not _REQUEST_FIELDS.isdisjoint(dict(leaves(reply))):
                yield asked, reply


def _decisions(fields: Fields) -> list[bool]:
    said = [value.lower() for field, value in fields if is_field("decision", field)]
    decided = [text for text in said if says("allowed", text) or says("refused", text)]
    return [not says("refused", text) for text in decided]
