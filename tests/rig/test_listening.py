"""Listening to real vLLM. These need tcpdump and the right to capture, and the agent needs ip, unshare and npm."""

import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import tracekit
from testbed.namespaces import AS_SERVER
from tests.agents.apps import install
from tracekit.recorder.sniffer.pcap import PacketSplitter
from tracekit.run.read import open_run
from tracekit.trace.read import read_trace

pytestmark = [pytest.mark.rig, pytest.mark.timeout(1500)]

ROOT = Path(__file__).parents[2]
TIMES = pl.col("^.*_ns$")
PRODUCTION = """
rate = 2
duration = "50s"

[[groups]]
name = "chat"
turns = "1..4"
message_tokens = "100..600"
output_tokens = "40..160"
think_time = "2s+-1s"
prefixes = [{ tokens = 500, count = 3 }]

[[groups]]
name = "documents"
rate = 0.1
input_tokens = "8000..12000"
output_tokens = 30
"""


def test_an_agent_across_a_veth_pair_is_heard_as_the_proxy_records_it(tmp_path, vllm_url):
    # The namespace starts an engine of its own, and has no route out: the fixture has installed it.
    subprocess.run([*AS_SERVER, sys.executable, "-m", "tests.rig.veth", tmp_path, install()], cwd=ROOT, check=True)
    capture = tmp_path / "ethernet.pcap"
    assert max(len(frame) for _, _, frame in PacketSplitter().feed(capture.read_bytes())) == 1514
    tracekit.import_trace(capture, tmp_path / "file.parquet", run=tmp_path / "file")

    trace, run = read_trace(tmp_path / "proxy.parquet"), open_run(tmp_path / "proxy")
    assert trace.height >= 6 and trace["parents"].list.len().sum() >= 5
    for name in ("wire", "file"):
        heard = open_run(tmp_path / name)
        assert read_trace(tmp_path / f"{name}.parquet").drop(TIMES).equals(trace.drop(TIMES))
        assert heard.requests.drop(TIMES).collect().equals(run.requests.drop(TIMES).collect())
        assert heard.chunks.drop(TIMES).collect().equals(run.chunks.drop(TIMES).collect())


def test_listen_explain_fit_predict_and_check(tmp_path, vllm_url):
    (tmp_path / "production.toml").write_text(PRODUCTION)
    users = tracekit.record(tmp_path / "users.parquet", workload=tmp_path / "production.toml")
    traffic = [sys.executable, "-m", "tracekit", "replay", str(users), "--url", vllm_url, "-o", str(tmp_path / "users")]
    heard, port = tmp_path / "heard", int(vllm_url.rpartition(":")[2])
    trace = tracekit.record(tmp_path / "heard.parquet", sniff=port, no_text=True, run=heard, command=traffic)

    own, listened = (tracekit.report(run).figures for run in (tmp_path / "users", heard))
    assert listened["verdict"]["client"] == "ok"
    assert 0 <= listened["requests"]["ok"] - own["requests"]["ok"] <= 20  # the replay's probes are traffic too
    assert listened["tpot_ms"]["p50"] == pytest.approx(own["tpot_ms"]["p50"], rel=0.02)

    causes = {one["cause"]: one["share"] for one in tracekit.explain(heard).figures["causes"]}
    assert causes.get("own_prefill", 0) + causes.get("other_prefill", 0) > 0.5, "the documents are to blame"

    tracekit.fit(heard, output=tmp_path / "twin.json")
    predicted = tracekit.replay(trace, twin=tmp_path / "twin.json", scale=2, output=tmp_path / "predicted").figures
    real = tracekit.replay(trace, url=vllm_url, scale=2, output=tmp_path / "real").figures
    assert real["verdict"]["workload"] == "faithful"
    for figure, tolerance in (("tpot_ms", 0.1), ("e2e_ms", 0.1), ("ttft_ms", 0.25)):
        assert predicted[figure]["p50"] == pytest.approx(real[figure]["p50"], rel=tolerance)
