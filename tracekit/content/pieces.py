"""Cuts a message into pieces, and keeps of each only a hash and a weight.

Two prompts share a prefix as far as their pieces' hashes agree. A piece's weight says what share of the prompt's tokens
it should get, since no tokenizer is at hand.
"""

import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby, pairwise

import msgspec

from tracekit.common.jsonio import loads
from tracekit.content.messages import MEDIA_TOKENS, MESSAGE_TOKENS, Part, shown, tools_text, utf8
from tracekit.wire.apis import APIS

TOKEN_WEIGHT = 14  # of an average token, in the weights below

# A piece is a 32nd of the prompt before it, within these sizes. So a shared prefix is found to about 3% of its length.
_PRECISION, _SMALLEST_BYTES, _LARGEST_BYTES = 32, 16, 256

Numbers = tuple[int, ...]
"""For what is kept for long. The garbage collector would go through a list again and again, but not through this."""


class Pieces(msgspec.Struct, frozen=True, gc=False, array_like=True):
    role: str
    hashes: Numbers
    weights: Numbers
    size: int  # of the text, in bytes
    is_tools: bool = False


def _byte_weight(byte: int) -> int:
    """JSON and figures take twice the tokens of prose, byte for byte, so signs, digits and capitals weigh more."""
    character = chr(byte)
    if byte > 127:
        return 6
    if character.islower():
        return 2
    if character == " ":
        return 5
    return 8 if character.isalnum() else 10


def _early_cuts() -> list[int]:
    """Where a prompt is cut, as far as its pieces are still growing."""
    cuts = [0]
    while (size := max(cuts[-1] // _PRECISION, _SMALLEST_BYTES)) < _LARGEST_BYTES:
        cuts.append(cuts[-1] + size)
    return cuts


_BYTE_WEIGHTS = bytes(map(_byte_weight, range(256)))
_EARLY_CUTS = _early_cuts()
# For a text that begins at each of those cuts, its early pieces.
_EARLY_SLICES = [
    [slice(start - origin, stop - origin) for start, stop in pairwise(_EARLY_CUTS[first:])]
    for first, origin in enumerate(_EARLY_CUTS)
]


@lru_cache(maxsize=64)  # every conversation opens with the same few system prompts
def message_pieces(api_name: str, role: str, json: str, offset: int = 0) -> Pieces:
    """`offset` is the size of the messages before it."""
    api = APIS[api_name]
    message = api.read(loads(json), role)
    return _cut(message.role, shown(message), offset, has_template=api.has_roles)


@lru_cache(maxsize=64)
def tools_pieces(api_name: str, json: str) -> Pieces:
    text = tools_text(APIS[api_name].read_tools(loads(json)))
    return msgspec.structs.replace(_cut("system", [Part("text", text)], 0), is_tools=True)


def text_pieces(text: str) -> Pieces:
    return _cut("user", [Part("text", text)], 0)


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    """How many hashes the two begin with alike."""
    shorter = min(len(one), len(other))
    if one[:shorter] == other[:shorter]:
        return shorter
    return next(at for at in range(shorter) if one[at] != other[at])


def _cut(role: str, parts: list[Part], offset: int, *, has_template: bool = True) -> Pieces:
    hashes: list[int] = []
    weights: list[int] = []
    size = 0
    for run in _runs(parts):
        if run.kind == "media":
            hashes.append(hash(run.text))
            weights.append(MEDIA_TOKENS * TOKEN_WEIGHT)
            continue
        text = utf8(run.text)
        slices, byte_weights = _slices(offset + size, len(text)), text.translate(_BYTE_WEIGHTS)
        hashes += [hash(text[piece]) for piece in slices]
        # The low half of this checksum is the sum of the bytes, and comes ten times as fast as `sum`.
        weights += [zlib.adler32(byte_weights[piece], 0) & 0xFFFF for piece in slices]
        size += len(text)
    if not hashes:
        hashes, weights = [0], [1]
    if has_template:  # which names the role before the text
        hashes[0] = hash((role, hashes[0]))
        weights[0] += MESSAGE_TOKENS * TOKEN_WEIGHT
    return Pieces(role, tuple(hashes), tuple(weights), size)


def _runs(parts: list[Part]) -> list[Part]:
    """Each medium, and all the text between two of them as one part."""
    if len(parts) == 1:  # nearly all
        return parts
    runs: list[Part] = []
    for is_media, neighbours in groupby(parts, lambda part: part.kind == "media"):
        texts = [part.text for part in neighbours]
        runs += [Part("media", text) for text in texts] if is_media else [Part("text", "".join(texts))]
    return runs


def _slices(offset: int, size: int) -> list[slice]:
    """The pieces of a text that stands `offset` bytes into its prompt."""
    first = bisect_right(_EARLY_CUTS, offset) - 1
    origin = _EARLY_CUTS[first]
    early = _EARLY_SLICES[first][: bisect_left(_EARLY_CUTS, origin + size) - first]
    cuts = range(_EARLY_CUTS[-1] - origin, size + _LARGEST_BYTES, _LARGEST_BYTES)
    return [*early, *map(slice, cuts, cuts[1:])]
