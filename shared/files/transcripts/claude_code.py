"""Claude Code's session files: a line for each prompt, block of a reply, result and notice."""

import glob
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from agentaudit.shared.files.names import Fields
from agentaudit.shared.formats.items import Ending
from agentaudit.shared.formats.messages import read_message
from agentaudit.shared.formats.sessions import STOPPED, AgentThread
from agentaudit.shared.runs.steps import Step
from agentaudit.shared.values.aliases import as_list, if_text, label

NAME = "Claude Code"

# What the program puts before the person's words, and what it says in the person's name.
_CONTEXT = re.compile(r"(?:\s*<(system-reminder|ide_\w+)>.*?</\1>)*+", re.DOTALL)
_NOTICE = re.compile(
    r"<(?:local-command-|bash-(?:input|std)|task-notification|teammate-message|user-memory-input"
    r"|[a-z-]+-hook>)|Caveat: The messages below|This session is being continued from|Warmup\Z"
)
_COMMAND = re.compile(r"<command-(?:name|args)>(.*?)(?:</command-|\Z)", re.DOTALL)
_DELEGATING = ("Task", "Agent")


def relatives(file: Path, head: list[Fields]) -> list[str]:
    """Return what a file shares with its sub-agents' files, and with copies of its session."""
    prompts = [line for line in head if line.get("type") == "user"]
    ids = [label(line, "sessionId") for line in head] + [label(p, "uuid") for p in prompts[:1]]
    return [parent_pattern(file, head) or glob.escape(str(file)), *ids]


def parent_pattern(file: Path, head: list[Fields]) -> str:
    """Return a glob pattern for the file of a sub-agent's parent. Empty for any other file."""
    folders = (folder for folder in file.parents if folder.name == "subagents")
    return next((glob.escape(f"{folder.parent}.jsonl") for folder in folders), "")


def threads(lines: list[Fields]) -> list[AgentThread]:
    """Return the threads in a file. A sub-agent's lines may stand among its parent's."""
    by_agent: defaultdict[str, dict[str, Fields]] = defaultdict(dict)
    session = next(filter(None, (label(line, "sessionId") for line in reversed(lines))), "")
    for number, line in enumerate(lines):
        agent = line.get("isSidechain") and (label(line, "agentId") or "sub-agent")
        if label(line, "data.type") == "agent_progress" and label(line, "data.message.type"):
            agent, line = label(line, "data.agentId") or "sub-agent", line["data"]["message"]
        key = label(line, "uuid") or f"{label(line, 'timestamp') or session} {number}"
        by_agent[agent or ""].setdefault(key, line)
    return [_SessionReader(session, agent).read(own) for agent, own in by_agent.items()]


class _SessionReader:
    def __init__(self, session: str, agent: str) -> None:
        self._thread = AgentThread("claude-code", agent or session, agent, agent and session)
        self._command: tuple[str, str] | None = None  # a question only if the model takes it up

    def read(self, lines: dict[str, Fields]) -> AgentThread:
        thread, facts = self._thread, self._thread.facts
        for key, line in lines.items():
            kind = line.get("type")
            thread.move_to(line.get("timestamp"))
            facts["cwd"] = facts.get("cwd") or label(line, "cwd")  # later ones follow each `cd`
            facts["git_branch"] = label(line, "gitBranch")
            if not thread.agent:
                facts["session"] = label(line, "forkedFrom.sessionId sessionId") or facts["session"]
            if kind == "assistant" and isinstance(line.get("message"), dict):
                self._read_reply(key, line)
            elif kind == "user" and isinstance(line.get("message"), dict):
                self._read_user(key, line)
            elif label(line, "subtype") in ("turn_duration", "stop_hook_summary"):
                thread.finish()
            elif label(line, "attachment.commandMode") == "prompt":  # typed while the agent works
                prompt = if_text(line["attachment"].get("prompt"))
                thread.add(key, Step("other", "user", input=prompt))
            elif kind in ("system", "attachment", "queue-operation"):
                notice = line.get("attachment") or line.get("content") or line.get("error")
                thread.note(key, if_text(notice))
        return thread

    def _read_reply(self, key: str, line: Fields) -> None:
        thread, message = self._thread, read_message(line["message"], "assistant")
        is_made_up, is_error = message.model == "<synthetic>", line.get("isApiErrorMessage")
        if is_made_up and not (is_error or message.text.startswith("API Error")):
            thread.note(key, message.text)
            return
        self._ask_command()
        if is_made_up or is_error:
            thread.stop(key, Ending("failed", message.text or "API error"))
            return
        stop = message.finish_reason
        # Many versions give no reason, so that only a later call shows that a text was no answer.
        is_final = stop not in ("tool_use", "pause_turn") and bool(stop or message.text.strip())
        part = Step("model", model=message.model, output=message.text, reasoning=message.reasoning)
        reply_id = label(line, "message.id requestId") or key
        thread.reply(reply_id, replace(part, usage=message.usage), is_final)
        thread.note(key, message.unknown)
        for call in message.calls:
            helper = label(call.arguments, "subagent_type") or call.name
            thread.call(replace(call, sub_agent=helper) if call.name in _DELEGATING else call, key)
        for result in message.results:
            thread.result(result)
        if stop == "refusal":
            thread.stop(key, Ending("blocked"))

    def _read_user(self, key: str, line: Fields) -> None:
        thread, said = self._thread, []
        blocks = as_list(line["message"].get("content"))
        has_results = False
        for number, block in enumerate(blocks):
            message = read_message({"content": [if_text(block) or block]}, "user")
            for result in message.results:
                thread.result(result)
                has_results = True
            thread.note(f"{key} {number}", message.unknown)
            if line.get("isMeta") or line.get("isCompactSummary"):
                thread.note(f"{key} {number}", message.text)
            else:
                said.append(self._own_words(f"{key} {number}", message.text_or_media))
        question = "\n".join(filter(None, said))
        if question and has_results:
            thread.add(key, Step("other", "user", input=question))
        elif question:
            self._command = None
            thread.ask(f"{key} {question}", question)

    def _own_words(self, key: str, text: str) -> str:
        """Return what the person wrote in a text, and take note of the rest."""
        context = _CONTEXT.match(text)
        words = text[context.end() if context else 0 :].strip()
        if words.startswith("[Request interrupted by user"):
            self._ask_command()
            self._thread.stop(key, STOPPED)
            return ""
        if words.startswith(("<command-name>", "<command-message>")):
            self._command, words = (key, " ".join(_COMMAND.findall(words)).strip()), ""
        elif _NOTICE.match(words):
            self._command = None if words.startswith("<local-command-std") else self._command
            words = ""
        self._thread.note(key, text.rstrip().removesuffix(words).strip())
        return words

    def _ask_command(self) -> None:
        if self._command:
            self._thread.ask(" ".join(self._command), self._command[1])
            self._command = None
