"""What an anonymous trace may hold. Whatever is not named here is left out."""

import secrets
from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from tracekit.content.blocks import BlockEncoder
from tracekit.content.messages import ROLES
from tracekit.trace.graph import positions_of
from tracekit.trace.ids import Ints
from tracekit.trace.nested import edit_field, edit_lists
from tracekit.trace.read import Trace
from tracekit.trace.schema import STATUSES
from tracekit.trace.validate import DTYPES
from tracekit.wire.apis import APIS

_NUMBERS = (
    *("arrival_ns", "interarrival_ns", "think_ns", "ttft_ns", "duration_ns"),
    *("input_tokens", "output_tokens", "cached_tokens", "keep", "measured"),
)
_NAMES = ("session", "group", "model")
_WORDS = {"api": list(APIS), "status": list(STATUSES), "tokens_source": ["server", "file", "estimate"]}

HOLDS = "times, dependencies, APIs, statuses, roles, token counts and keyed block ids"


def without_text(trace: Trace) -> Iterator[pl.DataFrame]:
    """The trace's rows, a batch at a time, under a key that is thrown away."""
    encoder = BlockEncoder(secrets.token_bytes(32))
    return allowed((encoder.convert(rekeyed(batch, encoder)) for batch in trace.batches(generate=False)), trace.ids)


def rekeyed(rows: pl.DataFrame, encoder: BlockEncoder) -> pl.DataFrame:
    """Block ids that came from elsewhere may be plain hashes of the text, so they are keyed as well."""

    def keyed(ids: pl.Series, _: object) -> pl.Series:
        distinct = ids.unique()
        return ids.replace_strict(distinct, [encoder.keyed([id]) for id in distinct], return_dtype=pl.Int64)

    if not rows["options"].has_nulls():
        return rows
    return rows.with_columns(edit_field(rows["added"], "blocks", lambda blocks, _: edit_field(blocks, "id", keyed)))


def allowed(batches: Iterable[pl.DataFrame], ids: Ints) -> Iterator[pl.DataFrame]:
    """A trace without text, with its requests, sessions, groups and models numbered in order of arrival.

    `ids` are those of all its rows.
    """
    order = np.argsort(ids)
    ascending = ids[order]
    numbers: dict[str, dict[str, int]] = {column: {} for column in _NAMES}

    def renumbered(requests: pl.Series, _: object = None) -> pl.Series:
        found = positions_of(requests.fill_null(0).to_numpy(), ascending)
        return pl.Series(requests.name, order[found]).set(requests.is_null() | pl.Series(found < 0), None)

    def numbered(names: pl.Series) -> pl.Series:
        known = numbers[names.name]
        own = [None if name is None else known.setdefault(name, len(known)) for name in names]
        return (f"{names.name}-" + pl.Series(own, dtype=pl.Int64).cast(pl.String)).alias(names.name)

    def bare(messages: pl.Series, _: object) -> pl.Series:
        fields = messages.struct.unnest()
        role, json = _one_of("role", ROLES).fill_null("user"), pl.lit(None, pl.String).alias("json")
        return fields.select(role, json, "blocks", renumbered(fields["reply_to"])).to_struct()

    for rows in batches:
        kept = rows.select(
            *_NUMBERS,
            *(_one_of(column, words) for column, words in _WORDS.items()),
            *(numbered(rows[column]) for column in _NAMES),
            *(renumbered(rows[column]) for column in ("id", "base")),
            edit_lists(rows["parents"], renumbered),
            edit_lists(rows["added"], bare),
        )
        absent = [pl.lit(None, kind).alias(name) for name, kind in DTYPES.items() if name not in kept.columns]
        yield kept.with_columns(absent).select(list(DTYPES))


def _one_of(column: str, words: list[str]) -> pl.Expr:
    return pl.when(pl.col(column).is_in(words)).then(column)
