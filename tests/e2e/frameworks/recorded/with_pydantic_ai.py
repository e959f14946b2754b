import pydantic_core
import shop
from pydantic_ai import Agent, DeferredToolRequests, ModelRetry, Tool
from shop import INSTRUCTIONS, QUESTION, record

MODEL = "openai-chat:gpt-4o-mini"


def refuse(order_id: str) -> dict:
    raise ModelRetry("order service unavailable")


agent = Agent(MODEL, instructions=INSTRUCTIONS, tools=[shop.search_policy, shop.lookup_order])
result = agent.run_sync(QUESTION, message_history=agent.run_sync("Hello").all_messages())
record("pydantic-ai", result)
record("pydantic-ai json", pydantic_core.to_jsonable_python(result))
record("pydantic-ai messages", result.all_messages())

streamed = agent.run_stream_sync(QUESTION)
streamed.get_output()
record("pydantic-ai stream", streamed)

failing = Tool(refuse, name="lookup_order")
record("pydantic-ai tool error", Agent(MODEL, tools=[failing]).run_sync(QUESTION))
record("pydantic-ai structured", Agent(MODEL, output_type=shop.Verdict).run_sync(QUESTION))

careful = Tool(shop.lookup_order, requires_approval=True)
agent = Agent(MODEL, tools=[careful], output_type=[str, DeferredToolRequests])
paused = agent.run_sync(QUESTION)
record("pydantic-ai paused", paused)
approved = paused.output.build_results(approve_all=True)
resumed = agent.run_sync(message_history=paused.all_messages(), deferred_tool_results=approved)
record("pydantic-ai resumed", resumed)
