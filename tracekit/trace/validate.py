"""Checks on a trace's types and values. Rows are counted from 0, in the file's order, as polars counts them."""

from typing import Any

import polars as pl

from tracekit.errors import InputError
from tracekit.limits import MAX_TIME_NS, MAX_TOKENS
from tracekit.trace.graph import Positions
from tracekit.trace.schema import COLUMNS, STATUSES
from tracekit.wire.apis import APIS
from tracekit.wire.jsonio import loads

DTYPES = pl.DataFrame(COLUMNS.empty_table()).schema
_LARGEST_ID = 2**62  # which leaves room for the laps of --loop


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


def check_content(rows: pl.DataFrame, name: str) -> None:
    """Checks the messages of some rows that have all the columns."""
    has_text, added = pl.col("options").is_not_null(), pl.col("added")
    messages = rows.select("id", "added", text=has_text).filter(added.list.len() > 0).explode("added").unnest("added")
    blocks = messages.select("id", "blocks").filter(pl.col("blocks").list.len() > 0).explode("blocks")
    blocks = blocks.select("id", block=pl.col("blocks").struct["id"], tokens=pl.col("blocks").struct["tokens"])
    checks = (
        (rows, ~has_text & added.is_null() & pl.col("input_tokens").is_null(), "has no input_tokens and no messages"),
        (rows, ~has_text & (added.list.len() == 0) & pl.col("base").is_null(), "has no messages"),
        (rows, ~has_text & (added.list.len() == 0) & (pl.col("keep") == 0), "has no messages"),
        (messages, pl.col("role").is_null(), "has a message with no role"),
        (messages, pl.col("text") & pl.col("json").is_null(), "has options, so each of its messages needs json"),
        (messages, ~pl.col("text") & (pl.col("blocks").list.len().fill_null(0) == 0), "has a message with no blocks"),
        (blocks, pl.col("block").is_null(), "has a block with no id"),
        (blocks, ~pl.col("tokens").fill_null(-1).is_between(0, MAX_TOKENS), "has a block of an impossible length"),
        (blocks.group_by("id").agg(pl.sum("tokens")), pl.col("tokens") > MAX_TOKENS, f"is over {MAX_TOKENS:,} tokens"),
    )
    for frame, bad, why in checks:
        if (faulty := frame.select(pl.col("id").filter(bad).min()).item()) is not None:
            raise InputError(f"{name}: request {faulty} {why}.")
    for frame, column, kind in ((rows, "options", dict), (rows, "tools", object), (messages, "json", object)):
        for request, text in frame.select("id", column).drop_nulls().unique(column, maintain_order=True).iter_rows():
            if not _is_json(text, kind):
                raise InputError(f"{name}: request {request} has {column} that is not valid JSON, or nests too deep.")


def check_chains(rows: pl.LazyFrame, families: Positions, name: str) -> None:
    """Checks that no prompt adds up past the limit with what it keeps of its bases."""
    if not rows.select(pl.col("base").count()).collect().item():
        return
    of_message = pl.element().struct["blocks"].list.eval(pl.element().struct["tokens"]).list.sum().fill_null(0)
    sizes = pl.col("added").list.eval(of_message).fill_null(pl.concat_list(pl.col("input_tokens").fill_null(0)))
    sized = rows.select("id", pl.when(pl.col("added").is_not_null()).then("base"), "keep", sizes=sizes)
    suspects = sized.collect(engine="streaming").filter(
        pl.col("sizes").list.sum().sum().over(pl.lit(pl.Series(families))) > MAX_TOKENS
    )
    ends: dict[int, Any] = {}  # of each prompt: its tokens, its messages, and the same for one message fewer
    for request, base, keep, added in suspects.iter_rows():
        end = ends.get(base, (0, 0, None))
        while keep is not None and end[1] > keep:
            end = end[2]
        for tokens in added:
            end = (end[0] + tokens, end[1] + 1, end)
        if end[0] > MAX_TOKENS:
            raise InputError(f"{name}: request {request} is over {MAX_TOKENS:,} tokens with what it keeps of {base}.")
        ends[request] = end


def _is_json(text: str, kind: type[Any]) -> bool:
    try:
        return isinstance(loads(text), kind)
    except ValueError:
        return False
