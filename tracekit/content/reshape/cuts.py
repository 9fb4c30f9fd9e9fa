"""Cuts frames from `read_trace`, or a trace's outline. Each row that stays renders the same bytes."""

import numpy as np
import polars as pl

from tracekit.common.limits import MAX_TIME_NS
from tracekit.content.reshape.conversations import conversations_of
from tracekit.trace.graph import Positions, positions_of
from tracekit.trace.history import cut
from tracekit.trace.ids import key_of
from tracekit.trace.nested import edit_lists
from tracekit.trace.outline import Fill, in_memory

_ARRIVAL = pl.col("arrival_ns")
_INTERARRIVAL = (_ARRIVAL - _ARRIVAL.shift(fill_value=0)).alias("interarrival_ns")
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def keep(rows: pl.DataFrame, kept: pl.Expr | pl.Series) -> pl.DataFrame:
    return cut(rows, kept).with_columns(_INTERARRIVAL)


def window(rows: pl.DataFrame, start_ns: int, stop_ns: int | None, lead_in_ns: int = 0) -> pl.DataFrame:
    """The requests from `start_ns` up to `stop_ns`, after a lead-in that is not measured. Time starts again at 0."""
    zero = max(start_ns - lead_in_ns, 0)
    rows = cut(rows, _ARRIVAL.is_between(zero, MAX_TIME_NS + 1 if stop_ns is None else stop_ns, closed="left"))
    rows = rows.with_columns(_ARRIVAL - zero, pl.col("measured") & _ARRIVAL.ge(start_ns))
    return rows.with_columns(_INTERARRIVAL)


def cap_gaps(rows: pl.DataFrame, longest_ns: int) -> pl.DataFrame:
    """Shorten each time in which nothing arrives, and with it the think times that span it."""
    longest_ns = max(longest_ns, 1)  # rows that arrive together go by id, which could put one before its base
    rows = rows.with_columns(arrival_ns=_INTERARRIVAL.clip(upper_bound=longest_ns).cum_sum())
    ids, arrival = rows["id"].to_numpy(), rows["arrival_ns"]
    parents = edit_lists(rows["parents"], lambda parent, _: arrival.gather(positions_of(parent.to_numpy(), ids)))
    room = pl.max_horizontal(_ARRIVAL - parents.list.max(), longest_ns)
    return rows.with_columns(_INTERARRIVAL, pl.col("think_ns").clip(upper_bound=room))


def sample(rows: pl.DataFrame, fraction: float, seed: int = 0, fill: Fill = in_memory) -> pl.DataFrame:
    """That fraction of the conversations, each whole, and at least one."""
    return keep(rows, pl.Series(in_sample(conversations_of(rows, fill), fraction, seed, at_least=1)))


def in_sample(conversations: Positions, fraction: float, seed: int, *, at_least: int) -> np.ndarray:
    """Whether each row is in the sample. It is spread evenly over time, and holds every smaller sample."""
    firsts = np.flatnonzero(conversations == np.arange(len(conversations)))
    lots = (np.arange(len(firsts)) * _GOLDEN_RATIO + key_of(str(seed)) / 2**64) % 1
    is_chosen = np.zeros(len(conversations), np.bool_)
    is_chosen[firsts[np.argsort(lots)[: max(round(fraction * len(firsts)), at_least)]]] = True
    return is_chosen[conversations]
