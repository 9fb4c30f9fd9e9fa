"""A LangGraph RAG app: it indexes its passages, and then several users each ask it questions in turn.

It needs langgraph and langchain-openai. Every call goes to OPENAI_BASE_URL, with no header that names a session.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from langgraph.checkpoint.memory import MemorySaver
from langgraph.graph import START, MessagesState, StateGraph

USERS, QUESTIONS = 3, 3
TOWNS = ("Aberly", "Brindle", "Corvane", "Dunmere", "Eskwater", "Farrow")
TOPICS = ("harbour", "railway", "market", "library")
PASSAGES = [
    f"The {topic} of {town} opened in {1800 + 7 * at + 31 * number}. It is busiest in summer, and shuts on holidays."
    for at, town in enumerate(TOWNS)
    for number, topic in enumerate(TOPICS)
]


class State(MessagesState):
    question: str
    passages: list[str]


def build(store, model):
    def retrieve(state):
        return {"passages": [found.page_content for found in store.similarity_search(state["question"], k=8)]}

    def rerank(state):
        body = {"model": sys.argv[1], "query": state["question"], "documents": state["passages"], "top_n": 3}
        ranked = httpx.post(f"{os.environ['OPENAI_BASE_URL']}/rerank", json=body, timeout=60).raise_for_status().json()
        return {"passages": [state["passages"][result["index"]] for result in ranked["results"]]}

    def answer(state):
        asked = ("user", "\n".join([*state["passages"], f"Question: {state['question']}"]))
        return {"messages": [asked, model.invoke([("system", "Answer from the passages."), *state["messages"], asked])]}

    graph = StateGraph(State).add_sequence([retrieve, rerank, answer]).add_edge(START, "retrieve")
    return graph.compile(checkpointer=MemorySaver())


def main():
    store = InMemoryVectorStore(OpenAIEmbeddings(model="embedder", check_embedding_ctx_length=False, chunk_size=16))
    store.add_texts(PASSAGES)
    app = build(store, ChatOpenAI(model="smollm", max_tokens=24, streaming=True, stream_usage=True))

    def converse(user):
        for topic in TOPICS[:QUESTIONS]:
            question = f"When did the {topic} of {TOWNS[user]} open?"
            app.invoke({"question": question}, {"configurable": {"thread_id": user}})

    with ThreadPoolExecutor(USERS) as users:
        list(users.map(converse, range(USERS)))


if __name__ == "__main__":
    main()
