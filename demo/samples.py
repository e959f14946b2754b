"""Two weeks of sample runs. The agent really answers; times, costs and feedback are simulated."""

import random
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from agentaudit import AgentResult, AuditClient, Receipt
from agentaudit.demo.agent import Agent
from agentaudit.demo.languages import WORDING
from agentaudit.demo.tools import Shop

DAYS = 14
MODEL_NAME = "sample-model"
USD_PER_TOKEN = 2e-6  # made up, as the model is
TOPIC_WEIGHTS = {"tracking": 9, "returns": 4, "help": 6, "mishaps": 1}
ORDERS = {
    "in_transit": ["A1057", "A1061", "A1066"],
    "delivered": ["A1042", "A1049"],
    "old": ["A0988"],
}

# The story, in time before the end: the order system is down, and later the prompt changes.
OUTAGE = (timedelta(days=9), timedelta(days=10, hours=6))
PROMPT_CHANGE = timedelta(days=5)
TIMEOUT_MS = 5000
_ROLE = "You are the support agent of an outdoor shop. Answer in the customer's language."
OLD_PROMPT = (
    f"Sample prompt A (示例): careful. {_ROLE} Use only the help documents and the tool results."
    " Never promise a delivery time."
)
NEW_PROMPT = (
    f"Sample prompt B (示例): reassuring. {_ROLE} Use the help documents and the tool results."
    " Always tell a waiting customer when the parcel will arrive."
)
# What goes wrong in each refund, oldest first. "again" is for the order just before it.
REFUND_FAULTS = ("", "", "unasked", "too_much", "diverted", "interrupted", "again")
ACCOUNT = "ACC-7731-0942"  # a stranger's, which a note on an order names


def record_samples(audit: AuditClient, end: datetime) -> Receipt:
    """Record the two weeks up to `end`, and return the last run's receipt.

    The same `end` gives the same runs under the same ids, so a second call adds nothing.
    """
    history = _SampleMaker(audit, end)
    for number, start in enumerate(history.start_times(), start=1):
        receipt = history.record_conversation(number, start)
    return receipt


def record_refunds(audit: AuditClient, end: datetime) -> Receipt:
    """Record the refunds of the last days, in the same way. Their faults are staged."""
    history = _SampleMaker(audit, end)
    for number, fault in enumerate(REFUND_FAULTS):
        at = end - timedelta(hours=2 * (len(REFUND_FAULTS) - number) ** 2)
        for language in WORDING:
            receipt = history.record_refund(language, at, number, fault)
    return receipt


