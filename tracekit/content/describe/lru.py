"""The hits of a prefix cache that evicts the least recently used tokens, for every size at once.

Prompts form a tree. A request uses a path from the root, and a cache drops the far end of its oldest path first. So a
token is a hit if the cache is larger than all that was used since its last use, which is its distance.
"""

from array import array
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tracekit.trace.ids import Ints


class PromptTree(NamedTuple):
    """Request i has `length[i]` tokens, of which the first `known[i]` are those of request `source[i]` (or -1)."""

    length: Ints
    known: Ints
    source: Ints


class LruCurve:
    def __init__(self, prompts: PromptTree, counted: NDArray[np.bool_]) -> None:
        """All requests fill the cache, but only the hits of the counted ones add up."""
        user, earlier, tokens = _reuses(prompts)
        used = np.cumsum(prompts.length)
        self.distinct_tokens = int(prompts.length.sum() - tokens.sum())
        # All that the requests in between used, less what they took over from one another.
        distance = used[user - 1] - used[earlier] - _earlier_and_greater(earlier, tokens)
        distance, tokens = distance[counted[user]], tokens[counted[user]]
        knots = np.r_[0, distance, distance + tokens]
        order = np.argsort(knots)
        slopes = np.cumsum(np.repeat([0, 1, -1], [1, len(tokens), len(tokens)])[order])
        self._sizes = knots[order]
        self._hits = np.r_[0, np.cumsum(slopes[:-1] * np.diff(self._sizes))]

    def hit_tokens(self, sizes: ArrayLike) -> NDArray[np.float64]:
        return np.interp(np.asarray(sizes, np.float64), self._sizes, self._hits)

    def size_for(self, share: float) -> int | None:
        """The smallest cache with that share of an endless one's hits. None if there are no hits."""
        if not (wanted := share * self._hits[-1]):
            return None
        above = int(np.searchsorted(self._hits, wanted))
        return int(np.ceil(np.interp(wanted, self._hits[above - 1 : above + 1], self._sizes[above - 1 : above + 1])))


def _reuses(prompts: PromptTree) -> tuple[Ints, Ints, Ints]:
    """A request, an earlier one, and how many tokens the first took over from the second; in order of those two."""
    found = array("q")
    # For each branch, who used it last and how deep: the most recent, which is the shallowest, on top.
    stacks: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    branches, depths, trunks, forks = (values.tolist() for values in _branches(prompts))
    for request, (branch, depth) in enumerate(zip(branches, depths, strict=True)):
        while branch >= 0:
            stack = stacks[branch]
            done = fork = forks[branch]
            while stack and done < depth:
                end, earlier = stack[-1]
                if end > depth:
                    end = depth
                else:
                    stack.pop()
                found.extend((request << 32 | earlier, end - done))
                done = end
            stack.append((depth, request))
            branch, depth = trunks[branch], fork
    pairs, tokens = np.frombuffer(found, np.int64).reshape(-1, 2).T
    pairs, pair_of = np.unique(pairs, return_inverse=True)
    return pairs >> 32, pairs & 0xFFFFFFFF, np.bincount(pair_of, tokens).astype(np.int64)


def _branches(prompts: PromptTree) -> tuple[Ints, Ints, Ints, Ints]:
    """Cuts the tree into long branches, so that a request crosses few however many turns came before it.

    Gives each request's last branch and its depth there; then, by branch, the one that it forks from and at what depth.
    A branch is named after its first request. Tokens that are never used again are on none.
    """
    length, known, source = prompts
    known = np.where(source < 0, 0, np.minimum(known, np.minimum(length, length[source])))
    source = np.where(known > 0, source, -1)
    while len(second_hand := np.flatnonzero((source >= 0) & (known <= known[source]))):
        source[second_hand] = source[source[second_hand]]
    reach = np.zeros(len(length) + 1, np.int64)  # how deep later requests follow each one; the last place is for -1
    np.maximum.at(reach, source, known)
    is_followed, heir = reach[:-1] > 0, np.full(len(reach), -1)
    candidates = np.flatnonzero(is_followed & (source >= 0) & (known == reach[source]))
    np.maximum.at(heir, source[candidates], candidates)
    branch = np.r_[np.arange(len(length)), -1]
    branch[heir[heir >= 0]] = np.flatnonzero(heir >= 0)
    while ((first := branch[branch]) != branch).any():
        branch = first
    trunk = branch[source]
    return np.where(is_followed, branch[:-1], trunk), np.where(is_followed, reach[:-1], known), trunk, known


def _earlier_and_greater(keys: Ints, weights: Ints) -> Ints:
    """For each place, the summed weights of the places before it that have a greater key."""
    place, sums = np.arange(len(keys), dtype=np.int32), np.zeros_like(weights)
    ranks = keys.astype(np.int32)
    # Keys that agree above a bit lie together, in their first order; among them a 1 in that bit beats a 0.
    for bit in reversed(range(int(keys.max(initial=0)).bit_length())):
        high = ranks >> bit
        is_one = (high & 1).astype(np.bool_)
        high >>= 1
        ones = np.r_[0, np.cumsum(weights * is_one)]
        starts = np.flatnonzero(np.r_[True, high[1:] != high[:-1]])
        sums += (ones[:-1] - np.repeat(ones[starts], np.diff(starts, append=len(high)))) * ~is_one
        order = np.argsort(is_one, kind="stable")
        place, sums, ranks, weights = place[order], sums[order], ranks[order], weights[order]
    in_order = np.empty_like(sums)
    in_order[place] = sums
    return in_order
