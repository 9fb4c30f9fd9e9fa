"""The figures that are compared, each with its values over resampled blocks of time, and the change in one."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.special import stdtrit

from tracekit.analysis import metrics
from tracekit.analysis.intervals import BLOCKS, Floats, Sample, chunk_sample_of
from tracekit.common.units import SECOND

Word = Literal["better", "worse", "no real difference", "cannot tell"]

CONFIDENCE = 0.99  # a dozen figures are read at once, so 95% would cry wolf
FLOORS = {"run": 0.05, "block": 0.1}  # by the unit. Runs of one set-up differ by up to 5%.
SHARE_FLOOR = 0.01
SHARES = ("error_rate", "cache_hit_ratio")
THROUGHPUTS = ("requests_per_s", "output_tokens_per_s")
LATENCY = re.compile(rf"({'|'.join(metrics.LATENCIES)}|itl)_(mean|p\d\d?(?:\.\d+)?)")

_RESAMPLES = 1000
_RANKS = 1000  # at which a resampled percentile can fall
_LEAST_BEYOND = 5  # samples above a percentile, for it to have an interval


@dataclass(frozen=True)
class Estimate:
    value: float
    resampled: Floats | None


@dataclass(frozen=True)
class Change:
    """`change` and its `interval` are shares of the baseline, or differences where the figure is itself a share."""

    baseline: float | None
    value: float | None
    change: float | None = None
    interval: tuple[float, float] | None = None
    word: Word = "cannot tell"


@cache
def _draws() -> Floats:
    """How often each block is in each resample. Every run gets the same draws, which is what pairs them."""
    return np.random.default_rng(0).multinomial(BLOCKS, [1 / BLOCKS] * BLOCKS, _RESAMPLES).astype(float)


def estimator(paired: pl.DataFrame, whole: pl.DataFrame, chunks: pl.LazyFrame) -> Callable[[str], Estimate | None]:
    """Gives one run's figures by name. `paired` has the same requests in the same order for every run."""
    rows = paired.with_columns(block=pl.int_range(pl.len()) * BLOCKS // pl.len())
    sample = cache(lambda metric: _gaps(rows, chunks) if metric == "itl" else _latencies(rows, metric))

    def estimate(figure: str) -> Estimate | None:
        if figure in THROUGHPUTS:
            return _throughput(whole, pl.lit(1) if figure == "requests_per_s" else pl.col("output_tokens"))
        if figure == "error_rate":
            return _ratio(rows["block"].to_numpy(), rows.select(metrics.is_lost()).to_series(), np.ones(rows.height))
        if figure == "cache_hit_ratio":
            ok = rows.filter(metrics.is_ok())
            counts = (ok[name].fill_null(0) for name in ("cached_tokens", "input_tokens"))
            return None if ok.select(metrics.hit_ratio()).item() is None else _ratio(ok["block"].to_numpy(), *counts)
        metric, statistic = figure.split("_")
        if (seen := sample(metric)) is None:
            return None
        if statistic == "mean":
            return _ratio(seen.blocks, seen.values * seen.weights, seen.weights)
        return _percentile(seen, float(statistic[1:]) / 100)

    return estimate


def _latencies(rows: pl.DataFrame, metric: str) -> Sample | None:
    known = rows.select("block", value=metrics.user_ms(metric)).drop_nulls().sort("value")
    if not known["value"].is_finite().any() and not rows.select(metrics.is_lost().all()).item():
        return None  # such as TTFT without streaming, where a few failures must not stand for all
    return Sample(known["value"].to_numpy(), known["block"].to_numpy(), np.ones(known.height))


def _gaps(rows: pl.DataFrame, chunks: pl.LazyFrame) -> Sample | None:
    """A lost request stands for as many gaps as the others have on average, all infinite."""
    lost = rows.filter(metrics.is_lost())["block"].to_numpy()
    in_paired_order = rows.with_columns(id=pl.when(metrics.is_ok()).then("id"), due_ns=pl.int_range(pl.len()))
    gaps = chunk_sample_of(chunks, in_paired_order, metrics.itl_ms())
    if not gaps.count:
        return None
    each = np.full(len(lost), gaps.count // (rows.height - len(lost)) or 1)
    return Sample(np.r_[gaps.values, each * math.inf], np.r_[gaps.blocks, lost], np.r_[gaps.weights, each])


def _throughput(requests: pl.DataFrame, amount: pl.Expr) -> Estimate | None:
    """Over the whole run, since a faster side's extra requests have no pairs. Its blocks are equal spans of time."""
    start, end = requests.select(start=pl.col("due_ns").min(), end=pl.col("end_ns").max()).row(0)
    if start is None or end is None or end <= start:
        return None
    done = requests.filter(metrics.is_ok()).select(
        block=(pl.col("end_ns") - start) * BLOCKS // (end - start + 1), n=amount
    )
    amounts = np.bincount(done["block"].to_numpy(), done["n"].fill_null(0).to_numpy(), BLOCKS).astype(float)
    return _ratio(np.arange(BLOCKS), amounts, np.full(BLOCKS, (end - start) / BLOCKS / SECOND))


def _ratio(blocks: NDArray[np.int64], above: Floats | pl.Series, below: Floats | pl.Series) -> Estimate:
    tops, bottoms = (np.bincount(blocks, np.asarray(part, float), BLOCKS) for part in (above, below))
    if np.count_nonzero(bottoms) <= BLOCKS // 2:
        return Estimate(float(tops.sum() / bottoms.sum()), None)
    with np.errstate(all="ignore"):
        resampled = np.nansum(_draws() * tops, axis=1) / (_draws() @ bottoms)  # an undrawn infinity is NaN
    return Estimate(float(tops.sum() / bottoms.sum()), resampled)


def _percentile(sample: Sample, share: float) -> Estimate:
    with np.errstate(invalid="ignore"):
        value = float(np.nan_to_num(sample.quantile(share), nan=math.inf, posinf=math.inf))
    if round(sample.count * min(share, 1 - share), 6) < _LEAST_BEYOND:
        return Estimate(value, None)
    # Only ranks near the percentile matter, so the steps between them are finest there.
    near = share + np.linspace(-1, 1, _RANKS) ** 3
    places = np.unique(np.searchsorted(sample.weights.cumsum(), near.clip(0, 1) * sample.count))
    cells = np.searchsorted(places, np.arange(len(sample.values))) * BLOCKS + sample.blocks
    counts = np.bincount(cells, sample.weights, len(places) * BLOCKS).reshape(-1, BLOCKS).cumsum(axis=0)
    up_to = _draws() @ counts.T
    return Estimate(value, sample.values[places[(up_to >= share * up_to[:, -1:]).argmax(axis=1)]])


def change_in(
    figure: str, baseline: Sequence[Estimate | None], other: Sequence[Estimate | None], floor: float
) -> Change:
    """From each run's estimate. With several runs on both sides the run is the unit, and otherwise the block."""
    sides = [[run for run in side if run] if all(side) else [] for side in (baseline, other)]
    before, after = (float(np.mean([run.value for run in side])) if side else None for side in sides)
    if before is None or after is None or before == after == math.inf:
        return Change(before, after)
    is_share = figure in SHARES
    scaled: Callable[[Any], Floats] = np.asarray if is_share else _log
    unscaled: Callable[[Any], Any] = np.asarray if is_share else np.expm1
    with np.errstate(all="ignore"):
        middle = float(scaled(after) - scaled(before))
        between_runs = min(map(len, sides)) > 1
        ends = _between_runs(sides, scaled, middle) if between_runs else _within_runs(sides, scaled, middle)
        change = float(unscaled(middle))
        if ends is None:
            return Change(before, after, change)
        low, high = unscaled(ends).tolist()
    floor = SHARE_FLOOR if is_share else floor
    # Within one run, the floor stands in for the noise between runs, which the interval does not hold.
    slight, margin = (floor, 0.0) if between_runs else (floor / 2, floor / 4)
    word: Word = "no real difference" if -slight <= low and high <= slight else "cannot tell"
    if abs(change) > floor and (low > margin or high < -margin):
        word = "better" if (change > 0) == (figure in (*THROUGHPUTS, "cache_hit_ratio")) else "worse"
    # Requests that never failed do not show that none can.
    return Change(before, after, change, None if is_share and low == high else (low, high), word)


def _log(values: Any) -> Floats:
    logs: Floats = np.log(np.maximum(values, 1e-6))  # tokens that came together are 0 ms apart
    return logs


def _student(freedom: int) -> float:
    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2))


