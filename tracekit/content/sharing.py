"""What belongs to one conversation and what is common to many, so that a copy can act as other users would."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from tracekit.common.jsonio import dumps, loads
from tracekit.content.filler import salt_words
from tracekit.content.warm import message_key
from tracekit.trace.graph import Edges, Positions, first_connected
from tracekit.trace.ids import Ints, mix
from tracekit.trace.nested import edit_field
from tracekit.trace.read import Trace
from tracekit.wire.apis import APIS
from tracekit.wire.cache_keys import cache_keys, make_keys_own

_POPULAR = 8  # more requests than branch off from one place in a conversation; fewer do in a tiny trace


class _Text(NamedTuple):
    """A message with text. Like a block, it has an id that stands for the whole prefix."""

    id: int
    previous: int  # its place in the list of all such messages, or -1
    depth: int
    row: int
    place: int  # among its row's added messages
    message: dict[str, Any]


def conversations_of(rows: pl.DataFrame, blocks: Callable[[pl.DataFrame], pl.DataFrame]) -> Positions:
    """For each row, the first row of its conversation. `blocks` is asked about rows that are a session each."""
    families = Trace(rows.select("id", "arrival_ns", "session", "parents")).families
    alone = np.flatnonzero(np.bincount(families)[families] == 1).astype(np.int32)
    if not len(alone):
        return families
    later, earlier = _continuations(blocks(rows[alone]), rows.height)
    return first_connected(rows.height, Edges(alone[later], alone[earlier]))[families]


def blocks_in(batches: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Of rows that have no base. As in `Sharing.blocks`, those of text come last."""
    plain, of_text, start = [], [], 0
    for rows in batches:
        plain.append(_blocks(rows).with_columns(pl.col("row") + start))
        of_text.append(_as_blocks(_texts(rows)).with_columns(pl.col("row") + start))
        start += rows.height
    return pl.concat([*plain, *of_text])


class Sharing:
    """For a frame from `read_trace`. `conversations` gives, for each row, the first row of its conversation."""

    def __init__(self, rows: pl.DataFrame) -> None:
        self._rows = rows
        self.conversations = conversations_of(
            rows, lambda alone: self.blocks if alone.height == rows.height else blocks_in([alone])
        )

    @cached_property
    def _texts(self) -> list[_Text]:
        return _texts(self._rows)

    @cached_property
    def blocks(self) -> pl.DataFrame:
        return pl.concat([_blocks(self._rows), _as_blocks(self._texts)])

    def copies(self, chosen: Ints, keys: Ints) -> pl.Series:
        """The `added` of the chosen rows. Rows with different keys share the common prefixes and nothing else."""
        common = self._common()

        def rekey(ids: pl.Series, key: Ints) -> pl.Series:
            return ids.zip_with(ids.is_in(common.implode()), pl.Series(mix(ids.to_numpy(), key)))

        added = edit_field(
            self._rows["added"].rechunk().gather(chosen),
            "blocks",
            lambda blocks, row: edit_field(blocks, "id", lambda ids, message: rekey(ids, keys[row][message])),
        )
        if not self._texts:
            return added
        places = self._places_to_mark(set(common))[chosen]

        def mark(messages: pl.Series, row: Ints) -> pl.Series:
            wanted = np.flatnonzero(np.arange(len(row)) - np.searchsorted(row, row) == places[row])
            marks = {key: salt_words(str(key)) for key in np.unique(keys)}
            api = self._rows["api"].gather(chosen[row[wanted]])
            marked = map(_marked, messages.gather(wanted), map(marks.__getitem__, keys[row[wanted]]), api)
            return messages.scatter(wanted, pl.Series(list(marked), dtype=pl.String))

        return edit_field(added, "json", mark)

    def copied_options(self, chosen: Ints, keys: Ints) -> pl.Series:
        """The `options` of the chosen rows. A cache key that was one conversation's own becomes each copy's own."""
        options = self._rows["options"]
        users: dict[str, set[int]] = defaultdict(set)
        found = {json: cache_keys(loads(json)) for json in options.drop_nulls().unique()}
        if not any(found.values()):
            return options.gather(chosen)
        for json, conversation in zip(options, self.conversations.tolist(), strict=True):
            for cache_key in found.get(json, ()):
                users[cache_key].add(conversation)
        common = {cache_key for cache_key, conversations in users.items() if len(conversations) > 1}

        @cache
        def copied(json: str | None, key: int) -> str | None:
            if json is None or common.issuperset(found[json]):
                return json
            body = loads(json)
            make_keys_own(body, str(key), but=common)
            return dumps(body).decode()

        return pl.Series("options", list(map(copied, options.gather(chosen), keys.tolist())), options.dtype)

    def _common(self) -> pl.Series:
        """The blocks that several conversations open with. A whole prompt is a user's own, even if others sent it."""
        row, block, place = pl.col("row"), pl.col("block"), self.blocks["row"].to_numpy()
        is_later = pl.lit((self._rows["base"].is_not_null() & self._rows["keep"].ne_missing(0)).gather(place))
        own = block.filter(is_later | row.ne_missing(row.shift(-1))).implode()
        after_own = row.eq_missing(pl.when(block.is_in(own)).then(row).forward_fill())
        blocks = self.blocks.with_columns(user=self.conversations[place]).filter(~after_own)
        if not self.conversations.any():  # with nothing to compare it with, only a role can tell
            return blocks.filter(pl.col("role").is_in(["system", "developer"]))["block"]
        spread = blocks.group_by("block").agg(first=pl.min("user"), last=pl.max("user"))
        return spread.filter(pl.col("first") != pl.col("last"))["block"]

    def _places_to_mark(self, common: set[int]) -> Ints:
        """For each row, the added message at which its conversation stops being common, or -1."""
        places = np.full(self._rows.height, -1)
        is_marked: list[bool] = []
        apis = self._rows["api"].to_list()
        for text in self._texts:
            marked, json = text.previous >= 0 and is_marked[text.previous], text.message["json"]
            # Live history would replace a mark in a reply.
            if not marked and text.id not in common and text.message["role"] != "assistant":
                marked = APIS[apis[text.row]].with_mark(loads(json), "@") is not None
                places[text.row] = text.place if marked else -1
            is_marked.append(marked)
        return places


