import math

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from testbed.queues import frame, poisson, requests, slots
from tracekit.analysis import metrics
from tracekit.analysis.intervals import chunk_sample_of, intervals_hold, sample_of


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


def _misses(rate, seeds):
    """For each run of an M/M/1 queue, which intervals miss the truth, and whether they were said to hold."""
    mean = 1000 / (10 - rate)  # time in the system is exponential
    truth = {"mean": mean} | {name: -math.log(1 - share) * mean for name, share in metrics.PERCENTILES.items()}
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        rows = slots(poisson(rng, rate), rng.exponential(0.1, 2000))
        intervals = sample_of(rows, metrics.e2e_ms()).summary()["intervals"]
        yield [not low <= truth[name] <= high for name, (low, high) in intervals.items()], intervals_hold(rows)


def test_intervals_hold_the_truth_of_a_queue_in_19_runs_of_20():
    misses, said_to_hold = zip(*_misses(7, 60), strict=True)
    assert np.mean(misses, axis=0).max() <= 0.05 and np.mean(said_to_hold) > 0.8


def test_intervals_are_not_said_to_hold_near_a_queues_limit():
    assert np.mean([said_to_hold for _, said_to_hold in _misses(9.5, 20)]) <= 0.1


@pytest.mark.parametrize(("count", "few"), [(0, []), (19, ["p50", "p90", "p99"]), (100, ["p99"]), (1000, [])])
def test_a_percentile_needs_ten_samples_above_it(count, few):
    due = np.arange(count)
    assert sample_of(requests(due, due, due).head(count), pl.col("due_ns")).summary()["few_samples"] == few
