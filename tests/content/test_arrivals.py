import numpy as np
import pytest
from scipy import stats

from tracekit.common.errors import InputError
from tracekit.content.arrivals import CONSTANT, Ramp, arrivals, steady_arrivals

SECOND = 10**9


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def test_constant_arrivals_are_evenly_spaced(rng):
    assert steady_arrivals(rng, 4, 10, CONSTANT) == pytest.approx([0, 1e8, 2e8, 3e8], abs=1)


def test_poisson_gaps_are_exponential_and_independent(rng):
    gaps = np.diff(steady_arrivals(rng, 20_000, 50)) / SECOND
    assert stats.kstest(gaps, stats.expon(scale=1 / 50).cdf).pvalue > 0.01
    assert abs(np.corrcoef(gaps[1:], gaps[:-1])[0, 1]) < 0.03


@pytest.mark.parametrize("burstiness", [0.3, 1.5])
def test_gamma_gaps_have_the_burstiness_as_their_relative_spread(rng, burstiness):
    gaps = np.diff(steady_arrivals(rng, 20_000, 5, burstiness)) / SECOND
    assert gaps.std() / gaps.mean() == pytest.approx(burstiness, rel=0.04)
    assert stats.kstest(gaps, stats.gamma(burstiness**-2, scale=burstiness**2 / 5).cdf).pvalue > 0.01


def test_a_ramp_from_zero_has_arrivals_growing_with_the_square_of_time(rng):
    times = arrivals(rng, 1600, [Ramp(4 * SECOND, 0, 800)], CONSTANT)
    assert np.bincount(times // SECOND).tolist() == [100, 300, 500, 700]


def test_stages_may_pause_and_fall(rng):
    stages = [Ramp(SECOND, 100, 100), Ramp(SECOND, 0, 0), Ramp(2 * SECOND, 400, 0)]
    assert np.bincount(arrivals(rng, 500, stages, CONSTANT) // SECOND).tolist() == [100, 0, 300, 100]


def test_a_rate_that_would_take_decades_is_refused(rng):
    with pytest.raises(InputError, match="10 years"):
        steady_arrivals(rng, 1000, 1e-9)
