import math

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from testbed.queues import frame, poisson, requests, slots
from tracekit.analysis import metrics
from tracekit.analysis.intervals import chunk_sample_of, sample_of


@given(st.lists(st.integers(0, 10**10), min_size=1, max_size=80))
def test_figures_agree_with_numpy_and_lie_inside_their_intervals(gaps_ns):
    due = np.arange(len(gaps_ns))
    rows = requests(due, due, due, longest_stall_ns=gaps_ns)
    chunks = frame("chunks", {"id": np.repeat(due, 3), "gap_ns": np.repeat(gaps_ns, 3)}).lazy()
    for sample, seen, error in (
        (sample_of(rows, metrics.stall_ms()), np.array(gaps_ns) / 1e6, 1e-9),
        (chunk_sample_of(chunks, rows, metrics.itl_ms()), np.repeat(gaps_ns, 3) / 1e6, 1e-4),
    ):
        summary = sample.summary()
        expected = [seen.mean(), *np.percentile(seen, [50, 90, 99])]
        assert [summary[name] for name in ("mean", "p50", "p90", "p99")] == pytest.approx(expected, error, 1e-6)
        for name, interval in summary["intervals"].items():
            assert interval is None or interval[0] - 1e-6 <= summary[name] <= interval[1] + 1e-6


def test_intervals_cover_the_truth_of_a_queue_whose_neighbours_are_alike():
    # In M/M/1, time in the system is exponential, with a mean of 1 / (10 - 7) s.
    truth = {"mean": 1000 / 3} | {name: -math.log(1 - p) * 1000 / 3 for name, p in metrics.PERCENTILES.items()}
    covered = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        intervals = sample_of(slots(poisson(rng, 7), rng.exponential(0.1, 2000)), metrics.e2e_ms()).summary()[
            "intervals"
        ]
        covered.append([low <= truth[name] <= high < 8 * truth[name] for name, (low, high) in intervals.items()])
    assert np.mean(covered, axis=0).min() >= 0.9


@pytest.mark.parametrize(("count", "few"), [(0, []), (19, ["p50", "p90", "p99"]), (100, ["p99"]), (1000, [])])
def test_a_percentile_needs_ten_samples_above_it(count, few):
    due = np.arange(count)
    assert sample_of(requests(due, due, due).head(count), pl.col("due_ns")).summary()["few_samples"] == few
