"""Service level objectives: how they are written, and whether a run met them.

Bad news cannot help. Each request has a latency, or has none to measure, or else counts as infinitely slow. Every
statistic rises with its values, so failing a request, losing its times or delaying it never turns a miss into a pass.
"""

import math
import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.intervals import Sample
from tracekit.analysis.metric_table import JUDGED, SHARES, Latency, Share, find_figure, statistic_of
from tracekit.analysis.tpot import is_buffered
from tracekit.common.errors import InputError
from tracekit.common.units import MS, SECOND, parse_time

GOODPUT = "goodput"

_WRITTEN = re.compile(r"([a-z0-9_.]+)([<>]=?)(.+)")
_SHARE = re.compile(r"(\d+\.?\d*|\.\d+)(%?)")
_SIGNS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_BAD_SHARES = [name for name, share in SHARES.items() if share.better == "lower"]
_REQUESTS_A_WINDOW = 50  # with fewer, the worst window would be chance
_MOST_WINDOWS = 60


@dataclass(frozen=True)
class Slo:
    text: str
    metric: str  # a name in the metric table, or goodput
    statistic: str | None  # mean, max or a percentile such as p99; None bounds each request, or is a share
    sign: str
    limit: float  # milliseconds, or a share

    @property
    def is_share(self) -> bool:
        return self.metric not in JUDGED

    @property
    def is_of_chunks(self) -> bool:
        return not self.is_share and JUDGED[self.metric].per == "chunk"

    @property
    def bounds_each(self) -> bool:
        return self.statistic is None and not self.is_share


class Window(TypedDict):
    from_s: float
    to_s: float
    value: float


class SloFigures(TypedDict):
    slo: str
    met: bool
    value: float | None
    infinite: bool  # JSON has no infinity, and prints one as null
    unit: Literal["ms", "share"]
    limit: float
    unknown: int
    worst_window: Window | None


@dataclass(frozen=True)
class SloResult:
    slo: str
    met: bool
    value: float | None  # None if nothing in the run measures it, which is a miss
    unit: Literal["ms", "share"]  # for a bound on each request, the share of requests within it
    limit: float  # in the same unit
    unknown: int  # requests that count against it only because their figure is not known
    worst_window: Window | None

    def to_json(self) -> SloFigures:
        return {
            "slo": self.slo,
            "met": self.met,
            "value": self.value,
            "infinite": self.value == math.inf,
            "unit": self.unit,
            "limit": self.limit,
            "unknown": self.unknown,
            "worst_window": self.worst_window,
        }


def parse_slos(texts: str | Iterable[str] | None) -> list[Slo]:
    slos = [parse_slo(text) for text in ([texts] if isinstance(texts, str) else texts or ())]
    if any(slo.metric == GOODPUT for slo in slos) and not any(slo.bounds_each for slo in slos):
        raise InputError("--slo: goodput needs a bound on each request beside it, such as --slo 'ttft<500ms'.")
    return slos


def parse_slo(written: str) -> Slo:
    text = "".join(written.lower().split())
    if parts := _WRITTEN.fullmatch(text):
        name, sign, limit = parts.groups()
        is_at_most = sign.startswith("<")
        metric, statistic = find_figure(name) or (None, None)
        if isinstance(metric, Latency) and is_at_most and limit[-1].isalpha():
            # A bound on every gap is a bound on the longest.
            name = "stall" if metric.name == "itl" and statistic in (None, "max") else metric.name
            return Slo(text, name, statistic, sign, parse_time(limit, f"--slo {text}") / MS)
        is_share = name in _BAD_SHARES if is_at_most else name == GOODPUT
        if is_share and (share := _parse_share(limit)) is not None:
            return Slo(text, name, None, sign, share)
    raise InputError(
        f"--slo: {written!r} is not an SLO. Write it in quotes, with a unit: 'ttft_p99<500ms', 'tpot<40ms', "
        f"'goodput>95%' or 'error_rate<1%'.\nThe metrics are {', '.join([*JUDGED, *_BAD_SHARES])} and goodput."
    )


