"""Codex's rollout files: the items of OpenAI's Responses, among the program's own events."""

import glob
import re
from dataclasses import replace
from pathlib import Path

from agentaudit.shared.files.names import Fields
from agentaudit.shared.formats.items import Ending
from agentaudit.shared.formats.messages import read_message
from agentaudit.shared.formats.sessions import STOPPED, AgentThread
from agentaudit.shared.runs.calls import ToolCall, read_tool_call
from agentaudit.shared.runs.steps import Step
from agentaudit.shared.runs.usage import Usage, read_usage
from agentaudit.shared.values.aliases import Aliases, as_list, if_text, label

NAME = "Codex"

# What the program says in the person's name, such as `<environment_context>`.
_NOTICE = re.compile(
    r"\s*(?:</?(?:[a-z]+(?:_[a-z]+)+|skill|image)[ >]|# AGENTS\.md instructions"
    r"|Warning: (?:apply_patch was|The maximum number of unified exec))"
)
_EXIT_CODE = re.compile(r"^(?:Process exited with code|Exit code:) (-?\d+)$", re.MULTILINE)
_NOT_RUN = re.compile(r"[\w/ ]{0,40}\b(?:failed|aborted|rejected)(?::| by | in | to | for |\Z)")
# Work that is told of in an event alone if a script did it: each with its tool and its arguments.
_WORK = {
    **dict.fromkeys(("exec_command_end", "CommandExecution"), ("exec_command", "command cwd")),
    **dict.fromkeys(("patch_apply_end", "FileChange"), ("apply_patch", "changes")),
    **dict.fromkeys(("mcp_tool_call_end", "McpToolCall"), ("", "")),
}
_MCP_ARGUMENTS = Aliases("invocation.arguments arguments")
_MCP_RESULT = Aliases("result.Ok result")
_COUNTS = Aliases("info.total_token_usage"), Aliases("info.last_token_usage")
_TIMED_ID = re.compile(r"\w{8}-\w{4}-7")  # a UUID that sorts by time. Older versions only count
_DAY = re.compile(r"/\d{4}/\d\d/\d\d$")  # a session's folder
_PARENT = "parent_thread_id source.subagent.thread_spawn.parent_thread_id"


def relatives(file: Path, head: list[Fields]) -> list[str]:
    """Return what a file shares with its sub-agents' files, and with forks of its session."""
    return [label(head[0].get("payload"), names) for names in ("id", "forked_from_id", _PARENT)]


def parent_pattern(file: Path, head: list[Fields]) -> str:
    """Return a glob pattern for the file of a sub-agent's parent. Empty for any other file."""
    parent = label(head[0].get("payload"), _PARENT)
    folders = _DAY.sub("/*/*/*", glob.escape(file.parent.as_posix()))
    return parent and f"{folders}/rollout-*-{glob.escape(parent)}.jsonl*"


def threads(lines: list[Fields]) -> list[AgentThread]:
    # The earliest versions wrote items with no envelope.
    payloads = [one["payload"] if isinstance(one.get("payload"), dict) else one for one in lines]
    reader = _RolloutReader(payloads[0])
    for line, payload in zip(lines, payloads, strict=True):
        reader.read(line, payload)
    return [reader.thread]


