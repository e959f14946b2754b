import os

import shop
from pydantic_ai import Agent
from pydantic_ai.models.instrumented import InstrumentationSettings

Agent.instrument_all(InstrumentationSettings(include_content=not os.environ.get("NO_CONTENT")))

agent = Agent("openai-chat:gpt-4o-mini", name="shop_agent", tools=[shop.lookup_order])
agent.run_sync(shop.QUESTION, conversation_id="c-1")
