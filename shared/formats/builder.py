"""Makes a run's result of items: it joins calls, orders steps, totals tokens, and ends the run."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from agentaudit.shared.formats.items import (
    Call,
    Chunks,
    Ending,
    Item,
    Question,
    RunSummary,
    Unknown,
)
from agentaudit.shared.formats.messages import Message, split_reasoning, stop_status
from agentaudit.shared.runs.calls import CallPart, ToolCall, join_results
from agentaudit.shared.runs.chunks import read_chunks
from agentaudit.shared.runs.event import UNREAD, Result, read_status
from agentaudit.shared.runs.steps import Step, in_order
from agentaudit.shared.runs.usage import Usage
from agentaudit.shared.values.aliases import decoded, is_empty
from agentaudit.shared.values.jsontext import Json

# Tools through which a model hands in its answer. They are no source for it.
ANSWER_TOOLS = ("final_answer", "final_result", "final_output")

# Agents that write about the answer, after it.
_REVIEWERS = re.compile(r"grader|judge|critic(?!al)|evaluator|title", re.IGNORECASE)
_STOPPED = ("failed", "interrupted", "paused", "blocked")
_HTTP_FAILURE = re.compile(r"[45]\d\d")
_NO_REPLY, _NO_SUMMARY = Message("assistant"), RunSummary()


class Built(NamedTuple):
    """A run's question and result, and the names and values that go to its `metadata`."""

    question: str
    result: Result
    extras: list[tuple[Any, Any]]


def build(items: Iterable[Item], question: str = "") -> Built:
    """Return the run that the items tell of. `question` is the one given beside them, if any."""
    builder = _RunBuilder(question)
    for item in items:
        builder.add(item)
    return builder.finish()


def text_in(data: Json) -> str:
    """Return the answer in data that is only a text, or `{"answer": …}`, or one named text."""
    if isinstance(data, dict):
        data = next(iter(data.values())) if len(data) == 1 else data.get("answer")
    return data if isinstance(data, str) else ""


