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
from tracekit.units import MS, SECOND

Times = NDArray[np.float64]

_LEAST_BACKLOG = 5
_JITTER_NS = 5 * MS


@dataclass(frozen=True)
class Episode:
    from_s: float
    peak_s: float
    to_s: float
    peak_backlog: int
    offered_per_s: float  # while it grew
    sustained_per_s: float
    drained: bool  # while requests were still arriving
    clear: bool  # it grew by more than chance explains
    share_of_run: float
    growing_share: float


def open_at(starts: Times, ends: Times, times: Times) -> NDArray[np.int64]:
    """How many of the spans hold each of the times."""
    return np.searchsorted(np.sort(starts), times, "right") - np.searchsorted(np.sort(ends), times, "right")


def _allowed(took: pl.Expr, size: pl.Expr, window: int) -> pl.Expr:
    """The time after which a phase of a request is overdue. It has a fixed part and one that grows with its size."""
    served = pl.when(metrics.is_ok() & (took > 0)).then(took)
    quiet = pl.max_horizontal(served.quantile(0.05), size * (served / size.clip(1)).quantile(0.05))
    calmest = (served / quiet).drop_nulls().rolling_median(window).min().fill_null(1)
    return (2 * calmest * quiet).fill_null(0) + _JITTER_NS


def _timed(requests: pl.DataFrame, window: int) -> pl.DataFrame:
    """Each request's two phases, before its first token and after, in the order in which they were wanted."""
    # The client's lateness is no backlog of the server's, but time at a gate is.
    start = pl.col("due_ns") + (pl.col("sent_ns") - pl.col("released_ns")).fill_null(0)
    end = pl.max_horizontal("end_ns", start)
    not_streamed = metrics.is_ok() & pl.col("first_token_ns").is_null()
    first = pl.when(not_streamed).then(start).otherwise(pl.coalesce("first_token_ns", end))
    prompt = pl.coalesce(metrics.uncached_tokens(), "input_tokens", "asked_input_tokens", 1)
    reply = pl.coalesce("output_tokens", "asked_output_tokens", 1)
    rows = requests.with_columns(start=start, first=first, end=end).sort("start")
    wait, decode = pl.col("first") - pl.col("start"), pl.col("end") - pl.col("first")
    rows = rows.with_columns(
        first_due=pl.min_horizontal("first", pl.col("start") + _allowed(wait, prompt, window)),
        end_due=pl.min_horizontal("end", pl.col("first") + _allowed(decode, reply, window)),
    ).with_columns(delay=pl.col("first") - pl.col("first_due") + pl.col("end") - pl.col("end_due"))
    # A closed loop hides its backlog in sessions that are held back. Only slip that delays caused is counted:
    # --speed shortens the pauses and not the replies, so even an idle server slips.
    slip = (pl.col("due_ns") - pl.col("planned_ns")).fill_null(0).clip(0)
    held = pl.min_horizontal(slip, pl.col("delay").cum_sum().over("session") - pl.col("delay"))
    return rows.select(
        pl.col("start", "first_due", "first", "end_due", "end").cast(pl.Float64),
        "measured",
        wanted=pl.col("start") - held,
        ok=metrics.is_ok(),
        root=pl.col("turn").fill_null(1) == 1,
        delayed=pl.col("delay") + held > 0.1 * (pl.col("end") - pl.col("start")),
    ).sort("wanted")


def find_episodes(requests: pl.DataFrame) -> list[Episode]:
    """Stretches in which most requests were overdue, and that reach into the measured part of the run."""
    window = min(max(requests.height // 100, 9), 201) | 1
    rows = _timed(requests, window)
    wanted, ends, measured, ok = (rows[name].to_numpy() for name in ("wanted", "end", "measured", "ok"))
    overdue_from = np.concatenate([rows[name].to_numpy() for name in ("wanted", "first_due", "end_due")])
    overdue_to = np.concatenate([rows[name].to_numpy() for name in ("start", "first", "end")])
    backlog = open_at(overdue_from, overdue_to, wanted)
    served = np.sort(ends[ok])
    first, last = (int(index) for index in np.flatnonzero(measured)[[0, -1]])
    # Once no new session starts the load tapers off, and any backlog drains.
    roots = np.flatnonzero(rows["root"].to_numpy() & measured)
    taper = int(roots[-1]) if len(roots) and roots[-1] > (first + last) / 2 else last
    run_ns = max(wanted[taper] - wanted[first], 1)

    mostly_delayed = rows["delayed"].cast(pl.Float64).rolling_mean(window, center=True, min_samples=1) > 0.5
    congested = (backlog > 0) & (mostly_delayed.to_numpy() | (backlog >= window))
    edges = np.flatnonzero(np.diff(congested[: last + 1], prepend=False, append=False))
    episodes = []
    for low, high in zip(edges[::2], edges[1::2] - 1, strict=True):
        peak = low + int(backlog[low : high + 1].argmax())
        if high < first or backlog[peak] < _LEAST_BACKLOG:
            continue
        standing = [end for end in (taper, last) if low < end <= high and 2 * backlog[end] >= backlog[peak]]
        sustained = _sustained_rate(served, wanted[(low + peak) // 2], int(ok[: high + 1].sum()))
        # It began where arrivals started to outrun that rate.
        onset = low + int(np.argmin(np.arange(low, peak + 1) - sustained * wanted[low : peak + 1]))
        began = max(wanted[onset], wanted[first])
        cleared = min(ends[low : high + 1].max(), wanted[high + 1] if high < last else np.inf)
        episodes.append(
            Episode(
                from_s=float(wanted[onset] / SECOND),
                peak_s=float(wanted[peak] / SECOND),
                to_s=float(cleared / SECOND),
                peak_backlog=int(backlog[peak]),
                offered_per_s=float((peak - onset) * SECOND / max(wanted[peak] - wanted[onset], MS)),
                sustained_per_s=sustained * SECOND,
                drained=not standing,
                clear=_beyond_chance(backlog[onset : peak + 1]),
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


def _beyond_chance(backlog: NDArray[np.int64]) -> bool:
    """A queue that is just keeping up wanders by about the root of its arrivals, and by less if they are regular."""
    arrivals, growth = len(backlog), int(backlog[-1] - backlog[0])
    if growth < max(2 * _LEAST_BACKLOG, 0.03 * arrivals):
        return False
    steps = np.diff(backlog[np.linspace(0, arrivals - 1, 11).astype(int)])
    return growth > min(2.5 * math.sqrt(arrivals), 5 * float(np.std(steps, ddof=1)) * math.sqrt(len(steps)))
