"""When the copies of a scaled trace arrive.

A copy that stayed beside its original would make a burst of its own, and one that moved far would flatten a peak. So a
copy moves far where the rate is steady, and little where it changes.
"""

import math

import numpy as np
import polars as pl

from tracekit.trace.graph import Positions
from tracekit.trace.ids import Ints, mix

# Stretches of so many requests in a row are compared. A shorter one cannot be told from chance.
_STRETCHES = (256, 128, 64, 32, 16)
_BEYOND_CHANCE = 3.2  # standard deviations. More would blur small peaks; less makes Poisson arrivals burstier.
_REACH = 1 / 4  # of a stretch's time. An eighth of the copies then leave a peak of that length.
_OVERRUN = 1 / 100  # of the trace's span, by which a conversation that fills it may still move


def shifts_ns(arrival_ns: Ints, conversations: Positions, copied: Ints, keys: Ints) -> Ints:
    """How far each copied row moves. The rows of one conversation with one key move together."""
    since_start = arrival_ns - arrival_ns[0]
    span = int(since_start[-1])
    ends = np.zeros_like(since_start)
    np.maximum.at(ends, conversations, since_start)
    reaches = np.full(len(since_start), np.inf)
    np.minimum.at(reaches, conversations, _reach_ns(since_start))

    first = conversations[copied]
    start = since_start[first]
    latest_start = np.maximum(span - (ends[first] - start), max(int(span * _OVERRUN), 1))
    moved = start + (mix(first, keys) / 2**63 * reaches[first]).astype(np.int64)
    mirrored = latest_start - np.abs(moved % (2 * latest_start) - latest_start)  # back in at both ends
    shifts: Ints = mirrored - start
    return shifts


def _reach_ns(arrival_ns: Ints) -> np.ndarray:
    """For each request, how far a copy may move either way."""
    reach = np.full(len(arrival_ns), float(arrival_ns[-1]))
    for size in (size for size in _STRETCHES if size < len(arrival_ns)):
        # Of the stretches that hold each request, the time that the quickest and the slowest took.
        took = pl.Series(arrival_ns[size:] - arrival_ns[:-size]).extend_constant(None, size)
        quickest = took.rolling_min(size + 1, min_samples=1).to_numpy()
        slowest = took.rolling_max(size + 1, min_samples=1).to_numpy()
        rate_changes = slowest > quickest * math.exp(_BEYOND_CHANCE * math.sqrt(2 / size))
        applies = rate_changes | (size == _STRETCHES[0])
        reach[applies] = np.minimum(reach, quickest * _REACH)[applies]
    return reach
