"""Checks on a trace's types and values. Rows are counted from 0, in the file's order, as polars counts them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl

from tracekit.common.errors import InputError
from tracekit.common.jsonio import loads
from tracekit.common.limits import MAX_BODY_BYTES, MAX_TIME_NS, MAX_TOKENS
from tracekit.trace.graph import Positions
from tracekit.trace.schema import COLUMNS, STATUSES
from tracekit.wire.apis import APIS

DTYPES = pl.DataFrame(COLUMNS.empty_table()).schema
_LARGEST_ID = 2**62  # which leaves room for the laps of --loop
_ITEM = pl.element().struct  # a message, or a block
_TOKENS = _ITEM["blocks"].list.eval(_ITEM["tokens"]).list.sum()  # of a message


def checked_columns(rows: pl.LazyFrame, name: str) -> pl.LazyFrame:
    """The trace's own columns that `rows` has, in their proper types."""
    found = {column.strip().lower(): (column, dtype) for column, dtype in rows.collect_schema().items()}
    found = {column: found[column] for column in DTYPES if column in found}
    if "arrival_ns" in found:
        found.pop("interarrival_ns", None)
    elif "interarrival_ns" not in found:
        raise InputError(
            f"{name} has neither arrival_ns nor interarrival_ns. Add one, or convert a log with"
            ' "tracekit import --column arrival=NAME".'
        )
    rows = rows.select(_widened(column, *source, name) for column, source in found.items())
    faults = {(column, why): bad for column in found for why, bad in _faults(column, rows.collect_schema()[column])}
    # One column at a time, to hold little memory.
    for (column, why), bad in faults.items():
        first = rows.select(column).with_row_index("row").filter(bad).head(1).collect(engine="streaming")
        if first.height:
            row, value = first.row(0)
            raise InputError(f"{name}: row {row} has {column} = {'null' if value is None else repr(value)}; {why}.")
    return rows.with_columns(
        pl.col(column).round().cast(pl.Int64) if dtype.is_float() else pl.col(column).cast(DTYPES[column])
        for column, dtype in rows.collect_schema().items()
    )


def _widened(column: str, source: str, dtype: pl.DataType, name: str) -> pl.Expr:
    wanted, values = DTYPES[column], pl.col(source).alias(column)
    if dtype in (wanted, pl.Null):
        return values.cast(wanted)
    if wanted == pl.Int64 and (dtype.is_integer() or dtype.is_float()):
        return values
    if column.endswith("_ns") and dtype == pl.Duration:
        return values.dt.total_nanoseconds()
    if wanted == pl.String and (dtype in (pl.Categorical, pl.Enum) or dtype.is_integer()):
        return values.cast(pl.String)
    if column == "parents" and dtype.is_integer():
        return pl.concat_list(values).list.drop_nulls().cast(wanted).alias(column)
    if isinstance(dtype, pl.List | pl.Array):
        inner = dtype.inner
        if inner == pl.Null or (
            inner.is_integer() if column == "parents" else column == "added" and inner == pl.Struct
        ):
            return values.cast(wanted, strict=column == "parents")
    raise InputError(f"{name}: column {column} is {dtype}, and must be {wanted}. Cast it.")


def _faults(column: str, dtype: pl.DataType) -> list[tuple[str, pl.Expr]]:
    value = pl.col(column)
    faults = [("every row needs one", value.is_null())] if column in ("id", "arrival_ns") else []
    if column == "interarrival_ns":
        faults.append(("every row but the first needs one", value.is_null() & (pl.col("row") > 0)))
    if column in ("api", "status"):
        allowed = list(APIS if column == "api" else STATUSES)
        faults.append((f"it must be one of {', '.join(allowed)}", ~value.is_in(allowed)))
    if DTYPES[column] != pl.Int64:
        return faults
    number = value.cast(pl.Float64)
    if column.endswith("_ns"):
        why = "it must be from 0 to 10 years, counted from the trace's start and not from 1970"
        return [*faults, (why, ~number.is_between(0, MAX_TIME_NS))]
    low, high = (-_LARGEST_ID, _LARGEST_ID) if column in ("id", "base") else (0, MAX_TOKENS)
    bad = (
        ~number.is_between(low, high) | (number != number.floor())
        if dtype.is_float()
        else ~number.is_between(low, high)
    )
    return [*faults, (f"it must be a whole number from {low:,} to {high:,}", bad)]


