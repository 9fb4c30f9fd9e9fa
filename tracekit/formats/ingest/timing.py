"""Arrival times after reading: one zero for all files, coarse clocks, and a rate for sessions that have no times."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import polars as pl

from tracekit.common.errors import InputError
from tracekit.common.limits import MAX_TIME_NS
from tracekit.common.units import MS, format_time
from tracekit.content.arrivals import steady_arrivals
from tracekit.trace.graph import first_alike

_ARRIVAL = pl.col("arrival_ns")
_LEAST_TIED = 0.05  # of the requests; fewer make no bursts worth a note
_NOMINAL_TTFT_NS, _NOMINAL_TPOT_NS = 200 * MS, 20 * MS

Count = TypeVar("Count", int, pl.Expr)


def nominal_reply_ns(output_tokens: Count) -> Count:
    """How long a reply is taken to last where a file does not say. Only open mode goes by it."""
    return output_tokens * _NOMINAL_TPOT_NS + _NOMINAL_TTFT_NS


def from_zero(frames: Sequence[pl.DataFrame], starts: Sequence[int], names: str) -> list[pl.DataFrame]:
    """Files with dates share one zero, and files that count from a start of their own share another."""
    zeros = [min(other for other in starts if (other > MAX_TIME_NS) == (start > MAX_TIME_NS)) for start in starts]
    if (span := max(rows["arrival_ns"][-1] - zero for rows, zero in zip(frames, zeros, strict=True))) > MAX_TIME_NS:
        raise InputError(f"{names}: the times span {format_time(span)}. Check --time-unit, and look for a stray date.")
    return [rows.with_columns(_ARRIVAL - zero) for rows, zero in zip(frames, zeros, strict=True)]


def coarse_tick_ns(rows: pl.DataFrame) -> int | None:
    """The clock's step, if it is long enough to have put many requests on one timestamp."""
    gaps = rows["arrival_ns"].diff()
    tied = rows["arrival_ns"].filter(gaps == 0)
    if len(tied) < _LEAST_TIED * rows.height or tied.n_unique() < 2:  # one tie is sessions that start together
        return None
    # Not the least gap, since a tick can jitter, nor the median, since a quiet log skips ticks.
    tick = gaps.filter(gaps > 0).quantile(0.1, "lower")
    return int(tick) if tick and tick >= 10 * MS else None


def spread_ticks(rows: pl.DataFrame, tick_ns: int, rng: np.random.Generator) -> pl.DataFrame:
    """Each request at a random moment of its tick, as Poisson arrivals would be. Their order stays."""
    arrival = rows["arrival_ns"].to_numpy()
    following = np.r_[arrival, arrival[-1] + tick_ns][np.searchsorted(arrival, arrival, side="right")]
    return rows.with_columns(arrival_ns=np.sort(arrival + rng.integers(np.minimum(following - arrival, tick_ns))))


def at_rate(rows: pl.DataFrame, rate: float, rng: np.random.Generator) -> pl.DataFrame:
    """Start the sessions as Poisson arrivals that bring `rate` requests a second. Times within each stay."""
    firsts, session = np.unique(first_alike(rows["session"].hash().to_numpy()), return_inverse=True)
    starts = steady_arrivals(rng, len(firsts), rate * len(firsts) / rows.height)
    return rows.with_columns(_ARRIVAL + (starts - rows["arrival_ns"].to_numpy()[firsts])[session])
