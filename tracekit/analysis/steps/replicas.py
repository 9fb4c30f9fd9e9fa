"""Tells apart the replicas behind one address, by which streams tick together.

Streams that keep ticking together form a group, which is one replica from one idle moment to the next. Groups that
live at the same time are different replicas.
"""

from dataclasses import dataclass

import numpy as np

from tracekit.analysis.steps.arrays import Flags, Floats, Ints, expand, ratio, totals
from tracekit.analysis.steps.links import MOST_PHASE_EVIDENCE, Comparer, Links, pair_keys
from tracekit.analysis.steps.ticks import NOT_TOGETHER, HiddenStepsError, Ticks

_SAMPLED_PAIRS = 5000
_ONE_ENGINE_SHARE = 0.99  # of sampled pairs that must stay in step, for there to be no need to look further
_EVIDENCE_LEVELS = (12.0, 9.0, 6.0, 4.0, 2.0)  # the surest links are made first, so that they can outvote the others
_WIDER_PAIRS, _WIDEST_REACH = 50_000, 32
_SOLID_TICKS = 16  # a group that is shorter proves no replica of its own
_LEAST_SHARE_OF_TIME = 0.02  # that so many groups must live side by side to count as so many replicas
_LEAST_SHARE_IN_GROUPS = 0.25  # of the streams that had company. Below it, no two streams are seen to share an engine
_MOST_LONE_REPLICAS = 8  # but a node's worth of replicas that each serve one request at a time is believable
_OTHER_PACE = 1.25  # groups whose steps differ by more than this are not taken for one replica, if there is a choice


@dataclass(frozen=True)
class Routing:
    """What hints at a request's replica where its ticks cannot. By row of the requests frame."""

    turn: Ints  # its place in the order in which its address got requests
    cached_from: Ints  # the request whose prompt it found in the cache, or -1


@dataclass(frozen=True)
class _Groups:
    of_stream: Ints
    first_stream: Ints
    from_ns: Ints
    to_ns: Ints
    step_ns: Floats

    @property
    def is_solid(self) -> Flags:
        return np.asarray((self.step_ns > 0) & (self.to_ns - self.from_ns >= _SOLID_TICKS * self.step_ns))


def tell_replicas(ticks: Ticks, routing: Routing) -> Ints:
    """The replica of each stream, numbered from 0."""
    streams = len(ticks.firsts)
    all_on_one = np.zeros(streams, np.int64)
    if len(ticks) == streams:
        return all_on_one
    comparer = Comparer(ticks)
    pairs = comparer.started_together()
    sample = comparer.links(pairs[:: len(pairs) // _SAMPLED_PAIRS + 1]).evidence
    if np.count_nonzero(sample >= 0) >= _ONE_ENGINE_SHARE * len(sample):
        return all_on_one
    pairs = np.concatenate([pairs, comparer.neighbours(np.arange(streams), 1)])
    links = comparer.links(pairs)
    # A group may begin where it does only because no pair happened to span that place, so look wider there.
    openers = _describe(_grouped(links, streams), ticks, comparer).first_stream
    reach = int(np.clip(_WIDER_PAIRS // len(openers), 2, _WIDEST_REACH))
    links += comparer.links(np.setdiff1d(comparer.neighbours(openers, reach), pairs))
    groups = _describe(_grouped(links, streams), ticks, comparer)
    count = _replica_count(groups)
    if count == 1:
        return all_on_one
    is_sure = links.evidence > 2 * MOST_PHASE_EVIDENCE
    in_groups = len(np.union1d(links.one[is_sure], links.other[is_sure])) / len(np.union1d(links.one, links.other))
    if in_groups < _LEAST_SHARE_IN_GROUPS and count > _MOST_LONE_REPLICAS:
        raise HiddenStepsError(NOT_TOGETHER)
    replica = _replicas_of(groups, count, ticks.request[ticks.firsts], routing)
    return _with_strays(replica[groups.of_stream], links, ticks)


def _grouped(links: Links, streams: int) -> Ints:
    """Join each group to the one that it has most evidence for, summed over all their links, until none is left."""
    group: Ints = np.arange(streams)
    for level in _EVIDENCE_LEVELS:
        while (links.evidence >= level).any():
            joined = _join_best(links, level, streams)
            group = joined[group]
            one, other = joined[links.one], joined[links.other]
            apart = one != other
            pairs, pair = np.unique(pair_keys(one[apart], other[apart], streams), return_inverse=True)
            links = Links(pairs // streams, pairs % streams, totals(pair, links.evidence[apart], len(pairs)))
    return np.unique(group, return_inverse=True)[1]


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


def _describe(group: Ints, ticks: Ticks, comparer: Comparer) -> _Groups:
    order = np.lexsort((comparer.from_ns, group))
    starts = np.searchsorted(group[order], np.arange(group.max() + 1))
    gaps = ticks.lasts - ticks.firsts
    step_ns = ratio(totals(group, comparer.step_ns * gaps, len(starts)), totals(group, gaps, len(starts)))
    first = order[starts]
    return _Groups(group, first, comparer.from_ns[first], np.maximum.reduceat(comparer.to_ns[order], starts), step_ns)


def _replica_count(groups: _Groups) -> int:
    """The most groups that lived side by side for more than a moment."""
    solid = groups.is_solid
    if not solid.any():
        return 1
    edges = np.concatenate([groups.from_ns[solid], groups.to_ns[solid]])
    order = np.argsort(edges)
    living = np.cumsum(np.repeat([1, -1], solid.sum())[order])[:-1]
    time_with_at_least = np.cumsum(np.bincount(living, np.diff(edges[order]))[::-1])[::-1][1:]
    least_ns = max(_LEAST_SHARE_OF_TIME * time_with_at_least[0], _SOLID_TICKS * np.median(groups.step_ns[solid]))
    return max(int(np.count_nonzero(time_with_at_least >= least_ns)), 1)


def _replicas_of(groups: _Groups, count: int, request_of_stream: Ints, routing: Routing) -> Ints:
    """Give each solid group an idle replica, or else -1.

    Ticks cannot tell idle replicas apart. It is taken to be the one that had the request's prefix in its cache, else
    one with the same pace, else the next in turn. That is right for round robin, and for vLLM's data parallelism.
    """
    group_of_request = np.full(len(routing.turn) + 1, -1)  # the extra entries, here and below, answer for -1
    group_of_request[request_of_stream] = groups.of_stream
    replica = np.full(len(groups.from_ns) + 1, -1)
    busy_until, step_ns = [-np.inf] * count, [0.0] * count
    solid = np.flatnonzero(groups.is_solid)
    for group in solid[np.argsort(groups.from_ns[solid])].tolist():
        request, own_ns = request_of_stream[groups.first_stream[group]], groups.step_ns.item(group)
        from_ns, turn = groups.from_ns.item(group), routing.turn.item(request)
        had_prefix = replica.item(group_of_request[routing.cached_from[request]])
        # A group's last few ticks can overlap the next one's first without proving that they go together.
        choices = [
            (
                busy_until[at] > from_ns,
                at != had_prefix,
                step_ns[at] > 0 and not 1 / _OTHER_PACE < own_ns / step_ns[at] < _OTHER_PACE,
                (at - turn) % count,
                at,
            )
            for at in range(count)
            if busy_until[at] < from_ns + _SOLID_TICKS / 2 * own_ns
        ]
        if choices:
            replica[group] = chosen = min(choices)[-1]
            busy_until[chosen], step_ns[chosen] = groups.to_ns.item(group), own_ns
    return replica[:-1]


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