def check_messages(rows: pl.LazyFrame, name: str, *, to_render: bool = False) -> None:
    """Checks all but the JSON of rows that have all the columns, in one pass that holds few of them at a time."""
    has_text, added = pl.col("options").is_not_null(), pl.col("added")

    def any_message(bad: pl.Expr) -> pl.Expr:
        return added.list.eval(bad).list.any()

    def any_block(bad: pl.Expr) -> pl.Expr:
        return any_message(_ITEM["blocks"].list.eval(bad).list.any())

    faults = {
        "has no input_tokens and no messages": ~has_text & added.is_null() & pl.col("input_tokens").is_null(),
        "has no messages": ~has_text & (added.list.len() == 0) & (pl.col("base").is_null() | (pl.col("keep") == 0)),
        "has a message with no role": any_message(_ITEM["role"].is_null()),
        "has options, so each of its messages needs json": has_text & any_message(_ITEM["json"].is_null()),
        "has a message with no blocks": ~has_text & any_message(_ITEM["blocks"].list.len().fill_null(0) == 0),
        "has a block with no id": any_block(_ITEM["id"].is_null()),
        "has a block of an impossible length": any_block(~_ITEM["tokens"].fill_null(-1).is_between(0, MAX_TOKENS)),
        f"is over {MAX_TOKENS:,} tokens": added.list.eval(_TOKENS).list.sum() > MAX_TOKENS,
    }
    if to_render:
        faults["has a message with json, so it needs options"] = ~has_text & any_message(_ITEM["json"].is_not_null())
    faulty = rows.select("id", **faults).filter(pl.any_horizontal(*faults)).head(1)
    for request, *found in faulty.collect(engine="streaming").iter_rows():
        raise InputError(f"{name}: request {request} {list(faults)[found.index(True)]}.")


def check_content(rows: pl.DataFrame, name: str) -> None:
    """Checks the messages and the JSON of some rows that have all the columns."""
    check_messages(rows.lazy(), name)
    messages = rows.select("id", json=pl.col("added").list.eval(_ITEM["json"]).list.drop_nulls()).explode("json")
    for frame, column, kind in ((rows, "options", dict), (rows, "tools", object), (messages, "json", object)):
        for request, text in frame.select("id", column).drop_nulls().unique(column, maintain_order=True).iter_rows():
            if not _is_json(text, kind):
                raise InputError(f"{name}: request {request} has {column} that is not valid JSON, or nests too deep.")


def check_chains(
    rows: pl.LazyFrame, sessions: Positions, generated: Callable[[int], tuple[int | None, list[int]]], name: str
) -> None:
    """Checks that no prompt adds up past the limit with what it keeps of its bases.

    `generated` gives the base, and the tokens of each message, that the row at some place will be given.
    """
    # Text is weighed so that the largest body is the longest prompt.
    of_text = _ITEM["json"].str.len_bytes().cast(pl.Int64) * MAX_TOKENS // MAX_BODY_BYTES
    sizes = pl.col("added").list.eval(pl.coalesce(of_text, _TOKENS))
    # Only in a session that is past the limit as a whole can one prompt be.
    totals = np.zeros(len(sessions), np.int64)
    own = rows.select(pl.coalesce(sizes.list.sum(), "input_tokens", 0)).collect(engine="streaming")
    np.add.at(totals, sessions, own.to_series().to_numpy())
    if not len(places := np.flatnonzero((totals > MAX_TOKENS)[sessions])):
        return
    suspects = rows.with_row_index("row").filter(pl.col("row").is_in(pl.Series(places, dtype=pl.UInt32).implode()))
    suspects = suspects.select("row", "id", "base", "keep", sizes, pl.col("options").is_not_null())
    ends: dict[int | None, Any] = {}  # of each prompt: its tokens, its messages, and the same for one message fewer
    for place, request, base, keep, messages, has_text in suspects.collect(engine="streaming").iter_rows():
        if messages is None and not has_text:
            (base, messages), keep = generated(place), None
        end = ends.get(base, (0, 0, None))
        while keep is not None and end[1] > keep:
            end = end[2]
        for tokens in messages or ():
            end = (end[0] + tokens, end[1] + 1, end)
        if end[0] > MAX_TOKENS:
            limit = f"{MAX_TOKENS:,} tokens or {MAX_BODY_BYTES >> 20} MB"
            raise InputError(f"{name}: request {request} is over {limit} with what it keeps of {base}.")
        ends[request] = end


def _is_json(text: str, kind: type[Any]) -> bool:
    try:
        return isinstance(loads(text), kind)
    except ValueError:
        return False
