"""Adds the calls that find passages for a user's message: an embedding of it, and then perhaps a rerank."""

import numpy as np
import polars as pl

from tracekit.common.units import parse_time
from tracekit.trace.history import added_column
from tracekit.trace.ids import Ints, key_of, mix
from tracekit.wire.apis.batches import Embeddings, Rerank
from tracekit.workloads.distributions import counts
from tracekit.workloads.sessions import IS_ASKED
from tracekit.workloads.spec import Retrieval

_IDS = 3  # for each step: its own, and two before it for its calls


def with_retrieval(spec: Retrieval, rows: pl.DataFrame, steps: pl.DataFrame, key: int) -> pl.DataFrame:
    """`rows` are the `steps`, in order. A message's retrieval takes over its parents and its think time."""
    is_asked = steps.select(IS_ASKED).to_series()
    asked, queries = rows.filter(is_asked), steps.filter(is_asked)["message"].to_numpy()
    if asked.is_empty():
        return rows
    rows = rows.with_columns(pl.col("id", "base") * _IDS + _IDS - 1, _renumbered("parents"), _renumbered_echoes())
    asked, each_ns = rows.filter(is_asked), parse_time(spec.time, "time")
    ids = asked["id"].to_numpy()

    def call(place: int, api: str, model: str | None, sizes: Ints, tokens: Ints) -> pl.DataFrame:
        owners = np.repeat(np.arange(len(ids)), sizes)
        added = added_column(
            messages_per_row=sizes,
            roles=["user"],
            role_of_message=np.zeros_like(tokens),
            blocks_per_message=np.ones_like(tokens),
            block_ids=mix(np.arange(len(tokens)), key_of(f"{key} {api}")),
            block_tokens=tokens,
        )
        return asked.with_columns(
            added,
            id=pl.col("id") - spec.calls + place,
            arrival_ns=(pl.col("arrival_ns") - (spec.calls - place) * each_ns).clip(0),
            api=pl.lit(api),
            model=pl.lit(model, pl.String),
            base=pl.lit(None, pl.Int64),
            input_tokens=np.bincount(owners, tokens).astype(np.int64),
            output_tokens=pl.lit(0, pl.Int64),
        )

    def after_the_call_before(condition: pl.Expr) -> list[pl.Expr]:
        parents = pl.when(condition).then(pl.concat_list(pl.col("id") - 1)).otherwise("parents")
        return [parents.alias("parents"), pl.when(condition).then(0).otherwise("think_ns").alias("think_ns")]

    calls = [call(0, Embeddings.name, spec.embedding_model, np.ones_like(ids), queries)]
    calls[0] = calls[0].with_columns(pl.col("think_ns") - spec.calls * each_ns)
    if spec.documents is not None:
        sizes, tokens = _rerank_lengths(spec, queries, np.random.default_rng([key % 2**63, 2**32]))
        rerank = call(1, Rerank.name, spec.rerank_model, sizes, tokens)
        calls.append(rerank.with_columns(after_the_call_before(pl.lit(True))))
    answers = rows.with_columns(*after_the_call_before(pl.lit(is_asked)))
    return pl.concat([answers, *(each.select(answers.columns) for each in calls)]).sort("id")


def _renumbered(column: str) -> pl.Expr:
    return pl.col(column).list.eval(pl.element() * _IDS + _IDS - 1)


def _renumbered_echoes() -> pl.Expr:
    return pl.col("added").list.eval(pl.element().struct.with_fields(pl.field("reply_to") * _IDS + _IDS - 1))


def _rerank_lengths(spec: Retrieval, queries: Ints, rng: np.random.Generator) -> tuple[Ints, Ints]:
    """The messages of each call, and their tokens: the query and then its documents.

    The model reads the query with each document, and a trace shares that total out in proportion to the texts' lengths.
    """
    assert spec.documents is not None
    documents = counts(spec.documents, "documents")(rng, len(queries))
    sizes = documents + 1
    owners = np.repeat(np.arange(len(queries)), sizes)
    lengths = counts(spec.document_tokens, "document_tokens")(rng, len(owners))
    lengths[np.cumsum(sizes) - sizes] = queries
    once = np.bincount(owners, lengths)
    read = once + (documents - 1) * queries
    return sizes, np.rint(lengths * (read / once)[owners]).astype(np.int64)
