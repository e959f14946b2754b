import shop
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.documents import Document
from langchain_core.load import dumpd
from langchain_core.output_parsers import StrOutputParser
from langchain_core.runnables import RunnableLambda, RunnablePassthrough
from langchain_core.tools import StructuredTool, ToolException, tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from shop import QUESTION, record, show

llm = ChatOpenAI(model="gpt-4o-mini", stream_usage=True)
documents = [Document(shop.POLICY, metadata={"source": "policy.pdf"})]
asked = {"messages": [("user", QUESTION)]}


@tool(response_format="content_and_artifact")
def search_policy(query: str):
    """Search the policy."""
    return shop.POLICY, documents


def refuse(order_id: str):
    """Look up an order by its id."""
    raise ToolException("order service unavailable")


record("langchain", llm.invoke(QUESTION))
record("langchain responses", ChatOpenAI(model="m", use_responses_api=True).invoke(QUESTION))
record(
    "langchain structured", llm.with_structured_output(shop.Verdict, include_raw=True).invoke("?")
)
show("langchain stream", llm.stream(QUESTION))
show("langchain left", llm.stream(QUESTION), leave_after=4)
chain = RunnablePassthrough.assign(context=lambda _: documents).assign(
    answer=RunnableLambda(lambda state: state["input"]) | llm | StrOutputParser()
)
record("langchain chain", chain.invoke({"input": QUESTION}))

tools = [search_policy, shop.lookup_order]
thread = {"configurable": {"thread_id": "1"}}
agent = create_agent(llm, tools, checkpointer=InMemorySaver())
agent.invoke({"messages": [("system", shop.INSTRUCTIONS), ("user", "Hello")]}, thread)
state = agent.invoke(asked, thread)
record("langgraph", state)
record("langgraph json", dumpd(state))
record("langgraph snapshot", agent.get_state(thread))
record("langgraph v2", agent.invoke(asked, thread, version="v2"))
show("langgraph stream", agent.stream(asked, thread, stream_mode="messages"))

failing = StructuredTool.from_function(refuse, name="lookup_order", handle_tool_error=True)
record("langgraph tool error", create_agent(llm, [failing]).invoke(asked))
record("langgraph structured", create_agent(llm, response_format=shop.Verdict).invoke(asked))

approval = HumanInTheLoopMiddleware({"lookup_order": True})
agent = create_agent(llm, [shop.lookup_order], middleware=[approval], checkpointer=InMemorySaver())
record("langgraph paused", agent.invoke(asked, thread))
approved = Command(resume={"decisions": [{"type": "approve"}]})
record("langgraph resumed", agent.invoke(approved, thread))
