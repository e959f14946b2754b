"""What the programs share: the exporter, as the manual sets it up, and a shop's one order."""

import os

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)

QUESTION = os.environ["QUESTION"]
POLICY = "Refunds are allowed within 30 days of delivery."


def lookup_order(order_id: str) -> dict:
    """Look up an order by its id."""
    if os.environ.get("ORDERS_DOWN"):
        raise RuntimeError("order service unavailable")
    return {"order_id": order_id, "delivered_days_ago": 12}
