"""Tells apart the replicas behind one address, by which streams tick together.

Streams that are neighbours in time are compared over their whole overlap. Those that keep ticking together form a
group, which is one replica from one idle moment to the next. Groups that live at the same time are different replicas.
"""

from dataclasses import dataclass

import numpy as np

from tracekit.analysis.steps.arrays import Floats, Ints, expand, ratio, totals
from tracekit.analysis.steps.ticks import HiddenStepsError, Ticks, stream_keys

_PROBES = (0.0, 0.1, 0.5, 0.9)  # the places in a stream at which its neighbours are looked up
_NEIGHBOURS = (-2, -1, 1, 2)
_COMPARED_TICKS = 12
_PAIRS_AT_ONCE = 100_000
# A tick's distance from the other stream's nearest, as a share of that stream's gap, is even over 0 to 0.5 by chance.
# On one replica it is small, by how much is not known, so it is taken as even over the logarithm from this share up.
_CLOSEST_SHARE = 0.01
_ABSENT_GAPS = 3  # a stream that is silent for so many of its usual gaps may be out of the batch, and says nothing
_EVIDENCE_LEVELS = (16.0, 12.0, 8.0, 4.0, 2.0)  # the surest links are made first, so that they can outvote the others
_SOLID_TICKS = 16  # a group that is shorter proves no replica of its own
_LEAST_SHARE_OF_TIME = 0.02  # that so many groups must live side by side to count as so many replicas
_LEAST_SHARE_IN_GROUPS = 0.2  # of the streams that had company. Below it, no two streams are seen to share an engine
_MOST_LONE_REPLICAS = 4  # but a few replicas that each serve one request at a time are believable
_OTHER_PACE = 1.25  # groups whose steps differ by more than this are not taken for one replica, if there is a choice


@dataclass(frozen=True)
class _Links:
    """Pairs of streams, and the evidence that the two share a replica. It is negative if they do not."""

    one: Ints
    other: Ints
    evidence: Floats


@dataclass(frozen=True)
class _Groups:
    from_ns: Ints
    to_ns: Ints
    step_ns: Floats
    last_start_ns: Ints  # of its streams

    @property
    def is_solid(self) -> np.ndarray:
        return np.asarray((self.step_ns > 0) & (self.to_ns - self.from_ns >= _SOLID_TICKS * self.step_ns))


def tell_replicas(ticks: Ticks) -> Ints:
    """The replica of each stream, numbered from 0 in order of appearance."""
    streams = len(ticks.firsts)
    if len(ticks) == streams:
        return np.zeros(streams, np.int64)
    usual_gap_ns = _usual_gaps(ticks)
    links = _links(ticks, usual_gap_ns)
    group = _grouped(links, streams)
    groups = _describe(ticks, group, usual_gap_ns)
    count = _replica_count(groups)
    if count == 1:
        return np.zeros(streams, np.int64)
    had_company = np.union1d(links.one, links.other)
    in_groups = np.mean(np.bincount(group)[group[had_company]] > 1)
    if in_groups < _LEAST_SHARE_IN_GROUPS and count > _MOST_LONE_REPLICAS:
        raise HiddenStepsError("the streams do not tick together, as with a hosted API or a network with much jitter")
    return _with_strays(_replicas_of(groups, count)[group], links, ticks)


def _usual_gaps(ticks: Ticks) -> Floats:
    """Each stream's median gap, from a sample. 0 for a stream of one tick."""
    gaps = (ticks.lasts - ticks.firsts)[:, None]
    later = ticks.firsts[:, None] + np.ceil(np.linspace(0.05, 1, 9) * gaps).astype(np.int64)
    return np.asarray(np.median(ticks.at_ns[later] - ticks.at_ns[later - (gaps > 0)], axis=1))


def _links(ticks: Ticks, usual_gap_ns: Floats) -> _Links:
    one, other = _neighbours(ticks)
    keys = stream_keys(ticks, ticks.request, ticks.at_ns)
    evidence = [
        _evidence(ticks, keys, usual_gap_ns, one[at : at + _PAIRS_AT_ONCE], other[at : at + _PAIRS_AT_ONCE])
        for at in range(0, len(one), _PAIRS_AT_ONCE)
    ]
    return _Links(one, other, np.concatenate([[], *evidence]))


def _neighbours(ticks: Ticks) -> tuple[Ints, Ints]:
    """Pairs of streams that overlap, and somewhere tick one just after the other."""
    streams = len(ticks.firsts)
    by_time = np.argsort(ticks.at_ns)
    place = np.empty(len(ticks), np.int32)
    place[by_time] = np.arange(len(ticks), dtype=np.int32)
    probes = ticks.firsts[:, None] + (np.array(_PROBES) * (ticks.lasts - ticks.firsts)[:, None]).astype(np.int64)
    near = by_time[np.clip(place[probes][:, :, None] + np.array(_NEIGHBOURS), 0, len(ticks) - 1)]
    stream_of_request = np.zeros(ticks.request[-1] + 1, np.int64)
    stream_of_request[ticks.request[ticks.firsts]] = np.arange(streams)
    own, found = np.arange(streams)[:, None], stream_of_request[ticks.request[near]].reshape(streams, -1)
    one, other = np.divmod(np.unique(_pair_keys(own, found, streams)), streams)
    from_ns, to_ns = ticks.at_ns[ticks.firsts], ticks.at_ns[ticks.lasts]
    overlap = (one != other) & (from_ns[one] < to_ns[other]) & (from_ns[other] < to_ns[one])
    one, other = one[overlap], other[overlap]
    is_later = from_ns[one] > from_ns[other]
    return np.where(is_later, one, other), np.where(is_later, other, one)


