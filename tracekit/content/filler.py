"""The text that stands in for a block. It is sliced from one pool, so rendering costs little more than a copy."""

import hashlib
import itertools
from array import array
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib.resources import files

from tracekit.common.jsonio import dumps

SALT_WORDS = 4
_POOL_WORDS = 1 << 16
_MASK = (1 << 64) - 1


@cache
def _vocabulary() -> list[str]:
    """512 words that, after a space, are one token each in the GPT-2, SmolLM2, T5 and XLM-R vocabularies."""
    return [f" {word}" for word in files("tracekit.content").joinpath("words.txt").read_text().split()]


def seeded_words(seed: str, count: int) -> list[str]:
    words, noise = _vocabulary(), hashlib.shake_128(seed.encode(errors="surrogatepass")).digest(2 * count)
    return [words[(high << 8 | low) % len(words)] for high, low in zip(noise[::2], noise[1::2], strict=True)]


@lru_cache(maxsize=256)
def salt_words(salt: str | None) -> str:
    """The words that stand for a salt in a prompt, each with a space after it."""
    return "" if salt is None else "".join(seeded_words(salt, SALT_WORDS))[1:] + " "


class Filler:
    def __init__(self, words: Sequence[str] | None = None) -> None:
        """`words` are a corpus cut into words or tokens, each with the space before it."""
        words = words or seeded_words("pool", _POOL_WORDS)
        escapes = {word: dumps(word)[1:-1] for word in set(words)}
        escaped = [escapes[word] for word in words] * 2  # twice, so that no slice has to wrap
        self._size = len(words)
        self._pool = b"".join(escaped)
        self._starts = array("q", itertools.accumulate(map(len, escaped), initial=0))

    @staticmethod
    def of(corpus: Sequence[str] | None) -> "Filler":
        return Filler(corpus) if corpus else _common_words()

    def text(self, block: int, words: int) -> bytes:
        """A block's first words, escaped for JSON."""
        bits = block * 0x9E3779B97F4A7C15 & _MASK
        bits = (bits ^ bits >> 32) * 0xBF58476D1CE4E5B9 & _MASK
        bits ^= bits >> 29
        pool, starts, size = self._pool, self._starts, self._size
        # One place in the pool would leave too few texts for millions of blocks. Two pairs of words go before it.
        first, second, third = bits % size, (bits >> 21) % size, (bits >> 42) % size
        if words <= 4:
            opening = pool[starts[first] : starts[first + min(words, 2)]]
            return opening + pool[starts[second] : starts[second + max(words - 2, 0)]]
        laps, rest = divmod(words - 4, size)
        opening = pool[starts[first] : starts[first + 2]] + pool[starts[second] : starts[second + 2]]
        if laps:
            opening += pool[starts[third] : starts[third + size]] * laps
        return opening + pool[starts[third] : starts[third + rest]]


@cache
def _common_words() -> Filler:
    return Filler()
