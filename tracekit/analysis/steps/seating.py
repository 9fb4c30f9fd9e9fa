"""Gives each group of streams a replica, such that no two groups have one replica at the same time.

Ticks cannot tell idle replicas apart. A group is taken to be on the one that had its first request's prefix in the
cache, else on one with the same pace, else on the one whose turn it was. That is right for round robin, and nearly
always for vLLM's data parallelism, which takes turns among its least loaded ranks.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from tracekit.analysis.steps.arrays import Flags, Floats, Ints
from tracekit.analysis.steps.links import NO_EVIDENCE

SOLID_TICKS = 16  # a group that is shorter proves no replica of its own
_OTHER_PACE = 1.25  # groups whose steps differ by more than this are not taken for one replica, if there is a choice


@dataclass(frozen=True)
class Groups:
    """Each is one replica from one idle moment to the next."""

    of_stream: Ints
    first_stream: Ints
    from_ns: Ints
    to_ns: Ints
    step_ns: Floats
    evidence: dict[tuple[int, int], float]  # between two groups, the lower number first

    @property
    def is_solid(self) -> Flags:
        return np.asarray((self.step_ns > 0) & (self.to_ns - self.from_ns >= SOLID_TICKS * self.step_ns))


@dataclass(frozen=True)
class Hints:
    """What points to a stream's replica where its ticks cannot."""

    turn: Ints  # its place in the order in which its address got requests
    cached_from: Ints  # the stream whose prompt it found in the cache, or -1


@dataclass(frozen=True)
class Seating:
    replica: Ints  # by group; -1 for one that is not solid
    forced: list[float]  # the evidence for each pair of groups that had to share a replica, for want of another


def seat(groups: Groups, count: int, hints: Hints) -> Seating:
    turns = np.zeros((len(groups.from_ns), count))
    np.add.at(turns, (groups.of_stream, hints.turn % count), 1)
    earlier = hints.cached_from[groups.first_stream]
    cached_from = np.where(earlier < 0, -1, groups.of_stream[earlier]).tolist()
    from_ns, to_ns, step_ns = groups.from_ns.tolist(), groups.to_ns.tolist(), groups.step_ns.tolist()
    replica = np.full(len(from_ns), -1)
    holders: dict[int, int] = {}  # each replica's latest group
    forced = []
    spells: list[list[int]] = []  # the groups between two moments at which every replica was idle
    hinted = set()

    solid = np.flatnonzero(groups.is_solid)
    for group in solid[np.argsort(groups.from_ns[solid])].tolist():
        # A group's last few ticks can overlap the next one's first without proving that they go together.
        begins_ns = from_ns[group] + SOLID_TICKS / 2 * step_ns[group]
        idle = [at for at in range(count) if at not in holders or to_ns[holders[at]] < begins_ns]
        if len(idle) == count:
            spells.append([])
        spells[-1].append(group)
        if not idle:
            evidence, pair = _likeliest_pair(groups, [*holders.values(), group])
            forced.append(evidence)
            older, newer = sorted(pair, key=from_ns.__getitem__)
            freed, shared = int(replica[newer]), int(replica[older])
            replica[newer], holders[shared] = shared, max(pair, key=to_ns.__getitem__)
            if newer != group:
                replica[group], holders[freed] = freed, group
            continue

        had_prefix = replica[cached_from[group]] if cached_from[group] >= 0 else -1
        paces = {at: step_ns[group] / step_ns[holders[at]] for at in idle if at in holders}
        other_pace = {at for at, pace in paces.items() if not 1 / _OTHER_PACE < pace < _OTHER_PACE}
        if had_prefix >= 0 or other_pace:
            hinted.add(len(spells) - 1)
        chosen = min((at != had_prefix, at in other_pace, -turns[group, at], at) for at in idle)[-1]
        replica[group], holders[chosen] = chosen, group

    for number, spell in enumerate(spells):
        if number not in hinted:
            # The first group chose for the whole spell, so let all its requests vote on whose turn it was.
            shifted = (replica[spell] + np.arange(count)[:, None]) % count
            replica[spell] = shifted[turns[spell, shifted].sum(axis=1).argmax()]
    return Seating(replica, forced)


def _likeliest_pair(groups: Groups, living: list[int]) -> tuple[float, tuple[int, int]]:
    return max((groups.evidence.get(pair, NO_EVIDENCE), pair) for pair in combinations(sorted(living), 2))
