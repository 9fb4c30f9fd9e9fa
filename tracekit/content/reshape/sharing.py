"""What belongs to one conversation and what is common to many, so that a copy can act as other users would."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import cache

import numpy as np
import polars as pl

from tracekit.common.jsonio import dumps, loads
from tracekit.content.filler import salt_words
from tracekit.content.reshape.conversations import conversations_of
from tracekit.content.reshape.prefix_ids import PrefixIds
from tracekit.trace.history import messages_of
from tracekit.trace.ids import Ints, mix
from tracekit.trace.nested import edit_field
from tracekit.trace.outline import Fill
from tracekit.trace.spill import Spill
from tracekit.wire.apis import APIS
from tracekit.wire.cache_keys import cache_keys, make_keys_own

_ROW, _BLOCK = pl.col("row"), pl.col("block")


class Sharing:
    """Reads a trace once. `conversations` gives, for each row, the first row of its conversation."""

    def __init__(self, outline: pl.DataFrame, fill: Fill) -> None:
        self.conversations = conversations_of(outline, fill)
        self.block_count = 0
        self._texts = PrefixIds(outline["id"].to_numpy())
        self._is_marked = bytearray()  # for each message with text that a copier has been made for
        self._first_users: dict[str, int] = {}  # of each cache key
        self._common_keys: set[str] = set()
        with closing(Spill()) as spill:
            start = 0
            for rows in fill(outline):
                spill.add(self._blocks(rows, start))
                self._note_cache_keys(rows["options"], start)
                start += rows.height
            self._common = self._common_blocks(spill)

    def copier(self, rows: pl.DataFrame, start: int) -> "Copier":
        """Ask for each batch in turn. `start` is its first row's place."""
        return Copier(rows.rechunk(), self._common, self._common_keys, self._places_to_mark(rows))

    def _blocks(self, rows: pl.DataFrame, start: int) -> pl.DataFrame:
        """A whole prompt is a user's own, even if others sent it, and so is what a later turn adds."""
        blocks = self._texts.blocks(rows)
        self.block_count += blocks.height
        place = blocks["row"].to_numpy()
        is_later = (rows["base"].is_not_null() & rows["keep"].ne_missing(0)).gather(place - start)
        is_own = pl.lit(is_later) | _ROW.ne_missing(_ROW.shift(-1))
        return blocks.select("row", "block", "role", user=self.conversations[place], is_own=is_own)

    def _note_cache_keys(self, options: pl.Series, start: int) -> None:
        found = {json: keys for json in options.drop_nulls().unique() if (keys := cache_keys(loads(json)))}
        for row, json in enumerate(options if found else (), start):
            for key in found.get(json, ()):
                if self._first_users.setdefault(key, user := int(self.conversations[row])) != user:
                    self._common_keys.add(key)

    def _common_blocks(self, spill: Spill) -> pl.Series:
        """Those that several conversations open with, before anything that is anyone's own."""
        openings = (blocks.filter(~pl.col("is_own")) for blocks in spill.read())
        if self.conversations.any():
            shared = _in_several_conversations(openings)
        else:  # with nothing to compare it with, only a role can tell
            shared = _distinct(blocks.filter(pl.col("role").is_in(["system", "developer"])) for blocks in openings)
        is_shared = _BLOCK.is_in(shared.implode())
        own = _distinct(blocks.filter("is_own", is_shared) for blocks in spill.read())
        is_own = pl.col("is_own") | _BLOCK.is_in(own.implode())
        is_after_own = _ROW.eq_missing(pl.when(is_own).then(_ROW).forward_fill())
        spoilt = _distinct(blocks.filter(is_after_own, is_shared) for blocks in spill.read())
        return shared.filter(~shared.is_in(spoilt.implode()))

    def _places_to_mark(self, rows: pl.DataFrame) -> Ints:
        """For each row, the added message at which its conversation stops being common, or -1."""
        places, is_marked, apis = np.full(rows.height, -1), self._is_marked, rows["api"].to_list()
        messages = messages_of(rows.with_row_index("row").filter(pl.col("options").is_not_null()))
        own = slice(len(is_marked), len(is_marked) + messages.height)
        is_common = pl.Series(self._texts.ids[own], dtype=pl.Int64).is_in(self._common.implode())
        # Live history would replace a mark in a reply.
        may_mark = ~is_common & messages["role"].ne_missing("assistant")
        columns = messages.select("row", place=pl.int_range(pl.len()).over("row"), may_mark=may_mark)
        for number, (row, place, is_candidate) in enumerate(columns.iter_rows()):
            previous = self._texts.previous[own.start + number]
            marked = previous >= 0 and is_marked[previous]
            if is_candidate and not marked:
                marked = APIS[apis[row]].with_mark(loads(messages["json"][number]), "@") is not None
                places[row] = place if marked else -1
            is_marked.append(marked)
        return places


