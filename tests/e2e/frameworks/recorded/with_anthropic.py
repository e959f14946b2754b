import json
import os

import shop
from anthropic import Anthropic
from shop import QUESTION, record, show

client = Anthropic(base_url=os.environ["OPENAI_BASE_URL"].removesuffix("/v1"), api_key="none")
request = {"model": "claude", "max_tokens": 99, "messages": [{"role": "user", "content": QUESTION}]}

record("anthropic", client.messages.create(**request))
record("anthropic json", client.messages.create(**request).model_dump(mode="json"))
with client.messages.stream(**request) as stream:
    show("anthropic stream", stream)
show("anthropic left", client.messages.create(**request, stream=True), leave_after=12)

tools = [{"name": name, "input_schema": {}} for name in ("search_policy", "lookup_order")]
messages = [{"role": "user", "content": "PARALLEL"}]
while True:
    reply = client.messages.create(**request | {"messages": messages}, tools=tools)
    messages.append({"role": "assistant", "content": reply.content})
    results = [
        {
            "type": "tool_result",
            "tool_use_id": block.id,
            "content": json.dumps(getattr(shop, block.name)(**block.input)),
        }
        for block in reply.content
        if block.type == "tool_use"
    ]
    if not results:
        break
    messages.append({"role": "user", "content": results})
record("anthropic list", {"system": shop.INSTRUCTIONS, "messages": messages})
