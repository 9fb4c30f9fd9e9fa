"""A trace's dependencies as arrays. A position is a row's place in arrival order."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracekit.trace.ids import Ints

Positions = NDArray[np.int32]


class Edges(NamedTuple):
    """Row `children[i]` refers to row `parents[i]`. Children are in ascending order."""

    children: Positions
    parents: Positions


def positions_of(wanted: Ints, ids: Ints) -> Positions:
    """Where each wanted id stands among `ids`, or -1."""
    order = None if (ids[1:] > ids[:-1]).all() else np.argsort(ids).astype(np.int32)
    ascending = ids if order is None else ids[order]
    found = np.searchsorted(ascending, wanted).clip(max=len(ids) - 1).astype(np.int32)
    return np.where(ascending[found] == wanted, found if order is None else order[found], -1)


def on_a_cycle(size: int, edges: Edges) -> int | None:
    """The position of a row that waits for itself, if there is one."""
    if (edges.parents < edges.children).all():
        return None
    labels = _components(size, edges, "strong")
    looped = edges.children[labels[edges.children] == labels[edges.parents]]
    return int(looped[0]) if len(looped) else None


def first_connected(size: int, edges: Edges) -> Positions:
    """For each row, the first row that any path of edges joins it to."""
    if not len(edges.children):
        return np.arange(size, dtype=np.int32)
    labels = _components(size, edges, "weak")
    first = np.empty(labels.max() + 1, np.int32)
    first[labels[::-1]] = np.arange(size - 1, -1, -1, dtype=np.int32)
    return first[labels]


def first_alike(keys: NDArray[np.uint64]) -> Positions:
    """For each row, the first row with the same key."""
    order = np.argsort(keys).astype(np.int32)
    keys = keys[order]
    starts = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]]).astype(np.int32)
    del keys
    first = np.empty(len(order), np.int32)
    first[order] = np.repeat(np.minimum.reduceat(order, starts), np.diff(starts, append=np.int32(len(order))))
    return first


def _components(size: int, edges: Edges, connection: Literal["weak", "strong"]) -> Positions:
    # scipy is slow to import, and most traces never need it.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(edges.children), np.bool_), tuple(edges)), shape=(size, size))
    labels: Positions = connected_components(graph, connection=connection)[1]
    return labels
