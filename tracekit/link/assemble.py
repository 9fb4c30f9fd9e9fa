"""Settles the links of a whole recording, applying what later rows found out about earlier ones."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import polars as pl
import pyarrow as pa

from tracekit.trace.graph import Edges, first_connected, positions_of
from tracekit.trace.history import Row, without_absent_parents
from tracekit.trace.schema import COLUMNS

_ROWS_AT_A_TIME = 8192
_ADOPTION = pl.Struct(dict.fromkeys(("id", "parent", "think_ns"), pl.Int64))
LINKS: dict[str, Any] = {
    "id": pl.Int64,
    "arrival_ns": pl.Int64,
    "session": pl.String,
    "parents": pl.List(pl.Int64),
    "think_ns": pl.Int64,
    "retries": pl.Int64,
    "adopts": pl.List(_ADOPTION),
}


def frame_of(rows: Iterable[Row]) -> pl.DataFrame:
    """Rows that are linked already, with all of a trace's columns."""
    rows = iter(rows)
    batches = iter(lambda: list(islice(rows, _ROWS_AT_A_TIME)), [])
    tables = (pl.DataFrame(pa.Table.from_pylist(batch, COLUMNS)) for batch in batches)
    return pl.concat([pl.DataFrame(COLUMNS.empty_table()), *tables])


def assemble(links: pl.DataFrame) -> pl.DataFrame:
    """Takes those columns of the linker's rows, and gives them in order of arrival.

    In place of the last two come `is_retried`, `interarrival_ns`, and `line`, which is the row's place as it was given.
    """
    adoptions = links["adopts"].explode().drop_nulls().struct.unnest().unique("id", keep="first")
    request = pl.col("id")
    adopter = request.replace_strict(adoptions["id"], adoptions["parent"], default=None)
    think_ns = request.replace_strict(adoptions["id"], adoptions["think_ns"], default=None)
    links = (
        links.with_columns(
            parents=pl.when(adopter.is_null()).then("parents").otherwise(pl.concat_list(adopter)),
            think_ns=pl.coalesce(think_ns, "think_ns"),
            is_retried=request.is_in(links["retries"].drop_nulls().implode()),
        )
        .drop("retries", "adopts")
        .with_row_index("line")
        .sort("arrival_ns", "id")
        .with_columns(interarrival_ns=pl.col("arrival_ns").diff().fill_null(0))
    )
    # Sampling can leave out a sub-agent that was found late.
    return _with_sessions_joined(without_absent_parents(links)) if links.height else links


def _with_sessions_joined(links: pl.DataFrame) -> pl.DataFrame:
    """Conversations that wait for one another are one session, under the first one's name."""
    places = links.select("session", "parents").with_row_index("row")
    edges = places.select("row", "parents").explode("parents").drop_nulls()
    first = places.select(pl.min("row").over("session")).to_series().to_numpy().astype("int32")
    children = first[edges["row"].to_numpy()]
    parents = first[positions_of(edges["parents"].to_numpy(), links["id"].to_numpy())]
    if not (crossing := children != parents).any():
        return links
    joined = first_connected(links.height, Edges(children[crossing], parents[crossing]))[first]
    return links.with_columns(links["session"].gather(joined))
