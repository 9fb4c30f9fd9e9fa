"""A LangGraph RAG app is recorded whole, and replays in its order.

python -m tests.agents.test_rag FOLDER is the part that runs inside the network namespace.
"""

import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import tracekit
from tests.agents.apps import run_offline
from tracekit.jobs.serve import simulated_server

pytestmark = pytest.mark.agents

PACKAGES = ["langgraph==1.3.*", "langchain-openai", "httpx", "numpy"]


def test_each_question_is_embedded_reranked_and_answered_in_turn(tmp_path, sim_url):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "python"], check=True)
    subprocess.run([tmp_path / "python/bin/pip", "install", "-q", *PACKAGES], check=True)
    run_offline(tmp_path, "tests.agents.test_rag", tmp_path)
    trace = tracekit.read_trace(tmp_path / "trace.parquet")
    assert trace["status"].to_list() == ["ok"] * 29  # two batches of passages, and three users' three questions

    conversations = trace.filter(pl.len().over("session") > 1).partition_by("session")
    assert len(conversations) == 3
    for calls in conversations:
        assert calls["api"].to_list() == ["embeddings", "rerank", "chat"] * 3
        assert all(before in parents for before, parents in zip(calls["id"], calls["parents"][1:], strict=False))

    run = tracekit.load_run(tracekit.replay(trace, url=sim_url, speed="max", output=tmp_path / "run"))
    requests = run.requests.sort("id").collect()
    assert requests["status"].to_list() == ["ok"] * 29
    assert requests.select((pl.col("sent_ns") >= pl.col("end_ns").shift().over("session")).all()).item()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    app = [folder / "python/bin/python", "-P", Path(__file__).with_name("rag_app.py"), "reranker"]
    with simulated_server() as url:
        tracekit.record(folder / "trace.parquet", upstream=url, command=list(map(str, app)))
