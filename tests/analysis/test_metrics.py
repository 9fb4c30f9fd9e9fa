import math

import polars as pl
import pytest

from testbed.queues import requests
from tracekit.analysis import metrics
from tracekit.analysis.groups import split
from tracekit.analysis.metric_table import LATENCIES


def values(rows, metric):
    return rows.select(metric).to_series().to_list()


def test_gate_wait_and_lateness_are_in_ttft_from_due_and_not_in_ttft():
    rows = requests([1], [1.25], [2], released_ns=1_100_000_000, sent_ns=1_150_000_000, planned_ns=400_000_000)
    assert rows.select(
        metrics.gate_wait_ms(), metrics.lateness_ms(), metrics.ttft_ms(), metrics.ttft_from_due_ms(), metrics.slip_ms()
    ).row(0) == (100, 50, 100, 250, 600)
    assert values(rows, metrics.e2e_ms()) == [850]


@pytest.mark.parametrize(
    ("columns", "tpot_ms"),
    [
        ({"output_tokens": 12, "first_chunk_tokens": 4, "output_chunks": 3}, 10),
        ({"output_tokens": 105, "hidden_tokens": 100, "output_chunks": 5}, 20),
        ({"output_tokens": 18, "choices": 2}, 10),
        ({"output_tokens": 12, "output_chunks": 1}, None),
        ({"output_tokens": 1, "output_chunks": 2}, None),
        ({"output_tokens": None}, None),
    ],
)
def test_tpot_counts_the_streamed_tokens_of_one_choice_after_the_first_chunk(columns, tpot_ms):
    assert values(requests([0], [0.1], [0.18], **columns), metrics.tpot_ms()) == [tpot_ms]


def test_a_user_waits_for_ever_only_for_what_the_server_lost():
    rows = requests(
        [0] * 6,
        [0.1] * 6,
        [1] * 6,
        status=["ok", "failed", "skipped", "failed", "cancelled", "skipped"],
        error_kind=[None, "cut_stream", "parent_failed", "client_files", "interrupted", "run_ended"],
        first_token_ns=[10**8, 10**8, None, None, 10**8, None],
    )
    assert values(rows, LATENCIES["ttft"].user_ms) == [100, math.inf, math.inf, None, 100, None]
    assert values(rows, LATENCIES["e2e"].user_ms) == [1000, math.inf, math.inf, None, None, None]
    assert values(rows, LATENCIES["e2e"].waited_ms) == [None, None, None, None, 1000, 1000]
    assert values(rows, LATENCIES["e2e"].worst_ms) == [1000, math.inf, math.inf, math.inf, None, None]


def test_hit_ratio_weighs_by_tokens_and_is_null_without_counts():
    rows = requests([0, 1], [1, 2], [2, 3], input_tokens=[100, 900], cached_tokens=[100, None])
    assert values(rows, metrics.hit_ratio()) == [0.1]
    assert values(rows.tail(1), metrics.hit_ratio()) == [None]


def test_percentiles_reach_infinity_without_becoming_nan():
    column = pl.DataFrame({"ms": [1.0, 3, math.inf, math.inf, math.inf]})
    assert [values(column, metrics.percentile(pl.col("ms"), p))[0] for p in (0.125, 0.25, 0.3, 0.9)] == [
        *(2, 3, math.inf, math.inf)
    ]


def test_groups_come_in_numeric_order_with_unknown_last():
    rows = requests([0] * 5, [1] * 5, [2] * 5, input_tokens=[1024, None, 1023, 512, 64], turn=[10, 2, 1, 8, 7])
    assert {label: len(part) for label, part in split(rows, "input-length").items()} == {
        "64-127": 1,
        "512-1023": 2,
        "1024-2047": 1,
        "unknown": 1,
    }
    assert list(split(rows, "turn")) == ["1", "2", "7", "8-15"]
    assert list(split(rows.with_columns(cached_tokens=64), "uncached-length")) == [
        "0",
        "256-511",
        "512-1023",
        "unknown",
    ]


def test_the_smallest_of_very_many_groups_become_one():
    groups = split(requests([0] * 305, [1] * 305, [2] * 305, group=[*map(str, range(300)), *["z"] * 5]), "group")
    assert (len(groups), len(groups["z"]), list(groups)[-1], len(groups["all others"])) == (201, 5, "all others", 101)
