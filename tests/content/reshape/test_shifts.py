import numpy as np
import polars as pl
import pytest

from tracekit import read_trace
from tracekit.common.units import SECOND
from tracekit.content.reshape.copies import scale


def poisson(seed, *stages):
    """Stages are a length in seconds and a rate."""
    rng, times, start = np.random.default_rng(seed), [], 0
    for seconds, rate in stages:
        times.append(rng.uniform(start, start + seconds, round(seconds * rate)))
        start += seconds
    return np.sort(np.concatenate(times))


def scaled(seconds, factor):
    rows = read_trace(pl.DataFrame({"arrival_ns": seconds * SECOND, "input_tokens": 9}))
    return scale(rows, factor)["arrival_ns"].to_numpy() / SECOND


def between(seconds, start, end):
    return int(((seconds >= start) & (seconds < end)).sum())


def burstiness(seconds):
    return np.diff(seconds).std() / np.diff(seconds).mean()


@pytest.mark.parametrize("factor", [2, 10])
@pytest.mark.parametrize(("usual", "peak"), [(2, 30), (1, 6), (0.2, 4), (20, 60)])
def test_a_peak_of_ten_seconds_grows_by_over_four_fifths_of_the_factor(usual, peak, factor):
    for seed in range(3):
        trace = poisson(seed, (200, usual), (10, peak), (200, usual))
        assert between(scaled(trace, factor), 200, 210) > 0.8 * factor * between(trace, 200, 210)


@pytest.mark.parametrize("factor", [2, 10, 30])
def test_poisson_arrivals_keep_their_burstiness(factor):
    for seed in range(3):
        trace = poisson(seed, (500, 2))
        assert burstiness(scaled(trace, factor)) == pytest.approx(burstiness(trace), rel=0.1)


def test_copies_leave_a_lull_all_but_empty_and_keep_the_rate_at_the_ends():
    trace = poisson(0, (200, 3), (60, 0), (200, 3))
    copies = scaled(trace, 10)
    assert between(copies, 202, 258) == 0
    assert between(copies, 0, 20) == pytest.approx(10 * between(trace, 0, 20), rel=0.1)
    assert between(copies, 440, 460) == pytest.approx(10 * between(trace, 440, 460), rel=0.1)
