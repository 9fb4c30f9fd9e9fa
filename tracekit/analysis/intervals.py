"""Means and percentiles with intervals. Queues make neighbouring requests alike, so the unit is a block of time."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TypedDict

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.special import stdtrit

from tracekit.analysis import metrics

BLOCKS = 10
_LEAST_BLOCKS = 3  # two blocks would give an interval 25 standard errors wide
_ENOUGH_BEYOND = 10  # samples above a percentile
_BINS_PER_E = 10_000
# A run that happened to miss the long queues has both low figures and a low spread, so intervals reach further up.
# Without this they hold the mean of a queue at 70% load in under nine runs of ten.
_UPWARD = 1.8
# Blocks must be unrelated. They are if stretches a fifth as long hardly resemble their neighbours: chance alone
# gives 50 stretches a correlation above this in one run of 50.
_STRETCHES, _MOST_ALIKE = 50, 0.3

Floats = NDArray[np.float64]
Interval = tuple[float, float]


class Distribution(TypedDict):
    """A latency in the JSON."""

    mean: float | None
    p50: float | None
    p90: float | None
    p99: float | None
    max: float | None
    count: int
    intervals: dict[str, list[float] | None]  # low and high, for the mean and each percentile
    few_samples: list[str]  # the percentiles that have under ten samples above them


def block(count: int = BLOCKS) -> pl.Expr:
    """Cuts the requests, in the order in which they were due, into blocks of equal size."""
    return ((metrics.at_ns().rank("ordinal").cast(pl.Int64) - 1) * count // pl.len()).alias("block")


@dataclass(frozen=True)
class Sample:
    """Finite values in rising order, each with its block and the number of times that it was seen."""

    values: Floats
    blocks: NDArray[np.int64]
    weights: Floats

    @cached_property
    def _ranks(self) -> Floats:
        return self.weights.cumsum()

    @property
    def count(self) -> int:
        return int(self._ranks[-1]) if len(self.values) else 0

    @property
    def mean(self) -> float:
        return float(np.average(self.values, weights=self.weights))

    def quantile(self, share: float) -> float:
        rank = min(max(share, 0), 1) * (self.count - 1)
        low, high = self.values[np.searchsorted(self._ranks, [math.floor(rank), math.ceil(rank)], side="right")]
        return float(low + (high - low) * (rank % 1))

    @cached_property
    def _sizes(self) -> Floats:
        return np.bincount(self.blocks, self.weights).astype(float)

    @property
    def _t(self) -> float:
        return float(stdtrit(np.count_nonzero(self._sizes) - 1, 0.975))

    def _variance_of_mean(self, values: Floats) -> float:
        """From how much the blocks differ (the method of batch means)."""
        residuals = np.bincount(self.blocks, (values - np.average(values, weights=self.weights)) * self.weights)
        blocks = int(np.count_nonzero(self._sizes))
        return float((residuals**2).sum()) * blocks / (blocks - 1) / self.count**2

    def mean_interval(self) -> Interval:
        half = self._t * math.sqrt(self._variance_of_mean(self.values))
        return max(self.mean - half, float(self.values[0])), self.mean + half * _UPWARD

    def _effective_count(self, share: float) -> float:
        """How many independent samples would place this quantile as well."""
        variance = self._variance_of_mean((self.values > self.quantile(share)).astype(float))
        return min(share * (1 - share) / variance, self.count) if variance else self.count

    def quantile_interval(self, share: float) -> Interval:
        """Wilson's interval for the share, read back through the quantiles (Woodruff's method)."""
        # The far tail is too thin to show how alike neighbours are, so the body has a say.
        count = min(self._effective_count(share), self._effective_count(min(share, 0.75)))
        pull = self._t**2 / count
        middle = (share + pull / 2) / (1 + pull)
        half = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
        low, value, high = map(self.quantile, (middle - half, share, middle + half))
        if share > 0.5 and count * (1 - share) < _ENOUGH_BEYOND:
            # The truth may lie beyond all that was seen. Queues have exponential tails, so carry this one on.
            scale = (self.quantile(0.95) - self.quantile(0.5)) / math.log(10)
            high = max(high, value + scale * math.log((1 - share) / (1 - middle - half)))
        return low, value + (high - value) * _UPWARD

    def summary(self) -> Distribution:
        shares = metrics.PERCENTILES
        intervals: dict[str, list[float] | None] = dict.fromkeys(["mean", *shares])
        if np.count_nonzero(self._sizes) >= _LEAST_BLOCKS:
            intervals["mean"] = list(self.mean_interval())
            intervals |= {name: list(self.quantile_interval(share)) for name, share in shares.items()}
        p50, p90, p99 = (self.quantile(share) if self.count else None for share in shares.values())
        beyond = {name: round(self.count * (1 - share), 6) for name, share in shares.items()}
        return {
            "mean": self.mean if self.count else None,
            "p50": p50,
            "p90": p90,
            "p99": p99,
            "max": float(self.values[-1]) if self.count else None,
            "count": self.count,
            "intervals": intervals,
            "few_samples": [name for name, count in beyond.items() if 0 < count < _ENOUGH_BEYOND],
        }


def intervals_hold(ok: pl.DataFrame) -> bool:
    """False if slow spells last so long that the run saw only a few, as near a server's limit. Intervals then miss."""
    if ok.height < 2 * _STRETCHES:
        return False
    e2e = metrics.e2e_ms()
    slow = ok.select(block(_STRETCHES), slow=e2e > e2e.median()).group_by("block").mean().sort("block")["slow"]
    swings = slow.to_numpy() - slow.to_numpy().mean()
    return bool(swings[1:] @ swings[:-1] <= _MOST_ALIKE * (swings @ swings))


def _sample(rows: pl.DataFrame) -> Sample:
    rows = rows.filter(pl.col("value").is_finite()).sort("value")
    return Sample(rows["value"].to_numpy(), rows["block"].to_numpy(), rows["weight"].cast(pl.Float64).to_numpy())


def sample_of(requests: pl.DataFrame, metric: pl.Expr) -> Sample:
    blocks = pl.col("block") if "block" in requests.columns else block()
    return _sample(requests.select(blocks, value=metric.cast(pl.Float64)).with_columns(weight=1))


def chunk_sample_of(chunks: pl.LazyFrame, requests: pl.DataFrame, metric: pl.Expr) -> Sample:
    """A metric of these requests' chunks. Values within 0.01% share a bin, so memory does not grow with the run."""
    values = chunks.select("id", value=metric).drop_nulls().join(requests.lazy().select("id", block()), on="id")
    bins = (pl.col("value").clip(1e-6).log() * _BINS_PER_E).floor().cast(pl.Int64) * BLOCKS + pl.col("block")
    counted = values.group_by(bin=bins).agg(pl.col("value").mean(), weight=pl.len().cast(pl.Int64))
    return _sample(counted.with_columns(block=pl.col("bin") % BLOCKS).collect(engine="streaming"))
