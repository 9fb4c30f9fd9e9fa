"""What a hit ratio is, for traces and runs alike: cached prompt tokens over all prompt tokens."""

from typing import NamedTuple

import polars as pl

from tracekit.wire.apis import BATCH_APIS

IS_BATCH = pl.col("api").is_in(BATCH_APIS).fill_null(False)
"""Embeddings and reranking, which are in no hit ratio: their servers keep no prompts."""


class HitTokens(NamedTuple):
    """For each request, or null where it does not count."""

    cached: pl.Expr
    prompt: pl.Expr


def seen_hits(cached: str, prompt: str) -> HitTokens:
    """As a server reported them. Some leave out a count of zero, so a prompt without one still counts, as a miss."""
    return HitTokens(pl.when(pl.col(prompt).is_not_null()).then(pl.col(cached)), pl.col(prompt))


def ideal_hits(cached: str, prompt: str) -> HitTokens:
    """As the ideal cache gave them. Where it could not tell, the prompt is left out."""
    is_known = pl.col(cached).is_not_null() & pl.col(prompt).is_not_null()
    return HitTokens(pl.when(is_known).then(pl.col(cached)), pl.when(is_known).then(pl.col(prompt)))


def ratio(part: pl.Expr, whole: pl.Expr) -> pl.Expr:
    """One sum over the other. Null if no row has a `part`."""
    return pl.when((part.count() > 0) & (whole.sum() > 0)).then(part.sum() / whole.sum())
