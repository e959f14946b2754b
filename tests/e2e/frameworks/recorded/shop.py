"""What the programs share: an audit client, and a shop's one order."""

from pydantic import BaseModel

from agentaudit import AuditClient

audit = AuditClient()

QUESTION = "订单 A1001 can I still get a refund?"
INSTRUCTIONS = "You are the shop's assistant."
POLICY = "Refunds are allowed within 30 days of delivery."


class Verdict(BaseModel):
    refundable: bool
    days: int


def lookup_order(order_id: str) -> dict:
    """Look up an order by its id."""
    return {"order_id": order_id, "delivered_days_ago": 12}


def search_policy(query: str) -> str:
    """Search the policy."""
    return POLICY


def broken_lookup(order_id: str) -> dict:
    """Look up an order by its id."""
    raise RuntimeError("order service unavailable")


def record(case, result):
    audit.record("shop", "Shop", QUESTION, result, event_id=case)


def show(case, stream, leave_after=None):
    """Pass a stream on to a user, who may leave early."""

    def reply():
        with audit.run("shop", "Shop", QUESTION, event_id=case) as run:
            run.result = seen = []
            for piece in stream:
                seen.append(piece)
                yield piece

    pieces = reply()
    for count, _ in enumerate(pieces, 1):
        if count == leave_after:
            pieces.close()
