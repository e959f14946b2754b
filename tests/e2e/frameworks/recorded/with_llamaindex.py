import asyncio
import os

import shop
from llama_index.core import Settings, SummaryIndex
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.llms import ChatMessage
from llama_index.core.schema import TextNode
from llama_index.core.tools import FunctionTool
from llama_index.llms.openai import OpenAI
from shop import QUESTION, record

Settings.llm = llm = OpenAI("gpt-4o-mini", api_base=os.environ["OPENAI_BASE_URL"])
Settings.tokenizer = str.split
index = SummaryIndex([TextNode(text=shop.POLICY, metadata={"file_name": "policy.pdf"})])

record("llamaindex model", llm.chat([ChatMessage(QUESTION)]))
record("llamaindex query", index.as_query_engine().query(QUESTION))
record("llamaindex chat", index.as_chat_engine(chat_mode="context").chat(QUESTION))
streamed = index.as_query_engine(streaming=True).query(QUESTION)
record("llamaindex unfinished", streamed)
record("llamaindex stream", streamed.get_response())


async def main():
    agent = FunctionAgent(llm=llm, tools=[shop.search_policy, shop.lookup_order])
    record("llamaindex agent", await agent.run(QUESTION))
    failing = FunctionTool.from_defaults(shop.broken_lookup, name="lookup_order")
    record("llamaindex tool error", await FunctionAgent(llm=llm, tools=[failing]).run(QUESTION))


asyncio.run(main())
