"""The part of a run between filling the server and draining it."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.special import chdtri

from tracekit.analysis import metrics
from tracekit.analysis.verdict.backlog import Times, open_at
from tracekit.common.units import SECOND

_WINDOWS = 10
_CHANCE = 0.001  # that sessions which do arrive at one rate are taken for a peak
_LEAST_A_WINDOW = 3  # sessions, for the chi-squared test to hold
_FAR_LONGER = 10


@dataclass(frozen=True)
class Span:
    from_s: float
    to_s: float


@dataclass(frozen=True)
class Full(Span):
    requests_per_s: float
    input_tokens_per_s: float
    output_tokens_per_s: float
    fill_s: float
    outlasted_filling: bool


def spans(rows: pl.DataFrame, start: str = "due_ns", end: str = "end_ns") -> tuple[Times, Times]:
    known = rows.select(pl.col(start, end).cast(pl.Float64)).drop_nulls()
    return known[start].to_numpy(), known[end].to_numpy()


def session_spans(requests: pl.DataFrame) -> tuple[Times, Times]:
    return spans(requests.group_by("session").agg(pl.col("due_ns").min(), pl.col("end_ns").max()))


def steady_span(requests: pl.DataFrame) -> Span | None:
    """The run without warm-up and drain. None unless sessions arrive at one rate: a real trace keeps its peaks."""
    sessions = session_spans(requests)
    first, last = sessions[0].min(), sessions[0].max()
    counts = np.histogram(sessions[0], _WINDOWS)[0]
    chi_squared = ((counts - counts.mean()) ** 2).sum() / counts.mean()
    if counts.mean() < _LEAST_A_WINDOW or chi_squared > chdtri(_WINDOWS - 1, _CHANCE):
        return None
    due, end = spans(requests)
    warm = max(_filled(due, end, first, last), _filled(*sessions, first, last), _settled(requests))
    # What arrives later than this ends on a server that is emptying.
    drain = last - np.median(end - due)
    return Span(float(warm / SECOND), float(drain / SECOND)) if drain - warm >= (last - first) / 2 else None


def _filled(starts: Times, ends: Times, first: float, last: float) -> float:
    """When as many were first open as usually are."""
    times = np.linspace(first, last, 1000)
    level = open_at(starts, ends, times)
    return float(times[np.argmax(level >= np.median(level))])


def _settled(requests: pl.DataFrame) -> float:
    """The end of a cold start in TTFT: the cut that leaves the least standard error (the MSER rule)."""
    rows = requests.filter(metrics.is_ok()).select("due_ns", metrics.ttft_ms()).drop_nulls().sort("due_ns")
    left = pl.int_range(pl.len(), 0, -1).cast(pl.Float64)
    total, squares = (pl.col("ttft_ms").pow(power).cum_sum(reverse=True) for power in (1, 2))
    errors = rows.with_columns(error=(squares - total**2 / left) / left**2).head(rows.height // 4)
    return float(errors.sort("error", "due_ns")["due_ns"][0]) if errors.height else -np.inf


def full_period(requests: pl.DataFrame) -> Full | None:
    """From the first reply until sessions are no longer replaced, and none is left waiting to begin."""
    ok = requests.filter(metrics.is_ok()).with_columns(began=pl.coalesce("first_token_ns", "sent_ns"))
    starts, ends = session_spans(requests)
    level = open_at(starts, ends, ends - 1)
    first_due, start, typical, queue_emptied = ok.select(
        first_due=pl.col("due_ns").min(),
        start=pl.col("end_ns").min(),
        typical=(pl.col("end_ns") - pl.col("due_ns")).median(),
        queue_emptied=(pl.col("began") - (pl.col("began") - pl.col("sent_ns")).min()).filter(pl.col("turn") == 1).max(),
    ).row(0)
    stop = max(float(ends[level >= 0.9 * level.max()].max()), float(starts.max()), queue_emptied or 0)
    if stop - start < 0.5 * (start - first_due) or stop <= start:
        return None
    # A reply that straddles an edge counts in part, or a batch that ends together would tip the rate.
    inside = pl.col("end_ns").clip(start, int(stop)) - pl.col("began").clip(start, int(stop))
    length = pl.col("end_ns") - pl.col("began")
    share = pl.when(length > 0).then(inside / length).otherwise(pl.col("end_ns").is_between(start, stop, "right"))
    totals = ok.select(
        requests=share.sum(), read=(share * pl.col("input_tokens")).sum(), wrote=(share * pl.col("output_tokens")).sum()
    )
    requests_per_s, read, wrote = (total * SECOND / (stop - start) for total in totals.row(0))
    fill = max(start - first_due, typical)
    outlasted = stop - start >= _FAR_LONGER * fill
    return Full(start / SECOND, stop / SECOND, requests_per_s, read, wrote, fill / SECOND, outlasted)
