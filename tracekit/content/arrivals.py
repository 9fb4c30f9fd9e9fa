"""Arrival processes. Burstiness sets how uneven the gaps are, and stages set how the rate changes over time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tracekit.common.errors import InputError
from tracekit.common.limits import MAX_TIME_NS
from tracekit.common.units import SECOND
from tracekit.trace.ids import Ints

CONSTANT, POISSON = 0.0, 1.0
"""Burstiness is the gaps' standard deviation over their mean. Any other value gives gamma gaps."""


class Ramp(NamedTuple):
    """A stretch of time in which the rate, per second, goes in a straight line from one value to another."""

    duration_ns: float
    rate: float
    end_rate: float

    @property
    def expected(self) -> float:
        return (self.rate + self.end_rate) / 2 * self.duration_ns / SECOND


def steady_arrivals(rng: np.random.Generator, count: int, rate: float, burstiness: float = POISSON) -> Ints:
    """`count` rising times in nanoseconds, the first of them 0, at `rate` a second."""
    times = arrivals(rng, count, [Ramp(count / rate * SECOND, rate, rate)], burstiness)
    return times - times[:1]


def arrivals(rng: np.random.Generator, count: int, stages: Sequence[Ramp], burstiness: float = POISSON) -> Ints:
    """Exactly `count` rising times within the stages, as dense at each moment as the rate there says.

    The count is fixed so that a short trace has the rate asked for, and not that rate give or take its square root.
    """
    length, rate, end_rate = np.array(stages, np.float64).T
    if length.sum() > MAX_TIME_NS:
        raise InputError("At that rate the requests would take more than 10 years. Raise --rate.")
    if not count:
        return np.empty(0, np.int64)
    gaps = rng.gamma(burstiness**-2, size=count) + 1e-300 if burstiness > 1e-6 else np.ones(count)
    # Laid round a circle that is cut at a random place, so that the start is like any other moment.
    fractions = np.sort((np.cumsum(gaps) / gaps.sum() + rng.random()) % 1)
    edges = np.r_[0, np.cumsum((rate + end_rate) / 2 * length)]
    areas = fractions * edges[-1]
    stage = np.searchsorted(edges[:-1], areas, side="right") - 1
    area, first, slope = areas - edges[stage], rate[stage], ((end_rate - rate) / length)[stage]
    reached = np.sqrt(np.maximum(first**2 + 2 * slope * area, 0))  # the rate once that area lies under the line
    times: Ints = np.rint((np.cumsum(length) - length)[stage] + 2 * area / (first + reached + 1e-300)).astype(np.int64)
    return times
