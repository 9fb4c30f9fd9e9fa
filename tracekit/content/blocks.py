"""Turns rows with text into the text-free form, keeping their lengths and what their prompts share.

Only a whole prompt's length is known. So a piece of text keeps the length it was first given, and each row's
remaining tokens are shared among its new pieces.
"""

import hashlib
import sys
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, chain, groupby, pairwise, takewhile
from operator import eq
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import polars as pl

from tracekit.common.jsonio import dumps, loads
from tracekit.common.scratch import Scratch, ScratchTable
from tracekit.content.messages import MEDIA_TOKENS, MESSAGE_TOKENS, ROLES, parts_of, plain_role, utf8
from tracekit.trace.history import Row, added_column
from tracekit.wire.apis import APIS
from tracekit.wire.apis.completions import PromptApi

_TEXT_COLUMNS = ("tools", "options", "reply", "headers")
# JSON and figures take twice the tokens of prose, byte for byte, so signs, digits and capitals weigh more.
_BYTE_WEIGHTS = bytes(
    6 if byte > 127 else 2 if chr(byte).islower() else 5 if byte == 32 else 8 if chr(byte).isalnum() else 10
    for byte in range(256)
)
_TOKEN_WEIGHT = 14
_EARLY_STARTS = list(accumulate(range(120), lambda at, _: at + max(at >> 5, 16), initial=0))


class _Cut(NamedTuple):
    """A message as pieces: a checksum and a weight for each."""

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
    base: int | None
    keep: int

    @property
    def added(self) -> list[_Message]:
        return list(takewhile(lambda message: message.depth > self.keep, _back_from(self.last)))[::-1]


class _Run(NamedTuple):
    """Pieces that followed one another in a message, and the blocks that they became."""

    sums: Sequence[int]
    ids: Sequence[int]
    tokens: Sequence[int]


class BlockEncoder:
    """Takes a trace's rows in order. Without a `scratch`, it holds them all in memory."""

    def __init__(self, key: bytes, scratch: Scratch | None = None) -> None:
        self._key = hashlib.sha256(key).digest()
        self._scratch = scratch = scratch or Scratch(sys.maxsize)
        self._prompts = ScratchTable[_Prompt](scratch, _size, _split, _joined)
        self._runs = ScratchTable[_Run](scratch, lambda run: 400 + 16 * len(run.sums))

    def convert(self, rows: pl.DataFrame) -> pl.DataFrame:
        """The next rows, which have all the columns, without text."""
        has_text = rows["options"].is_not_null()
        if not has_text.any():
            return rows
        self._scratch.settle()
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

    def knows(self, request: int) -> bool:
        """Whether a row can have this one as its base."""
        return self._prompts.get(request) is not None

    def keyed(self, numbers: Sequence[int], count: int = 1) -> Sequence[int]:
        """Ids that tell nothing of the numbers without the key."""
        return array("q", hashlib.shake_128(self._key + array("q", numbers).tobytes()).digest(8 * count))

    def _convert(self, row: Row) -> tuple[int, list[_Message]]:
        tools = None if row["tools"] is None else _cut_tools(row["tools"])
        api = APIS[row["api"]]
        bare = isinstance(api, PromptApi)
        cuts = [_cut_json(sent["role"], sent["reply_to"], sent["json"], bare) for sent in row["added"] or ()]
        last, base = None, self._prompts.get(row["base"])
        if base:
            last = base.last if row["keep"] is None else _first(base.last, row["keep"] + bool(base.tools))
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
        self._prompts.put(row["id"], _Prompt(last, tools, row["output_tokens"], row["base"] if keep else None, keep))
        return keep, added

    def _blocks(
        self, last: _Message | None, cuts: list[_Cut], total: int | None, *, learn: bool
    ) -> tuple[list[int], list[int]]:
        """Ids and lengths. New ids are a keyed hash of the id before them, their pieces and their lengths."""
        sums, weights = [*chain(*(cut.sums for cut in cuts))], [*chain(*(cut.weights for cut in cuts))]
        ids, tokens = [last.ids[-1] if last else 0], [last.tokens_so_far if last else 0]
        known = 0
        while known < len(sums) and (run := self._runs.get(self._run_key(ids[-1], sums[known]))):
            same = sum(takewhile(bool, map(eq, run.sums, sums[known : known + len(run.sums)])))
            ids += run.ids[:same]
            tokens += run.tokens[:same]
            known += same
        left = round(sum(weights[known:]) / _TOKEN_WEIGHT) if total is None else total - sum(tokens)
        forks = False
        while known and (left < min(len(sums) - known, len(cuts)) or (left and known == len(sums))):
            ids.pop()
            left, known, forks = left + tokens.pop(), known - 1, True
        lengths = self._shares(cuts, weights, known, left)
        ids = [*ids, *self.keyed([ids[-1], *sums[known:], *lengths], len(lengths))]
        tokens = [*tokens[1:], *lengths]
        for start, stop in _spans(cuts) if learn else ():
            if (start := max(start, known + forks)) < stop:  # a piece keeps its first length
                run = _Run(
                    array("I", sums[start:stop]), array("q", ids[start + 1 : stop + 1]), array("i", tokens[start:stop])
                )
                self._runs.put(self._run_key(ids[start], sums[start]), run)
        return ids[1:], tokens

    def _run_key(self, id_before: int, first_sum: int) -> int:
        """Keyed, since it goes to the disk as it is, and a checksum would give away a short piece."""
        return self.keyed([id_before, first_sum])[0]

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


