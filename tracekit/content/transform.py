"""Reshapes frames from `read_trace`. Each result is such a frame, and each row that stays renders the same bytes.

What makes no copies also takes a trace's outline.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import polars as pl

from tracekit.common.errors import InputError
from tracekit.common.limits import MAX_TIME_NS
from tracekit.content.sharing import Sharing, blocks_in, conversations_of
from tracekit.content.shifts import shifts_ns
from tracekit.trace.graph import Positions, positions_of
from tracekit.trace.history import cut
from tracekit.trace.ids import Ints, key_of, mix
from tracekit.trace.nested import edit_field, edit_lists

MAX_REQUESTS = 20_000_000  # generated or copied in one go, since they are all in memory
_MAX_BLOCKS = 200_000_000

_ARRIVAL = pl.col("arrival_ns")
_INTERARRIVAL = (_ARRIVAL - _ARRIVAL.shift(fill_value=0)).alias("interarrival_ns")
_GOLDEN_RATIO = (5**0.5 - 1) / 2

Fill = Callable[[pl.DataFrame], Iterable[pl.DataFrame]]
"""Gives some rows of an outline with all their columns."""


def in_memory(rows: pl.DataFrame) -> list[pl.DataFrame]:
    """The `Fill` for rows that are whole already."""
    return [rows]


def merge(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """All the traces on one clock. Requests get new ids, and sessions the number of their trace, as in `2/name`."""
    if len(frames) == 1:
        return frames[0]
    return interleave(
        [rows.with_columns(session=f"{number}/" + pl.col("session")) for number, rows in enumerate(frames, 1)]
    )


def interleave(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """The rows of all the frames in arrival order, numbered from 0. An id means something only in its own frame."""
    return _renumbered(pl.concat(frames), np.repeat(np.arange(len(frames)), [rows.height for rows in frames]))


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
    conversations = conversations_of(rows, lambda alone: blocks_in(fill(alone)))
    return keep(rows, pl.Series(_chosen(conversations, fraction, seed, at_least=1)))


def scale(rows: pl.DataFrame, factor: float, seed: int = 0, fill: Fill = in_memory) -> pl.DataFrame:
    """`factor` times the users in the same span: copies of the conversations that share only the common prefixes."""
    if factor <= 1:
        return rows if factor == 1 else sample(rows, factor, seed, fill)
    sharing, whole = _sharing(rows, factor, "--scale"), int(factor)
    extra = np.flatnonzero(_chosen(sharing.conversations, factor - whole, seed, at_least=0))
    chosen = np.r_[np.tile(np.arange(rows.height), whole - 1), extra]
    copy = np.arange(len(chosen)) // rows.height + 1
    keys = mix(copy, _key(rows, f"scale {seed}"))
    shifts = shifts_ns(rows["arrival_ns"].to_numpy(), sharing.conversations, chosen, keys)
    scaled = _with_copies(rows, sharing, chosen, copy, keys, shifts)
    if rows["measured"].is_sorted() and not rows["measured"][0] and rows["measured"][-1]:
        # A lead-in is a stretch of time, whichever copies were moved into it or out of it.
        return scaled.with_columns(measured=_ARRIVAL.ge(rows.filter("measured")["arrival_ns"][0]))
    return scaled


def repeated(rows: pl.DataFrame, times: int) -> pl.DataFrame:
    """The trace again and again, each time with new users, so that a lap finds only common prefixes in the cache."""
    sharing = _sharing(rows, times, "--laps")
    first, last = rows["arrival_ns"][0], rows["arrival_ns"][-1]
    lap_ns = (last - first) * rows.height // max(rows.height - 1, 1)  # with one mean gap between laps
    if last + lap_ns * (times - 1) > MAX_TIME_NS:
        raise InputError(f"--laps: {times} laps would last more than 10 years. Ask for fewer.")
    chosen = np.tile(np.arange(rows.height), times - 1)
    lap = np.arange(len(chosen)) // rows.height + 1
    return _with_copies(rows, sharing, chosen, lap, mix(lap, _key(rows, "repeat")), lap * lap_ns)


def _sharing(rows: pl.DataFrame, factor: float, option: str) -> Sharing:
    sharing = Sharing(rows)
    if factor > (most := max(min(MAX_REQUESTS // rows.height, _MAX_BLOCKS // (sharing.blocks.height + 1)), 1)):
        raise InputError(f"{option}: the limit for a trace of this size is {most:,}. Cut the trace first.")
    return sharing


def _key(rows: pl.DataFrame, purpose: str) -> int:
    """Differs from trace to trace, so that the copies of a scaled trace are not the ones that it holds already."""
    return key_of(f"{purpose} {rows.height} {rows['arrival_ns'].sum()}")


def _chosen(conversations: Positions, fraction: float, seed: int, *, at_least: int) -> np.ndarray:
    """Whether each row is in the sample. It is spread evenly over time, and holds every smaller sample."""
    firsts = np.flatnonzero(conversations == np.arange(len(conversations)))
    lots = (np.arange(len(firsts)) * _GOLDEN_RATIO + key_of(str(seed)) / 2**64) % 1
    is_chosen = np.zeros(len(conversations), np.bool_)
    is_chosen[firsts[np.argsort(lots)[: max(round(fraction * len(firsts)), at_least)]]] = True
    return is_chosen[conversations]


def _with_copies(
    rows: pl.DataFrame, sharing: Sharing, chosen: Ints, copy: Ints, keys: Ints, shifts: Ints
) -> pl.DataFrame:
    if not len(chosen):
        return rows
    longest_run = rows["session"].str.extract_all("~+").explode().str.len_bytes().max() or 0
    session = pl.concat_str("session", pl.lit("~").repeat_by(pl.lit(longest_run) + 1).list.join(""), pl.Series(copy))
    copies = rows.drop("added")[chosen].with_columns(
        session, _ARRIVAL + shifts, sharing.copies(chosen, keys), sharing.copied_options(chosen, keys)
    )
    return _renumbered(pl.concat([rows, copies.select(rows.columns)]), np.r_[np.zeros(rows.height, np.int64), copy])


def _renumbered(rows: pl.DataFrame, space: Ints) -> pl.DataFrame:
    """In arrival order, with row numbers for ids. A row refers only to rows of its own space."""
    order = np.argsort(rows["arrival_ns"].to_numpy(), kind="stable")
    rows, space = rows.rechunk()[order], space[order]  # picking nested rows from many chunks is ten times slower
    old = pl.DataFrame({"id": rows["id"], "space": space}).with_columns(new=pl.int_range(pl.len()))

    def new_ids(ids: pl.Series, row: Ints) -> pl.Series:
        wanted = pl.DataFrame({"id": ids, "space": space[row]})
        return wanted.join(old, on=["id", "space"], how="left", maintain_order="left")["new"]

    return rows.with_columns(
        _INTERARRIVAL,
        id=old["new"],
        base=new_ids(rows["base"], np.arange(rows.height)),
        parents=edit_lists(rows["parents"], new_ids),
        added=edit_field(rows["added"], "reply_to", new_ids),
    )
