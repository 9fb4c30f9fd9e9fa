"""Tells apart the replicas behind one address, by which streams tick together.

Streams that keep ticking together form a group, which is one replica from one idle moment to the next. Groups that
live at the same time are different replicas.
"""

import numpy as np

from tracekit.analysis.steps.arrays import Ints, distinct, expand, ratio, totals
from tracekit.analysis.steps.links import NO_EVIDENCE, Comparer, Links, pair_keys
from tracekit.analysis.steps.seating import SOLID_TICKS, Groups, Hints, Seating, seat
from tracekit.analysis.steps.ticks import NOT_TOGETHER, HiddenStepsError, Ticks

_SAMPLED_PAIRS = 5000
_STRAY_PAIRS_SHARE = 0.01  # of the sampled pairs. If no more seem to be apart, there is one engine
_SURE_EVIDENCE = 6.0  # streams of two engines hardly ever have more
# The surest links are made first, so that they can outvote the others.
_EVIDENCE_LEVELS = (12.0, 9.0, 7.0, 5.5, 4.0, 3.0, 2.0, 1.0, 0.0)
_WIDER_PAIRS, _WIDEST_REACH = 50_000, 32
_LEAST_SHARE_OF_TIME = 0.02  # that so many groups must live side by side to count as so many replicas
_LEAST_SHARE_IN_GROUPS = 0.25  # of the streams that had company. Below it, no two streams are seen to share an engine
_MOST_LONE_REPLICAS = 8  # but a node's worth of replicas that each serve one request at a time is believable
_LIKELY_PAIRS_SHARE = 0.75  # of the groups that would have to share a replica if there were one fewer


