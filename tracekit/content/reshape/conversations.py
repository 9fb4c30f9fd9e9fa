"""Finds a trace's conversations, also where each request is a session of its own."""

import numpy as np
import polars as pl

from tracekit.content.reshape.prefix_ids import PrefixIds
from tracekit.trace.graph import Edges, Positions, first_connected
from tracekit.trace.outline import Fill
from tracekit.trace.read import Trace

_POPULAR = 8  # more requests than branch off from one place in a conversation; fewer do in a tiny trace


def conversations_of(outline: pl.DataFrame, fill: Fill) -> Positions:
    """For each row, the first row of its conversation."""
    families = Trace(outline.select("id", "arrival_ns", "session", "parents")).families
    alone = np.flatnonzero(np.bincount(families)[families] == 1).astype(np.int32)
    if not len(alone):
        return families
    rows = outline if len(alone) == outline.height else outline[alone]
    blocks = pl.concat(map(PrefixIds(rows["id"].to_numpy()).blocks, fill(rows)))
    later, earlier = _continuations(blocks, outline.height)
    return first_connected(outline.height, Edges(alone[later], alone[earlier]))[families]


def _continuations(blocks: pl.DataFrame, requests: int) -> Edges:
    """Links between requests that are each a session of their own, as in Mooncake, but read as one conversation.

    A request continues the one that brought its last known block, unless that block is popular, or closes a message
    that the other request followed with another, as a system prompt or a document does.
    """
    row, popular = pl.col("row"), min(_POPULAR, max(requests // 4, 2))
    blocks = blocks.with_columns(is_opening=pl.col("ends_message") & (row == row.shift(-1)).fill_null(False))
    links = (
        blocks.select("row", "block", pl.col("is_opening").first().over("block"), earlier=row.first().over("block"))
        .filter(pl.col("earlier") < row)
        .filter(row.is_last_distinct())
        .filter(~pl.col("is_opening") & (pl.len().over("block") < popular))
    )
    return Edges(*(links[name].cast(pl.Int32).to_numpy() for name in ("row", "earlier")))
