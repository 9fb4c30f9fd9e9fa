"""Turns rows with text into the text-free form, keeping their lengths and what their prompts share.

Only a whole prompt's length is known. So a piece of text keeps the length it was first given, and each row's
remaining tokens are shared among its new pieces.
"""

import hashlib
import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import polars as pl

from tracekit.trace.content import Row, added_column
from tracekit.trace.messages import MEDIA_TOKENS, MESSAGE_TOKENS, ROLES, parts_of, plain_role, utf8
from tracekit.wire.apis import APIS
from tracekit.wire.completions import PromptApi
from tracekit.wire.jsonio import dumps, loads
from tracekit.wire.reply import CHARS_PER_TOKEN

_TEXT_COLUMNS = ("tools", "options", "reply")
_PAIR = struct.Struct("<qq")


class _Cut(NamedTuple):
    """A message as pieces: a checksum and a weight in bytes for each."""

    role: str
    reply_to: int | None
    sums: Sequence[int]
    weights: Sequence[int]


class _Message(NamedTuple):
    """A message as blocks, and through `previous` the prompt up to it."""

    previous: "_Message | None"
    cut: _Cut
    ids: Sequence[int]
    tokens: Sequence[int]
    depth: int
    tokens_so_far: int


class _Prompt(NamedTuple):
    last: _Message
    tools: _Cut | None
    output_tokens: int | None


class Blocker:
    """Takes a trace's rows in order. It knows again at least the latest `pieces` pieces of text."""

    def __init__(self, key: bytes, *, pieces: int = 2_000_000) -> None:
        self._hasher = hashlib.blake2s(key=hashlib.blake2s(key).digest(), digest_size=8)
        self._prompts: dict[int, _Prompt] = {}
        self._most_pieces = pieces
        self._lengths: dict[int, int] = {}
        self._older_lengths: dict[int, int] = {}

    def convert(self, rows: pl.DataFrame) -> pl.DataFrame:
        """The next rows, which have all the columns, without text."""
        has_text = rows["options"].is_not_null()
        if not has_text.any():
            return rows
        converted = [self._convert(row) for row in rows.filter(has_text).iter_rows(named=True)]
        messages = [message for _, added in converted for message in added]
        added = added_column(
            messages_per_row=[len(added) for _, added in converted],
            roles=ROLES,
            role_of_message=np.array([ROLES.index(message.cut.role) for message in messages], np.int8),
            blocks_per_message=[len(message.ids) for message in messages],
            block_ids=np.fromiter(chain.from_iterable(message.ids for message in messages), np.int64),
            block_tokens=np.fromiter(chain.from_iterable(message.tokens for message in messages), np.int64),
            reply_to=pl.Series([message.cut.reply_to for message in messages], dtype=pl.Int64),
        )
        place = (has_text.cum_sum().cast(pl.Int64) - 1).clip(0)
        keep = pl.Series([keep or None for keep, _ in converted], dtype=pl.Int64).gather(place)
        return rows.with_columns(
            *(pl.lit(None, pl.String).alias(name) for name in _TEXT_COLUMNS),
            added=pl.when(has_text).then(added.gather(place)).otherwise("added"),
            keep=pl.when(has_text).then(keep).otherwise("keep"),
            base=pl.when(~has_text | keep.is_not_null()).then("base"),
        )

    def convert_row(self, row: Row) -> dict[str, Any]:
        keep, added = self._convert(row)
        messages = [
            {
                "role": message.cut.role,
                "blocks": [{"id": id, "tokens": n} for id, n in zip(message.ids, message.tokens, strict=True)],
                "reply_to": message.cut.reply_to,
            }
            for message in added
        ]
        content = {"base": row["base"] if keep else None, "keep": keep or None, "added": messages}
        return {**row, **content, **dict.fromkeys(_TEXT_COLUMNS)}

    def forget(self, request: int) -> None:
        """No later row has this one as its base."""
        self._prompts.pop(request, None)

    def keyed(self, first: int, second: int = 0) -> int:
        """A number that tells nothing of these two without the key. It leaves room for a length to be added."""
        hasher = self._hasher.copy()
        hasher.update(_PAIR.pack(first, second))
        return int.from_bytes(hasher.digest(), signed=True) >> 1

    def _convert(self, row: Row) -> tuple[int, list[_Message]]:
        tools = None if row["tools"] is None else _cut("system", None, _as_text(loads(row["tools"])))
        api = APIS[row["api"]]
        bare = isinstance(api, PromptApi)
        cuts = [_cut(sent["role"], sent["reply_to"], loads(sent["json"]), bare=bare) for sent in row["added"] or ()]
        last, base = None, self._prompts.get(row["base"])
        if base:
            last = base.last
            while last and row["keep"] is not None and last.depth > row["keep"] + bool(base.tools):
                last = last.previous
        same_tools = bool(base and base.tools == tools)
        if not same_tools:
            kept = [message.cut for message in _back_from(last)][::-1]
            last, cuts = None, [*filter(None, [tools]), *kept[bool(base and base.tools) :], *cuts]
        if not (last or cuts):  # a prompt of token ids, or of several strings
            options = loads(row["options"])
            cuts = [_cut("user", None, _as_text(options.get(api.messages_field, options)))]
        total = row["input_tokens"]
        # The kept messages give way where the count leaves no room for the new ones, or nothing can take up the rest.
        while last and total is not None and (last.tokens_so_far + len(cuts) > total or not cuts):
            if not cuts and last.tokens_so_far == total:
                break
            cuts.insert(0, last.cut)
            last = last.previous
        keep, added = last.depth if last else 0, []
        ids, tokens = self._blocks(last, cuts, total, learn=row["status"] in ("ok", None))
        for cut, (start, stop) in zip(cuts, _spans(cuts), strict=True):
            depth, so_far = (last.depth, last.tokens_so_far) if last else (0, 0)
            own = array("i", tokens[start:stop])
            last = _Message(last, cut, array("q", ids[start:stop]), own, depth + 1, so_far + sum(own))
            added.append(last)
        assert last
        self._prompts[row["id"]] = _Prompt(last, tools, row["output_tokens"])
        return keep, added

    def _blocks(
        self, last: _Message | None, cuts: list[_Cut], total: int | None, *, learn: bool
    ) -> tuple[list[int], list[int]]:
        """Ids and lengths. An id is a keyed hash of the id before and the piece, plus the length."""
        sums, weights = [s for cut in cuts for s in cut.sums], [w for cut in cuts for w in cut.weights]
        first, before = (last.ids[-1], last.tokens_so_far) if last else (0, 0)
        ids: list[int] = []
        tokens: list[int] = []
        if len(self._lengths) > self._most_pieces:
            self._lengths, self._older_lengths = {}, self._lengths
        for checksum in sums:
            piece = self.keyed(ids[-1] if ids else first, checksum)
            if (length := self._lengths.get(piece, self._older_lengths.get(piece))) is None:
                break
            self._lengths[piece] = length
            ids.append(piece + length)
            tokens.append(length)
        left = round(sum(weights[len(ids) :]) / CHARS_PER_TOKEN) if total is None else total - before - sum(tokens)
        while ids and (left < min(len(sums) - len(ids), len(cuts)) or (left and len(ids) == len(sums))):
            ids.pop()
            left += tokens.pop()
        known = len(ids)
        for checksum, length in zip(sums[known:], self._shares(cuts, weights, known, left), strict=True):
            piece = self.keyed(ids[-1] if ids else first, checksum)
            if learn:
                self._lengths.setdefault(piece, length)
            ids.append(piece + length)
            tokens.append(length)
        return ids, tokens

    def _shares(self, cuts: list[_Cut], weights: list[int], known: int, left: int) -> list[int]:
        """The lengths of the pieces after the known ones. A reply is as long as the server said, if that can be."""
        for cut, (start, stop) in zip(cuts[:-1], _spans(cuts), strict=False):
            if start == known and cut.reply_to is not None and (echoed := self._prompts.get(cut.reply_to)):
                said, own, rest = echoed.output_tokens or 0, weights[start:stop], weights[stop:]
                fair = left * sum(own) / sum(weights[start:])
                if fair / 1.5 <= said <= fair * 1.5 and left - said >= (left - fair) / 2:
                    return _shared(said, own) + _shared(left - said, rest)
        return _shared(left, weights[known:])