def _marked(json: str, mark: str, api: str) -> str:
    return dumps(APIS[api].with_mark(loads(json), mark)).decode()


def _texts(rows: pl.DataFrame) -> list[_Text]:
    texts: list[_Text] = []
    last_of: dict[int, int] = {}
    with_text = rows.with_row_index("row").filter(pl.col("options").is_not_null())
    columns = with_text.select("row", "id", "api", "base", "keep", "added")
    for row, request, api, base, keep, added in columns.iter_rows():
        last = last_of.get(base, -1)
        while last >= 0 and keep is not None and texts[last].depth > keep:
            last = texts[last].previous
        for place, message in enumerate(added):
            prefix, depth = (texts[last].id, texts[last].depth) if last >= 0 else (0, 0)
            if depth:
                key = hash((prefix, message["json"]))
            else:  # as the model sees it, so that a billing block does not hide a common system prompt
                key = message_key(prefix, APIS[api].read(loads(message["json"]), message["role"]))
            texts.append(_Text(key, last, depth + 1, row, place, message))
            last = len(texts) - 1
        last_of[request] = last
    return texts


def _as_blocks(texts: list[_Text]) -> pl.DataFrame:
    listed = [(text.row, text.message["role"], text.id, True) for text in texts]
    schema = {"row": pl.UInt32, "role": pl.String, "block": pl.Int64, "ends_message": pl.Boolean}
    return pl.DataFrame(listed, schema, orient="row")


def _blocks(rows: pl.DataFrame) -> pl.DataFrame:
    messages = rows.select("added").with_row_index("row").explode("added").unnest("added").with_row_index("message")
    blocks = messages.select("row", "role", "message", "blocks").explode("blocks").drop_nulls("blocks")
    ends_message = pl.col("message").ne_missing(pl.col("message").shift(-1))
    return blocks.select("row", "role", block=pl.col("blocks").struct["id"], ends_message=ends_message)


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
