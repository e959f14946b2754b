"""killed_agent.py FRAMEWORK EFFECTS_FILE: runs that end in each way, recorded in each way.

Each tool notes its side effect in the file. Each run has a process of its own, to be killed in.
"""

import asyncio
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from agentaudit import AuditClient

framework, effects = sys.argv[1:]
if framework == "langgraph":
    from langchain.agents import create_agent
    from langchain_core.runnables import RunnableConfig as Context
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI
    from openinference.instrumentation.langchain import LangChainInstrumentor

    instrument = LangChainInstrumentor().instrument

    def ask(question, tools):
        agent = create_agent(ChatOpenAI(model="gpt-4o-mini"), list(map(tool, tools)))
        return agent.invoke({"messages": [("user", question)]})

elif framework == "agents":
    import agents
    from agents import RunContextWrapper as Context
    from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor

    agents.set_trace_processors([])
    instrument = OpenAIAgentsInstrumentor().instrument

    def ask(question, tools):
        tools = [agents.function_tool(one, failure_error_function=None) for one in tools]
        agent = agents.Agent("Shop", model="gpt-4o-mini", tools=tools)
        return asyncio.run(agents.Runner.run(agent, question))

else:
    from pydantic_ai import Agent
    from pydantic_ai import RunContext as Context

    instrument = Agent.instrument_all

    def ask(question, tools):
        return Agent("openai-chat:gpt-4o-mini", tools=tools).run_sync(question)


def run(way, ending):
    audit, question = AuditClient(), f"{framework} {way} {ending}"

    def note(name):
        with Path(effects).open("a") as file:
            file.write(f"{question}: {name}\n")

    def search_policy(context: Context, query: str) -> None:
        """Search the policy."""
        note("search_policy")

    def lookup_order(order_id: str, verbose: bool = False) -> dict:
        """Look up an order by its id."""
        note("lookup_order")
        if ending == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if ending == "raises":
            raise RuntimeError("order service unavailable")
        return {"order_id": order_id}

    if way == "decorator":
        with suppress(Exception), audit.run("shop", "Shop", question) as block:
            block.result = ask(question, [audit.tool(search_policy), audit.tool(lookup_order)])
    else:
        provider = TracerProvider()
        provider.add_span_processor(audit.span_processor())
        trace.set_tracer_provider(provider)
        instrument()
        with suppress(Exception):
            ask(question, [search_policy, lookup_order])


for way in ("decorator", "spans"):
    for ending in ("ends", "raises", "killed"):
        if not os.fork():
            run(way, ending)
            os._exit(0)
        os.wait()
