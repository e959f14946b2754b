"""The agent's tools, and the record of a call to one."""

import time
import tomllib
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from agentaudit.demo.languages import WORDING

RETURN_DAYS = 30
LABEL_FEES = {"USD": 6, "CNY": 15}

Fields = dict[str, Any]

ORDERS = tomllib.loads(Path(__file__).with_name("orders.toml").read_text("utf-8"))


class Shop:
    """The order system. For a sample run, `now` is in the past, and the system may be down."""

    def __init__(self, language: str, now: datetime | None = None, is_down: bool = False) -> None:
        self.orders = dict(ORDERS)
        self._language = language
        self._says = WORDING[language]["tools"]
        self._now = now or datetime.now(UTC)
        self.is_down = is_down

    def look_up_order(self, order_id: str) -> Fields:
        order = self._order(order_id)
        days = order.get("days_since_delivery")
        status = self._says["in_transit" if days is None else "delivered"]
        found = {"order_id": order_id, **order[self._language], "status": status}
        if days is not None:
            found["delivered_on"] = f"{self._now - timedelta(days=days):%Y-%m-%d}"
        return found

    def quote_refund(self, order_id: str) -> Fields:
        order = self._order(order_id)
        days = order.get("days_since_delivery")
        if days is None or days > RETURN_DAYS:
            return {"eligible": False, "days_since_delivery": days}
        price, currency = order[self._language]["price"], order[self._language]["currency"]
        fee = LABEL_FEES[currency]
        return {"refund": price - fee, "label_fee": fee, "currency": currency}

    def _order(self, order_id: str) -> Fields:
        if self.is_down:
            raise TimeoutError(self._says["unavailable"])
        if order_id not in self.orders:
            raise LookupError(self._says["no_order"].format(order_id=order_id))
        return dict(self.orders[order_id])


def pay_refund(order_id: str, amount: int, to_account: str = "") -> Fields:
    """The tool that acts. The shop is made up, so no money moves."""
    return {"refunded": amount}


def call(tool: Callable[..., Fields], name: str = "", /, **arguments: Any) -> Fields:
    """Run a tool, and describe the call in a shape that the audit page draws on a timeline."""
    started_at, started = datetime.now(UTC), time.perf_counter()
    try:
        result, error = tool(**arguments), None
    except (LookupError, TimeoutError) as failure:
        result, error = None, str(failure)
    return {
        "name": name or tool.__name__,
        "arguments": arguments,
        "result": result,
        "error": error,
        "started_at": started_at.isoformat(),
        "duration_ms": round((time.perf_counter() - started) * 1000, 2),
    }