def _shared(tokens: int, weights: list[int]) -> list[int]:
    whole = sum(weights)
    return [b - a for a, b in pairwise([0, *((tokens * upto + whole // 2) // whole for upto in accumulate(weights))])]


def _spans(cuts: list[_Cut]) -> Iterable[tuple[int, int]]:
    return pairwise(accumulate((len(cut.sums) for cut in cuts), initial=0))


def _back_from(last: _Message | None) -> Iterator[_Message]:
    while last:
        yield last
        last = last.previous


def _cut(role: str, reply_to: int | None, message: Any, *, bare: bool = False) -> _Cut:
    """Pieces begin at 16 bytes and grow with their offset, so the prefix that two messages share is found to 3%."""
    role, sums, weights, text = plain_role(role), array("I"), array("H"), bytearray()
    seed = 0 if bare else ROLES.index(role) + 1

    def flush() -> None:
        at = 0
        while at < len(text):
            piece = text[at : at + min(max(at >> 5, 16), 256)]
            sums.append(crc32(piece, 0 if sums else seed))
            weights.append(len(piece))
            at += len(piece)
        text.clear()

    for part in parts_of(message):
        if part.kind == "media":
            flush()
            sums.append(crc32(utf8(part.text), seed))
            weights.append(MEDIA_TOKENS * CHARS_PER_TOKEN)
        else:
            text += utf8(part.text)
    text += b"" if text or sums else b" "
    flush()
    weights[0] += MESSAGE_TOKENS * CHARS_PER_TOKEN if seed else 0
    return _Cut(role, reply_to, sums, weights)


def _as_text(value: Any) -> str:
    """Without the cache markers that move from tool to tool."""
    items = value if isinstance(value, list) else [value]
    unmarked = [
        {k: v for k, v in item.items() if k != "cache_control"} if type(item) is dict else item for item in items
    ]
    return dumps(unmarked).decode()
