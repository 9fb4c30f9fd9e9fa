"""Edits inside list columns, made on the flat values, which is many times faster than list by list."""

from collections.abc import Callable

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import ArrayLike

from tracekit.trace.ids import Ints

Edit = Callable[[pl.Series, Ints], pl.Series]
"""Takes the values of all the lists and, for each value, the place of its list. Gives as many new values."""


def nest(lengths: ArrayLike, values: pl.Series, nulls: pl.Series | None = None) -> pl.Series:
    """The values cut into lists of those lengths. `nulls` tells which of the empty lists are null."""
    offsets = np.r_[0, np.cumsum(lengths, dtype=np.int64)]
    mask = None if nulls is None else nulls.rechunk().to_arrow()
    flat = values.rechunk().to_arrow(compat_level=pl.CompatLevel.newest())
    return pl.Series(values.name, pa.LargeListArray.from_arrays(offsets, flat, mask=mask))


def edit_lists(lists: pl.Series, edit: Edit) -> pl.Series:
    lengths = lists.list.len().fill_null(0).to_numpy()
    values = lists.explode(empty_as_null=False, keep_nulls=False)
    edited = edit(values, np.repeat(np.arange(len(lists)), lengths))
    return nest(lengths, edited, lists.is_null()).alias(lists.name)


def edit_field(lists: pl.Series, field: str, edit: Edit) -> pl.Series:
    """The same for one field in lists of structs."""

    def edit_structs(structs: pl.Series, owner: Ints) -> pl.Series:
        fields = structs.struct.unnest()
        return fields.with_columns(edit(fields[field], owner).alias(field)).to_struct()

    return edit_lists(lists, edit_structs)
