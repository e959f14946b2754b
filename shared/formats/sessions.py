"""A coding agent's session, as threads of turns: one with the person, and one for each sub-agent.

Transcripts and telemetry are both translated into these.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from agentaudit.shared.formats.builder import build
from agentaudit.shared.formats.items import Ending, RunSummary
from agentaudit.shared.runs.calls import ToolCall
from agentaudit.shared.runs.event import INTERRUPTED
from agentaudit.shared.runs.run import NO_TIME
from agentaudit.shared.runs.steps import Step
from agentaudit.shared.runs.usage import Usage
from agentaudit.shared.values.aliases import without_empty
from agentaudit.shared.values.jsontext import Json
from agentaudit.shared.values.times import read_time

_UNFINISHED = Ending(INTERRUPTED)
STOPPED = Ending(INTERRUPTED, "The person stopped this turn.")


@dataclass
class SessionStep:
    step: Step
    at: datetime
    call: ToolCall | None = None
    parts: int = 1
    """How many lines have told of it. A later copy with more has grown."""

    @property
    def size(self) -> tuple[int, int]:
        return self.parts, (self.step.usage or Usage()).total


@dataclass
class SessionTurn:
    key: str
    """The same in each copy of the turn. It is never stored, and neither are its steps' keys."""
    question: str
    at: datetime
    facts: dict[str, str]
    steps: dict[str, SessionStep] = field(default_factory=dict)
    reply: SessionStep | None = None  # the latest, unless a call follows it
    model: str = ""
    ending: Ending = field(default_factory=lambda: _UNFINISHED)

    def take(self, steps: dict[str, SessionStep]) -> bool:
        """Add the steps that are new or have grown. Return whether there were any."""
        own = self.steps
        new = {key: one for key, one in steps.items() if key not in own or one.size > own[key].size}
        self.steps |= new
        return bool(new)

    def fields(self) -> dict[str, Json]:
        """Return the turn as an event, not yet redacted."""
        answering = self.reply if self.ending.status == "success" else None
        answer = answering.step.output if answering else ""
        steps, calls, usage = [], list[Json](), Usage()
        for key, one in sorted(self.steps.items(), key=lambda item: item[1].at):
            step = replace(one.step, offset_ms=_milliseconds(self.at, one.at))
            if one.call:
                step = replace(step, name=one.call.name, tool_call=len(calls))
                calls.append(one.call.to_json())
            elif one is answering:
                step = replace(step, output=None)
            usage += step.usage or Usage()
            steps.append(step.to_json() | {"id": _digest(self.key + key)[:16], "parts": one.parts})
        facts = self.facts.copy()
        summary = RunSummary(
            answer=answer,
            instructions=facts.pop("instructions", ""),
            model_name=self.model,
            tool_calls=calls,
            steps=steps,
            usage=usage.to_json(),
            latency_ms=steps[-1].get("offset_ms") if steps else None,
        )
        return {
            "event_id": f"{facts['transcript']}-{_digest(self.key)[:32]}",
            "scenario_id": facts["transcript"],
            "conversation_id": facts.pop("session", ""),
            "created_at": None if self.at == NO_TIME else self.at.isoformat(),
            "user_input": self.question,
            "agent_result": build([summary, self.ending]).result,
            "metadata": without_empty(facts),
        }


