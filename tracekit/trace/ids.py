"""Block ids that are the same on every machine and in every release."""

import hashlib

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]


def key_of(name: str | bytes) -> int:
    """A signed 64-bit number that stands for a name, such as a source file's digest."""
    data = name.encode(errors="surrogatepass") if isinstance(name, str) else name
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), signed=True)


def mix(ids: ArrayLike, key: ArrayLike) -> Ints:
    """Move ids into the space of `key`. One key never maps two ids together, and two keys as good as never do."""
    return _scramble(_scramble(np.asarray(ids).astype(np.int64, copy=False)) ^ np.asarray(key, np.int64))


def _scramble(values: Ints) -> Ints:
    bits = np.atleast_1d(values).view(np.uint64) + np.uint64(0x9E3779B97F4A7C15)  # SplitMix64
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    scrambled: Ints = (bits ^ (bits >> np.uint64(31))).view(np.int64)
    return scrambled