class _RunBuilder:
    def __init__(self, question: str) -> None:
        self._question = question
        self._asked: list[str] = []
        self._stated = _NO_SUMMARY
        self._structured: Any = None
        self._endings: list[Ending] = []
        self._unknown: list[Unknown] = []
        self._extras: list[tuple[Any, Any]] = []
        self._usages: list[Usage] = []

        self._timeline: list[Step | Call | Chunks | None] = []
        self._parts: dict[int, CallPart] = {}  # by their place in the timeline
        self._unanswered: dict[str, ToolCall] = {}  # by id
        self._messages = 0
        self._agent = self._model = ""
        self._last_reply = _NO_REPLY
        self._awaits_approval = False
        self._reply_step: Step | None = None  # the one that holds the answer

    def add(self, item: Item) -> None:
        match item:
            case RunSummary():
                self._add_summary(item)
            case Ending():
                self._endings.append(item)
            case Message():
                self._add_message(item)
            case Call():
                self._add_call(item)
            case Step() | Chunks():
                self._timeline.append(item)
            case Usage():
                self._usages.append(item)
            case Question() if not self._question:
                self._asked.append(item.text)
            case Question() if item.text.strip() != self._question.strip():
                self._timeline.append(Step("other", "user", input=item.text))
            case Unknown():
                self._unknown.append(item)
                self._extras += item.members.items()

    def _add_summary(self, summary: RunSummary) -> None:
        """A value that a later summary replaces is kept in `metadata`."""
        if self._stated is not _NO_SUMMARY:
            summary = replace(summary)
            for name, earlier in vars(self._stated).items():
                value = vars(summary)[name]
                if value is None or (is_empty(value) and not is_empty(earlier)):
                    setattr(summary, name, earlier)
                elif name != "usage" and not (is_empty(earlier) or _are_equal(value, earlier)):
                    self._extras.append((name, earlier))
        self._stated = summary

    def _add_message(self, message: Message) -> None:
        self._messages += 1
        if message.role == "assistant":
            self._add_reply(message)
        elif message.role != "system" and message.text_or_media:
            self._add_step("other", message.role, input=message.text_or_media, extra=message.extra)
        elif message.extra:
            self._add_step("other", message.role, input=message.extra)
        step = Step("tool", agent=self._agent)
        for call in message.calls:
            self._add_call(Call(call, step))
        for result in message.results:
            self._add_call(Call(result, step, is_result=True))
        if message.chunks:
            chunks = _without_repeated_links(message.chunks)
            self._timeline.append(Chunks(chunks, Step("retrieval", agent=self._agent)))
        for block in message.unknown:
            self._add_step("other", output=block)
            self._unknown.append(Unknown(may_hold_answer=True))
        for approval in message.approvals:
            self._add_step("approval", input=approval)
            self._awaits_approval = True

    def _add_reply(self, reply: Message) -> None:
        if reply.agent and reply.agent != self._agent:
            self._agent = reply.agent
            has_its_own = reply.instructions != self._stated.instructions
            self._add_step("agent", reply.agent, input=reply.instructions if has_its_own else "")
        if reply.usage:
            self._usages.append(reply.usage)
        self._last_reply, self._awaits_approval = reply, False
        step = self._add_step(
            "model",
            model=reply.model,
            reasoning=reply.reasoning,
            output=reply.text_or_media,
            usage=reply.usage,
            extra=reply.extra,
        )
        if not (self._reply_step and self._reply_step.output and _REVIEWERS.search(reply.agent)):
            self._reply_step = step
            self._model = reply.model or self._model

    def _add_step(self, kind: str, name: str = "", **fields: Json) -> Step:
        step = Step(kind, name, self._agent, **fields)
        self._timeline.append(step)
        return step

    def _add_call(self, item: Call) -> None:
        call = item.call
        if item.is_result and call.call_id:
            self._unanswered.pop(call.call_id, None)
        elif item.is_result:
            self._unanswered.clear()
        elif call.call_id and item.stored is None:
            earlier = self._unanswered.get(call.call_id)
            is_same = earlier and (earlier.name, earlier.arguments) == (call.name, call.arguments)
            if is_same and call.outcome == "unknown":
                return  # listed again, as a request for approval
            self._unanswered[call.call_id] = call
        self._parts[len(self._timeline)] = CallPart(call, item.is_result, self._messages)
        self._timeline.append(item)

    def finish(self) -> Built:
        stated = self._stated
        handed_in = self._join_calls() if self._parts else None
        answer, reasoning = self._answer(handed_in)
        steps, calls, chunks = self._write_timeline(answer, handed_in)
        steps += stated.steps or ()
        if reasoning:
            _add_reasoning(steps, reasoning)
        status, error = self._ending(answer, reasoning, bool(calls))
        usage = stated.usage
        if self._usages and is_empty(usage):
            usage = sum(self._usages, Usage()).to_json()
        result: Result = {
            "answer": answer,
            "references": chunks if is_empty(stated.references) else stated.references,
            "tool_calls": calls if is_empty(stated.tool_calls) else stated.tool_calls,
            "structured_output": self._structured,
            "raw_output": stated.raw_output,
            "model_name": stated.model_name or self._model,
            "latency_ms": stated.latency_ms,
            "status": status,
            "error": error,
            "usage": usage,
            "instructions": stated.instructions,
            "steps": in_order(steps, dict.get) if len(steps) > 1 else steps,
        }
        return Built(self._question or "\n".join(self._asked), result, self._extras)

    def _join_calls(self) -> Step | None:
        """Join calls to their results. Return the step, if any, that hands in the answer."""
        calls = join_results(self._parts)
        handed_in = None
        for place, entry in enumerate(self._timeline):
            if self._answers_in_words(entry):
                handed_in = None  # it was a sub-agent's answer, or the run went on
            if not isinstance(entry, Call):
                continue
            call = calls.get(place)
            if call is None:
                self._timeline[place] = None
            elif call.name in ANSWER_TOOLS and not call.error:
                handed_in = replace(entry.step, kind="other", name=call.name, input=call.arguments)
                self._timeline[place] = handed_in
            elif entry.is_result and call.error and not (call.name or call.call_id):
                self._timeline[place] = replace(entry.step, kind="other", error=call.error)
            else:
                self._timeline[place] = Call(call, entry.step, entry.stored)
        return handed_in

    def _answers_in_words(self, entry: object) -> bool:
        if not isinstance(entry, Step) or entry.kind != "model":
            return False
        return bool(self._stated.answer or (entry is self._reply_step and entry.output))

    def _answer(self, handed_in: Step | None) -> tuple[str, str]:
        """Return the answer and its reasoning. Data that was handed in is the structured output."""
        stated = self._stated
        data = handed_in and handed_in.input
        self._structured = stated.structured_output
        if data and is_empty(self._structured) and not _is_only(data, text_in(data)):
            self._structured = data
        said = self._reply_step.output if self._reply_step else ""
        answer, reasoning = split_reasoning(stated.answer or text_in(data) or said)
        return answer, stated.reasoning or reasoning

    def _write_timeline(
        self, answer: str, handed_in: Step | None
    ) -> tuple[list[Json], list[Json], list[Json]]:
        """Return the steps, and the calls and chunks that they point to."""
        steps: list[Step | None] = []
        calls: list[Json] = []
        chunks: dict[int, tuple[int, Json]] = {}
        for entry in self._timeline:
            if isinstance(entry, Call):
                steps.append(self._write_call(entry, calls))
            elif isinstance(entry, Chunks):
                steps.append(self._write_chunks(entry, chunks))
            elif entry and entry is self._reply_step and self._repeats(entry.output, answer):
                steps.append(replace(entry, output=None))
            elif entry and not (entry is handed_in and self._repeats(entry.input, answer)):
                steps.append(entry)
        return [step.to_json() for step in steps if step], calls, [c for _, c in chunks.values()]

    def _repeats(self, said: Json, answer: str) -> bool:
        """Return whether the answer or the structured output holds all that was said."""
        if _is_only(said, answer):
            return True
        return any(_are_equal(decoded(said), held) for held in (self._structured, decoded(answer)))

    def _write_call(self, item: Call, calls: list[Json]) -> Step:
        stored = item.call.to_json() if item.stored is None else item.stored
        step = replace(item.step, name=item.call.name, tool_call=len(calls))
        calls.append(stored)
        if is_empty(self._stated.tool_calls):
            return step
        return replace(step, tool_call=None).with_call(item.call)  # the sender has its own list

    def _write_chunks(self, item: Chunks, chunks: dict[int, tuple[int, Json]]) -> Step | None:
        listed = self._stated.references
        if not is_empty(listed):
            step = replace(item.step or Step("retrieval"), output=item.chunks)
            return None if _are_equal(item.chunks, listed) else step
        positions = []
        for chunk in item.chunks:
            key = id(chunk) if isinstance(chunk, dict) else len(chunks)
            positions.append(chunks.setdefault(key, (len(chunks), chunk))[0])
        return item.step and replace(item.step, chunks=tuple(dict.fromkeys(positions)))

    def _ending(self, answer: str, reasoning: str, has_calls: bool) -> tuple[str, str]:
        """Return the status and the error. Others that were stated are kept in `metadata`."""
        statuses = [read_status(e.status, "") for e in self._endings if e.status.strip()]
        *others, error = [ending.error for ending in self._endings if ending.error] or [""]
        has_answer = bool(answer.strip()) or not is_empty(self._structured)
        status, cause = self._stop(statuses, has_answer or bool(error))
        status = status or read_status(statuses[-1] if statuses else "", error)
        if status == "success" and not has_answer and self._is_unread(reasoning, has_calls, error):
            status = UNREAD
        if _HTTP_FAILURE.fullmatch(status):
            cause = f"HTTP {status}"
        for other in others:
            if other != error:
                self._extras.append(("error", other))
        for other in statuses:
            if other not in (status, "success", *_STOPPED):
                self._extras.append(("status", other))
        return status, error or cause

    def _stop(self, statuses: list[str], is_explained: bool) -> tuple[str, str]:
        """Return the status and error of a run that was stopped. No other status hides that."""
        for status in reversed(statuses):
            if status in _STOPPED:
                return status, ""
        if self._awaits_approval:
            return "paused", ""
        reasons = [ending.finish_reason for ending in self._endings]
        for reason in filter(None, (*reasons, self._last_reply.finish_reason)):
            status = stop_status(reason)
            if status in ("blocked", "paused"):
                return status, ""
            if status and not is_explained:
                cause = f"The model stopped before it gave an answer (finish reason: {reason})."
                return status, cause
        return "", ""

    def _is_unread(self, reasoning: str, has_calls: bool, error: str) -> bool:
        """Return whether a run with no answer may have one in what was not understood."""
        only_reasons = reasoning or (self._last_reply.reasoning and not self._last_reply.calls)
        if only_reasons or any(unknown.may_hold_answer for unknown in self._unknown):
            return True
        did_something = has_calls or error or not is_empty(self._stated.tool_calls)
        return bool(self._unknown) and self._stated.answer is None and not did_something


def _without_repeated_links(items: list[Json]) -> list[Json]:
    """A provider names a page when it is found, and again wherever it is cited."""
    chunks = read_chunks(items)
    quoted = {chunk.document for chunk in chunks if not chunk.is_link}
    distinct = {(c.document, c.title) if c.is_link else c.index: c for c in chunks}
    return [c.raw for c in distinct.values() if not (c.is_link and c.document in quoted)]


def _are_equal(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except Exception:  # an object's own code may raise anything
        return False


def _is_only(said: Json, text: str) -> bool:
    return not said or said in (text, {"answer": text})


def _add_reasoning(steps: list[Json], reasoning: str) -> None:
    """Put the answer's reasoning in the model call that gave the answer."""
    if steps and steps[-1]["kind"] == "model" and steps[-1].get("reasoning") in (None, reasoning):
        steps[-1] = steps[-1] | {"reasoning": reasoning}
    else:
        steps.append({"kind": "model", "reasoning": reasoning})
