"""Who waits for whom, in a log that names sessions or parents but holds no text to link by."""

import numpy as np
import polars as pl

from tracekit.formats.ingest.source import Source
from tracekit.trace.graph import Edges, first_connected
from tracekit.trace.history import IS_REPLAYED

_END = (pl.col("arrival_ns") + pl.col("duration_ns")).alias("end_ns")


def with_parents(source: Source, rows: pl.DataFrame) -> pl.DataFrame:
    """Takes rows in arrival order whose ids are their positions, and gives them `parents` and `think_ns`."""
    edges = _named(source, rows) if "parent" in rows.columns else _in_turn(rows)
    if "parent_session" in rows.columns:
        edges = pl.concat([edges, _sub_agents(rows)])
    ends = rows.select(_END, parent="id")
    waits = (
        edges.join(ends, on="parent")
        .group_by("id")
        .agg(parents=pl.col("parent").unique().sort(), ready_ns=pl.max("end_ns"))
    )
    rows = rows.join(waits, on="id", how="left", maintain_order="left")
    think = (pl.col("arrival_ns") - pl.col("ready_ns")).clip(0)
    if "think_ns" in rows.columns:
        think = pl.when(pl.col("parents").is_not_null()).then(pl.coalesce("think_ns", think))
    if "parent" in rows.columns:
        first = first_connected(
            rows.height, Edges(*(edges[name].to_numpy().astype(np.int32) for name in ("id", "parent")))
        )
        rows = rows.with_columns(pl.coalesce("session", rows["request_id"].gather(first)))
    return rows.with_columns(think_ns=think).drop("ready_ns")


def _named(source: Source, rows: pl.DataFrame) -> pl.DataFrame:
    children = rows.select("id", request_id="parent").filter(pl.col("request_id") != "-1")
    parents = rows.select("request_id", parent="id").unique("request_id", keep="first")
    edges = children.join(parents, on="request_id").filter(pl.col("parent") < pl.col("id"))
    source.count(
        "requests whose parent is not before them in the file, made first turns", children.height - edges.height
    )
    return edges.select("id", "parent")


def _in_turn(rows: pl.DataFrame) -> pl.DataFrame:
    """A request waits for the last one of its session to have ended, so requests that overlapped still do."""
    rows = rows.select("id", "session", "arrival_ns", "duration_ns", "status").drop_nulls("session")
    return _last_ended(rows, rows.filter(IS_REPLAYED))


def _sub_agents(rows: pl.DataFrame) -> pl.DataFrame:
    """A sub-agent starts from its parent session's last reply, and that session's next request joins it."""
    nested = rows.filter(pl.col("parent_session") != pl.col("session")).with_columns(
        own="session", session="parent_session"
    )
    forks = _last_ended(nested.unique("own", keep="first", maintain_order=True), rows)
    lasts = nested.unique("own", keep="last").select("session", _END.fill_null(pl.col("arrival_ns")), parent="id")
    joins = lasts.sort("end_ns").join_asof(
        rows, left_on="end_ns", right_on="arrival_ns", by="session", strategy="forward", check_sortedness=False
    )
    return pl.concat([forks, joins.select("id", "parent").filter(pl.col("parent") < pl.col("id"))])


def _last_ended(children: pl.DataFrame, parents: pl.DataFrame) -> pl.DataFrame:
    """For each child, the last of the parents in its session to have ended. One of unknown length ends at once."""
    starts = children.select("session", "id", at_ns="arrival_ns", parent=pl.lit(None, pl.Int64))
    ends = parents.select("session", "id", at_ns=_END.fill_null(pl.col("arrival_ns")), parent="id")
    events = pl.concat([starts, ends]).sort("session", "at_ns", "id", "parent")
    latest = pl.col("parent").forward_fill().over("session")
    return events.select("id", parent=pl.when(pl.col("parent").is_null()).then(latest)).drop_nulls()
