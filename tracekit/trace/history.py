"""A row's prompt is its base's first `keep` messages and then its own `added` ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import ArrayLike

from tracekit.trace.schema import BLOCK, MESSAGE, NOT_REPLAYED

Row = Mapping[str, Any]
IS_REPLAYED = ~pl.col("status").is_in(NOT_REPLAYED).fill_null(False)


def added_column(
    *,
    messages_per_row: ArrayLike,
    roles: Sequence[str],
    role_of_message: ArrayLike,
    blocks_per_message: ArrayLike,
    block_ids: ArrayLike,
    block_tokens: ArrayLike,
    reply_to: pl.Series | None = None,
) -> pl.Series:
    """The text-free `added` column from flat arrays. `role_of_message` indexes `roles`."""
    blocks = pa.StructArray.from_arrays(
        [pa.array(values, pa.int64()) for values in (block_ids, block_tokens)], fields=list(BLOCK)
    )
    role = pa.array(roles, pa.large_string()).take(pa.array(role_of_message))
    echoes = pa.nulls(len(role), pa.int64()) if reply_to is None else reply_to.cast(pl.Int64).rechunk().to_arrow()
    messages = pa.StructArray.from_arrays(
        [role, pa.nulls(len(role), pa.large_string()), _nest(blocks_per_message, blocks), echoes], fields=list(MESSAGE)
    )
    return pl.Series("added", _nest(messages_per_row, messages))


def _nest(lengths: ArrayLike, values: pa.Array) -> pa.Array:
    return pa.LargeListArray.from_arrays(np.r_[0, np.cumsum(lengths, dtype=np.int64)], values)


def messages_of(rows: pl.DataFrame) -> pl.DataFrame:
    """One row per added message, with the `row` that it is in. The rows have that column."""
    return rows.select("row", "added").filter(pl.col("added").list.len() > 0).explode("added").unnest("added")


def blocks_of(rows: pl.DataFrame) -> pl.DataFrame:
    """One row per added block, in order: `row` (its place in `rows`), `role`, `reply_to`, `block` and `tokens`."""
    blocks = (
        messages_of(rows.select("added").with_row_index("row"))
        .filter(pl.col("blocks").list.len() > 0)
        .explode("blocks")
    )
    block = pl.col("blocks").struct
    return blocks.select("row", "role", "reply_to", block=block["id"], tokens=block["tokens"])


def conversation(row: Row, rows_by_id: Mapping[int, Row]) -> list[Any]:
    """All the messages of a row's prompt."""
    chain = [row]
    while chain[-1]["base"] is not None:
        chain.append(rows_by_id[chain[-1]["base"]])
    messages: list[Any] = []
    for link in reversed(chain):
        if link["keep"] is not None:
            del messages[link["keep"] :]
        messages += link["added"]
    return messages


def cut(trace: pl.DataFrame, kept: pl.Expr | pl.Series) -> pl.DataFrame:
    """The kept rows of a trace from `read_trace`, each still rendering the same bytes, or those of its outline."""
    rows = without_absent_parents(trace.filter(kept))
    return with_own_history(rows, rows["id"], trace) if "added" in rows.columns else rows


def without_absent_parents(rows: pl.DataFrame) -> pl.DataFrame:
    """A row that loses a parent no longer knows its think time."""
    ids = rows["id"].implode()
    if rows["parents"].explode().drop_nulls().is_in(ids).all():
        return rows
    present = pl.col("parents").list.filter(pl.element().is_in(ids))
    return rows.with_columns(present, pl.when(present.list.len() == pl.col("parents").list.len()).then("think_ns"))


def with_own_history(rows: pl.DataFrame, kept_ids: pl.Series, history: pl.DataFrame) -> pl.DataFrame:
    """A row whose base is not kept takes over its messages, from the rows of its session in `history`."""
    ids = kept_ids.implode()
    orphaned = pl.col("base").is_not_null() & ~pl.col("base").is_in(ids)
    if (orphans := rows.filter(orphaned)).height:
        related = history.filter(pl.col("session").is_in(orphans["session"].implode()))
        by_id = {row["id"]: row for row in related.select("id", "base", "keep", "added").iter_rows(named=True)}
        whole = [conversation(by_id[orphan], by_id) for orphan in orphans["id"]]
        added = pl.Series("added", pa.array(whole, pa.large_list(MESSAGE)))
        rebased = orphans.with_columns(added, base=pl.lit(None, pl.Int64), keep=pl.lit(None, pl.Int64))
        rows = pl.concat([rows.filter(~orphaned), rebased]).rechunk().sort("arrival_ns", "id")
    echoed = pl.element().struct["reply_to"]
    return rows.with_columns(
        pl.col("added").list.eval(pl.element().struct.with_fields(reply_to=pl.when(echoed.is_in(ids)).then(echoed)))
    )
