"""Reads a trace's rows in the order that the schedule needs them, which is not always the order of the file."""

from collections.abc import Iterator

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tracekit.replayer.plan import Load
from tracekit.trace.graph import positions_of
from tracekit.trace.ids import Ints
from tracekit.trace.read import Trace

Places = NDArray[np.integer]


def earliest_ns(trace: Trace, load: Load) -> Ints:
    """For each row, a time in the trace before which the schedule cannot need it.

    With a concurrency, a session takes a slot as a whole, and this is the time at which it began.
    """
    arrivals = trace.columns("arrival_ns").collect().to_series().to_numpy()
    if load.concurrency:
        return arrivals[trace.families]
    if not load.closed:
        return arrivals
    earliest = np.minimum(_due_on_an_instant_server(trace, arrivals), arrivals)
    # A row may build on any earlier one of its family, so those must not come after it.
    rows = pl.DataFrame({"family": trace.families, "earliest": earliest})
    return rows.select(pl.col("earliest").cum_min(reverse=True).over("family")).to_series().to_numpy()


def _due_on_an_instant_server(trace: Trace, arrivals: Ints) -> Ints:
    """The sum of the think times along each row's first parents. Other parents can only make it later."""
    rows = trace.columns("parents", "think_ns").select(pl.col("parents").list.first(), "think_ns")
    follows = rows.with_row_index("row").drop_nulls().collect(engine="streaming")
    pending = follows["row"].to_numpy()
    due, before = arrivals.copy(), np.full(len(trace), -1, np.int32)
    due[pending] = follows["think_ns"].to_numpy()
    before[pending] = positions_of(follows["parents"].to_numpy(), trace.ids)
    while len(pending):  # each round doubles the stretch of the chain that a row has summed
        due[pending] = np.minimum(due[pending] + due[before[pending]], trace.duration_ns)
        before[pending] = before[before[pending]]
        pending = pending[before[pending] >= 0]
    return due


def rows_at(trace: Trace, positions: Places) -> pl.DataFrame:
    """The rows at these positions, in the file's order. Only the batches that hold them are read."""
    positions = np.unique(positions)
    _, starts = np.unique(positions // trace.batch_rows, return_index=True)
    return pl.concat(_one_batch(trace, own) for own in np.split(positions, starts[1:]))


def _one_batch(trace: Trace, positions: Places) -> pl.DataFrame:
    rows = trace.rows(int(positions[0]), int(positions[-1]) + 1)
    return rows if rows.height == len(positions) else rows[positions - positions[0]]


def in_order(trace: Trace, order: Places, size: int) -> Iterator[tuple[Places, pl.DataFrame]]:
    """Yields `size` positions of the order at a time, and their rows in the file's order.

    Most rows are needed about where they stand, so their batch is read and soon dropped. The others, such as the
    last turn of a session that spans the file, are read apart, so that the rows in between need not be held.
    """
    ahead = np.zeros(len(trace), np.bool_)
    ahead[order] = order - np.arange(len(order), dtype=order.dtype) > trace.batch_rows
    held: dict[tuple[int, bool], _HeldRows] = {}
    for start in range(0, len(order), size):
        wanted = np.sort(order[start : start + size])
        groups = 2 * (wanted // trace.batch_rows) + ahead[wanted]
        pieces = []
        for group in np.unique(groups).tolist():
            key = batch, is_ahead = group // 2, bool(group % 2)
            if key not in held:
                first = batch * trace.batch_rows
                held[key] = _HeldRows(
                    trace, first + np.flatnonzero(ahead[first : first + trace.batch_rows] == is_ahead)
                )
            pieces.append(held[key].take(wanted[groups == group]))
            if not held[key].left:
                del held[key]
        rows = pl.concat(pieces, rechunk=True)
        if len(pieces) > 1:
            rows = rows[np.argsort(np.argsort(groups, kind="stable"))]
        yield order[start : start + size], rows


class _HeldRows:
    def __init__(self, trace: Trace, positions: Places) -> None:
        self._positions, self._rows = positions, _one_batch(trace, positions).rechunk()
        self.left = len(positions)

    def take(self, positions: Places) -> pl.DataFrame:
        self.left -= len(positions)
        places = np.searchsorted(self._positions, positions)
        is_a_run = places[-1] - places[0] + 1 == len(places)
        return self._rows.slice(int(places[0]), len(places)) if is_a_run else self._rows[places]