class _RolloutReader:
    def __init__(self, header: Fields) -> None:
        parent = label(header, _PARENT)
        agent = parent and label(header, "agent_nickname source.subagent id")
        self.thread = AgentThread("codex", label(header, "id timestamp"), agent, parent)
        self.thread.facts["instructions"] = label(header, "base_instructions.text instructions")
        self.thread.facts["git_branch"] = label(header, "git.branch")
        self._origin = label(header, "forked_from_id") or self.thread.id
        self._task = self._model = ""
        self._total = Usage()
        self._is_running = False  # whether the task has its question
        self._is_copy = False  # a sub-agent's file may begin with its parent's turns
        self._asked_in = ""  # the kind of line that has just given the question
        self._reply = ""  # the key of the model call that is under way
        self._lines = 0  # since the question

    def read(self, line: Fields, payload: Fields) -> None:
        thread, kind = self.thread, label(payload, "type") or label(line, "type")
        thread.move_to(line.get("timestamp"))
        if kind in ("task_started", "turn_started"):
            task = self._task = label(payload, "turn_id")
            self._reply, self._asked_in, self._is_running = "", "", False
            self._is_copy = bool(thread.agent and _TIMED_ID.match(task)) and task < thread.id
        elif kind in ("task_complete", "turn_complete", "turn_aborted"):
            self._task, self._is_running = "", False
        if kind == "token_count":
            self._count(payload)
        elif self._is_copy:
            return
        elif kind in ("session_meta", "turn_context"):
            thread.facts["cwd"] = label(payload, "cwd") or thread.facts.get("cwd", "")
            self._model = label(payload, "model") or self._model
        elif line.get("type") == "event_msg":
            self._read_event(kind, payload)
        elif kind in ("compacted", "inter_agent_communication"):
            thread.note(self._key(), label(payload, "message content"))
        elif line.get("type") == "response_item" or payload is line:
            self._read_item(kind, payload)

    def _key(self) -> str:
        """Return a new key, which the same line also gets in a fork's copy of the turn."""
        self._lines += 1
        return f"{self.thread.turns[-1].key if self.thread.turns else self._origin} {self._lines}"

    def _read_event(self, kind: str, event: Fields) -> None:
        thread = self.thread
        error = label(event, "error.message message" if kind == "error" else "error.message")
        if kind == "user_message":
            self._ask(label(event, "message"), kind)
        elif label(event, "item.type type") in ("entered_review_mode", "EnteredReviewMode"):
            self._ask(f"/review {label(event, 'user_facing_hint item.user_facing_hint')}", kind)
        elif kind == "turn_aborted":
            thread.stop(self._key(), STOPPED)
        elif kind in ("error", "task_complete", "turn_complete") and error:
            thread.stop(self._key(), Ending("failed", error))
        elif kind in ("task_complete", "turn_complete"):
            thread.finish()
        elif label(event, "item.type type") in _WORK:
            work = event["item"] if label(event, "item.type") else event
            if not thread.has_call(label(work, "call_id id")):
                thread.call(_work(work))

    def _read_item(self, kind: str, item: Fields) -> None:
        thread, role = self.thread, label(item, "role")
        if role == "user":
            blocks = [read_message({"content": [b]}, role) for b in as_list(item.get("content"))]
            texts = [block.text_or_media for block in blocks]
            thread.note(self._key(), "\n".join(filter(_NOTICE.match, texts)))
            self._ask("\n".join(text for text in texts if not _NOTICE.match(text)), kind)
        elif kind.endswith("_output"):
            thread.result(_result(item))
            if not self._total.total:  # early versions write no count to end a model call
                self._reply = ""
        elif role == "assistant" or kind == "reasoning" or kind.endswith("_call"):
            self._read_reply(kind, item)
        else:
            thread.note(self._key(), if_text(item.get("content")))

    def _read_reply(self, kind: str, item: Fields) -> None:
        said = read_message(item if kind == "message" else {"content": [item]}, "assistant")
        self._reply, self._asked_in = self._reply or self._key(), ""
        part = Step("model", model=self._model, output=said.text, reasoning=said.reasoning)
        self.thread.reply(self._reply, part, bool(said.text) and item.get("phase") != "commentary")
        for call in said.calls:
            name, result, server = call.name, None, label(item, "namespace")
            if server.startswith("mcp__"):
                name = f"{server.rstrip('_')}__{name.lstrip('_')}"
            if "call_id" not in item and item.get("status") == "completed":  # OpenAI ran it
                result = if_text(call.result) or ""
            self.thread.call(replace(call, name=name, result=result), self._key())

    def _ask(self, text: str, kind: str) -> None:
        """A question comes twice, as an item and as an event, and may come while a task runs."""
        thread, question = self.thread, text.strip()
        if not question:
            return
        if self._asked_in not in ("", kind):
            self._asked_in = ""
            return
        self._asked_in = kind
        if self._is_running:
            thread.add(self._key(), Step("other", "user", input=question))
            return
        place = f"{self._origin} {len(thread.turns)} {self._total.total} {len(question)}"
        thread.ask(self._task if _TIMED_ID.match(self._task) else place, question)
        self._reply, self._lines, self._is_running = "", 0, bool(self._task)

    def _count(self, event: Fields) -> None:
        """Add a model call's usage. The same counts are written again with each rate limit."""
        total, last = (read_usage(names.first(event)) for names in _COUNTS)
        if total == self._total or not (total or last):
            return
        usage = last or (total or Usage()) - self._total
        is_inherited = self._origin != self.thread.id and not (self._reply or self._total.total)
        # A count with no input is only an estimate of the context's size.
        if usage.input and not (is_inherited or self._is_copy):
            part = Step("model", model=self._model, usage=usage)
            self.thread.reply(self._reply or self._key(), part, None)
        self._total, self._reply = total or self._total + usage, ""


def _work(event: Fields) -> ToolCall:
    """Read the event that ends a command, an edit or a call to an MCP server."""
    tool, names = _WORK[event["type"]]
    arguments = {name: event[name] for name in names.split() if name in event}
    fields = event | {"output": label(event, "aggregated_output stdout")}
    if not tool:
        server = label(event, "invocation.server server")
        tool = f"mcp__{server}__{label(event, 'invocation.tool tool')}"
        arguments = _MCP_ARGUMENTS.first(event)
        fields |= {"result": if_text(_MCP_RESULT.first(event)), "annotations": event}
    done = read_tool_call(fields)
    declined = "declined" if event.get("status") == "declined" else ""
    error = label(event, "result.Err") or done.error or declined
    call_id = label(event, "call_id id")
    return replace(done, name=tool, arguments=arguments, error=error, call_id=call_id)


def _result(item: Fields) -> ToolCall:
    """Read an output. It says that it failed only in words, such as `Exit code: 1`."""
    output = item.get("output", item.get("tools"))
    result = read_tool_call({"call_id": item.get("call_id"), "output": if_text(output) or ""})
    text = result.result if isinstance(result.result, str) else ""
    header = _EXIT_CODE.search(text.partition("\nOutput:")[0])
    code = header[1] if header else label(result.result, "metadata.exit_code")
    if code not in ("", "0"):
        return replace(result, error=f"exit code {code}")
    return replace(result, result=None, error=text) if _NOT_RUN.match(text) else result
