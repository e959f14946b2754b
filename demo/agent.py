"""The support agent: retrieve, call tools, then word an answer. It asks before it acts."""

import re
from collections.abc import Callable, Iterator

from agentaudit import AgentResult, redact
from agentaudit.demo.languages import WORDING
from agentaudit.demo.model import INSTRUCTIONS, Model, ModelError
from agentaudit.demo.retrieval import Library, Section
from agentaudit.demo.tools import Fields, Shop, call, pay_refund

ORDER_NUMBER = re.compile(r"\bA\d{4}\b", re.ASCII | re.IGNORECASE)
CHUNKS_QUOTED = 2


class Agent:
    def __init__(self, language: str, model: Model | None = None) -> None:
        self._library = Library(language)
        self._language = language
        self._model = model
        self.refund_tool: Callable[..., Fields] = pay_refund
        self._refund_words = WORDING[language]["search"]["refund_words"]
        self._templates: dict[str, str] = WORDING[language]["answers"]

    def __call__(
        self, question: str, shop: Shop | None = None, guesses: bool = True
    ) -> AgentResult:
        """Answer a question. With `guesses`, add a delivery time that no source gives."""
        shop = shop or Shop(self._language)
        chunks = self._library.search(question)
        calls = list(self._use_tools(question, shop))
        result = AgentResult(
            references=chunks,
            tool_calls=calls,
            structured_output={"order_id": calls[0]["arguments"]["order_id"]} if calls else {},
            error=next((step["error"] for step in calls if step["error"]), ""),
        )
        if calls and (amount := (calls[-1]["result"] or {}).get("refund")):
            result.structured_output["amount"] = amount  # an offer, which `refund` carries out
        if not self._model:
            sentences = self._word(question, chunks, calls, shop.is_down, guesses)
            result.answer = self._templates["joiner"].join(sentences)
            return result
        result.instructions, result.model_name = INSTRUCTIONS, self._model.name
        try:
            sources = {"documents": chunks, "tool_calls": calls}
            result.answer, result.raw_output = self._model.complete(redact(question), sources)
            result.usage = result.raw_output.get("usage") or {}
            # Whatever the model said, the visitor is asked.
            if "amount" in result.structured_output:
                result.answer += "\n" + self._templates["offer"].format(**result.structured_output)
        except ModelError as error:
            result.answer, result.error = self._templates["model_failed"], str(error)
            result.structured_output.pop("amount", None)
        return result

    def refund(self, offer: Fields) -> AgentResult:
        name = WORDING[self._language]["tools"]["refund"]
        paid = call(self.refund_tool, name, **offer)
        return AgentResult(answer=self._templates["refunded"].format(**offer), tool_calls=[paid])

    def _use_tools(self, question: str, shop: Shop) -> Iterator[Fields]:
        if number := ORDER_NUMBER.search(question):
            order = call(shop.look_up_order, order_id=number[0].upper())
            yield order
            if order["result"] and any(word in question.lower() for word in self._refund_words):
                yield call(shop.quote_refund, **order["arguments"])

    def _word(
        self,
        question: str,
        chunks: list[Section],
        calls: list[Fields],
        is_down: bool,
        guesses: bool,
    ) -> list[str]:
        facts = {k: v for c in calls for k, v in (c["arguments"] | (c["result"] or {})).items()}

        def say(template: str) -> str:
            return self._templates[template].format(**facts, amount=facts.get("refund"))

        if any(step["error"] for step in calls):
            return [say("tool_unavailable" if is_down else "tool_failed")]
        quotes = [
            self._library.best_sentence(question, chunk)
            for chunk in chunks[:CHUNKS_QUOTED]
            if chunk["score"] >= chunks[0]["score"] / 2
        ]
        if not calls:
            return quotes or [say("nothing_found")]
        order = say("delivered" if "delivered_on" in facts else "in_transit")
        if guesses and "delivered_on" not in facts:
            order += say("joiner") + say("guess")
        if "refund" in facts:
            return [order, *quotes, say("refund"), say("offer")]
        if "eligible" in facts:
            return [order, say("too_late" if "delivered_on" in facts else "not_delivered"), *quotes]
        return [order, *quotes]
