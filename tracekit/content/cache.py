"""The ideal prefix cache: one that takes requests in arrival order and never evicts."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tracekit.trace.history import IS_REPLAYED, blocks_of
from tracekit.trace.ids import Ints


class IdealCache:
    """Block ids are chained, so a block seen before is a hit, and so is all that a row keeps of its base."""

    def __init__(self, *, holds_replies: bool = False) -> None:
        self._holds_replies = holds_replies
        self._seen: list[Ints] = []  # sorted runs, each under half the size of the one before

    def hit_tokens(self, rows: pl.DataFrame) -> pl.Series:
        """Takes the next rows, without text. Null for a row that is not replayed or whose length is unknown."""
        return self.take(rows)[0]

    def take(self, rows: pl.DataFrame) -> tuple[pl.Series, pl.DataFrame]:
        """`hit_tokens`, and the rows' blocks as `row`, `block` and `is_new`."""
        replayed = rows.select(IS_REPLAYED).to_series()
        blocks = blocks_of(rows).filter(pl.lit(replayed).gather("row"))
        ids, tokens, row = (blocks[name].to_numpy() for name in ("block", "tokens", "row"))
        is_new = self._insert(ids)
        seen = blocks.select("row", "block", is_new=pl.Series(is_new))
        if self._holds_replies:
            is_new = is_new & blocks["reply_to"].is_null().to_numpy()
        new, old = (
            pl.Series(np.bincount(row, tokens * chosen, rows.height).astype(np.int64)) for chosen in (is_new, ~is_new)
        )
        prompt = pl.col("input_tokens")
        hits = pl.when(pl.col("base").is_null() | (pl.col("keep") == 0)).then(old).otherwise(prompt - new)
        known = pl.when(replayed & prompt.is_not_null()).then(hits.clip(0, prompt))
        return rows.select(ideal_cached_tokens=known).to_series(), seen

    def _insert(self, ids: Ints) -> NDArray[np.bool_]:
        """Add the ids, and tell which of them stand here for the first time."""
        distinct, first = np.unique(ids, return_index=True)
        for run in self._seen:
            unseen = run[np.searchsorted(run, distinct).clip(max=len(run) - 1)] != distinct
            distinct, first = distinct[unseen], first[unseen]
        while self._seen and len(self._seen[-1]) < 2 * len(distinct):
            distinct = np.concatenate([self._seen.pop(), distinct])
            distinct.sort()
        if len(distinct):
            self._seen.append(distinct)
        is_new = np.zeros(len(ids), np.bool_)
        is_new[first] = True
        return is_new