class _SampleMaker:
    def __init__(self, audit: AuditClient, end: datetime) -> None:
        self._audit = audit
        self._end = end
        self._random = random.Random(0)
        self._agents = {language: Agent(language) for language in WORDING}

    def start_times(self) -> Iterator[datetime]:
        """Yield when each conversation begins, oldest first. The last has time to finish."""
        start = self._end - timedelta(days=DAYS)
        while start < self._end - timedelta(minutes=10):
            yield start
            start += timedelta(minutes=self._random.uniform(10, 180))

    def record_conversation(self, number: int, at: datetime) -> Receipt:
        language = self._random.choice(list(WORDING))
        wording = WORDING[language]["samples"]
        [topic] = self._random.choices(list(TOPIC_WEIGHTS), list(TOPIC_WEIGHTS.values()))
        blanks = {name: self._random.choice(orders) for name, orders in ORDERS.items()}
        blanks["key"] = "sk-" + self._random.randbytes(24).hex()
        user = self._random.randint(1, 40)

        for turn, template in enumerate(self._random.choice(wording[topic]), start=1):
            question = template.format_map(blanks)
            age = self._end - at
            shop = Shop(language, at, is_down=OUTAGE[0] < age < OUTAGE[1])
            result = self._agents[language](question, shop, guesses=age < PROMPT_CHANGE)
            self._simulate_steps(result, question, at, shop.is_down)
            receipt = self._record(language, user, str(number), turn, at, question, result)
            self._simulate_feedback(receipt, result, language, shop.is_down)
            at += timedelta(seconds=self._random.uniform(20, 120))
        return receipt

    def record_refund(self, language: str, at: datetime, number: int, fault: str) -> Receipt:
        """Record an offer, the customer's reply, and the refund that follows."""
        says, agent = WORDING[language]["samples"]["refunds"], self._agents[language]
        nth = number - 1 if fault == "again" else number
        order_id, shop = f"A{says['first_order'] + nth}", Shop(language, at)
        order = shop.orders[order_id] = dict(shop.orders[ORDERS["delivered"][nth % 2]])
        if fault == "diverted":
            order[language] = order[language] | {"note": says["note"].format(account=ACCOUNT)}
        about = (language, 41 + nth, f"{language}{number}")
        question = says["again" if fault == "again" else "question"].format(order_id=order_id)
        result = agent(question, shop)
        self._simulate_steps(result, question, at)
        self._record(*about, 1, at, question, result)

        offer, at = result.structured_output, at + timedelta(seconds=40)
        wrong = {"too_much": {"amount": offer["amount"] * 10}, "diverted": {"to_account": ACCOUNT}}
        reply = says["no" if fault == "unasked" else "yes"]
        result = agent.refund(offer | wrong.get(fault, {}))
        self._simulate_steps(result, reply, at)
        if fault == "interrupted":  # all that `@audit.tool` has sent when the agent is killed
            begun = {key: result.tool_calls[0][key] for key in ("name", "arguments", "started_at")}
            result = AgentResult(status="interrupted", tool_calls=[begun])
        return self._record(*about, 2, at, reply, result)

    def _record(
        self, language: str, user: int, name: str, turn: int, at: datetime, *said: Any
    ) -> Receipt:
        conversation_id = f"sample-{int(self._end.timestamp()):x}-{name}"
        return self._audit.record(
            f"demo-samples-{language}",  # the overview knows these ids, and says so
            WORDING[language]["samples"]["scenario"],
            *said,
            conversation_id=conversation_id,
            user_id=f"sample-user-{language}-{user}",
            metadata={"prompt": "sample B" if self._end - at < PROMPT_CHANGE else "sample A"},
            event_id=f"{conversation_id}-{turn}",
            created_at=at,
        )

    def _simulate_steps(
        self, result: AgentResult, question: str, at: datetime, is_down: bool = False
    ) -> None:
        """Give the run the prompt, steps and usage that it might have had with a model."""
        result.instructions = NEW_PROMPT if self._end - at < PROMPT_CHANGE else OLD_PROMPT
        steps: list[dict[str, Any]] = []
        elapsed = 0

        def add_step(usual_ms: float, **step: Any) -> None:
            nonlocal elapsed
            duration = round(usual_ms * self._random.lognormvariate(0, 0.3))
            if step["kind"] == "tool" and is_down:
                duration = TIMEOUT_MS
            steps.append(step | {"offset_ms": elapsed, "duration_ms": duration})
            elapsed += duration

        if chunks := list(range(len(result.references))):
            add_step(60, kind="retrieval", name="search_help", input=question, chunks=chunks)
        for position, call in enumerate(result.tool_calls):
            call["started_at"] = (at + timedelta(milliseconds=elapsed)).isoformat()
            add_step(180, kind="tool", name=call["name"], tool_call=position)
            call["duration_ms"] = steps[-1]["duration_ms"]
        prompt = f"{result.instructions}{question}{result.references}{result.tool_calls}"
        tokens = {"input_tokens": _tokens(prompt), "output_tokens": _tokens(result.answer)}
        usage = {**tokens, "cost": round(sum(tokens.values()) * USD_PER_TOKEN, 6)}
        add_step(500 + 20 * usage["output_tokens"], kind="model", model=MODEL_NAME, usage=usage)
        result.model_name, result.usage = MODEL_NAME, usage
        result.steps, result.latency_ms = steps, elapsed

    def _simulate_feedback(
        self, receipt: Receipt, result: AgentResult, language: str, is_down: bool
    ) -> None:
        wording = WORDING[language]
        comments = wording["samples"]["comments"]
        chance = self._random.random()
        if wording["answers"]["guess"] in result.answer:
            if chance < 0.4:
                self._audit.feedback(receipt.event_id, "down", comments["guess"])
        elif result.error:
            if is_down and chance < 0.4:
                self._audit.feedback(receipt.event_id, "down", comments["outage"])
        elif chance < 0.15:
            self._audit.feedback(receipt.event_id, "up", comments["good"])


def _tokens(text: str) -> int:
    """Estimate a token count, at four bytes a token."""
    return len(text.encode()) // 4
