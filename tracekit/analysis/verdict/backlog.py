"""Episodes in which a backlog built up.

More requests in flight is no backlog when more are offered, or longer ones. So a request counts only while it is
overdue: taking over twice as long as one of its size did in the calmest stretch of the run.
"""

import math
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tracekit.analysis import metrics
from tracekit.common.units import MS, SECOND

Times = NDArray[np.float64]

_LEAST_BACKLOG = 5
_JITTER_NS = 5 * MS


@dataclass(frozen=True)
class Episode:
    from_s: float
    peak_s: float
    to_s: float
    peak_backlog: int
    offered_per_s: float | None  # while it grew; None if all came at once
    sustained_per_s: float
    drained: bool  # while requests were still arriving
    clear: bool  # it grew by more than chance explains
    share_of_run: float
    growing_share: float


def open_at(starts: Times, ends: Times, times: Times) -> NDArray[np.int64]:
    """How many of the spans hold each of the times."""
    return np.searchsorted(np.sort(starts), times, "right") - np.searchsorted(np.sort(ends), times, "right")


def _excess(rows: pl.DataFrame, took: pl.Expr, size: pl.Expr, window: int) -> pl.Series:
    """By how much a phase of a request was overdue. It may take a fixed time, or one that grows with its size."""
    phases = rows.select(took=took, size=size.clip(1), served=metrics.is_ok() & (took > 0))
    took, size, served = pl.col("took"), pl.col("size"), phases.filter("served")
    if served.is_empty():
        return phases["took"].cast(pl.Float64)
    fixed, per_token = served.select(took.quantile(0.05), per_token=(took / size).quantile(0.05)).row(0)
    quiet = (size * per_token).clip(fixed)
    slowdown = served.select(took / quiet).to_series()
    # However heavy the load, the first few found the server empty.
    calmest = slowdown.rolling_quantile(0.75, window_size=window).append(slowdown.head(4).top_k(1)).min()
    return phases.select((took - 2 * quiet * calmest - _JITTER_NS).clip(0)).to_series()


def _timed(requests: pl.DataFrame, window: int) -> pl.DataFrame:
    """When each request was queued, and when its output was overdue, in the order in which they were wanted."""
    # The client's lateness is no backlog of the server's, but time at a gate is.
    start = pl.col("due_ns") + (pl.col("sent_ns") - pl.col("released_ns")).fill_null(0)
    end = pl.max_horizontal("end_ns", start)
    rows = requests.select(
        *("session", "status", "measured"),
        start=start,
        first=pl.coalesce("first_token_ns", end),
        end=end,
        slip=(pl.col("due_ns") - pl.col("planned_ns")).fill_null(0).clip(0),
        prompt=pl.coalesce(metrics.uncached_tokens(), "input_tokens", "asked_input_tokens", 1),
        reply=pl.coalesce("output_tokens", "asked_output_tokens", 1),
        root=pl.col("turn").fill_null(1) == 1,
        not_streamed=metrics.is_ok() & pl.col("first_token_ns").is_null(),
        cut_off_waiting=metrics.is_cut_off() & pl.col("first_token_ns").is_null(),
    ).sort("start")
    wait, decode = pl.col("first") - pl.col("start"), pl.col("end") - pl.col("first")
    # A reply that was not streamed has one phase, and one that failed before any output is held to the usual kind.
    usually_whole = pl.col("not_streamed").filter(metrics.is_ok()).mean() > 0.5
    whole = pl.col("not_streamed") | (usually_whole & ~metrics.is_ok())
    queued = _excess(rows, pl.when(~whole).then(wait), pl.col("prompt"), window)
    queued = queued.fill_null(_excess(rows, pl.when(whole).then(wait), pl.col("reply"), window))
    rows = rows.with_columns(
        queued=pl.when(pl.col("cut_off_waiting"), queued > 0).then(wait).otherwise(queued),
        slow=_excess(rows, decode, pl.col("reply"), window),
    )
    # A closed loop hides its backlog in sessions that are held back. Only slip that delays caused is counted:
    # --speed shortens the pauses and not the replies, so even an idle server slips.
    delay = pl.col("queued") + pl.col("slow")
    carried = delay.cum_sum().over("session") - delay if rows["slip"].max() else 0.0
    return (
        rows.with_columns(held=pl.min_horizontal("slip", carried).round())
        .select(
            *("measured", "root"),
            wanted=pl.col("start") - pl.col("held"),
            queued_until=pl.col("start") + pl.col("queued"),
            slow_from=pl.col("end") - pl.col("slow"),
            end=pl.col("end").cast(pl.Float64),
            ok=metrics.is_ok(),
            start=pl.col("start").cast(pl.Float64),
            # One that was cut off before it was overdue tells nothing.
            delayed=pl.when(~pl.col("cut_off_waiting") | (delay > 0)).then(delay > 0.1 * (wait + decode)),
        )
        .sort("wanted", "end")
    )


