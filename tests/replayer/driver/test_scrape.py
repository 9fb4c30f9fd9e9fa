"""The server's own figures are right, or absent."""

import itertools

import pytest

from tests.replayer.scripted import Scripted
from tracekit.replayer.driver.prometheus import MetricsPage
from tracekit.run.schema import EngineInfo


def page(hits, waiting=1):
    return f"vllm:num_requests_waiting {waiting}\nvllm:prefix_cache_hits_total {hits}\n".encode()


def test_figures_are_summed_over_engines_and_not_over_priorities():
    text = """
vllm:num_requests_waiting{engine="0"} 2
vllm:num_requests_waiting{engine="1"} 3
vllm:num_requests_waiting_by_reason{reason="x"} 5
vllm:kv_cache_usage_perc{engine="0"} 0.2
vllm:kv_cache_usage_perc{engine="1"} 0.4
vllm:num_requests_waiting{engine="2"} NaN
vllm:kv_cache_usage_perc{engine="2"} +Inf
vllm:num_preemptions_total{engine="0"} 4
sglang:num_running_reqs{priority=""} 7
sglang:num_running_reqs{priority="1"} 7
"""
    text += f"vllm:prefix_cache_hits_total {10**400}"
    assert MetricsPage(text).figures() == pytest.approx({"waiting": 5, "kv_usage": 0.3, "running": 7, "preemptions": 4})


@pytest.mark.parametrize("mark", ":_")
def test_each_data_parallel_rank_counts_once_whatever_its_other_ranks(mark):
    ranks = [(0, 0, 0, 3), (0, 1, 0, 3), (0, 0, 1, 2), (1, 10, 0, 0), (1, 2, 0, 5)]
    text = "".join(
        f'sglang{mark}num_queue_reqs{{dp_rank="{dp}",tp_rank="{tp}",pp_rank="{pp}"}} {value}\n'
        for dp, tp, pp, value in ranks
    )
    assert MetricsPage(text).figures() == {"waiting": 8}


def test_a_counter_that_sglang_has_not_yet_listed_is_zero():
    figures = MetricsPage("sglang:prompt_tokens_total 9\nsglang:page_size 1\n").figures()
    assert figures == {"cache_query_tokens": 9, "cache_hit_tokens": 0, "preemptions": 0}


def test_vllm_says_how_its_engine_is_set_up():
    config = 'vllm:cache_config_info{block_size="16",num_gpu_blocks="100",kv_offloading_size="None",engine="%d"} 1\n'
    text = config % 0 + config % 1 + "vllm:spec_decode_num_drafts_total 0\n"
    assert MetricsPage(text).engine() == EngineInfo(
        ranks=2, kv_tokens=1600, block_tokens=16, speculative=True, separate_prefill=False, cache_offload=False
    )


@pytest.mark.parametrize("steady_readings", [0, 7], ids=["before the run", "during it"])
def test_readings_from_one_replica_after_another_are_left_out(replay, steady_readings):
    with Scripted() as router:
        replicas = itertools.cycle([page(10), page(900)])
        router.pages["/metrics"] = itertools.chain([page(500)] * steady_readings, replicas)
        run = replay({}, router.url)
    assert run.server.collect().is_empty()
    assert "--metrics-url" in next(note["text"] for note in run.report.to_dict()["notes"] if note["kind"] == "metrics")


def test_metrics_urls_are_each_read_and_get_no_key(replay, monkeypatch):
    monkeypatch.setenv("TRACEKIT_API_KEY", "sk-for-the-router")
    with Scripted() as router, Scripted() as replicas:
        replicas.pages = {"/metrics": itertools.repeat(page(1, 3)), "/b/stats": itertools.repeat(page(2, 4))}
        run = replay({}, router.url, metrics_url=[replicas.url, f"{replicas.url}/b/stats"])
    readings = set(run.server.select("url", "waiting").collect().rows())
    assert readings == {(f"{replicas.url}/metrics", 3), (f"{replicas.url}/b/stats", 4)}
    assert {headers["Authorization"] for _, headers in replicas.gets} == {None}
