"""The load verdict: did the server keep up with what it was offered?"""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.intervals import block
from tracekit.analysis.phases import Full, Span, full_period, steady_span
from tracekit.analysis.render.view import moment, number
from tracekit.analysis.verdict.backlog import Episode, find_episodes
from tracekit.common.units import SECOND, format_time

LEAST_REQUESTS = 50
_LEAST_LATENCIES = 5  # the run's length, in typical requests
_REFUSALS = (429, 503, 529)
_SHED_SHARE, _LEAST_SHED = 0.05, 10
_WINDOWS = 10


@dataclass(frozen=True)
class LoadVerdict:
    verdict: Literal["steady", "overloaded", "too_short", "saturated"]
    words: str
    began_s: float | None = None  # overloaded: when
    offered_per_s: float | None = None  # overloaded: requests from then on
    sustained_per_s: float | None = None  # overloaded: what the server finished meanwhile
    more_requests: int | None = None  # too_short: how many more would do
    more_s: float | None = None
    steady: Span | None = None  # steady with stationary arrivals: the run without its warm-up and drain
    full: Full | None = None  # saturated
    episodes: list[Episode] = field(default_factory=list)


def judge_load(requests: pl.DataFrame, *, scheduled: bool = True) -> LoadVerdict:
    """Judge the measured rows of a run's requests. Pass the others too: their load was real.

    `scheduled` is false under --concurrency and --speed max.
    """
    offered = (pl.col("status") != "skipped") | metrics.is_cut_off()
    rows = requests.filter(pl.col("due_ns").is_not_null(), offered, ~metrics.is_client_fault())
    measured = rows.filter("measured")
    if not measured.select(metrics.is_ok().any()).item():
        what = "No request succeeded" if requests["measured"].any() else "No request was measured"
        return LoadVerdict("too_short", f"{what}, so there is no load to judge.")
    all_at_once = measured.height >= LEAST_REQUESTS and measured["planned_ns"].n_unique() == 1
    if not scheduled or all_at_once:
        return _saturated(measured)
    episodes = find_episodes(rows)
    # Any queue has its brief pile-ups.
    listed = [one for one in episodes if one.clear and (one.peak_backlog >= 20 or one.share_of_run >= 0.1)]
    load = _overloaded(listed) or _shedding(measured) or _too_short(measured, episodes) or _steady(measured, listed)
    return replace(load, episodes=listed)


def _time(seconds: float) -> str:
    return format_time(seconds * SECOND)


def _overloaded(episodes: list[Episode]) -> LoadVerdict | None:
    lasting = [episode for episode in episodes if not episode.drained and episode.share_of_run >= 0.1]
    if not lasting and sum(episode.growing_share for episode in episodes) <= 0.5:
        return None
    worst = max(lasting or episodes, key=lambda episode: episode.peak_backlog)
    offered = f"{number(worst.offered_per_s)} requests/s were offered" if worst.offered_per_s else "they came at once"
    words = (
        f"From {moment(worst.from_s)} the backlog grew, to {worst.peak_backlog:,} requests: {offered} and the server "
        f"sustained {number(worst.sustained_per_s)}/s. These latencies measure the run's length, not the server."
    )
    return LoadVerdict("overloaded", words, worst.from_s, worst.offered_per_s, worst.sustained_per_s)


def _shedding(measured: pl.DataFrame) -> LoadVerdict | None:
    """A server that turns work away, or lets it time out, is overloaded though no backlog builds."""
    shed = pl.col("http_status").is_in(_REFUSALS) | pl.col("error_kind").str.contains("timeout")
    if measured.select(shed.sum()).item() < _LEAST_SHED:
        return None
    windows = measured.group_by(window=block(_WINDOWS)).agg(pl.col("due_ns").min(), share=shed.fill_null(False).mean())
    bad = windows.filter(pl.col("share") >= _SHED_SHARE)
    to_the_end = {_WINDOWS - 2, _WINDOWS - 1} <= set(bad["window"])
    since = measured.filter(pl.col("due_ns") >= bad["due_ns"].min()) if bad.height else measured.clear()
    count, ok, first, last = since.select(
        shed.sum(), metrics.is_ok().sum(), first=pl.col("due_ns").min(), last=pl.col("due_ns").max()
    ).row(0)
    if count < _LEAST_SHED or first == last or not (to_the_end or bad.height > _WINDOWS / 2):
        return None
    offered, sustained = (requests * SECOND / (last - first) for requests in (since.height, ok))
    words = (
        f"From {moment(first / SECOND)} the server refused or timed out {count / since.height:.0%} of the requests: "
        f"{number(offered)} requests/s were offered and it sustained {number(sustained)}."
    )
    return LoadVerdict("overloaded", words, first / SECOND, offered, sustained)


def _too_short(measured: pl.DataFrame, episodes: list[Episode]) -> LoadVerdict | None:
    count = measured.height
    span_s, typical_s = measured.select(
        span=(pl.col("due_ns").max() - pl.col("due_ns").min()) / SECOND,
        typical=metrics.e2e_ms().filter(metrics.is_ok()).median() / 1000,
    ).row(0)
    if count < LEAST_REQUESTS:
        why, factor = "Too few requests to tell whether a backlog grows", LEAST_REQUESTS / count
    elif any(not episode.drained and episode.growing_share >= 0.5 for episode in episodes):
        why, factor = "A backlog was building, but no faster than chance could explain", 4
    elif span_s < _LEAST_LATENCIES * typical_s:
        why, factor = f"Requests take {_time(typical_s)} and arrived for only {_time(span_s)}", 1
    else:
        return None
    needed_s = max(span_s * factor, _LEAST_LATENCIES * typical_s)
    more = math.ceil(round(count * (needed_s / span_s if span_s else factor), 6)) - count
    words = f"{why}. About {more:,} more requests, or {_time(needed_s - span_s)} more at this rate, would do."
    return LoadVerdict("too_short", words, more_requests=more, more_s=needed_s - span_s)


def _steady(measured: pl.DataFrame, bursts: list[Episode]) -> LoadVerdict:
    words = "The server kept up: no backlog grew."
    if bursts:
        count = "One burst" if len(bursts) == 1 else f"{len(bursts)} bursts"
        fate = "which drained" if all(burst.drained for burst in bursts) else "the last as the arrivals ended"
        words = f"The server kept up. {count} built a backlog, {fate}."
    span = steady_span(measured)
    keeps_peaks = span and all(span.from_s <= burst.peak_s <= span.to_s for burst in bursts)
    return LoadVerdict("steady", words, steady=span if keeps_peaks else None)


def _saturated(measured: pl.DataFrame) -> LoadVerdict:
    words = "The load has no schedule, so read the throughput: latency follows from how much was sent at once."
    full = full_period(measured)
    if full is None:
        return LoadVerdict(
            "saturated", f"{words} The run ended as soon as it had filled the server, so run it for longer."
        )
    words += (
        f" At full load the server finished {number(full.requests_per_s)} requests/s and "
        f"{number(full.output_tokens_per_s)} output tokens/s, for {_time(full.to_s - full.from_s)}: "
        f"{'far' if full.outlasted_filling else 'not far'} longer than the {_time(full.fill_s)} that filling it took."
    )
    return LoadVerdict("saturated", words, full=full)