def _backlogs(rows: pl.DataFrame) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The backlog that each request found, counting itself: with the turns that were held back, and without."""
    wanted, until, slow_from, end = (rows[name].to_numpy() for name in ("wanted", "queued_until", "slow_from", "end"))
    queued = until > wanted
    left = np.searchsorted(np.sort(until[queued]), wanted, "right")
    backlog = open_at(slow_from, end, wanted) + np.cumsum(queued, dtype=np.int64) - left.astype(np.int64)
    return backlog, backlog - open_at(wanted, rows["start"].to_numpy(), wanted)


def find_episodes(requests: pl.DataFrame) -> list[Episode]:
    """Stretches in which most requests were overdue, and that reach into the measured part of the run."""
    window = min(max(requests.height // 100, 9), 201) | 1
    rows = _timed(requests, window)
    backlog, at_server = _backlogs(rows)
    wanted, ends, measured, ok = (rows[name].to_numpy() for name in ("wanted", "end", "measured", "ok"))
    served, owed = np.sort(ends[ok]), ok.cumsum()
    first, last = (int(index) for index in np.flatnonzero(measured)[[0, -1]])
    # Once no new session starts the load tapers off, and any backlog drains.
    roots = np.flatnonzero(rows["root"].to_numpy() & measured)
    taper = int(roots[-1]) if len(roots) and roots[-1] > (first + last) / 2 else last
    run_ns = max(wanted[taper] - wanted[first], 1)

    # A session stays held back long after its delay, so an episode lasts only while new delays keep coming.
    delayed = (
        rows["delayed"].forward_fill().cast(pl.Float64).rolling_mean(window, center=True, min_samples=1).to_numpy()
    )
    congested = (backlog > 0) & (delayed > np.where(backlog >= window, 0.25, 0.5))
    edges = np.flatnonzero(np.diff(congested[: last + 1], prepend=False, append=False))
    episodes, calm_since = [], 0
    for low, high in zip(edges[::2], edges[1::2] - 1, strict=True):
        peak = low + int(backlog[low : high + 1].argmax())
        if high < first or backlog[peak] < _LEAST_BACKLOG:
            continue
        half = at_server[low : high + 1].max() / 2
        standing = [end for end in (taper, last) if low < end <= high and at_server[end] >= half]
        sustained = _sustained_rate(served, wanted[(low + peak) // 2], int(owed[high]))
        onset = _outran(wanted, sustained, low, peak)
        began = max(wanted[onset], wanted[first])
        clear = _beyond_chance(backlog[onset : peak + 1]) and not _levels_off(backlog[onset : [*standing, high][0] + 1])
        if clear and standing:
            # A server with room for a large batch fills it before anything is overdue.
            onset = _outran(wanted, sustained, calm_since, peak)
        calm_since, grew_ns = high if clear else calm_since, wanted[peak] - wanted[onset]
        cleared = min(ends[low : high + 1].max(), wanted[high + 1] if high < last else np.inf)
        episodes.append(
            Episode(
                from_s=float(wanted[onset] / SECOND),
                peak_s=float(wanted[peak] / SECOND),
                to_s=float(cleared / SECOND),
                peak_backlog=int(backlog[peak]),
                offered_per_s=float((peak - onset) * SECOND / grew_ns) if grew_ns > MS else None,
                sustained_per_s=sustained * SECOND,
                drained=not standing,
                clear=clear,
                share_of_run=float(np.clip((wanted[high] - began) / run_ns, 0, 1)),
                growing_share=float(np.clip((wanted[peak] - began) / run_ns, 0, 1)),
            )
        )
    return episodes


def _sustained_rate(served: Times, since: float, owed: int) -> float:
    """Replies a nanosecond while the server was surely full: from `since` until most of the `owed` have come."""
    done = int(np.searchsorted(served, since, "right"))
    finished = served[done : done + max(math.ceil(0.9 * (owed - done)), 1)]
    return float(len(finished) / max(finished[-1] - since, 1)) if len(finished) else 0.0


def _outran(wanted: Times, rate: float, low: int, high: int) -> int:
    """The request, between these two, from which on arrivals outran the rate."""
    return low + int(np.argmin(np.arange(low, high + 1) - rate * wanted[low : high + 1]))


def _beyond_chance(backlog: NDArray[np.int64]) -> bool:
    """A queue that is just keeping up wanders by about the root of its arrivals, and by less if they are regular."""
    arrivals, growth = len(backlog), int(backlog[-1] - backlog[0])
    if growth < max(2 * _LEAST_BACKLOG, 0.03 * arrivals):
        return False
    steps = np.diff(backlog[np.linspace(0, arrivals - 1, 11).astype(int)])
    return growth > min(2.5 * math.sqrt(arrivals), 5 * float(np.std(steps, ddof=1)) * math.sqrt(len(steps)))


def _levels_off(backlog: NDArray[np.int64]) -> bool:
    """A batch that grew to suit a higher load, and stayed, is slower but is keeping up."""
    if backlog.max() > 0.1 * len(backlog):
        return False
    _, middle, late = (third.mean() for third in np.array_split(backlog, 3))
    return bool(0.7 * middle < late < 1.3 * middle)
