"""Sums up measured counts and times as a workload file's distributions, in which no single request can be found."""

from collections.abc import Callable

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.optimize import brentq

from tracekit.common.limits import MAX_TOKENS
from tracekit.common.units import NS_PER_UNIT
from tracekit.workloads.distributions import Amount, Distribution, Spread, at_percentiles

Floats = NDArray[np.float64]

# The percentiles between the two ends, by the fewest values that can bear them.
_RANKS = {400: (5, 10, 25, 50, 75, 90, 95, 99), 40: (10, 25, 50, 75, 90, 95), 8: (25, 50, 75, 90), 0: (50,)}
_LOWEST_RANK = 1  # stands for the least value, which is one request's own
_EVERY_RANK = np.linspace(0, 100, 4001)
_TURN_CLASSES_PER_DOUBLING = 2


def rounded(value: float, digits: int = 3) -> float:
    return float(f"{value:.{digits}g}")


def as_count(value: float) -> int:
    return int(np.clip(round(rounded(value)), 1, MAX_TOKENS))


def as_time(ns: float) -> str:
    unit = next((unit for unit in ("s", "ms") if ns >= NS_PER_UNIT[unit]), "us")
    return f"{np.format_float_positional(rounded(ns / NS_PER_UNIT[unit]), trim='-')}{unit}"


def table_of(measured: pl.Series, written: Callable[[float], Amount] = as_count) -> Distribution:
    """Percentiles of values that are not null. The top is not the largest value, but what gives the right mean."""
    values = measured.drop_nulls().to_numpy().astype(np.float64)
    ranks = [0, *next(ranks for fewest, ranks in _RANKS.items() if len(values) >= fewest), 100]
    points = np.percentile(values, np.clip(ranks, _LOWEST_RANK, None))

    def excess(top: float) -> float:
        return float(at_percentiles(_EVERY_RANK, ranks, [*points[:-1], top]).mean() - values.mean())

    least, most = points[-2], 2 * points[-1]
    points[-1] = least if excess(least) >= 0 else most if excess(most) <= 0 else brentq(excess, least, most)
    amounts = list(map(written, points))
    if amounts[0] == amounts[-1]:
        return amounts[0]
    return Spread(percentiles=dict(zip(map(str, ranks), amounts, strict=True)))


def classes_of(measured: pl.Series) -> Distribution:
    """Small whole numbers, such as turns, as the mean and the share of each class of like values."""
    size = pl.col("size")
    classes = (
        pl.DataFrame({"size": measured})
        .group_by(like=(size.log(2) * _TURN_CLASSES_PER_DOUBLING).ceil())
        .agg(size.mean(), share=pl.len() / len(measured))
        .sort(size)
    )
    values: list[Amount] = [int(value) if value.is_integer() else value for value in map(rounded, classes["size"])]
    if len(values) == 1:
        return values[0]
    return Spread(values=values, weights=[rounded(100 * share) for share in classes["share"]])


def rescaled(given: Distribution, low: float, high: float) -> Distribution:
    """A table of counts, multiplied by `low` up to its median and by `high` from its 90th percentile on."""
    if not isinstance(given, Spread) or given.percentiles is None:
        return max(float(given) * low, 1) if isinstance(given, int | float) else given
    ranks, values = np.array([(float(rank), float(value)) for rank, value in given.percentiles.items()]).T
    values = np.maximum.accumulate(values * np.interp(ranks, [50, 90], [low, high])).clip(1, MAX_TOKENS)
    return Spread(percentiles=dict(zip(given.percentiles, values.tolist(), strict=True)))
