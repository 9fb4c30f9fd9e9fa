"""What every format's requests go through to become a trace's rows: cleaning, ordering, linking and content."""

import polars as pl

from tracekit.formats.hash_ids import with_blocks
from tracekit.formats.sessions import with_parents
from tracekit.formats.source import Source
from tracekit.trace.validate import DTYPES


def to_trace(source: Source, rows: pl.DataFrame, block_size: int = 512) -> pl.DataFrame:
    """Takes `at` (a row's place in the file), any of a trace's plain columns, and the fields of a log.

    Times stay on the file's own clock.
    """
    rows = in_order(source, _cleaned(source, rows))
    if {"session", "parent", "hash_ids"} & set(rows.columns):
        absent = [name for name in ("session", "status", "duration_ns") if name not in rows.columns]
        rows = rows.with_columns(pl.lit(None, DTYPES[name]).alias(name) for name in absent)
        rows = with_parents(source, rows.with_columns(id=pl.int_range(pl.len())))
    if "hash_ids" in rows.columns:
        stated = rows["block_size"].max() if "block_size" in rows.columns else None
        rows = with_blocks(source, rows, stated if isinstance(stated, int) and stated else block_size)
    return rows.select(name for name in DTYPES if name in rows.columns)


def in_order(source: Source, rows: pl.DataFrame) -> pl.DataFrame:
    arrival = pl.col("arrival_ns")
    if rows.is_empty():
        raise source.error("has no requests.")
    if rows["arrival_ns"].has_nulls():
        raise source.error("has no arrival time. Mend or remove it.", rows.filter(arrival.is_null())["at"][0])
    if not (steps_back := rows.select((arrival < arrival.shift()).sum()).item()):
        return rows
    source.count("rows out of order, sorted", steps_back)
    return rows.sort(arrival, maintain_order=True)


def _cleaned(source: Source, rows: pl.DataFrame) -> pl.DataFrame:
    if "request_id" in rows.columns:
        is_first = pl.struct("request_id", "arrival_ns").is_first_distinct() | pl.col("request_id").is_null()
        rows = _kept(source, rows, is_first, "repeated rows, left out")
    if rows["input_tokens"].has_nulls():
        rows = _kept(source, rows, pl.col("input_tokens").is_not_null(), "rows with no prompt length, left out")
    return rows


def _kept(source: Source, rows: pl.DataFrame, wanted: pl.Expr, others: str) -> pl.DataFrame:
    kept = rows.filter(wanted)
    source.count(others, rows.height - kept.height)
    return kept
