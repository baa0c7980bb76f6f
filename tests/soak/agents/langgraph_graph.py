"""A LangGraph graph that alternates between a model and its tools."""

import json
import sys

from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition


def double(a: int) -> int:
    """Doubles a number."""
    return 2 * a


model = ChatOpenAI(model="gpt-4.1").bind_tools([double], strict=True)
graph = StateGraph(MessagesState)
graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
graph.add_node("tools", ToolNode([double]))
graph.add_edge(START, "model")
graph.add_conditional_edges("model", tools_condition)
graph.add_edge("tools", "model")
messages = [("system", "Be brief."), ("user", json.load(sys.stdin)["prompt"])]
print(graph.compile().invoke({"messages": messages})["messages"][-1].text)