def _between_runs(sides: list[list[Estimate]], scaled: Callable[[Any], Floats], middle: float) -> Floats | None:
    """Student's interval, with the two sides' variances pooled."""
    before, after = (scaled([run.value for run in side]) for side in sides)
    if math.isinf(middle):
        return np.array([middle, middle]) if np.isinf(before).all() or np.isinf(after).all() else None
    freedom = len(before) + len(after) - 2
    variance = (before.var() * len(before) + after.var() * len(after)) / freedom
    half = _student(freedom) * math.sqrt(variance * (1 / len(before) + 1 / len(after)))
    return np.array([middle - half, middle + half])


def _within_runs(sides: list[list[Estimate]], scaled: Callable[[Any], Floats], middle: float) -> Floats | None:
    """The bootstrap's 95% range, stretched to the confidence wanted and for how few the blocks are."""
    resampled = [[run.resampled for run in side if run.resampled is not None] for side in sides]
    if list(map(len, resampled)) != list(map(len, sides)):
        return None
    before, after = (scaled(np.mean(side, axis=0)) for side in resampled)
    changes = np.nan_to_num(after - before, nan=0, posinf=math.inf, neginf=-math.inf)
    ends: Floats = np.quantile(changes, [0.025, 0.975], method="nearest")
    if math.isinf(middle):
        return ends
    stretch = _student(BLOCKS - 1) / 1.96 * math.sqrt(BLOCKS / (BLOCKS - 1))
    return np.array([middle + stretch * min(ends[0] - middle, 0), middle + stretch * max(ends[1] - middle, 0)])
