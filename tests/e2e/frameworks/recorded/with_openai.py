import json

import shop
from openai import OpenAI
from shop import INSTRUCTIONS, QUESTION, record, show

client = OpenAI()
chat = client.chat.completions
model = "gpt-4o-mini"
asked = [{"role": "user", "content": QUESTION}]
tools = [{"type": "function", "function": {"name": n}} for n in ("search_policy", "lookup_order")]

record("chat", chat.create(model=model, messages=asked))
record("chat json", chat.create(model=model, messages=asked).model_dump(mode="json"))
record("chat refusal", chat.create(model=model, messages=[{"role": "user", "content": "REFUSE"}]))
record("chat structured", chat.parse(model=model, messages=asked, response_format=shop.Verdict))
show("chat stream", chat.create(model=model, messages=asked, stream=True))
show("chat left", chat.create(model=model, messages=asked, stream=True), leave_after=4)

messages = [{"role": "system", "content": INSTRUCTIONS}]
for question in ("Hello", "PARALLEL"):
    messages.append({"role": "user", "content": question})
    while True:
        message = chat.create(model=model, messages=messages, tools=tools).choices[0].message
        messages.append(message)
        if not message.tool_calls:
            break
        for call in reversed(message.tool_calls):
            found = getattr(shop, call.function.name)(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(found)})
record("message list", messages)

responses = client.responses
record("responses", responses.create(model=model, input=QUESTION))
record("responses refusal", responses.create(model=model, input="REFUSE"))
record("responses structured", responses.parse(model=model, input="?", text_format=shop.Verdict))
show("responses stream", responses.create(model=model, input=QUESTION, stream=True))
show("responses left", responses.create(model=model, input=QUESTION, stream=True), leave_after=5)