@dataclass(frozen=True)
class Copier:
    """For one batch of rows."""

    rows: pl.DataFrame
    common_blocks: pl.Series
    common_keys: set[str]
    places_to_mark: Ints

    def copies(self, chosen: Ints, keys: Ints) -> pl.DataFrame:
        """The chosen rows. Those with different keys share the common prefixes and nothing else."""
        rows = self.rows[chosen]
        added = self._with_marks(self._rekeyed(rows["added"], keys), rows["api"], self.places_to_mark[chosen], keys)
        return rows.with_columns(added, self._with_own_cache_keys(rows["options"], keys))

    def _rekeyed(self, added: pl.Series, keys: Ints) -> pl.Series:
        def rekey(ids: pl.Series, key: Ints) -> pl.Series:
            return ids.zip_with(ids.is_in(self.common_blocks.implode()), pl.Series(mix(ids.to_numpy(), key)))

        def of_blocks(blocks: pl.Series, row: Ints) -> pl.Series:
            return edit_field(blocks, "id", lambda ids, message: rekey(ids, keys[row][message]))

        return edit_field(added, "blocks", of_blocks)

    @staticmethod
    def _with_marks(added: pl.Series, apis: pl.Series, places: Ints, keys: Ints) -> pl.Series:
        def mark(messages: pl.Series, row: Ints) -> pl.Series:
            wanted = np.flatnonzero(np.arange(len(row)) - np.searchsorted(row, row) == places[row])
            marks = {key: salt_words(str(key)) for key in np.unique(keys)}
            words = map(marks.__getitem__, keys[row[wanted]])
            marked = map(_marked, messages.gather(wanted), words, apis.gather(row[wanted]))
            return messages.scatter(wanted, pl.Series(list(marked), dtype=pl.String))

        return edit_field(added, "json", mark) if (places >= 0).any() else added

    def _with_own_cache_keys(self, options: pl.Series, keys: Ints) -> pl.Series:
        """A cache key that was one conversation's own becomes each copy's own."""
        distinct = options.drop_nulls().unique()
        with_own = {json for json in distinct if not self.common_keys.issuperset(cache_keys(loads(json)))}
        if not with_own:
            return options

        @cache
        def copied(json: str, key: int) -> str:
            body = loads(json)
            make_keys_own(body, str(key), but=self.common_keys)
            return dumps(body).decode()

        pairs = zip(options, keys.tolist(), strict=True)
        own = [copied(json, key) if json in with_own else json for json, key in pairs]
        return pl.Series("options", own, options.dtype)


def _marked(json: str, mark: str, api: str) -> str:
    return dumps(APIS[api].with_mark(loads(json), mark)).decode()


def _distinct(batches: Iterable[pl.DataFrame]) -> pl.Series:
    return pl.concat([blocks["block"].unique() for blocks in batches]).unique()


def _in_several_conversations(batches: Iterable[pl.DataFrame]) -> pl.Series:
    users = pl.concat(blocks.group_by("block").agg(first=pl.min("user"), last=pl.max("user")) for blocks in batches)
    spread = users.group_by("block").agg(pl.min("first"), pl.max("last"))
    return spread.filter(pl.col("first") != pl.col("last"))["block"]