def _parse_share(text: str) -> float | None:
    found = _SHARE.fullmatch(text)
    share = float(found[1]) / (100 if found[2] else 1) if found else math.inf
    return share if share <= 1 else None


def check_slos(
    requests: pl.DataFrame, slos: Sequence[Slo], gaps: Sample | None = None, *, is_whole: bool = True
) -> list[SloResult]:
    """Judge the measured requests. `gaps` is their ITL, which only an SLO on itl needs.

    A log that lacks requests is not `is_whole`, and meets no SLO: those that are missing may be the slowest.
    """
    results = []
    for slo in slos:
        rows, (sign, limit) = _judged_rows(requests, slo), _bound(slo, slos)
        value, worst = _value(rows, slo, slos, gaps), None
        if not slo.is_of_chunks:
            worst = _worst_window(rows, _statistic(slo, _each(slo, slos)), highest=sign.startswith("<"))
        met = is_whole and _holds(value, slo, slos)
        unknown = rows.select(_is_unknown(slo, slos).sum()).item()
        results.append(SloResult(slo.text, met, value, "ms" if slo.statistic else "share", limit, unknown, worst))
    return results


def slos_met(requests: pl.DataFrame, slos: Sequence[Slo], gaps: Sample | None, *, is_whole: bool) -> list[bool]:
    """`check_slos` without the details, in a third of the time."""
    return [is_whole and _holds(_value(_judged_rows(requests, slo), slo, slos, gaps), slo, slos) for slo in slos]


def can_still_be_met(ended: pl.DataFrame, slos: Sequence[Slo], to_come: int) -> bool:
    """Whether a run would meet them if each of the requests `to_come` were answered at once."""
    for slo in slos:
        if slo.is_of_chunks:
            continue
        best = 0.0 if _bound(slo, slos)[0].startswith("<") else 1.0
        values = _each(slo, slos).cast(pl.Float64).extend_constant(best, max(to_come, 1))
        # Only embeddings may have ended so far, and they must not stand in for the requests that generate.
        rows = ended if slo.metric in SHARES else ended.filter(~metrics.is_batch())
        if not _holds(rows.select(_statistic(slo, values)).item(), slo, slos):
            return False
    return True


def is_good(slos: Sequence[Slo]) -> pl.Expr:
    """Whether a request was ok and within every bound on each request. Null if it was cut off while within them."""
    bounds = (_within(slo).fill_null(True) for slo in slos if slo.bounds_each)
    within = pl.all_horizontal(metrics.is_ok() | metrics.is_cut_off(), *bounds)
    return pl.when(~within).then(False).when(metrics.is_ok()).then(True).alias("good")


def _judged_rows(requests: pl.DataFrame, slo: Slo) -> pl.DataFrame:
    return requests if slo.metric in SHARES else metrics.without_batches(requests)


def _value(rows: pl.DataFrame, slo: Slo, slos: Sequence[Slo], gaps: Sample | None) -> float | None:
    if slo.is_of_chunks:
        return _gap_statistic(rows, slo, gaps)
    value: float | None = rows.select(_statistic(slo, _each(slo, slos))).item()
    return value


def _holds(value: float | None, slo: Slo, slos: Sequence[Slo]) -> bool:
    sign, limit = _bound(slo, slos)
    return value is not None and bool(_SIGNS[sign](value, limit))


def _bound(slo: Slo, slos: Sequence[Slo]) -> tuple[str, float]:
    """A bound on each request must hold for all of them, unless an SLO on goodput says what share will do."""
    if not slo.bounds_each:
        return slo.sign, slo.limit
    return next(((other.sign, other.limit) for other in slos if other.metric == GOODPUT), (">=", 1.0))


