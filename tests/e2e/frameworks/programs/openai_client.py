"""A tool loop written by hand, so its tool calls show only inside the messages."""

import json
import os

import shop
from openai import OpenAI
from opentelemetry import trace

if os.environ["INSTRUMENTATION"] == "openinference":
    from openinference.instrumentation.openai import OpenAIInstrumentor
else:
    from opentelemetry.instrumentation.openai_v2 import OpenAIInstrumentor

OpenAIInstrumentor().instrument()

client = OpenAI()
tools = [{"type": "function", "function": {"name": "lookup_order"}}]
messages = [{"role": "user", "content": shop.QUESTION}]
ids = {"session.id": "c-1", "user.id": "u-7"}
with trace.get_tracer("shop").start_as_current_span("POST /chat", attributes=ids):
    while True:
        reply = client.chat.completions.create(model="gpt-4o-mini", messages=messages, tools=tools)
        message = reply.choices[0].message
        messages.append(message.model_dump(exclude_none=True))
        if not message.tool_calls:
            break
        for call in message.tool_calls:
            order = shop.lookup_order(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(order)})
