"""One run's value for a figure, over all of the paired requests and in each stretch of them."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.intervals import BLOCKS, Floats, Sample, chunk_sample_of
from tracekit.analysis.metric_table import Cost, Latency, Metric, Rate, Share, find_figure, statistic_of
from tracekit.analysis.pace import duration_s, rates
from tracekit.common.units import SECOND

# A queue ties neighbouring requests together, so the evidence is counted in stretches. With fewer, a burst that fills
# half of the run could not show a change; with more, one backlog would pass for many witnesses.
STRETCHES = 20
_LEAST_BEYOND = 5  # requests above a percentile, or it is the luck of a few


@dataclass(frozen=True)
class Estimate:
    value: float
    stretches: Floats  # NaN where a stretch has no value
    is_solid: bool = True  # it rests on enough requests, and not on one that failed
    finite: float | None = None  # an infinite mean, if each failed request took as long as the slowest of the others
    count: float = 0  # for a share, the sum above the line


def metric_of(figure: str) -> tuple[Metric, str | None]:
    found = find_figure(figure)
    assert found, figure
    return found


def stretch_of_row() -> pl.Expr:
    return (pl.int_range(pl.len()) * pl.len().clip(upper_bound=STRETCHES) // pl.len()).alias("stretch")


def _by_stretch(rows: pl.DataFrame, value: pl.Expr) -> Floats:
    found = rows.group_by("stretch").agg(value=value.cast(pl.Float64))
    stretches = np.full(STRETCHES, np.nan)
    stretches[found["stretch"].to_numpy()] = found["value"].to_numpy()
    return stretches


def _has_enough(count: int, statistic: str) -> bool:
    share = 0.5 if statistic == "mean" else float(statistic[1:]) / 100
    return round(count * min(share, 1 - share), 6) >= _LEAST_BEYOND


def latency_estimate(times_ms: pl.Series, statistic: str) -> Estimate | None:
    """From each paired request's time, which is infinite if it failed and null if it is not known."""
    rows, times = pl.DataFrame({"ms": times_ms}).with_columns(stretch_of_row()), pl.col("ms")
    finite = times_ms.filter(times_ms.is_finite())
    if finite.is_empty() and (times_ms.has_nulls() or times_ms.is_empty()):
        return None  # such as TTFT without streaming, where a few failures must not stand for all
    value = rows.select(statistic_of(times, statistic)).item()
    estimate = Estimate(
        value, _by_stretch(rows, statistic_of(times, statistic)), _has_enough(times_ms.count(), statistic)
    )
    if statistic == "mean" and value == math.inf and len(finite):
        capped = times.clip(upper_bound=times.filter(times.is_finite()).max())
        return replace(estimate, is_solid=False, finite=rows.select(capped.mean()).item())
    return estimate


@dataclass(frozen=True)
class Estimator:
    """Gives one run's figures by name. `paired` has the same requests in the same order for every run."""

    paired: pl.DataFrame
    measured: pl.DataFrame
    chunks: pl.LazyFrame
    cost_per_hour: float | None = None
    _samples: dict[str, Sample] = field(default_factory=dict)  # each reads the whole chunk log

    def __call__(self, figure: str) -> Estimate | None:
        metric, statistic = metric_of(figure)
        if isinstance(metric, Share):
            return self._share(metric)
        if isinstance(metric, Rate):
            return self._rate(metric)
        if isinstance(metric, Cost):
            return self._cost(metric)
        assert statistic
        if metric.per == "chunk":
            return self._of_chunks(metric, statistic)
        return latency_estimate(self.paired.select(metric.user_ms).to_series(), statistic)

    def _share(self, share: Share) -> Estimate | None:
        value, count = self.paired.select(share.value, count=share.part.sum()).row(0)
        stretches = _by_stretch(self.paired.with_columns(stretch_of_row()), share.value)
        return None if value is None else Estimate(value, stretches, count=count)

    def _rate(self, rate: Rate) -> Estimate | None:
        """Over the whole run, since a faster side's extra requests have no pairs.

        Replies come in waves, so each stretch has the rate from the start until its last reply.
        """
        value = rates(self.measured, duration_s(self.measured))[rate.name]
        if value is None:
            return None
        elapsed_s = (pl.col("end_ns") - self.measured.select(metrics.at_ns().min()).item()) / SECOND
        done = self.measured.filter(metrics.is_ok()).sort("end_ns")
        so_far = done.select(stretch_of_row(), per_s=rate.amount.fill_null(0).cum_sum() / elapsed_s)
        return Estimate(value, _by_stretch(so_far, pl.col("per_s").last()))

    def _cost(self, cost: Cost) -> Estimate | None:
        rate = self._rate(cost.rate)
        if rate is None or (value := cost.of(rate.value, self.cost_per_hour)) is None:
            return None
        return Estimate(value, np.array([cost.of(per_s, self.cost_per_hour) for per_s in rate.stretches], float))

    def _of_chunks(self, latency: Latency, statistic: str) -> Estimate | None:
        if latency.name not in self._samples:
            self._samples[latency.name] = self._chunk_sample(latency)
        sample = self._samples[latency.name]
        if not sample.count:
            return None
        inside = (sample.blocks == block for block in range(BLOCKS))
        blocks = (Sample(sample.values[own], sample.blocks[own], sample.weights[own]) for own in inside)
        value = _statistic(sample, statistic)
        is_solid = _has_enough(sample.count, statistic) and (statistic != "mean" or value < math.inf)
        return Estimate(value, np.array([_statistic(block, statistic) for block in blocks]), is_solid)

    def _chunk_sample(self, latency: Latency) -> Sample:
        """A lost request stands for as many chunks as the others have on average, all infinitely late."""
        rows = self.paired.with_columns(id=pl.when(metrics.is_ok()).then("id"), due_ns=pl.int_range(pl.len()))
        seen = chunk_sample_of(self.chunks, rows, latency.ms)
        lost = np.flatnonzero(rows.select(metrics.is_lost()).to_series()) * BLOCKS // rows.height
        if not seen.count:
            return seen
        each = np.full(len(lost), seen.count // (rows.height - len(lost)) or 1)
        return Sample(np.r_[seen.values, each * math.inf], np.r_[seen.blocks, lost], np.r_[seen.weights, each])


def _statistic(sample: Sample, statistic: str) -> float:
    if not sample.count:
        return math.nan
    with np.errstate(invalid="ignore"):  # between two infinite values
        value = sample.mean if statistic == "mean" else sample.quantile(float(statistic[1:]) / 100)
    return math.inf if math.isnan(value) else value
