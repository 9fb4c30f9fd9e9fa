"""The one table of metrics. The report, SLOs, compare, sweep, CSV and the pages all read it.

To add a metric, give it an entry here and a key in report/figures.py.
"""

import math
import re
from dataclasses import dataclass
from typing import ClassVar, Literal

import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.tpot import has_later_tokens, is_buffered
from tracekit.common.errors import InputError
from tracekit.content.hits import HitTokens, ideal_hits, ratio, seen_hits

Better = Literal["lower", "higher"]

_SECONDS_AN_HOUR = 3600
_IS_APART = metrics.is_batch() & ~metrics.is_batch().all()  # the rows that `metrics.without_batches` leaves out


@dataclass(frozen=True, eq=False)
class Latency:
    """A time in ms with a distribution. SLOs and compare name one statistic of it, as in `ttft_p99`."""

    name: str
    title: str
    ms: pl.Expr
    per: Literal["request", "chunk", "session"] = "request"
    judged: bool = True  # an SLO or a gate can name it; the others only describe the run
    ends_at: str | None = None  # the column at which a user's wait for it ends, if it is a wait
    applies: pl.Expr | None = None  # false for a request that has no such latency, as opposed to an unknown one
    doubtful: pl.Expr | None = None  # true where what was seen may flatter the server, so that it counts as unknown
    compared: tuple[str, ...] = ()  # the statistics that compare shows
    headline: bool = False  # it is in every table of groups or steps, and has a chart over time

    @property
    def key(self) -> str:
        return f"{self.name}_ms"

    @property
    def user_ms(self) -> pl.Expr:
        """As a waiting user counts it: from when the request was due, and infinite if it was lost. Null if unknown."""
        # A request that was cut off may have got this far, unless this is its end.
        is_known = metrics.is_ok() | (metrics.is_cut_off() & pl.lit(self.ends_at not in (None, "end_ns")))
        if self.doubtful is not None:
            is_known &= ~self.doubtful
        value = metrics.between_ms("due_ns", self.ends_at) if self.ends_at else self.ms
        return (
            pl.when(_IS_APART)
            .then(None)
            .when(metrics.is_lost())
            .then(math.inf)
            .when(is_known)
            .then(value)
            .alias(self.key)
        )

    @property
    def worst_ms(self) -> pl.Expr:
        """`user_ms`, but infinite where it is unknown, so that a lost measurement can only count against a run.

        Null only for a request that has no such latency, or that was cut off first: see `waited_ms`.
        """
        is_excused = metrics.is_cut_off() | _IS_APART
        if self.applies is not None:
            is_excused |= metrics.is_ok() & ~self.applies.fill_null(True)
        return pl.coalesce(self.user_ms, pl.when(~is_excused).then(math.inf)).alias(self.key)

    @property
    def waited_ms(self) -> pl.Expr:
        """For a request that was cut off before `user_ms` was known, the least that it would have been."""
        so_far = metrics.between_ms("due_ns", "end_ns") if self.ends_at else self.ms
        return pl.when(metrics.is_cut_off() & ~_IS_APART & self.user_ms.is_null()).then(so_far)


@dataclass(frozen=True, eq=False)
class Share:
    """The sum of `part` over the sum of `whole`. Both are null for a request that does not count."""

    name: str
    title: str
    part: pl.Expr
    whole: pl.Expr
    better: Better
    decides: bool = True  # false if it explains a change and is none itself, so has no say in compare's verdict
    judged: bool = True  # false if it is the trace's and not the server's, so that no SLO or comparison has it

    @property
    def value(self) -> pl.Expr:
        """Null if no request gave a `part`."""
        return ratio(self.part, self.whole).alias(self.name)


@dataclass(frozen=True, eq=False)
class Rate:
    """So much of `amount` a second, in requests that were ok."""

    name: str
    title: str
    amount: pl.Expr
    better: Better = "higher"
    judged: ClassVar[bool] = True

    @property
    def total(self) -> pl.Expr:
        """Null if requests were ok but none gave an amount."""
        amounts = self.amount.filter(metrics.is_ok())
        return pl.when((amounts.count() > 0) | (amounts.len() == 0)).then(amounts.sum()).alias(self.name)


@dataclass(frozen=True)
class Gpus:
    """--gpus and --gpu-cost, which is the price of one GPU for an hour in any currency."""

    gpus: int | None = None
    gpu_cost: float | None = None

    def __post_init__(self) -> None:
        if self.gpus is not None and not self.gpus >= 1:
            raise InputError(f"--gpus: {self.gpus!r} is not a count of GPUs. Give 1 or more.")
        if self.gpu_cost is not None and not 0 < self.gpu_cost < math.inf:
            raise InputError(f"--gpu-cost: {self.gpu_cost!r} is not a price. Give that of one GPU for an hour, as 2.5.")

    def priced_gpus(self, servers: int) -> int:
        """Without --gpus, each server is taken to have one."""
        return self.gpus or max(servers, 1)

    def cost_per_hour(self, servers: int) -> float | None:
        return None if self.gpu_cost is None else self.gpu_cost * self.priced_gpus(servers)


