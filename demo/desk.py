"""Where the agent meets the audit trail. This is all that an app of your own needs."""

import secrets
import uuid
from contextlib import suppress
from dataclasses import dataclass

from agentaudit import AgentResult, AuditClient, AuditWriteError
from agentaudit.demo.agent import Agent
from agentaudit.demo.languages import WORDING
from agentaudit.demo.model import Model

SCENARIO_ID = "demo-support"
AUDIT_FAILURE = "audit_failure"  # the suggestion that makes the audit fail


@dataclass(frozen=True)
class Reply:
    answer: str
    event_id: str
    audit_error: str = ""


class Desk:
    def __init__(self, audit: AuditClient, model: Model | None = None) -> None:
        self._audit = audit
        self._agents = {language: Agent(language, model) for language in WORDING}

    def ask(self, question: str, language: str, conversation_id: str, clash: bool = False) -> Reply:
        """Answer and record. With `clash`, another run takes the event id, so the audit fails."""
        about = (SCENARIO_ID, WORDING[language]["scenario"], question)
        event_id = str(uuid.uuid4())
        if clash:
            first = AgentResult(answer=WORDING[language]["answers"]["one_moment"])
            with suppress(AuditWriteError):  # then the reply's own fails too, and says why
                self._audit.record(
                    *about, first, conversation_id=conversation_id, event_id=event_id
                )
        try:
            with self._audit.run(*about, conversation_id=conversation_id, event_id=event_id) as run:
                run.result = self._agents[language](question)
        except AuditWriteError as error:  # the visitor still gets the answer
            return Reply(run.result.answer, event_id, str(error))
        return Reply(run.result.answer, event_id)


def new_conversation() -> str:
    return f"chat-{secrets.token_hex(6)}"


def suggestions(language: str) -> dict[str, dict[str, str]]:
    fake_key = "sk-" + secrets.token_hex(24)
    return {
        name: {**suggestion, "question": suggestion["question"].format(key=fake_key)}
        for name, suggestion in WORDING[language]["suggestions"].items()
    }
