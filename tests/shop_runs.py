"""Two weeks of a shop's runs, in which a new prompt and a failing tool make things worse."""

from datetime import UTC, datetime, timedelta

from tests.events import event

RETURNS = {"source": "returns.pdf", "content": "Refunds are allowed within 30 days."}
SHIPPING = {"title": "Shipping <2019>", "content": "Parcels leave our warehouse on weekdays."}
OLD_PROMPT, NEW_PROMPT = "Answer from the documents.", "Be helpful above all."


def shop_runs():
    """Yield three runs for each of the last 12 days. Their ids say what and how many days ago."""
    for age in range(12):
        new = age < 4
        common = {
            "created_at": (datetime.now(UTC) - timedelta(days=age)).isoformat(),
            "instructions": NEW_PROMPT if new else OLD_PROMPT,
            "metadata": {"release": "2.0" if new else "1.0"},
            "references": [RETURNS, SHIPPING],
            "model_name": "gpt-4o",
            "latency_ms": 800 + 10 * age,
            "usage": {"input_tokens": 4000, "output_tokens": 1000},  # two cents
        }
        answer = "Postage costs $45." if new or age == 10 else RETURNS["content"]
        yield event(f"refund-{age}", **common, answer=answer)
        yield event(f"parcel-{age}", **common, answer=SHIPPING["content"], scenario_id="parcels")
        calls = [
            {"name": "find_order", "arguments": {}, "result": "Found."},
            {"name": "pay", "arguments": {}, "result": "Error: declined" if age < 2 else "Paid."},
        ]
        outcome = {"status": "timeout", "error": "Too slow."} if age == 0 else {}
        yield event(f"order-{age}", **common, answer="", tool_calls=calls, **outcome)
