import math

import numpy as np
import polars as pl
import pytest

from testbed.queues import batching, even_chunks, poisson, requests, slots
from tracekit.analysis import metrics
from tracekit.analysis.intervals import chunk_sample_of
from tracekit.analysis.metric_table import JUDGED
from tracekit.analysis.slo import can_still_be_met, check_slos, parse_slos
from tracekit.common.errors import InputError

DUE = np.arange(100.0)


def check(rows, *texts):
    gaps = chunk_sample_of(even_chunks(rows).lazy(), rows.filter(metrics.is_ok()), metrics.itl_ms())
    return check_slos(rows, parse_slos(texts), gaps)


def ending_badly(count, status, kind, **columns):
    """TTFT is 100 ms and ITL 90 ms."""
    ends = {"status": ["ok"] * (100 - count) + [status] * count, "error_kind": [None] * (100 - count) + [kind] * count}
    return requests(DUE, DUE + 0.1, DUE + 1, **ends, **columns)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "ttft",
        "ttft<500",
        "ttft>5ms",
        "ttft_p100<1s",
        "speed<1s",
        "ttft<nanms",
        "ttft<-1s",
        "ttft<0ms",
        "goodput>95",
        "goodput<9%",
        "goodput>95%",
        "ttft<1e999s",
    ],
)
def test_a_bad_slo_is_refused(text):
    with pytest.raises(InputError, match="--slo"):
        parse_slos([text])


def test_slos_take_spaces_capitals_and_any_percentile():
    (slo,) = parse_slos("TTFT_p99.9 <= 1.5s")
    assert (slo.metric, slo.statistic, slo.sign, slo.limit) == ("ttft", "p99.9", "<=", 1500)


def test_slos_count_from_when_a_request_was_due():
    rows = requests([0], [0.6], [1], released_ns=5 * 10**8, sent_ns=5 * 10**8)
    assert [(result.value, result.met) for result in check(rows, "ttft_p50<500ms", "ttft_max<=600ms")] == [
        *((600, False), (600, True))
    ]


def test_failures_are_infinitely_slow():
    results = check(
        ending_badly(5, "failed", "http_500"), "ttft_p90<1s", "ttft_p99<1s", "tpot_mean<1s", "error_rate<5%"
    )
    assert [result.value for result in results] == [100, math.inf, math.inf, 0.05]
    assert [result.met for result in results] == [True, False, False, False]
    results = check(ending_badly(5, "failed", "http_500"), "itl_p90<1s", "itl_p99<1s")
    assert [result.value for result in results] == [90, math.inf]


def test_a_request_that_the_client_failed_to_send_is_unknown_and_so_a_miss():
    results = check(ending_badly(5, "failed", "client_ports"), "ttft_p99<1s", "ttft<1s", "error_rate<1%")
    assert [(result.met, result.unknown) for result in results] == [(False, 5)] * 3


def test_an_interrupted_request_misses_only_if_it_had_already_waited_too_long():
    rows = ending_badly(
        5, "cancelled", "interrupted", first_token_ns=[*((DUE[:95] + 0.1) * 1e9).astype(int).tolist(), *[None] * 5]
    )
    assert [result.value for result in check(rows, "ttft<2s", "ttft<500ms", "ttft_max<500ms")] == [1, 0.95, 1000]


def test_every_request_must_be_within_a_bound_unless_goodput_allows_fewer():
    rows = requests(DUE, DUE + np.where(DUE >= 96, 0.9, 0.1), DUE + 1)
    assert [(result.value, result.met) for result in check(rows, "ttft<500ms")] == [(0.96, False)]
    assert [result.met for result in check(rows, "ttft<500ms", "goodput>95%")] == [True, True]
    assert [result.met for result in check(rows, "ttft<500ms", "goodput>0.97")] == [False, False]


