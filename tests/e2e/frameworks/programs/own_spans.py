"""A program's own spans, through the processor. Each line of input lets it take a step."""

import json
import sys

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider

from agentaudit import AuditClient
from agentaudit.testing import capture

provider = TracerProvider(resource=Resource({"service.name": "shop"}))
provider.add_span_processor(AuditClient().span_processor())
tracer = provider.get_tracer("shop")


def refund(wait):
    with tracer.start_as_current_span("chat") as root:
        root.set_attributes({"input.value": "Refund A1", "user.id": "ann"})
        with tracer.start_as_current_span("refund") as span:
            span.set_attribute("gen_ai.operation.name", "execute_tool")
            span.set_attribute("gen_ai.tool.call.arguments", json.dumps({"note": sys.argv[1]}))
            wait()
        root.set_attribute("output.value", "Refunded.")


with capture() as events:
    refund(lambda: None)
print(json.dumps(events), flush=True)
refund(input)