def _evidence(ticks: Ticks, keys: Ints, usual_gap_ns: Floats, later: Ints, earlier: Ints) -> Floats:
    """The mean log-likelihood ratio of the later stream's ticks. Ticks in a row are far from independent, so it
    is scaled by the root of their number."""
    first, request = ticks.firsts[later], ticks.request[ticks.firsts]
    until = stream_keys(ticks, request[later], ticks.at_ns[ticks.lasts[earlier]])
    shared = np.maximum(np.searchsorted(keys, until, "right") - first, 1)
    own = first[:, None] + (np.linspace(0, 1, _COMPARED_TICKS) * (shared - 1)[:, None]).round().astype(np.int64)
    at_ns = ticks.at_ns[own]
    after = np.searchsorted(keys, stream_keys(ticks, request[earlier, None], at_ns))
    after = np.clip(after, ticks.firsts[earlier, None] + 1, ticks.lasts[earlier, None])
    before_ns, after_ns = np.abs(at_ns - ticks.at_ns[after - 1]), np.abs(ticks.at_ns[after] - at_ns)
    gap_ns, usual_ns = np.maximum(before_ns + after_ns, 1), usual_gap_ns[earlier, None]
    share = np.minimum(before_ns, after_ns) / gap_ns
    odds = 0.5 / (share + _CLOSEST_SHARE) / np.log(1 + 0.5 / _CLOSEST_SHARE)
    says = gap_ns < _ABSENT_GAPS * usual_ns
    return np.asarray((np.log(odds) * says).mean(axis=1) * np.sqrt(shared))


def _grouped(links: _Links, streams: int) -> Ints:
    """Join each group to the one that it has most evidence for, summed over all their links, until none is left."""
    group: Ints = np.arange(streams)
    for level in _EVIDENCE_LEVELS:
        while (links.evidence >= level).any():
            joined = _join_best(links, level, streams)
            group = joined[group]
            one, other = joined[links.one], joined[links.other]
            apart = one != other
            pairs, pair = np.unique(_pair_keys(one[apart], other[apart], streams), return_inverse=True)
            links = _Links(pairs // streams, pairs % streams, totals(pair, links.evidence[apart], len(pairs)))
    return np.unique(group, return_inverse=True)[1]


def _pair_keys(one: Ints, other: Ints, streams: int) -> Ints:
    return np.asarray(np.minimum(one, other) * streams + np.maximum(one, other))


def _join_best(links: _Links, level: float, groups: int) -> Ints:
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


def _describe(ticks: Ticks, group: Ints, usual_gap_ns: Floats) -> _Groups:
    order = np.argsort(group, kind="stable")
    starts = np.searchsorted(group[order], np.arange(group.max() + 1))
    from_ns, to_ns = ticks.at_ns[ticks.firsts][order], ticks.at_ns[ticks.lasts][order]
    gaps = ticks.lasts - ticks.firsts
    step_ns = ratio(totals(group, usual_gap_ns * gaps, len(starts)), totals(group, gaps, len(starts)))
    return _Groups(
        np.minimum.reduceat(from_ns, starts),
        np.maximum.reduceat(to_ns, starts),
        step_ns,
        np.maximum.reduceat(from_ns, starts),
    )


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


def _replicas_of(groups: _Groups, count: int) -> Ints:
    """Give each solid group an idle replica, or else -1.

    Ticks cannot tell idle replicas apart, unless by their pace. Then it is the one that has gone longest without a new
    request, which is right for a router that takes turns.
    """
    replica = np.full(len(groups.from_ns), -1)
    busy_until, last_start, step_ns = [-np.inf] * count, [-np.inf] * count, [0.0] * count
    solid = np.flatnonzero(groups.is_solid)
    for group in solid[np.argsort(groups.from_ns[solid])].tolist():
        own_ns = groups.step_ns[group]
        # A group's last few ticks can overlap the next one's first without proving that they go together.
        begins_ns = groups.from_ns[group] + _SOLID_TICKS / 2 * own_ns
        choices = [
            (
                busy_until[at] > groups.from_ns[group],
                step_ns[at] > 0 and not 1 / _OTHER_PACE < own_ns / step_ns[at] < _OTHER_PACE,
                last_start[at],
                at,
            )
            for at in range(count)
            if busy_until[at] < begins_ns
        ]
        if choices:
            replica[group] = chosen = min(choices)[-1]
            busy_until[chosen], last_start[chosen] = groups.to_ns[group], groups.last_start_ns[group]
            step_ns[chosen] = own_ns
    return replica


def _with_strays(replica: Ints, links: _Links, ticks: Ticks) -> Ints:
    """A stream that is in no solid group goes to the replica that it has most evidence for, or that ticked nearest."""
    strays = np.flatnonzero(replica < 0)
    if not len(strays):
        return replica
    placed = np.flatnonzero(replica >= 0)
    stream, tick = expand(ticks.firsts[placed], (ticks.lasts - ticks.firsts + 1)[placed])
    by_time = np.argsort(ticks.at_ns[tick])
    at_ns = ticks.at_ns[tick][by_time]
    nearest = np.searchsorted((at_ns[1:] + at_ns[:-1]) // 2, ticks.at_ns[ticks.firsts[strays]])
    votes = np.zeros((len(strays), replica.max() + 1))
    votes[np.arange(len(strays)), replica[placed[stream[by_time[nearest]]]]] = 0.01
    for own, other in ((links.one, links.other), (links.other, links.one)):
        tells = (replica[own] < 0) & (replica[other] >= 0)
        np.add.at(votes, (np.searchsorted(strays, own[tells]), replica[other[tells]]), links.evidence[tells])
    replica = replica.copy()
    replica[strays] = votes.argmax(axis=1)
    return replica
