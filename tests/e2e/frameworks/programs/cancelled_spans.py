"""A tool that is cancelled, with its run or alone. The SDK's own exporter works beside ours."""

import asyncio
import json
from contextlib import suppress

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from agentaudit import AuditClient
from agentaudit.testing import capture

provider, exporter = TracerProvider(), InMemorySpanExporter()
provider.add_span_processor(AuditClient().span_processor())
provider.add_span_processor(SimpleSpanProcessor(exporter))
tracer = provider.get_tracer("shop")


async def tool(name, seconds):
    given = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.call.arguments": "{}"}
    with tracer.start_as_current_span(name, attributes=given):
        await asyncio.sleep(seconds)


async def chat(patience):
    with tracer.start_as_current_span("chat", attributes={"input.value": "Refund A1"}) as root:
        try:
            async with asyncio.timeout(patience):
                await tool("refund", 60)
        except TimeoutError:
            root.set_attribute("output.value", "Please try again.")
        except asyncio.CancelledError:
            await tool("undo", 0)
            raise


with capture() as events:
    asyncio.run(chat(0))
    with suppress(TimeoutError):
        asyncio.run(asyncio.wait_for(chat(None), 0.01))
    print(json.dumps([events, len(exporter.get_finished_spans())]))

    provider.add_span_processor(AuditClient().span_processor())  # as for a second server
    asyncio.run(tool("notify", 0))
