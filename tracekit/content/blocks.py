"""Turns rows with text into the text-free form, keeping their lengths and what their prompts share.

Each piece of a message becomes a block: a length in tokens, and an id that stands for the whole prefix. Only a whole
prompt's length is known. So a piece keeps the length that it was first given, and what is left of a row's tokens is
shared among its new pieces by weight. With pieces of equal weight:

    row  input_tokens  pieces   blocks as id:tokens
    0    30            A B C    1:10 2:10 3:10       All are new, and share the 30.
    1    44            A B D E  1:10 2:10 4:12 5:12  A and B follow the same prefix as before. D and E share 44 - 20.
    2    18            A B      1:10 6:8             10 + 10 is not 18, so B gives way and becomes a new block.
"""

import hashlib
from array import array
from collections.abc import Sequence
from itertools import accumulate, chain, count
from operator import sub
from typing import Any

import msgspec
import numpy as np
import polars as pl

from tracekit.common.jsonio import dumps, loads
from tracekit.common.scratch import Scratch
from tracekit.content.messages import ROLES
from tracekit.content.pieces import (
    TOKEN_WEIGHT,
    Numbers,
    Pieces,
    common_length,
    message_pieces,
    text_pieces,
    tools_pieces,
)
from tracekit.trace.history import Row, added_column
from tracekit.wire.apis import APIS

_TEXT_COLUMNS = ("tools", "options", "reply", "headers")
_READ_COLUMNS = ("id", "api", "status", "input_tokens", "output_tokens", "base", "keep", "added", "tools", "options")
_ID_STEP = 1 << 20  # between the ids of a request's new blocks, which stay apart where a tool reads them as floats
_FORGOTTEN = "its history was lost as the disk filled"
_ROWS_IN_HAND = 64  # each holds its own copy of the tools
# A past reply gets the length that the server counted for it, if its share by weight is within this factor of that.
# Otherwise the count includes reasoning that was not sent back, or the app has rewritten the reply.
_REPLY_TOLERANCE = 1.5


class _Message(msgspec.Struct, frozen=True, gc=False, array_like=True):
    pieces: Pieces
    reply_to: int | None

    @property
    def size(self) -> int:
        return 0 if self.pieces.is_tools else self.pieces.size