class AgentThread:
    """What one agent was asked and did, in order. A sub-agent has a name, and a `parent`."""

    def __init__(self, program: str, thread_id: str, agent: str = "", parent: str = "") -> None:
        self.id, self.agent, self.parent = thread_id, agent, parent
        self.facts = {"transcript": program, "session": parent or thread_id}
        self.turns: list[SessionTurn] = []
        self.at = NO_TIME
        self._steps: dict[str, SessionStep] = {}
        self._notices: dict[str, SessionStep] = {}

    def move_to(self, time: Json) -> None:
        self.at = read_time(time) or self.at

    def ask(self, key: str, question: str) -> None:
        self._notices = {k: one for k, one in self._notices.items() if one.step.input != question}
        self.turns.append(SessionTurn(key, question, self.at, self.facts.copy()))
        self.turns[-1].steps, self._notices = self._notices, {}

    def note(self, key: str, content: Json, name: str = "notice") -> None:
        """Keep a notice for the turn in which the agent next acts, so a finished one stays."""
        if content:
            step = Step("other", name, self.agent, input=content)
            self._notices[f"notice {key}"] = SessionStep(step, self.at)

    def add(self, key: str, step: Step) -> SessionStep:
        """Return the step with this key, which is added if it is new."""
        if key in self._steps:
            self._steps[key].parts += 1
            return self._steps[key]
        if not self.turns:
            self.ask(f"{self.id} {key}", "")
        one = self._steps[key] = SessionStep(replace(step, agent=self.agent), self.at)
        self.turns[-1].steps |= self._notices | {key: one}
        self._notices = {}
        return one

    def reply(self, key: str, part: Step, is_final: bool | None) -> None:
        """Add a part of a model call. Its last usage counts. With None, the ending stays."""
        one = self.add(key, Step("model"))
        step, turn = one.step, self.turns[-1]
        one.step = replace(
            step,
            model=part.model or step.model,
            output="\n\n".join(filter(None, (step.output, (part.output or "").strip()))),
            reasoning="\n\n".join(filter(None, (step.reasoning, part.reasoning))),
            usage=part.usage or step.usage,
        )
        if is_final is not None:
            turn.reply, turn.model = one, one.step.model or turn.model
            turn.ending = Ending("success") if is_final else _UNFINISHED

    def call(self, call: ToolCall, key: str = "") -> None:
        one = self.add(f"call {call.call_id or key}", Step("tool"))
        if one.call:
            call = replace(one.call, arguments=call.arguments or one.call.arguments)
        elif one.step.kind != "tool":  # its result was written first
            call = replace(call, result=one.step.output, error=one.step.error)
        one.step, one.call = Step("tool", agent=self.agent), call
        self.turns[-1].reply, self.turns[-1].ending = None, _UNFINISHED

    def has_call(self, call_id: str) -> bool:
        return f"call {call_id}" in self._steps

    def result(self, result: ToolCall) -> None:
        one = self.add(f"call {result.call_id}", Step("other", "result"))
        if result.outcome == "unknown":  # it ended, with nothing more to say
            result = replace(result, result=(one.call and one.call.result) or "")
        if one.call:
            took = result.duration_ms or _milliseconds(one.at, self.at)
            one.call = one.call.with_result(replace(result, duration_ms=took))
        else:  # its call is on a later line, or in an earlier file
            one.step = replace(one.step, output=result.result, error=result.error)

    def stop(self, key: str, ending: Ending) -> None:
        self.add(f"stop {key}", Step("other", ending.status, error=ending.error))
        self.turns[-1].ending = ending

    def finish(self) -> None:
        """Take note that the program has ended the turn, unless that was stopped."""
        if self.turns and self.turns[-1].ending is _UNFINISHED:
            self.turns[-1].ending = Ending("success")


def join_threads(threads: Iterable[AgentThread]) -> list[SessionTurn]:
    """Return each turn once, though forks repeat it, with its sub-agents' work in it.

    A sub-agent's task joins the turn in which it was given. With no such turn, it is one itself.
    """
    turns: dict[str, SessionTurn] = {}
    held: dict[str, list[SessionTurn]] = {}  # by thread, the turns that hold its work
    asked: list[SessionTurn] = []  # the person's, for a sub-agent that names no known parent
    authors: dict[str, str] = {}  # by step, since a sub-agent's file may repeat its parent's
    for thread in sorted(threads, key=_parents_first):
        agent = thread.agent
        hosts = list(held.get(thread.parent, asked)) if agent else []
        for turn in thread.turns:
            steps = {k: v for k, v in turn.steps.items() if authors.setdefault(k, agent) == agent}
            begun = [host for host in hosts if host.at <= turn.at]
            if begun and turn.key not in turns:
                host = max(reversed(begun), key=lambda host: host.at)
                task = SessionStep(Step("agent", agent, agent, input=turn.question), turn.at)
                host.take({f"task {turn.key}": task} | steps)
            else:
                host = turns.setdefault(turn.key, turn)
                if not agent and host.take(steps):
                    host.reply, host.model, host.ending = turn.reply, turn.model, turn.ending
            held.setdefault(thread.id, []).append(host)
        if not agent:
            asked = held.get(thread.id, asked)
    return [turn for turn in turns.values() if turn.question or turn.steps]


def _parents_first(thread: AgentThread) -> tuple[bool, datetime]:
    return bool(thread.agent), thread.turns[0].at if thread.turns else NO_TIME


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _milliseconds(start: datetime, end: datetime) -> float | None:
    return None if start == NO_TIME else max(0, (end - start) / timedelta(milliseconds=1))