def tell_replicas(ticks: Ticks, hints: Hints, ranks: int) -> Ints:
    """The replica of each stream, numbered from 0. One server has `ranks` engines, by its own word."""
    streams = len(ticks.firsts)
    all_on_one = np.zeros(streams, np.int64)
    if len(ticks) == streams:
        return all_on_one
    comparer = Comparer(ticks)
    pairs = comparer.started_together()
    sample = comparer.links(pairs[:: len(pairs) // _SAMPLED_PAIRS + 1])
    if np.count_nonzero(sample.evidence <= NO_EVIDENCE) <= _STRAY_PAIRS_SHARE * len(sample.evidence):
        return all_on_one
    pairs = distinct(pairs, comparer.neighbours(np.arange(streams), 1))
    links = comparer.links(pairs)
    # A group may begin where it does only because no pair happened to span that place, so look wider there.
    openers = _grouped(links, ticks, comparer).first_stream
    reach = int(np.clip(_WIDER_PAIRS // len(openers), 2, _WIDEST_REACH))
    links += comparer.links(np.setdiff1d(comparer.neighbours(openers, reach), pairs, assume_unique=True))
    groups = _grouped(links, ticks, comparer)
    count = _replica_count(groups)
    if count == 1:
        return all_on_one
    is_sure = links.evidence > _SURE_EVIDENCE
    in_groups = len(distinct(links.one[is_sure], links.other[is_sure])) / len(distinct(links.one, links.other))
    if in_groups < _LEAST_SHARE_IN_GROUPS and count > _MOST_LONE_REPLICAS:
        raise HiddenStepsError(NOT_TOGETHER)
    if ranks > 1:
        seating = seat(groups, ranks * max((count + (ranks - 1) // 2) // ranks, 1), hints)
    else:
        seating = _fewest_seats(groups, count, hints)
    replica = _with_strays(seating.replica[groups.of_stream], links, ticks)
    return np.unique(replica, return_inverse=True)[1]


def _grouped(links: Links, ticks: Ticks, comparer: Comparer) -> Groups:
    """Join each group to the one that it has most evidence for, summed over all their links, until none is left."""
    streams = len(ticks.firsts)
    group: Ints = np.arange(streams)
    for level in _EVIDENCE_LEVELS:
        while (links.evidence >= level).any():
            joined = _join_best(links, level, streams)
            group = joined[group]
            one, other = joined[links.one], joined[links.other]
            apart = one != other
            pairs, pair = np.unique(pair_keys(one[apart], other[apart], streams), return_inverse=True)
            links = Links(pairs // streams, pairs % streams, totals(pair, links.evidence[apart], len(pairs)))
    leaders, group = np.unique(group, return_inverse=True)
    ends = np.sort(np.searchsorted(leaders, [links.one, links.other]), axis=0).tolist()
    return _describe(group, dict(zip(zip(*ends, strict=True), links.evidence.tolist(), strict=True)), ticks, comparer)


def _join_best(links: Links, level: float, groups: int) -> Ints:
    """A round of Boruvka's algorithm: each group's leader, once every group has followed its strongest link."""
    strong = np.flatnonzero(links.evidence >= level)
    strong = strong[np.argsort(links.evidence[strong])]
    best = np.full(groups, -1)
    for end in (links.one, links.other):
        np.maximum.at(best, end[strong], np.arange(len(strong)))
    own, link = np.arange(groups), strong[best]
    leader = np.where(best < 0, own, links.one[link] + links.other[link] - own)
    leader = np.where(leader[leader] == own, np.minimum(leader, own), leader)  # of two that chose each other
    while (leader[leader] != leader).any():
        leader = leader[leader]
    return leader


def _describe(group: Ints, evidence: dict[tuple[int, int], float], ticks: Ticks, comparer: Comparer) -> Groups:
    order = np.lexsort((comparer.from_ns, group))
    starts = np.searchsorted(group[order], np.arange(group.max() + 1))
    gaps = ticks.lasts - ticks.firsts
    step_ns = ratio(totals(group, comparer.step_ns * gaps, len(starts)), totals(group, gaps, len(starts)))
    first = order[starts]
    to_ns = np.maximum.reduceat(comparer.to_ns[order], starts)
    return Groups(group, first, comparer.from_ns[first], to_ns, step_ns, evidence)


def _replica_count(groups: Groups) -> int:
    """The most groups that lived side by side for more than a moment."""
    solid = groups.is_solid
    if not solid.any():
        return 1
    edges = np.concatenate([groups.from_ns[solid], groups.to_ns[solid]])
    order = np.argsort(edges)
    living = np.cumsum(np.repeat([1, -1], solid.sum())[order])[:-1]
    time_with_at_least = np.cumsum(np.bincount(living, np.diff(edges[order]))[::-1])[::-1][1:]
    least_ns = max(_LEAST_SHARE_OF_TIME * time_with_at_least[0], SOLID_TICKS * np.median(groups.step_ns[solid]))
    return max(int(np.count_nonzero(time_with_at_least >= least_ns)), 1)


def _fewest_seats(groups: Groups, count: int, hints: Hints) -> Seating:
    """One engine's streams can fall into two groups. So there are only as many replicas as the evidence demands."""
    while count > 1:
        forced = seat(groups, count - 1, hints).forced
        if np.count_nonzero(np.array(forced) > NO_EVIDENCE) < _LIKELY_PAIRS_SHARE * len(forced):
            break
        count -= 1
    return seat(groups, count, hints)


def _with_strays(replica: Ints, links: Links, ticks: Ticks) -> Ints:
    """A stream that is in no solid group goes to the replica that it has most evidence for, or that ticked nearest."""
    strays = np.flatnonzero(replica < 0)
    if not len(strays):
        return replica
    votes = np.zeros((len(strays), replica.max() + 1))
    placed = np.flatnonzero(replica >= 0)
    sizes = (ticks.lasts - ticks.firsts + 1)[placed]
    at_ns = ticks.at_ns[expand(ticks.firsts[placed], sizes)[1]]
    by_time = np.argsort(at_ns)
    at_ns = at_ns[by_time]
    nearest = by_time[np.searchsorted((at_ns[1:] + at_ns[:-1]) // 2, ticks.at_ns[ticks.lasts[strays]])]
    votes[np.arange(len(strays)), replica[placed[np.searchsorted(np.cumsum(sizes), nearest, "right")]]] = 1
    for own, other in ((links.one, links.other), (links.other, links.one)):
        tells = (replica[own] < 0) & (replica[other] >= 0)
        np.add.at(votes, (np.searchsorted(strays, own[tells]), replica[other[tells]]), links.evidence[tells])
    replica = replica.copy()
    replica[strays] = votes.argmax(axis=1)
    return replica
