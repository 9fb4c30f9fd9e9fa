"""A prompt as a prefix cache sees it."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple


class CachedPrefix(NamedTuple):
    """Block i ends after `ends[i]` tokens. Its key stands for the whole prompt up to there."""

    keys: Sequence[int] = ()
    ends: Sequence[int] = ()

    @property
    def tokens(self) -> int:
        return self.ends[-1] if self.ends else 0

    def key_at(self, token: int) -> int:
        return self.keys[bisect_right(self.ends, token)]

    def shared_tokens(self, other: "CachedPrefix", token: int) -> int:
        """How long a beginning two prompts share, given that they have the same key at `token`."""
        own_keys, other_keys = self.keys, other.keys
        own_block, other_block = bisect_right(self.ends, token), bisect_right(other.ends, token)
        most = min(len(own_keys) - own_block, len(other_keys) - other_block)
        # Keys are chained, so after the first that differs all do, and a binary search finds it.
        same = bisect_left(range(most), True, 1, key=lambda n: own_keys[own_block + n] != other_keys[other_block + n])
        return min(self.ends[own_block + same - 1], other.ends[other_block + same - 1])
