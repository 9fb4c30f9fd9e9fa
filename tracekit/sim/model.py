"""The simulated model's tokenizer, chat template and replies."""

import zlib
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracekit.common.jsonio import dumps
from tracekit.content.filler import seeded_words
from tracekit.content.prefix import CachedPrefix
from tracekit.sim.engine import Job
from tracekit.sim.spec import BLOCK_TOKENS
from tracekit.wire.apis.base import Api, text_of

NATURAL_TOKENS = range(16, 241)
ASSISTANT = b"<assistant>"
END_OF_MESSAGE = b"|"

# A token is a space, a sign or a character beyond ASCII, with the letters and digits after it.
_OPENS_TOKEN = bytes(byte >= 0xC0 or (byte < 0x80 and not chr(byte).isalnum()) for byte in range(256))
_NOT_SHOWN = ("role", "content", "type", "id", "status", "cache_control", "reasoning", "reasoning_content")


class RefusedError(Exception):
    """A request that gets status 400."""


@dataclass(frozen=True)
class Generation:
    job: Job
    words: list[str]
    at_limit: bool  # rather than at its natural end


def plain(text: str) -> bytes:
    """Text whose first word is a token of its own, whether or not a space came before it."""
    return (f" {text}" if text[:1].isalnum() and text[0].isascii() else text).encode(errors="replace")


def templated(api: Api, messages: list[Any]) -> bytes:
    """Three tokens go around each message. Tool calls and their results count as their JSON."""
    pieces: list[bytes] = []
    for message in messages:
        pieces += b"<%b>" % api.role(message).encode(errors="replace"), plain(text_of(message))
        if isinstance(message, dict):
            parts = message["content"] if isinstance(message.get("content"), list) else ()
            pieces += (_other_part(part) for part in parts if not (isinstance(part, dict) and "text" in part))
            pieces += (dumps(value) for name, value in message.items() if value and name not in _NOT_SHOWN)
        pieces.append(END_OF_MESSAGE)
    return b"".join(pieces)


def _other_part(part: Any) -> bytes:
    if not isinstance(part, dict):
        return dumps(part)
    shown = dumps({name: value for name, value in part.items() if name != "cache_control"})
    if "tool" in str(part.get("type")):
        return shown
    return b"<media%d>" % zlib.crc32(shown)  # as text, an image's base64 would fill the context


def generate(prompt: bytes, *, limit: int | None, ignore_eos: bool, salt: str, context_tokens: int) -> Generation:
    """The reply depends only on the prompt. As in vLLM, it is cut short where the context ends."""
    starts = _token_starts(prompt, context_tokens)
    room, seed = context_tokens - len(starts), zlib.crc32(prompt)
    limit = min(limit or room, room)
    length = limit if ignore_eos else min(limit, NATURAL_TOKENS[seed % len(NATURAL_TOKENS)])
    words = seeded_words(str(seed), length)
    reply = "".join(words).encode()
    sequence = prompt + reply
    edges = np.concatenate([starts, _token_starts(reply, context_tokens) + len(prompt), [len(sequence)]])
    key = hash(salt)
    blocks = [key := hash((key, sequence[start:end])) for start, end in pairwise(edges[::BLOCK_TOKENS].tolist())]
    prefix = CachedPrefix(blocks, range(BLOCK_TOKENS, BLOCK_TOKENS * len(blocks) + 1, BLOCK_TOKENS))
    return Generation(Job(len(starts), length, prefix), words, at_limit=length == limit)


def count_tokens(text: str, context_tokens: int) -> int:
    return len(_token_starts(plain(text), context_tokens))


def _token_starts(text: bytes, context_tokens: int) -> NDArray[np.intp]:
    opens = np.frombuffer(text.translate(_OPENS_TOKEN), np.bool_)
    tokens = np.count_nonzero(opens)
    if not tokens:
        raise RefusedError("The prompt is empty.")
    if tokens >= context_tokens:
        raise RefusedError(f"This model's maximum context length is {context_tokens} tokens. The prompt has {tokens}.")
    return np.flatnonzero(opens)
