import shop
from langchain.agents import create_agent
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.tools import create_retriever_tool
from langchain_openai import ChatOpenAI
from openinference.instrumentation.langchain import LangChainInstrumentor

LangChainInstrumentor().instrument()


class PolicyRetriever(BaseRetriever):
    def _get_relevant_documents(self, query):
        return [Document(shop.POLICY, metadata={"source": "policy.pdf", "score": 0.91})]


search_policy = create_retriever_tool(PolicyRetriever(), "search_policy", "Search the policy.")
agent = create_agent(ChatOpenAI(model="gpt-4o-mini"), [search_policy, shop.lookup_order])
history = [("user", "Hello"), ("assistant", "How can I help?")]
agent.invoke(
    {"messages": [*history, ("user", shop.QUESTION)]},
    {"configurable": {"thread_id": "c-1"}, "metadata": {"user_id": "u-7"}},
)
