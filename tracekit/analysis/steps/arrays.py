"""Small operations on sorted arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.signedinteger[Any]]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Numbers = NDArray[Any]


def opens_group(keys: Numbers) -> Flags:
    """True where a key differs from the one before it."""
    opens = np.ones(len(keys), np.bool_)
    opens[1:] = keys[1:] != keys[:-1]
    return opens


def distinct(*arrays: Ints) -> Ints:
    """Their values in order, once each. `np.unique` hashes, which is far slower on millions."""
    values = np.sort(np.concatenate(arrays))
    return values[opens_group(values)]


def group_ends(starts: Ints, length: int) -> Ints:
    """The last index of each group, given the first ones."""
    return np.asarray(np.append(starts[1:], length)[: len(starts)] - 1)


def totals(index: Ints, values: Numbers, length: int) -> Floats:
    """The sum of the values at each index."""
    return np.bincount(index, values, length).astype(np.float64, copy=False)


def covering(starts: Ints, stops: Ints, values: Numbers, length: int) -> Floats:
    """At each index, the sum of the values whose range [start, stop) holds it."""
    return np.cumsum(totals(starts, values, length + 1) - totals(stops, values, length + 1))[:length]


def running_total(values: Numbers) -> Floats:
    """The sum of the values before each index, and then the sum of all."""
    return np.concatenate([[0.0], np.cumsum(values, dtype=np.float64)])


def expand(starts: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """Each range's number and each of its members: ([5, 9], [2, 1]) gives ([0, 0, 1], [5, 6, 9])."""
    owner = np.repeat(np.arange(len(starts)), counts)
    return owner, np.arange(len(owner)) + (starts - (np.cumsum(counts) - counts))[owner]


def ratio(above: Numbers, below: Numbers) -> Floats:
    """0 where there is nothing to divide by."""
    return np.asarray(np.divide(above, below, out=np.zeros(len(below)), where=below > 0), np.float64)