def _each(slo: Slo, slos: Sequence[Slo]) -> pl.Expr:
    """What each request adds to the SLO's figure: its latency, or whether it is in the share. Null leaves it out."""
    if slo.metric == GOODPUT:
        return is_good(slos)
    if slo.is_share:
        return _is_bad(SHARES[slo.metric])
    return _within(slo) if slo.bounds_each else _latency(slo)


def _statistic(slo: Slo, values: pl.Expr) -> pl.Expr:
    return statistic_of(values, slo.statistic or "mean")


def _latency(slo: Slo) -> pl.Expr:
    """A request that was cut off counts only once it has already waited too long."""
    latency = JUDGED[slo.metric]
    return pl.coalesce(latency.worst_ms, pl.when(latency.waited_ms >= slo.limit).then(latency.waited_ms))


def _within(slo: Slo) -> pl.Expr:
    within: pl.Expr = _SIGNS[slo.sign](_latency(slo), slo.limit)
    return within


def _is_bad(share: Share) -> pl.Expr:
    """A request that failed before it could be judged may have been a bad one."""
    has_failed = metrics.is_lost() | metrics.is_client_fault()
    return pl.coalesce(share.part.cast(pl.Boolean), pl.when(has_failed).then(True))


def _is_unknown(slo: Slo, slos: Sequence[Slo]) -> pl.Expr:
    if slo.metric == GOODPUT:
        return pl.any_horizontal(_is_unknown(bound, slos) for bound in slos if bound.bounds_each)
    if slo.is_share:
        return metrics.is_client_fault()
    latency = JUDGED["stall" if slo.is_of_chunks else slo.metric]
    return latency.user_ms.is_null() & latency.worst_ms.is_not_null()


def _gap_statistic(requests: pl.DataFrame, slo: Slo, gaps: Sample | None) -> float | None:
    """Each gap that should be in the log and is not counts as infinite. So do those of a buffered stream."""
    if gaps is None or slo.statistic is None or not gaps.count:
        return None
    has_gaps = metrics.is_ok() & (pl.col("output_chunks") > 1).fill_null(False)
    lacks_gaps = ~has_gaps & JUDGED["stall"].worst_ms.is_infinite()
    logged = pl.col("output_chunks") - pl.col("choices").fill_null(1)
    usual = gaps.count / has_gaps.sum().clip(1)
    # A request without gaps would have had one for each token, or else as many as the others.
    lacking = pl.max_horizontal(pl.max_horizontal("output_tokens", "asked_output_tokens", "output_chunks") - 1, usual)
    expected, buffered, absent = requests.select(
        expected=logged.filter(has_gaps).sum(),
        buffered=logged.filter(has_gaps & is_buffered()).sum(),
        absent=lacking.filter(lacks_gaps).sum(),
    ).row(0)
    total = max(expected, gaps.count) + absent
    if slo.statistic == "mean":
        return math.inf if buffered or total > gaps.count else gaps.mean
    # A buffered stream's gaps are mostly the shortest of all. Moving that many to the top can only raise the figure.
    rank = buffered + float(slo.statistic[1:]) / 100 * (total - 1)
    return gaps.quantile(rank / max(gaps.count - 1, 1)) if rank <= gaps.count - 1 else math.inf


def _worst_window(requests: pl.DataFrame, value: pl.Expr, *, highest: bool) -> Window | None:
    count = min(requests.height // _REQUESTS_A_WINDOW, _MOST_WINDOWS)
    if count < 2:
        return None
    first, last = requests.select(first=metrics.at_ns().min(), last=metrics.at_ns().max()).row(0)
    width = (last - first) // count + 1
    windows = requests.group_by(window=(metrics.at_ns() - first) // width).agg(value=value).drop_nulls()
    if windows.is_empty():
        return None
    window, worst = windows.sort("value", "window", descending=[highest, False]).row(0)
    start = first + window * width
    return {"from_s": start / SECOND, "to_s": (start + width) / SECOND, "value": worst}
