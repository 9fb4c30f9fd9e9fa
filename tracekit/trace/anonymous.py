"""What an anonymous trace may hold. Whatever is not named here is left out."""

import polars as pl

from tracekit.trace.blocks import Blocker
from tracekit.trace.messages import ROLES
from tracekit.trace.nested import edit_field
from tracekit.trace.schema import STATUSES
from tracekit.trace.validate import DTYPES
from tracekit.wire.apis import APIS

_NUMBERS = (
    *("arrival_ns", "interarrival_ns", "think_ns", "ttft_ns", "duration_ns"),
    *("input_tokens", "output_tokens", "cached_tokens", "keep", "measured"),
)
_WORDS = {"api": list(APIS), "status": list(STATUSES), "tokens_source": ["server", "file", "estimate"]}

HOLDS = "times, dependencies, APIs, statuses, roles, token counts and keyed block ids"


def rekeyed(rows: pl.DataFrame, blocker: Blocker) -> pl.DataFrame:
    """Block ids that came from elsewhere may be plain hashes of the text, so they are keyed as well."""

    def keyed(ids: pl.Series, _: object) -> pl.Series:
        distinct = ids.unique()
        return ids.replace_strict(distinct, [blocker.keyed(id, -1) for id in distinct], return_dtype=pl.Int64)

    return rows.with_columns(edit_field(rows["added"], "blocks", lambda blocks, _: edit_field(blocks, "id", keyed)))


def allowed(rows: pl.DataFrame) -> pl.DataFrame:
    """A whole trace without text, with its requests, sessions, groups and models numbered in order of arrival."""

    def renumbered(ids: pl.Expr) -> pl.Expr:
        return ids.replace_strict(rows["id"], pl.int_range(rows.height, eager=True), default=None)

    def named(column: str) -> pl.Expr:
        names = rows[column].drop_nulls().unique(maintain_order=True)
        numbered = f"{column}-" + pl.int_range(len(names), eager=True).cast(pl.String)
        return pl.col(column).replace_strict(names, numbered, default=None, return_dtype=pl.String)

    def one_of(value: pl.Expr, words: list[str]) -> pl.Expr:
        return pl.when(value.is_in(words)).then(value)

    field = pl.element().struct
    message = pl.struct(
        role=one_of(field["role"], ROLES).fill_null("user"),
        json=pl.lit(None, pl.String),
        blocks=field["blocks"],
        reply_to=renumbered(field["reply_to"]),
    )
    kept = rows.select(
        *_NUMBERS,
        *(one_of(pl.col(column), words) for column, words in _WORDS.items()),
        *map(named, ("session", "group", "model")),
        renumbered(pl.col("id", "base")),
        pl.col("parents").list.eval(renumbered(pl.element())),
        pl.col("added").list.eval(message),
    )
    return kept.select(
        name if name in kept.columns else pl.lit(None, kind).alias(name) for name, kind in DTYPES.items()
    )
