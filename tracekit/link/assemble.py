"""Makes a trace of the linker's rows, applying what later rows found out about earlier ones."""

from collections.abc import Iterable
from itertools import islice

import polars as pl
import pyarrow as pa

from tracekit.trace.graph import Edges, first_connected, positions_of
from tracekit.trace.history import Row, cut
from tracekit.trace.schema import COLUMNS

_ADOPTION = pa.struct([(name, pa.int64()) for name in ("id", "parent", "think_ns")])
LINKED = pa.schema([*COLUMNS, ("retries", pa.int64()), ("adopts", pa.large_list(_ADOPTION))])


def frame_of(rows: Iterable[Row]) -> pl.DataFrame:
    rows = iter(rows)
    batches = iter(lambda: list(islice(rows, 8192)), [])
    tables = (pl.DataFrame(pa.Table.from_pylist(batch, LINKED)) for batch in batches)
    return pl.concat([pl.DataFrame(LINKED.empty_table()), *tables])


def assemble(rows: pl.DataFrame) -> pl.DataFrame:
    adopted = rows.select("adopts").explode("adopts").drop_nulls().unnest("adopts").unique("id", keep="first")
    request = pl.col("id")
    parent, think = (
        request.replace_strict(adopted["id"], adopted[name], default=None) for name in ("parent", "think_ns")
    )
    retried = request.is_in(rows["retries"].drop_nulls().implode())
    rows = rows.sort("arrival_ns", "id").with_columns(
        pl.col("arrival_ns") - pl.min("arrival_ns"),
        pl.col("measured").fill_null(True),
        parents=pl.when(parent.is_null()).then("parents").otherwise(pl.concat_list(parent)),
        think_ns=pl.coalesce(think, "think_ns"),
        status=pl.when(retried).then(pl.lit("retried")).otherwise("status"),
    )
    rows = rows.with_columns(interarrival_ns=pl.col("arrival_ns").diff().fill_null(0)).select(COLUMNS.names)
    return _with_sessions_joined(rows) if rows.height else rows


def _with_sessions_joined(rows: pl.DataFrame) -> pl.DataFrame:
    """Conversations that wait for one another are one session, under the first one's name."""
    if not rows["parents"].explode().drop_nulls().is_in(rows["id"].implode()).all():
        rows = cut(rows, pl.col("id").is_not_null())  # sampling can leave out a sub-agent that was found late
    places = rows.select("session", "parents").with_row_index("row")
    edges = places.select("row", "parents").explode("parents").drop_nulls()
    first = places.select(pl.min("row").over("session")).to_series().to_numpy().astype("int32")
    children = first[edges["row"].to_numpy()]
    parents = first[positions_of(edges["parents"].to_numpy(), rows["id"].to_numpy())]
    if not (crossing := children != parents).any():
        return rows
    joined = first_connected(rows.height, Edges(children[crossing], parents[crossing]))[first]
    return rows.with_columns(rows["session"].gather(joined))