def _first(last: _Message | None, messages: int) -> _Message | None:
    return next((message for message in _back_from(last) if message.depth <= messages), None)


def _size(prompt: _Prompt) -> int:
    return 200 + sum(600 + 18 * len(message.ids) for message in prompt.added)


def _split(prompt: _Prompt) -> tuple[int | None, object]:
    return prompt.base, ([message[1:] for message in prompt.added], *prompt[1:])


def _joined(base: _Prompt | None, values: tuple[Any, ...]) -> _Prompt:
    added, *rest, keep = values
    last = _first(base.last, keep) if base else None
    for message in added:
        last = _Message(last, *message)
    return _Prompt._make([last, *rest, keep])


@lru_cache(maxsize=64)
def _cut_json(role: str, reply_to: int | None, json: str, bare: bool) -> _Cut:
    return _cut(role, reply_to, loads(json), bare=bare)


@lru_cache(maxsize=64)
def _cut_tools(json: str) -> _Cut:
    return _cut("system", None, _as_text(loads(json)))


def _cut(role: str, reply_to: int | None, message: Any, *, bare: bool = False) -> _Cut:
    role, sums, weights = plain_role(role), array("I"), array("H")
    for is_media, run in groupby(parts_of(message), lambda part: part.kind == "media"):
        if is_media:
            pieces = [utf8(part.text) for part in run]
            weights.extend([MEDIA_TOKENS * _TOKEN_WEIGHT] * len(pieces))
        else:
            text = utf8("".join(part.text for part in run))
            pieces = [text[start:stop] for start, stop in _bounds(len(text))]
            weights.extend(sum(piece.translate(_BYTE_WEIGHTS)) for piece in pieces)
        sums.extend(map(crc32, pieces))
    if not sums:
        sums, weights = array("I", [0]), array("H", [1])
    if not bare:
        sums[0] ^= ROLES.index(role) + 1
        weights[0] += MESSAGE_TOKENS * _TOKEN_WEIGHT
    return _Cut(role, reply_to, sums, weights)


def _bounds(size: int) -> Iterable[tuple[int, int]]:
    """Pieces begin at 16 bytes and grow with their offset, so the prefix that two messages share is found to 3%."""
    starts = chain(_EARLY_STARTS[: bisect_left(_EARLY_STARTS, size)], range(_EARLY_STARTS[-1] + 256, size, 256))
    return pairwise(chain(starts, [size]))


def _as_text(value: Any) -> str:
    """Without the cache markers that move from tool to tool."""
    items = value if isinstance(value, list) else [value]
    unmarked = [
        {k: v for k, v in item.items() if k != "cache_control"} if type(item) is dict else item for item in items
    ]
    return dumps(unmarked).decode()
