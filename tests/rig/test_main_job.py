"""The main job on real vLLM and SGLang, held against each server's own /metrics."""

from collections import Counter
from urllib.request import urlopen

import polars as pl
import pytest
from prometheus_client.parser import text_string_to_metric_families

import tracekit

pytestmark = pytest.mark.rig

CACHED = {"vllm": "prefix_cache_hits_total", "sglang": "cached_tokens_total"}


def totals(url):
    """Each series summed over its labels, without the server's prefix."""
    with urlopen(f"{url}/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
    sums = Counter()
    for sample in (sample for family in families for sample in family.samples):
        sums[sample.name.partition(":")[2]] += sample.value
    return sums


def test_token_counts_and_mean_itl_are_the_servers_own(engine_url, tmp_path):
    trace = tmp_path / "chat.parquet"
    tracekit.record(trace, workload="chat", sessions=8, turns="3", output_tokens="40..120", seed=1)
    before = []

    def read_once_after_the_probes(_):
        before[:] = before or [totals(engine_url)]
        return False

    report = tracekit.replay(
        trace, url=engine_url, speed="max", concurrency=4, output=tmp_path / "run", stop_when=read_once_after_the_probes
    )
    served, run, figures = totals(engine_url) - before[0], tracekit.load_run(report.path), report.to_dict()
    sums = run.requests.select(pl.col("input_tokens", "output_tokens", "cached_tokens").sum()).collect().row(0)
    cached = served[CACHED[run.info.target.server]]

    assert figures["requests"]["ok"] == 24
    assert sums == (served["prompt_tokens_total"], served["generation_tokens_total"], cached)
    servers_itl_ms = 1000 * served["inter_token_latency_seconds_sum"] / served["inter_token_latency_seconds_count"]
    assert figures["itl_ms"]["mean"] == pytest.approx(servers_itl_ms, rel=0.03)
    assert figures["server"]["cache_hit_ratio"] == pytest.approx(figures["cache_hit_ratio"], abs=0.05)
    assert figures["verdict"]["workload"] == "faithful"
    assert [note["text"] for note in figures["notes"]] == []

    engine = run.info.target.engine
    assert (engine.ranks, engine.speculative, engine.separate_prefill, engine.cache_offload) == (1, False, False, False)
    assert engine.kv_tokens > run.info.target.context_tokens
    assert run.server.collect()["preemptions"].null_count() == 0