@dataclass(frozen=True, eq=False)
class Cost:
    """What the GPUs cost while the server does `count` of what `rate` counts."""

    name: str
    title: str
    rate: Rate
    count: int
    better: Better = "lower"
    judged: ClassVar[bool] = True

    def of(self, per_s: float | None, cost_per_hour: float | None) -> float | None:
        return cost_per_hour / _SECONDS_AN_HOUR * self.count / per_s if per_s and cost_per_hour else None


Metric = Latency | Share | Rate | Cost

_TAILS = ("p50", "p90", "p99")


def _hits(name: str, title: str, tokens: HitTokens, *, judged: bool = False) -> Share:
    part, whole = (pl.when(metrics.is_ok() & ~metrics.is_batch()).then(count) for count in tokens)
    return Share(name, title, part, whole, "higher", decides=False, judged=judged)


_has_outcome = metrics.is_ok() | metrics.is_lost()
_REQUESTS = Rate("requests_per_s", "requests/s", metrics.is_ok().cast(pl.Int64))
_TOKENS = Rate("tokens_per_s", "tokens/s", pl.col("input_tokens") + pl.col("output_tokens"))
_OUTPUT = Rate("output_tokens_per_s", "tokens/s out", pl.col("output_tokens"))

_TABLE: tuple[Metric, ...] = (
    Latency("ttft", "TTFT", metrics.ttft_ms(), ends_at="first_token_ns", compared=_TAILS, headline=True),
    Latency("answer", "First answer token", metrics.answer_ms(), ends_at="first_answer_ns"),
    Latency("tpot", "TPOT", metrics.tpot_ms(), applies=has_later_tokens(), compared=_TAILS, headline=True),
    Latency("itl", "ITL", metrics.itl_ms(), per="chunk", compared=("p99",)),
    Latency("stall", "Longest stall", metrics.stall_ms(), applies=has_later_tokens(), doubtful=is_buffered()),
    Latency("e2e", "E2E", metrics.e2e_ms(), ends_at="end_ns", compared=(*_TAILS, "mean"), headline=True),
    Latency("session", "Session", metrics.session_ms(), per="session", judged=False),
    Latency("gate_wait", "Gate wait", metrics.gate_wait_ms(), judged=False),
    Latency("ttft_from_due", "TTFT from due", metrics.ttft_from_due_ms(), judged=False),
    Latency("lateness", "Lateness", metrics.lateness_ms(), judged=False),
    Latency("slip", "Slip", metrics.slip_ms(), judged=False),
    Latency("read_delay", "Read delay", metrics.read_delay_ms(), per="chunk", judged=False),
    Share("error_rate", "errors", pl.when(_has_outcome).then(metrics.is_lost()), _has_outcome, "lower"),
    Share("invalid_rate", "invalid replies", ~pl.col("valid"), pl.col("valid").is_not_null(), "lower"),
    _hits("cache_hit_ratio", "hit ratio", seen_hits("cached_tokens", "input_tokens"), judged=True),
    _hits("ideal_hit_ratio", "ideal hit ratio", ideal_hits("ideal_cached_tokens", "asked_input_tokens")),
    _hits("recorded_hit_ratio", "recorded hit ratio", seen_hits("recorded_cached_tokens", "asked_input_tokens")),
    _REQUESTS,
    Rate("input_tokens_per_s", "tokens/s in", pl.col("input_tokens")),
    _OUTPUT,
    _TOKENS,
    Cost("cost_per_thousand_requests", "1,000 requests", _REQUESTS, 1000),
    Cost("cost_per_million_tokens", "1M tokens", _TOKENS, 10**6),
    Cost("cost_per_million_output_tokens", "1M output tokens", _OUTPUT, 10**6),
)

METRICS = {metric.name: metric for metric in _TABLE}
LATENCIES = {metric.name: metric for metric in _TABLE if isinstance(metric, Latency)}
SHARES = {metric.name: metric for metric in _TABLE if isinstance(metric, Share)}
RATES = {metric.name: metric for metric in _TABLE if isinstance(metric, Rate)}
COSTS = {metric.name: metric for metric in _TABLE if isinstance(metric, Cost)}
JUDGED = {name: latency for name, latency in LATENCIES.items() if latency.judged}
HEADLINES = [latency for latency in LATENCIES.values() if latency.headline]

_STATISTIC = re.compile(r"(.+)_(mean|max|p\d\d?(?:\.\d+)?)")


def find_figure(name: str) -> tuple[Metric, str | None] | None:
    """The metric and statistic that a name such as `ttft_p99`, `tpot` or `error_rate` stands for, if any does."""
    if (found := _STATISTIC.fullmatch(name)) and found[1] in JUDGED:
        return JUDGED[found[1]], found[2]
    return (METRICS[name], None) if name in METRICS and METRICS[name].judged else None


def statistic_of(values: pl.Expr, statistic: str) -> pl.Expr:
    """`mean`, `max`, or a percentile such as `p99.9`. Infinite values are allowed."""
    if statistic == "mean":
        return values.mean().fill_nan(math.inf)
    return values.max() if statistic == "max" else metrics.percentile(values, float(statistic[1:]) / 100)