class _Prefix(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """A prompt up to the end of one of its messages. The tools count as a message."""

    stretch: int | None  # the key of the one that has that message
    own_blocks: int  # how many of that stretch's blocks it has
    last_block: int
    messages: int
    tokens: int
    size: int  # in bytes, without the tools


_EMPTY = _Prefix(None, 0, 0, 0, 0, 0)


class _Stretch(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """The messages that a request added to a prefix, and the blocks that all their pieces became."""

    kept: _Prefix
    added: tuple[_Message, ...]
    ids: Numbers
    tokens: Numbers

    def whole(self, key: int) -> _Prefix:
        """The request's whole prompt. `key` is this stretch's own."""
        kept, added = self.kept, self.added
        if not added:
            return kept
        size = kept.size + sum([message.size for message in added])
        return _Prefix(
            key, len(self.ids), self.ids[-1], kept.messages + len(added), kept.tokens + sum(self.tokens), size
        )

    def without_last(self, prefix: _Prefix) -> tuple[_Prefix, _Message]:
        """For a prefix that ends in this stretch: the one before its last message, and that message."""
        last = self.added[prefix.messages - self.kept.messages - 1]
        if not (blocks := prefix.own_blocks - len(last.pieces.hashes)):
            return self.kept, last
        tokens = prefix.tokens - sum(self.tokens[blocks : prefix.own_blocks])
        return _Prefix(
            prefix.stretch, blocks, self.ids[blocks - 1], prefix.messages - 1, tokens, prefix.size - last.size
        ), last


class _Request(msgspec.Struct, frozen=True, gc=False, array_like=True):
    prompt: _Prefix
    first_stretch: int  # the oldest that it builds on
    tools: int | None  # a hash
    output_tokens: int | None


class _Known(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """Where some pieces first stood: in a stretch, from a place in one of its messages to that message's end."""

    stretch: int
    message: int
    first_piece: int  # in the message
    first_block: int  # in the stretch


class BlockEncoder:
    """Takes a trace's rows in order. What it keeps of them in `scratch` is hashes and numbers."""

    def __init__(self, key: bytes, scratch: Scratch | None = None) -> None:
        self._key = hashlib.sha256(key).digest()
        scratch = scratch or Scratch()
        self._requests = scratch.table(_Request)
        self._stretches = scratch.table(_Stretch)
        self._known = scratch.table(_Known)  # by the block before the pieces, and the first of them
        self._stretch_keys = count()

    def convert(self, rows: pl.DataFrame) -> pl.DataFrame:
        """The next rows, which have all the columns, without text."""
        has_text = rows["options"].is_not_null()
        if not has_text.any():
            return rows
        with_text = rows.select(_READ_COLUMNS).filter(has_text)
        encoded = [self._encode(row) for row in with_text.iter_rows(named=True, buffer_size=_ROWS_IN_HAND)]
        messages = [message for row in encoded for message in row.added]
        added = added_column(
            messages_per_row=[len(row.added) for row in encoded],
            roles=ROLES,
            role_of_message=np.array([ROLES.index(message.pieces.role) for message in messages], np.int8),
            blocks_per_message=[len(message.pieces.hashes) for message in messages],
            block_ids=np.fromiter(chain.from_iterable(row.ids for row in encoded), np.int64),
            block_tokens=np.fromiter(chain.from_iterable(row.tokens for row in encoded), np.int64),
            reply_to=pl.Series([message.reply_to for message in messages], dtype=pl.Int64),
        )
        place = (has_text.cum_sum().cast(pl.Int64) - 1).clip(0)  # of each row among those with text
        keep = pl.Series([row.kept.messages or None for row in encoded], dtype=pl.Int64).gather(place)
        return rows.with_columns(
            *(pl.lit(None, pl.String).alias(name) for name in _TEXT_COLUMNS),
            added=added if has_text.all() else pl.when(has_text).then(added.gather(place)).otherwise("added"),
            keep=pl.when(has_text).then(keep).otherwise("keep"),
            base=pl.when(~has_text | keep.is_not_null()).then("base"),
        )

    def convert_row(self, row: Row) -> dict[str, Any]:
        """One row of the linker's, where a message may have `pieces` in place of its `json`."""
        if row["base"] is not None and not self.knows(row["base"]):
            raise ValueError(_FORGOTTEN)
        stretch = self._encode(row)
        keep, added = stretch.kept.messages, stretch.added
        blocks = [{"id": block, "tokens": length} for block, length in zip(stretch.ids, stretch.tokens, strict=True)]
        messages = [
            {"role": message.pieces.role, "blocks": blocks[start:stop], "reply_to": message.reply_to}
            for message, (start, stop) in zip(added, _spans(added), strict=True)
        ]
        content = {"base": row["base"] if keep else None, "keep": keep or None, "added": messages}
        return {**row, **content, **dict.fromkeys(_TEXT_COLUMNS)}

    def knows(self, request: int) -> bool:
        """Whether a row can have this one as its base. A scratch that forgets loses the oldest first."""
        known = self._requests.get(request)
        return known is not None and self._stretches.get(known.first_stretch) is not None

    def keyed(self, numbers: Sequence[int]) -> int:
        """An id that tells nothing of the numbers without the key. There is room for more ids above it."""
        digest = hashlib.blake2s(self._key + array("q", numbers), digest_size=8).digest()
        return int.from_bytes(digest, signed=True) // 2

    def _encode(self, row: Row) -> _Stretch:
        base, total = self._requests.get(row["base"]), row["input_tokens"]
        tools = None if row["tools"] is None else tools_pieces(row["api"], row["tools"])
        tools_hash = hash(tools.hashes) if tools else None
        kept = self._kept_prefix(base, row["keep"]) if base else _EMPTY
        added = _own_messages(row, kept.size)
        if base and base.tools != tools_hash:  # they stand near the start, so all that follows them is new
            added = [message for message in self._messages_of(kept) if not message.pieces.is_tools] + added
            kept = _EMPTY
        if tools and not kept.messages:
            added = _with_tools(added, tools)
        if not kept.messages and not added:
            added = [_Message(_unsplit_pieces(row), None)]
        while kept.messages and total is not None and not _can_add_up(kept.tokens, len(added), total):
            kept, last = self._without_last(kept)
            added.insert(0, last)

        ids, tokens, first_new = self._blocks(kept, added, total)
        key, stretch = next(self._stretch_keys), _Stretch(kept, tuple(added), tuple(ids), tuple(tokens))
        self._stretches.put(key, stretch)
        if row["status"] in ("ok", None):  # any other count may be a guess
            self._remember_blocks(key, stretch, first_new)
        first_stretch = base.first_stretch if base and kept.messages else key
        self._requests.put(row["id"], _Request(stretch.whole(key), first_stretch, tools_hash, row["output_tokens"]))
        return stretch

    def _kept_prefix(self, base: _Request, keep: int | None) -> _Prefix:
        if keep == 0:
            return _EMPTY
        prefix = base.prompt
        while keep is not None and prefix.messages > keep + (base.tools is not None):
            prefix, _ = self._without_last(prefix)
        return prefix

    def _without_last(self, prefix: _Prefix) -> tuple[_Prefix, _Message]:
        if not (stretch := self._stretches.get(prefix.stretch)):
            raise ValueError(_FORGOTTEN)
        return stretch.without_last(prefix)

    def _messages_of(self, prefix: _Prefix) -> list[_Message]:
        messages = []
        while prefix.messages:
            prefix, last = self._without_last(prefix)
            messages.append(last)
        return messages[::-1]

    def _blocks(self, kept: _Prefix, added: list[_Message], total: int | None) -> tuple[list[int], list[int], int]:
        """The id and the length of each added piece, and the place of the first that has never stood there before."""
        hashes: list[int] = []
        weights: list[int] = []
        for message in added:
            hashes += message.pieces.hashes
            weights += message.pieces.weights
        ids, tokens = self._known_blocks(kept.last_block, hashes)
        first_new = len(ids)
        left = round(sum(weights[first_new:]) / TOKEN_WEIGHT) if total is None else total - kept.tokens - sum(tokens)
        while ids and not _can_add_up(0, min(len(hashes) - len(ids), len(added)), left):
            ids.pop()
            left += tokens.pop()
        if len(ids) < first_new:
            first_new = len(ids) + 1  # the piece that gave way first keeps its earlier length for later rows
        lengths = self._lengths(added, weights, len(ids), left)
        before = ids[-1] if ids else kept.last_block
        first_id = self.keyed([before, *hashes[len(ids) :], *lengths])
        return [*ids, *range(first_id, first_id + _ID_STEP * len(lengths), _ID_STEP)], tokens + lengths, first_new

    def _known_blocks(self, before: int, hashes: list[int]) -> tuple[list[int], list[int]]:
        """The blocks of the first pieces, for as long as an earlier prompt had the same ones after block `before`."""
        ids: list[int] = []
        tokens: list[int] = []
        while len(ids) < len(hashes) and (known := self._known.get(hash((before, hashes[len(ids)])))):
            if not (stretch := self._stretches.get(known.stretch)):
                break
            earlier = stretch.added[known.message].pieces.hashes[known.first_piece :]
            same = common_length(earlier, tuple(hashes[len(ids) : len(ids) + len(earlier)]))
            ids += stretch.ids[known.first_block : known.first_block + same]
            tokens += stretch.tokens[known.first_block : known.first_block + same]
            before = ids[-1]
        return ids, tokens

    def _lengths(self, added: list[_Message], weights: list[int], first: int, tokens: int) -> list[int]:
        """Shares the tokens among the pieces from `first` on."""
        stop = 0
        for message in added[:-1]:
            start, stop = stop, stop + len(message.pieces.hashes)
            if start == first and (replied := self._requests.get(message.reply_to)):
                counted, own, later = replied.output_tokens or 0, weights[start:stop], weights[stop:]
                by_weight = tokens * sum(own) / sum(weights[start:])
                is_close = by_weight / _REPLY_TOLERANCE <= counted <= by_weight * _REPLY_TOLERANCE
                leaves_enough = tokens - counted >= (tokens - by_weight) / 2
                if is_close and leaves_enough:
                    return _shares(counted, own) + _shares(tokens - counted, later)
        return _shares(tokens, weights[first:])

    def _remember_blocks(self, key: int, stretch: _Stretch, first_new: int) -> None:
        for number, (start, stop) in enumerate(_spans(stretch.added)):
            if (first := max(start, first_new)) < stop:
                before = stretch.ids[first - 1] if first else stretch.kept.last_block
                piece = stretch.added[number].pieces.hashes[first - start]
                self._known.put(hash((before, piece)), _Known(key, number, first - start, first))


def _own_messages(row: Row, offset: int) -> list[_Message]:
    messages = []
    for sent in row["added"] or ():
        pieces = sent.get("pieces") or message_pieces(row["api"], sent["role"], sent["json"], offset)
        messages.append(_Message(pieces, sent["reply_to"]))
        offset += pieces.size
    return messages


def _with_tools(messages: list[_Message], tools: Pieces) -> list[_Message]:
    """Most chat templates put the tools after the system prompt, and before all else."""
    place = 1 if messages and messages[0].pieces.role == "system" else 0
    return [*messages[:place], _Message(tools, None), *messages[place:]]


def _unsplit_pieces(row: Row) -> Pieces:
    """For a prompt of token ids, or of several strings."""
    options = loads(row["options"])
    return text_pieces(dumps(APIS[row["api"]].unsplit_prompt(options) or options).decode())


def _can_add_up(fixed_tokens: int, new_messages: int, total: int) -> bool:
    """Each new message needs a token at least, and without any there is nothing to take up a difference."""
    return fixed_tokens + new_messages <= total if new_messages else fixed_tokens == total


def _shares(tokens: int, weights: list[int]) -> list[int]:
    """Whole numbers in proportion to the weights, which add up to `tokens` exactly."""
    whole = sum(weights)
    half = whole // 2
    ends = [(tokens * so_far + half) // whole for so_far in accumulate(weights)]
    return list(map(sub, ends, [0, *ends]))


def _spans(messages: Sequence[_Message]) -> list[tuple[int, int]]:
    """Where each message's pieces begin and end among all of theirs."""
    spans, start = [], 0
    for message in messages:
        stop = start + len(message.pieces.hashes)
        spans.append((start, stop))
        start = stop
    return spans
