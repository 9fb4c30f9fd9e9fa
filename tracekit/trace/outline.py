"""Fills in an outline of a trace, so that a trace of any size can be cut with only its outline in memory."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import polars as pl

from tracekit.trace.graph import Positions, positions_of
from tracekit.trace.history import with_own_history
from tracekit.trace.read import Trace

Fill = Callable[[pl.DataFrame], Iterable[pl.DataFrame]]
"""Gives some rows of an outline with all their columns, in batches."""


def in_memory(rows: pl.DataFrame) -> list[pl.DataFrame]:
    """The `Fill` for rows that are whole already."""
    return [rows]


def filled(trace: Trace, outline: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """The whole rows of what is left of the trace's outline, in batches. Its own columns stand as they are."""
    places = positions_of(outline["id"].to_numpy(), trace.ids)
    is_kept = np.zeros(len(trace), np.bool_)
    is_kept[places] = True
    needed_until = _needed_until(trace.families, is_kept)
    history = pl.DataFrame()
    for start in range(0, len(trace), trace.batch_rows):
        stop = min(start + trace.batch_rows, len(trace))
        is_needed = needed_until[start:stop] >= start
        if not (is_kept[start:stop].any() or is_needed.any()):
            continue
        rows = trace.rows(start, stop)
        messages = rows.select("session", "id", "base", "keep", "added", until=needed_until[start:stop])
        history = pl.concat([history, messages], how="diagonal").filter(pl.col("until") >= start)
        if is_kept[start:stop].any():
            first, after = np.searchsorted(places, [start, stop])
            kept = with_own_history(rows.filter(is_kept[start:stop]), outline["id"], history)
            yield kept.with_columns(outline[first:after])


def _needed_until(families: Positions, is_kept: np.ndarray) -> Positions:
    """For each row, the last kept row that may have to take over its messages, or -1."""
    places = np.arange(len(families), dtype=np.int32)
    last_kept, first_lost = np.full_like(places, -1), np.full_like(places, len(places))
    np.maximum.at(last_kept, families[is_kept], places[is_kept])
    np.minimum.at(first_lost, families[~is_kept], places[~is_kept])
    return np.where(first_lost < last_kept, last_kept, -1)[families]
