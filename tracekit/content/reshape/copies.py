"""Adds copies of a trace's conversations, which act as other users would. The rows come as parts for `in_order`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from tracekit.common.errors import InputError
from tracekit.common.limits import MAX_REQUESTS, MAX_TIME_NS
from tracekit.content.reshape.cuts import in_sample, sample
from tracekit.content.reshape.merging import Numbering, joined
from tracekit.content.reshape.sharing import Sharing
from tracekit.content.reshape.shifts import shifts_ns
from tracekit.trace.ids import Ints, key_of, mix
from tracekit.trace.outline import Fill, in_memory

_MAX_BLOCKS = 200_000_000
_PART_BYTES = 32 << 20


class _Copies(NamedTuple):
    """For each copied row."""

    place: Ints  # of its original
    number: Ints  # of its copy, from 1
    key: Ints
    shift_ns: Ints


def scale(rows: pl.DataFrame, factor: float, seed: int = 0) -> pl.DataFrame:
    """`factor` times the users in the same span, for a frame from `read_trace`."""
    if factor <= 1:
        return rows if factor == 1 else sample(rows, factor, seed)
    return joined(scaled_parts(rows, factor, seed))


def scaled_parts(outline: pl.DataFrame, factor: float, seed: int, fill: Fill = in_memory) -> Iterator[pl.DataFrame]:
    """For a factor over 1. The copies share only the common prefixes."""
    sharing, whole = _sharing(outline, fill, factor, "--scale"), int(factor)
    extra = np.flatnonzero(in_sample(sharing.conversations, factor - whole, seed, at_least=0))
    places = np.r_[np.tile(np.arange(outline.height), whole - 1), extra]
    numbers = np.arange(len(places)) // outline.height + 1
    keys = mix(numbers, _key(outline, f"scale {seed}"))
    shifts = shifts_ns(outline["arrival_ns"].to_numpy(), sharing.conversations, places, keys)
    parts = _with_copies(outline, fill, sharing, _Copies(places, numbers, keys, shifts))
    if outline["measured"].is_sorted() and not outline["measured"][0] and outline["measured"][-1]:
        # A lead-in is a stretch of time, whichever copies were moved into it or out of it.
        is_measured = pl.col("arrival_ns") >= outline.filter("measured")["arrival_ns"][0]
        return (rows.with_columns(measured=is_measured) for rows in parts)
    return parts


def lap_parts(outline: pl.DataFrame, laps: int, fill: Fill = in_memory) -> Iterator[pl.DataFrame]:
    """The trace again and again, each time with new users, so that a lap finds only common prefixes in the cache."""
    sharing = _sharing(outline, fill, laps, "--laps")
    first, last = outline["arrival_ns"][0], outline["arrival_ns"][-1]
    lap_ns = (last - first) * outline.height // max(outline.height - 1, 1)  # with one mean gap between laps
    if last + lap_ns * (laps - 1) > MAX_TIME_NS:
        raise InputError(f"--laps: {laps} laps would last more than 10 years. Ask for fewer.")
    places = np.tile(np.arange(outline.height), laps - 1)
    numbers = np.arange(len(places)) // outline.height + 1
    copies = _Copies(places, numbers, mix(numbers, _key(outline, "repeat")), numbers * lap_ns)
    return _with_copies(outline, fill, sharing, copies)


def _sharing(outline: pl.DataFrame, fill: Fill, factor: float, option: str) -> Sharing:
    sharing = Sharing(outline, fill)
    if factor > (most := max(min(MAX_REQUESTS // outline.height, _MAX_BLOCKS // (sharing.block_count + 1)), 1)):
        raise InputError(f"{option}: the limit for a trace of this size is {most:,}. Cut the trace first.")
    return sharing


def _key(rows: pl.DataFrame, purpose: str) -> int:
    """Differs from trace to trace, so that the copies of a scaled trace are not the ones that it holds already."""
    return key_of(f"{purpose} {rows.height} {rows['arrival_ns'].sum()}")


def _with_copies(outline: pl.DataFrame, fill: Fill, sharing: Sharing, copies: _Copies) -> Iterator[pl.DataFrame]:
    count, ids, arrival_ns = outline.height, outline["id"].to_numpy(), outline["arrival_ns"].to_numpy()
    places = np.r_[np.arange(count), copies.place]  # the originals, and then the copies
    slots = np.r_[np.arange(count), copies.number * count + copies.place]
    numbering = Numbering(slots, np.r_[arrival_ns, arrival_ns[copies.place] + copies.shift_ns])
    tildes = outline["session"].str.extract_all("~+").explode().drop_nulls()
    mark = max(tildes.unique(), key=len, default="") + "~"  # longer than any that a session's name has already
    start = 0
    for rows in fill(outline):
        copier = sharing.copier(rows, start)
        made = np.flatnonzero((start <= places) & (places < start + rows.height))
        made = made[np.argsort(numbering.new_ids[slots[made]])]
        part_rows = max(rows.height * _PART_BYTES // int(rows.estimated_size()), rows.height)
        for part in np.split(made, range(part_rows, len(made), part_rows)):
            kept, copied = part[part < count], part[part >= count] - count
            numbers = copies.number[copied]
            others = copier.copies(copies.place[copied] - start, copies.key[copied])
            others = others.with_columns(pl.concat_str("session", pl.lit(mark), pl.Series(numbers)))
            first_slots = np.r_[np.zeros_like(kept), numbers * count]
            yield joined([numbering.renumbered(pl.concat([rows[kept - start], others]), ids, first_slots)])
        start += rows.height
