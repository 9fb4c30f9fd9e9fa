import numpy as np
import polars as pl
import pytest

from testbed.queues import requests
from tracekit.analysis.verdict.workload import judge_workload
from tracekit.run.schema import EngineInfo, RunInfo, TargetInfo, TraceInfo

DUE, ID = np.arange(40.0), pl.col("id")
AS_TRACED = {"input_tokens": 1000, "asked_input_tokens": 1000, "output_tokens": 100, "recorded_output_tokens": 100}
AS_TRACED |= {"output_chunks": 100, "cached_tokens": 0, "ideal_cached_tokens": 0}


def judged(columns, target=None, **trace):
    info = RunInfo(
        options={"output_length": "recorded"},
        target=TargetInfo(urls=[], **target or {}),
        trace=TraceInfo(name="t", digest="", requests=40, duration_ns=0, **trace),
    )
    return judge_workload(requests(DUE, DUE + 0.1, DUE + 0.5, **AS_TRACED | columns), info)


def kinds(verdict):
    return [kind for kind, _ in verdict.notes]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({}, "faithful"),
        ({"input_tokens": 28, "asked_input_tokens": 20}, "faithful"),  # the salt
        ({"input_tokens": 900}, "differs"),
        ({"input_tokens": 1100}, "differs"),
        ({"output_tokens": 90}, "differs"),
        ({"output_tokens": 110}, "differs"),
        ({"output_tokens": 5, "tokens_source": "estimate"}, "differs"),
        ({"cached_tokens": 500}, "differs"),
        ({"cached_tokens": 500, "recorded_cached_tokens": 500}, "faithful"),
        ({"ideal_cached_tokens": 900}, "faithful"),  # to miss is the server's own affair
        ({"tokens_source": "estimate"}, None),
        ({"recorded_output_tokens": None}, None),
        ({"status": pl.when(ID < 20).then(pl.lit("failed")).otherwise(pl.lit("ok"))}, None),
    ],
)
def test_the_verdict(columns, expected):
    assert judged(columns).verdict == expected


def test_a_trace_with_estimated_counts_is_judged_only_where_it_is_far_off():
    verdicts = [judged({"input_tokens": tokens}, estimated_tokens=True).verdict for tokens in (1000, 1200, 2000)]
    assert verdicts == ["faithful", None, "differs"]


def test_another_tokenizer_is_not_taken_for_cut_prompts():
    traced = 200 * (ID + 1)
    smaller = judged({"asked_input_tokens": traced, "input_tokens": traced * 7 // 10}, generated_prompts=False)
    assert kinds(smaller) == ["drift"]
    cut = {"asked_input_tokens": traced, "input_tokens": traced.clip(upper_bound=4096)}
    assert judged(cut, generated_prompts=False).figures["cut_prompts"] == 16  # from 5,000 tokens up
    assert judged(cut, {"context_tokens": 32768}).figures["cut_prompts"] == 0


def test_the_cache_is_not_called_warm_when_a_later_request_reached_the_server_first():
    ideal, cached = (pl.when(ID.eq(first)).then(0).otherwise(900) for first in (0, 3))
    assert judged({"ideal_cached_tokens": ideal, "cached_tokens": cached}).warm_at_start is False
    assert judged({"ideal_cached_tokens": 0, "cached_tokens": 900}).warm_at_start is True


def test_merged_tokens_are_not_taken_for_speculative_decoding():
    assert kinds(judged({"output_chunks": 30}, {"server": "vllm"})) == []
    assert kinds(judged({}, {"server": "vllm", "engine": EngineInfo(speculative=True)})) == ["decode"]
