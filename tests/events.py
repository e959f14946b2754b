"""Inputs for tests."""

import random
import string
from datetime import UTC, datetime, timedelta

LONG_INSTRUCTIONS = "Answer from the policy. " * 10  # long enough to be stored once for all logs


def event(event_id="e-1", **fields):
    """An event in the interface's shape. Keywords may name fields of the result too."""
    outer = ("scenario_id", "scenario_name", "user_input", "conversation_id", "user_id")
    top = {name: fields.pop(name) for name in (*outer, "metadata", "created_at") if name in fields}
    return {
        "event_id": event_id,
        "scenario_id": "refunds",
        "scenario_name": "Refund help",
        "user_input": "订单 A1001 可以退款吗？",
        "agent_result": {"answer": "Refunds are allowed within 30 days.", **fields},
        **top,
    }


def days_ago(days):
    return (datetime.now(UTC) - timedelta(days=days)).isoformat()


def fake_key(seed=0):
    return "sk-" + "".join(random.Random(seed).choices(string.ascii_letters + string.digits, k=48))
