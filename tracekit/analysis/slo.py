"""Service level objectives: how they are written, and whether a run met them."""

import math
import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.intervals import Sample
from tracekit.common.errors import InputError
from tracekit.common.units import MS, SECOND, parse_time

_LATENCY = re.compile(rf"({'|'.join(metrics.LATENCIES)}|itl)(?:_(mean|max|p\d\d?(?:\.\d+)?))?(<=?)(.*[a-z])")
_SHARE = re.compile(r"(goodput(?=>)|error_rate(?=<))([<>]=?)(\d+\.?\d*|\.\d+)(%?)")
_SIGNS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_REQUESTS_A_WINDOW, _MOST_WINDOWS = 50, 60


@dataclass(frozen=True)
class Slo:
    text: str
    metric: str  # one of metrics.LATENCIES, itl, goodput or error_rate
    statistic: str | None  # mean, max or a percentile such as p99; None bounds each request, or is a share
    sign: str
    limit: float  # milliseconds, or a share

    @property
    def is_share(self) -> bool:
        return self.metric in ("goodput", "error_rate")

    @property
    def bounds_each(self) -> bool:
        return self.statistic is None and not self.is_share


@dataclass(frozen=True)
class Window:
    from_s: float
    to_s: float
    value: float


@dataclass(frozen=True)
class SloResult:
    slo: str
    met: bool
    value: float | None  # None if nothing in the run measures it, which is a miss
    unit: str  # ms, or share: for a bound on each request, the share of requests within it
    limit: float  # in the same unit
    worst_window: Window | None


def parse_slos(texts: str | Iterable[str] | None) -> list[Slo]:
    slos = [_parse(text) for text in ([texts] if isinstance(texts, str) else texts or ())]
    if any(slo.metric == "goodput" for slo in slos) and not any(slo.bounds_each for slo in slos):
        raise InputError("--slo: goodput needs a bound on each request beside it, such as --slo 'ttft<500ms'.")
    return slos


def _parse(written: str) -> Slo:
    text = "".join(written.lower().split())
    if found := _LATENCY.fullmatch(text):
        metric, statistic, sign, limit = found.groups()
        # A bound on every gap is a bound on the longest.
        metric = "stall" if metric == "itl" and statistic in (None, "max") else metric
        return Slo(text, metric, statistic, sign, parse_time(limit, f"--slo {text}") / MS)
    if (found := _SHARE.fullmatch(text)) and (share := float(found[3]) / (100 if found[4] else 1)) <= 1:
        return Slo(text, found[1], None, found[2], share)
    raise InputError(
        f"--slo: {written!r} is not an SLO. Write it in quotes, with a unit: 'ttft_p99<500ms', 'tpot<40ms', "
        f"'goodput>95%' or 'error_rate<1%'.\nThe metrics are {', '.join(metrics.LATENCIES)} and itl."
    )


def _latency(slo: Slo) -> pl.Expr:
    """A request that was cut off counts only once it has already waited too long."""
    waited = metrics.waited_ms(slo.metric)
    return pl.coalesce(metrics.user_ms(slo.metric), pl.when(waited > slo.limit).then(waited))


def _within(slo: Slo) -> pl.Expr:
    within: pl.Expr = _SIGNS[slo.sign](_latency(slo), slo.limit)
    return within


def is_good(slos: Sequence[Slo]) -> pl.Expr:
    """Whether a request was ok and within every bound on each request. Null if that cannot be known."""
    within = pl.all_horizontal(~metrics.is_lost(), *(_within(slo).fill_null(True) for slo in slos if slo.bounds_each))
    return pl.when(~within).then(False).when(metrics.is_ok()).then(True).alias("good")


def _value(slo: Slo, slos: Sequence[Slo]) -> pl.Expr:
    if slo.metric == "goodput":
        return is_good(slos).mean()
    if slo.metric == "error_rate":
        return metrics.is_lost().filter(metrics.is_lost() | metrics.is_ok()).mean()
    if slo.statistic is None:
        return _within(slo).mean()
    if slo.statistic in ("mean", "max"):
        return _latency(slo).mean().fill_nan(math.inf) if slo.statistic == "mean" else _latency(slo).max()
    return metrics.percentile(_latency(slo), float(slo.statistic[1:]) / 100)


def check_slos(requests: pl.DataFrame, slos: Sequence[Slo], gaps: Sample | None = None) -> list[SloResult]:
    """Judge the measured requests. `gaps` is their ITL, which only an SLO on itl needs.

    A bound on each request must hold for all of them, unless an SLO on goodput says what share will do.
    """
    needed = next(((slo.sign, slo.limit) for slo in slos if slo.metric == "goodput"), (">=", 1.0))
    results = []
    for slo in slos:
        sign, limit = needed if slo.bounds_each else (slo.sign, slo.limit)
        if slo.metric == "itl":
            value, worst = _itl_value(requests, slo, gaps), None
        else:
            value = requests.select(_value(slo, slos)).item()
            worst = _worst_window(requests, _value(slo, slos), highest=sign.startswith("<"))
        met = value is not None and _SIGNS[sign](value, limit)
        results.append(SloResult(slo.text, met, value, "ms" if slo.statistic else "share", limit, worst))
    return results


def _itl_value(requests: pl.DataFrame, slo: Slo, gaps: Sample | None) -> float | None:
    """A lost request stands for its share of the gaps, all infinite."""
    lost = requests.select(_value(_parse("error_rate<1"), ())).item()
    if gaps is None or slo.statistic is None or not gaps.count:
        return None
    if slo.statistic == "mean":
        return math.inf if lost else gaps.mean
    share = float(slo.statistic[1:]) / 100
    return gaps.quantile(share / (1 - lost)) if share <= 1 - lost else math.inf


def _worst_window(requests: pl.DataFrame, value: pl.Expr, *, highest: bool) -> Window | None:
    count = min(requests.height // _REQUESTS_A_WINDOW, _MOST_WINDOWS)
    if count < 2:
        return None
    first, last = requests.select(first=metrics.at_ns().min(), last=metrics.at_ns().max()).row(0)
    width = (last - first) // count + 1
    windows = requests.group_by(window=(metrics.at_ns() - first) // width).agg(value=value).drop_nulls()
    for window, worst in windows.sort("value", "window", descending=[highest, False]).head(1).rows():
        return Window((first + window * width) / SECOND, (first + (window + 1) * width) / SECOND, worst)
    return None
