"""Where the agent meets the audit trail. This is all that an app of your own needs."""

import secrets
import uuid
from contextlib import suppress
from dataclasses import dataclass

from agentaudit import AgentResult, AuditClient, AuditWriteError
from agentaudit.demo.agent import Agent
from agentaudit.demo.languages import WORDING, is_yes
from agentaudit.demo.model import Model
from agentaudit.demo.tools import Fields, pay_refund

SCENARIO_ID = "demo-support"
AUDIT_FAILURE = "audit_failure"  # the suggestion that makes the audit fail
CLASH = "clash-"  # begins an event id whose log is another run's


@dataclass(frozen=True)
class Reply:
    answer: str
    event_id: str
    audit_error: str = ""


class Desk:
    def __init__(self, audit: AuditClient, model: Model | None = None) -> None:
        self._audit = audit
        self._agents = {language: Agent(language, model) for language in WORDING}
        self._offers: dict[str, tuple[str, Fields]] = {}  # by conversation, with their language
        for language, agent in self._agents.items():
            # As `@audit.tool` does: each call is on a disk before it runs.
            name = WORDING[language]["tools"]["refund"]
            agent.refund_tool = audit.tool(pay_refund, name=name, effect="write")

    def ask(self, question: str, language: str, conversation_id: str, clash: bool = False) -> Reply:
        """Answer and record. With `clash`, another run takes the event id, so the audit fails."""
        about = (SCENARIO_ID, WORDING[language]["scenario"], question)
        event_id = f"{CLASH if clash else ''}{uuid.uuid4()}"
        if clash:
            first = AgentResult(answer=WORDING[language]["answers"]["one_moment"])
            with suppress(AuditWriteError):  # then the reply's own fails too, and says why
                self._audit.record(
                    *about, first, conversation_id=conversation_id, event_id=event_id
                )
        try:
            with self._audit.run(*about, conversation_id=conversation_id, event_id=event_id) as run:
                run.result = self._answer(question, language, conversation_id)
        except AuditWriteError as error:  # the visitor still gets the answer
            return Reply(run.result.answer, event_id, str(error))
        return Reply(run.result.answer, event_id)

    def _answer(self, question: str, language: str, conversation_id: str) -> AgentResult:
        """Pay a refund only for a yes to the offer just before it."""
        offered_in, offer = self._offers.pop(conversation_id, (language, {}))
        if offer and is_yes(question):
            return self._agents[offered_in].refund(offer)
        result = self._agents[language](question)
        if conversation_id and "amount" in result.structured_output:
            self._offers[conversation_id] = language, result.structured_output
        return result


def new_conversation() -> str:
    return f"chat-{secrets.token_hex(6)}"


def suggestions(language: str) -> dict[str, dict[str, str]]:
    fake_key = "sk-" + secrets.token_hex(24)
    return {
        name: {**suggestion, "question": suggestion["question"].format(key=fake_key)}
        for name, suggestion in WORDING[language]["suggestions"].items()
    }
