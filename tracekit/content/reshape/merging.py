"""Puts the rows of several traces on one clock, with their places in arrival order as their new ids."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import numpy as np
import polars as pl

from tracekit.trace.graph import positions_of
from tracekit.trace.ids import Ints
from tracekit.trace.nested import edit_field, edit_lists
from tracekit.trace.outline import Fill, in_memory


class Numbering:
    """Each old row has a slot. The rows of one trace, or of one copy of it, have consecutive ones."""

    def __init__(self, slots: Ints, arrival_ns: Ints) -> None:
        order = np.argsort(arrival_ns, kind="stable")
        self.arrival_ns = arrival_ns[order]  # by new id
        self.new_ids = np.full(slots.max(initial=0) + 1, -1)  # by slot
        self.new_ids[slots[order]] = np.arange(len(order))

    def renumbered(self, rows: pl.DataFrame, old_ids: Ints, first_slots: Ints) -> pl.DataFrame:
        """Rows of the trace that has `old_ids`, with their new ids and times. Each has its own copy's first slot."""

        def new_ids(ids: pl.Series, row: Ints) -> pl.Series:
            places = positions_of(ids.fill_null(0).to_numpy(), old_ids)
            found = self.new_ids.take(first_slots[row] + places, mode="clip")
            return pl.Series(found).set(ids.is_null() | pl.Series((places < 0) | (found < 0)), None)

        own = new_ids(rows["id"], np.arange(rows.height)).to_numpy()
        return rows.with_columns(
            id=own,
            arrival_ns=self.arrival_ns[own],
            interarrival_ns=self.arrival_ns[own] - self.arrival_ns[own - 1] * (own > 0),
            base=new_ids(rows["base"], np.arange(rows.height)),
            parents=edit_lists(rows["parents"], new_ids),
            added=edit_field(rows["added"], "reply_to", new_ids),
        )


def merge(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """For frames from `read_trace`. Sessions get the number of their trace, as in `2/name`."""
    return frames[0] if len(frames) == 1 else joined(merged_parts(frames, [in_memory] * len(frames)))


def interleave(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """The same, but sessions keep their names."""
    return joined(_parts(frames, [in_memory] * len(frames)))


def merged_parts(outlines: Sequence[pl.DataFrame], fills: Sequence[Fill]) -> Iterator[pl.DataFrame]:
    """`merge` for traces of any size, as parts for `in_order`."""
    named = [rows.with_columns(session=f"{number}/" + pl.col("session")) for number, rows in enumerate(outlines, 1)]
    return _parts(named, fills)


def joined(parts: Iterable[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(parts, rechunk=True).sort("id")  # picking nested rows from many chunks is ten times slower


def _parts(outlines: Sequence[pl.DataFrame], fills: Sequence[Fill]) -> Iterator[pl.DataFrame]:
    arrival_ns = np.concatenate([outline["arrival_ns"].to_numpy() for outline in outlines])
    numbering = Numbering(np.arange(len(arrival_ns)), arrival_ns)

    def parts_of(outline: pl.DataFrame, fill: Fill, first_slot: int) -> Iterator[pl.DataFrame]:
        for rows in fill(outline):
            yield numbering.renumbered(rows, outline["id"].to_numpy(), np.full(rows.height, first_slot))

    first_slots = accumulate((outline.height for outline in outlines), initial=0)
    return heapq.merge(*map(parts_of, outlines, fills, first_slots), key=lambda rows: rows["id"][:1].to_list())