def test_the_worst_window_is_where_the_slow_requests_are():
    rows = requests(DUE, DUE + np.where(DUE >= 90, 0.9, 0.1), DUE + 1)
    each, whole = check(rows, "ttft<500ms", "ttft_mean<500ms")
    assert each.worst_window == pytest.approx({"from_s": 49.5, "to_s": 99, "value": 0.8})
    assert whole.worst_window["value"] == pytest.approx(260)


def test_an_slo_on_a_latency_that_is_unknown_is_missed():
    (result,) = check(requests([0], [0], [1], first_token_ns=None), "ttft_p99<1s")
    assert (result.value, result.met, result.unknown) == (math.inf, False, 1)


def test_a_log_that_lacks_requests_meets_no_slo():
    (result,) = check_slos(requests(DUE, DUE + 0.1, DUE + 1), parse_slos("ttft_p50<1s"), is_whole=False)
    assert (result.value, result.met) == (100, False)


def test_a_run_is_past_saving_once_too_many_were_slow():
    five_slow = requests(DUE, DUE + np.where(DUE >= 95, 0.9, 0.1), DUE + 1)
    for texts in (["ttft_p99<500ms"], ["ttft<500ms", "goodput>99%"]):
        assert [can_still_be_met(five_slow, parse_slos(texts), to_come) for to_come in (300, 500)] == [False, True]


def _later(*names):
    return {name: pl.col(name) + 300_000_000 for name in names}


_TOKEN_TIMES = ("first_token_ns", "first_answer_ns", "last_token_ns")
HARMS = {
    "fails": {"status": pl.lit("failed"), "error_kind": pl.lit("http_500")},
    "fails on this side": {"status": pl.lit("failed"), "error_kind": pl.lit("client_ports")},
    "is skipped": {"status": pl.lit("skipped"), "error_kind": pl.lit("parent_failed")},
    "is not streamed": dict.fromkeys([*_TOKEN_TIMES, "longest_stall_ns"]) | {"output_chunks": 0},
    "never answers": {"first_answer_ns": None},
    "has no usage": {"output_tokens": None},
    "is buffered": {"buffered": True, "tpot_ns": None},
    "is delayed": _later(*_TOKEN_TIMES, "end_ns"),
}


def _some_run(rng, kind):
    """`kind` is a count of slots, or 0 for a batching engine."""
    due, tokens = poisson(rng, 8, 90), rng.integers(3, 60, 90)
    if not kind:
        rows = batching(due, tokens)
    else:
        rows = slots(due, rng.exponential(0.1 * kind, 90), kind, output_tokens=tokens, output_chunks=tokens)
    stall = (pl.col("end_ns") - pl.col("first_token_ns")) // (pl.col("output_chunks") - 1)
    return rows.with_columns(longest_stall_ns=stall, buffered=pl.lit(None, pl.Boolean), tpot_ns=0.0)


@pytest.mark.parametrize("harm", HARMS)
def test_harm_to_any_requests_never_turns_a_missed_slo_into_a_met_one(harm):
    rng = np.random.default_rng(list(HARMS).index(harm))
    for kind in rng.permutation([1, 8, 0])[:2].tolist():
        rows = _some_run(rng, kind)
        # Each limit is just under what the run achieved, so the least help would show.
        names = [f"{name}_{statistic}" for name in JUDGED for statistic in ("mean", "p90")]
        achieved = check(rows, *(f"{name}<1ms" for name in names))
        missed = [f"{name}<{result.value * 0.999:.6f}ms" for name, result in zip(names, achieved, strict=True)]
        missed += [f"{name}<{rows.select(JUDGED[name].ms.quantile(0.8)).item():.6f}ms" for name in ("ttft", "tpot")]
        missed.append("goodput>90%")
        slowest = pl.any_horizontal(ms > ms.quantile(0.6) for ms in (metrics.ttft_ms(), metrics.tpot_ms()))
        for chosen in (slowest, pl.lit(pl.Series(rng.random(90) < 0.2))):
            changes = {name: pl.when(chosen).then(value).otherwise(name) for name, value in HARMS[harm].items()}
            assert [result.slo for result in check(rows.with_columns(**changes), *missed) if result.met] == []
