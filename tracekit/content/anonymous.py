"""What an anonymous trace may hold. Whatever is not named here is left out."""

import secrets

import polars as pl

from tracekit.content.blocks import BlockEncoder
from tracekit.content.messages import ROLES
from tracekit.trace.nested import edit_field, edit_lists
from tracekit.trace.read import Trace
from tracekit.trace.schema import STATUSES
from tracekit.trace.validate import DTYPES
from tracekit.wire.apis import APIS

_NUMBERS = (
    *("arrival_ns", "interarrival_ns", "think_ns", "ttft_ns", "duration_ns"),
    *("input_tokens", "output_tokens", "cached_tokens", "keep", "measured"),
)
_WORDS = {"api": list(APIS), "status": list(STATUSES), "tokens_source": ["server", "file", "estimate"]}

HOLDS = "times, dependencies, APIs, statuses, roles, token counts and keyed block ids"


def without_text(trace: Trace) -> pl.DataFrame:
    """The trace's rows under a key that is thrown away."""
    encoder = BlockEncoder(secrets.token_bytes(32))
    return allowed(pl.concat(encoder.convert(rekeyed(batch, encoder)) for batch in trace.batches(generate=False)))


def rekeyed(rows: pl.DataFrame, encoder: BlockEncoder) -> pl.DataFrame:
    """Block ids that came from elsewhere may be plain hashes of the text, so they are keyed as well."""

    def keyed(ids: pl.Series, _: object) -> pl.Series:
        distinct = ids.unique()
        return ids.replace_strict(distinct, [encoder.keyed([id])[0] for id in distinct], return_dtype=pl.Int64)

    return rows.with_columns(edit_field(rows["added"], "blocks", lambda blocks, _: edit_field(blocks, "id", keyed)))


def allowed(rows: pl.DataFrame) -> pl.DataFrame:
    """A whole trace without text, with its requests, sessions, groups and models numbered in order of arrival."""

    def renumbered(ids: pl.Series, _: object = None) -> pl.Series:
        return ids.replace_strict(rows["id"], pl.int_range(rows.height, eager=True), default=None)

    def named(column: pl.Series) -> pl.Series:
        names = column.drop_nulls().unique(maintain_order=True)
        numbered = f"{column.name}-" + pl.int_range(len(names), eager=True).cast(pl.String)
        return column.replace_strict(names, numbered, default=None, return_dtype=pl.String)

    def one_of(column: str, words: list[str]) -> pl.Expr:
        return pl.when(pl.col(column).is_in(words)).then(column)

    def bare(messages: pl.Series, _: object) -> pl.Series:
        fields = messages.struct.unnest()
        role, json = one_of("role", ROLES).fill_null("user"), pl.lit(None, pl.String).alias("json")
        return fields.select(role, json, "blocks", renumbered(fields["reply_to"])).to_struct()

    kept = rows.select(
        *_NUMBERS,
        *(one_of(column, words) for column, words in _WORDS.items()),
        *(named(rows[column]) for column in ("session", "group", "model")),
        *(renumbered(rows[column]) for column in ("id", "base")),
        edit_lists(rows["parents"], renumbered),
        edit_lists(rows["added"], bare),
    )
    absent = [pl.lit(None, kind).alias(name) for name, kind in DTYPES.items() if name not in kept.columns]
    return kept.with_columns(absent).select(list(DTYPES))
