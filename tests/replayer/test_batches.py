"""Embeddings and reranking, from a workload, a log and a recording, through to the run."""

import json
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import polars as pl
import pytest

import tracekit
from tests.replayer.scripted import Scripted
from tracekit.common.errors import InputError
from tracekit.jobs.serve import simulated_server
from tracekit.trace.read import read_trace
from tracekit.workloads import generate

APP = """
import json, os, urllib.request
def post(route, **body):
    urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + route, json.dumps(body).encode()).read()
question = "Why does it rain so much here?"
post("/embeddings", model="e", input=question)
post("/rerank", model="r", query=question, documents=["The hills are high. " * 20, {"text": "The sea is near."}])
post("/chat/completions", model="m", max_tokens=3, messages=[{"role": "user", "content": "Context. " + question}])
"""


@contextmanager
def tei():
    """Text Embeddings Inference: /rerank only, `texts`, a bare list in reply, and no counts."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            is_good = "texts" in body and all(isinstance(text, str) for text in body["texts"])
            self.send_response(404 if self.path != "/rerank" else 200 if is_good else 422)
            self.end_headers()
            if self.path == "/rerank" and is_good:
                bodies.append(body)
                self.wfile.write(b'[{"index": 0, "score": 0.5, "text": "an echo"}]')

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", bodies
        server.shutdown()


def replayed(trace, folder, **options):
    report = tracekit.replay(trace, output=folder, force=True, speed="max", concurrency=2, **options)
    return pl.read_parquet(folder / "requests").sort("id"), report


def test_retrieval_comes_before_each_message_and_takes_over_its_think_time(tmp_path):
    group = 'name = "g"\nturns = 2\nthink_time = "1s"\noutput_tokens = 1\nmessage_tokens = 10\n'
    retrieval = 'retrieval = { documents = 4, document_tokens = 90, time = "50ms" }'
    (path := tmp_path / "w.toml").write_text(f"rate = 1\nsessions = 1\n[[groups]]\n{group}{retrieval}")
    rows = read_trace(generate(path)[0])
    assert rows.select("api", "parents", "base", pl.col("think_ns") // 10**6).rows() == [
        *(("embeddings", [], None, None), ("rerank", [0], None, 0), ("chat", [1], None, 0)),
        *(("embeddings", [2], None, 1000), ("rerank", [3], None, 0), ("chat", [4], 2, 0)),
    ]
    assert rows["input_tokens"].to_list()[:2] == [10, pytest.approx(4 * (10 + 90), abs=2)]


def test_the_rag_preset_replays_in_order_at_its_lengths_with_no_vector_in_the_log(tmp_path, sim_url):
    run, _ = replayed(trace := generate("rag", sessions=2)[0], tmp_path / "run", url=sim_url, api="responses")
    assert run["status"].to_list() == ["ok"] * 6
    assert run["input_tokens"].to_list() == pytest.approx(trace["input_tokens"].to_list(), rel=0.02)
    for session in run.partition_by("session"):
        assert session.select("api", "batch_size").rows() == [("embeddings", 1), ("rerank", 20), ("responses", None)]
        assert (session["sent_ns"][1:] >= session["end_ns"][:-1]).all()
    bodies = pl.read_parquet(tmp_path / "run/chunks").filter(kind="body")["data"]
    assert len(bodies) == 4 and b"embedding" not in b"".join(bodies)


def test_an_app_on_three_servers_is_recorded_whole_and_replayed_on_others(tmp_path, sim_url):
    trace, bare = tmp_path / "trace.parquet", tmp_path / "bare.parquet"
    with simulated_server() as other, tei() as (tei_url, bodies):
        tracekit.record(output=trace, upstream=[sim_url, f"rerank={other}"], command=[sys.executable, "-c", APP])
        rows = read_trace(trace)
        assert rows.select("api", "parents").rows() == [("embeddings", []), ("rerank", [0]), ("chat", [1])]
        run, _ = replayed(trace, tmp_path / "run", url=[sim_url, f"r={tei_url}", f"m={other}"])
        assert run.select("status", "url").rows() == [("ok", f"{url}/v1") for url in (sim_url, tei_url, other)]
        assert bodies[-1]["texts"] == ["The hills are high. " * 20, "The sea is near."]
    tracekit.anonymize(trace, output=bare)
    run, _ = replayed(bare, tmp_path / "run", url=sim_url)
    assert run["batch_size"].to_list() == [1, 2, None]
    assert run["input_tokens"].to_list()[:2] == pytest.approx(rows["input_tokens"].to_list()[:2], abs=2)
    for source in (trace, bare):
        tracekit.export(source, output=tmp_path / "log.jsonl", format="jsonl", force=True)
        tracekit.import_trace(tmp_path / "log.jsonl", output=tmp_path / "again.parquet", force=True)
        assert read_trace(tmp_path / "again.parquet")["added"].list.len().to_list()[:2] == [1, 3]


def test_a_url_that_cannot_serve_is_refused(tmp_path, sim_url):
    trace = generate("rag", sessions=1)[0]
    with tei() as (url, _):
        for urls, why in (
            ([sim_url, f"embeddings={url}"], "does not serve embeddings"),
            ([sim_url, f"typo={url}"], "Name one of: embedder, embeddings, rerank, reranker"),
            ([f"{url}/rerank"], "No --url is for"),
        ):
            with pytest.raises(InputError, match=why):
                replayed(trace, tmp_path / "run", url=urls)


def test_a_server_for_chat_alone_gets_the_rest_and_the_run_says_so(tmp_path):
    def only_chat(call):
        return call.answer() if call.path == "/v1/chat/completions" else call.json({"error": "no route"}, 404)

    with Scripted(only_chat, probe_script=only_chat) as server:
        run, report = replayed(generate("rag", sessions=2, output_tokens=2)[0], tmp_path / "run", url=server.url)
    assert run.select("api", "status").rows() == [("chat", "ok")] * 2
    assert "2 rerank requests (--url rerank=URL sends those)" in str(report.to_dict()["notes"])


def test_embeddings_do_not_keep_the_workload_from_being_judged(tmp_path, sim_url):
    trace = tracekit.record(tmp_path / "rag.parquet", workload="rag", sessions=3, output_tokens=5)
    report = tracekit.replay(trace, url=sim_url, speed="max", output=tmp_path / "run")
    assert report.figures["verdict"]["workload"] == "faithful"
