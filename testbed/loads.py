"""Kinds of server and trace whose capacity is known. Each takes a generator and a load, as a share of that capacity.

Each gives a function that replays the trace, with fresh noise, on a server that is `slowdown` times slower.
"""

import numpy as np

from testbed import fleet, queues
from testbed.fleet import Replica, Traffic

REQUESTS = 2000


def _replayer(rng, traffic, replicas, **options):
    return lambda slowdown=1.0: fleet.serve(traffic, [each.slower(slowdown) for each in replicas], rng, **options)


def _sizes(rng, prompt=1000, reply=100, spread=0.6):
    return fleet.lengths(rng, prompt, spread, REQUESTS), fleet.lengths(rng, reply, spread, REQUESTS)


def _slots(count, spread, **columns):
    def kind(rng, load):
        due, work = fleet.arrivals(rng, 10 * load, REQUESTS), fleet.lengths(rng, 1000, spread, REQUESTS)
        work = work / work.mean() * count / 10
        return lambda slowdown=1.0: queues.slots(
            due, work * rng.lognormal(0, 0.1, REQUESTS) * slowdown, count, **columns
        )

    return kind


def _engines(replicas, shape=None, sizes=(), **options):
    """The load is that of the slowest replica, as the router gives each an equal share."""

    def kind(rng, load):
        prompts, replies = _sizes(rng, *sizes)
        rate = load * len(replicas) * min(replica.capacity(prompts, replies) for replica in replicas)
        times = fleet.arrivals(rng, rate, REQUESTS, *([shape(rng)] if shape else []))
        return _replayer(rng, Traffic(times, prompts, replies), replicas, **options)

    return kind


def _two_models(small, large, share, sizes=()):
    """The load is that of the large model, which gets a `share` of the requests."""

    def kind(rng, load):
        prompts, replies = _sizes(rng, *sizes)
        is_large = rng.permutation(REQUESTS) < share * REQUESTS
        times = fleet.arrivals(rng, load * large.capacity(prompts[is_large], replies[is_large]) / share, REQUESTS)
        traffic = Traffic(times, prompts, replies, np.where(is_large, large.model, small.model))
        return _replayer(rng, traffic, [small, large])

    return kind


def _sessions(replicas, turns, think_s, sizes=(), **options):
    def kind(rng, load):
        prompts, replies = _sizes(rng, *sizes)
        rate = load * sum(replica.capacity(prompts, replies) for replica in replicas)
        return _replayer(rng, fleet.conversations(rng, rate, prompts, replies, turns, think_s), replicas, **options)

    return kind


_L4, _H100 = Replica(24, 0.03, 0.0012, 6000), Replica(96, 0.007, 0.00012, 45_000)
_A10 = Replica(32, 0.022, 0.0007, 9000)

# The verdicts' thresholds were chosen on these.
TUNED = {
    "1 slot": _slots(1, 0.8),
    "64 slots": _slots(64, 0.8),
    "4 slots, not streamed": _slots(4, 0.8, first_token_ns=None),
    "engine": _engines([Replica()]),
    "engine with no batch limit": _engines([Replica(batch=10**6)]),
    "4 replicas, one slower": _engines([Replica(16).slower(1.6), *[Replica(16)] * 3]),
    "4 replicas at random": _engines([Replica(8)] * 4, router="random"),
    "two models": _two_models(Replica(), Replica(16, model="large").slower(3), 0.25),
    "10 bursts": _engines([Replica()], lambda rng: fleet.bursts(rng, 10, 3, 0.2)),
    "30 sharp bursts": _engines([Replica(16)], lambda rng: fleet.bursts(rng, 30, 8, 0.1)),
    "sessions": _sessions([Replica()], 4, 3),
    "long sessions": _sessions([Replica(16)], 8, 5),
    "8 replicas, one slower": _engines([*[Replica(12)] * 7, Replica(12).slower(2)], sizes=(600, 60, 0.7)),
    "6 replicas, one slower": _engines(
        [Replica(10, 0.025).slower(1.8), *[Replica(10, 0.025)] * 5], sizes=(1500, 70, 0.7)
    ),
    "two models, one rare": _two_models(_H100, Replica(8, 0.04, 0.002, 4000, "large"), 0.1, (1500, 150, 0.8)),
    "16 bursts": _engines([_H100], lambda rng: fleet.bursts(rng, 16, 5, 0.15), (3000, 120, 0.9)),
    "agent sessions": _sessions([Replica(24, 0.012, 0.0008, 15_000)], 6, 0.5, (4000, 60, 0.8)),
}


def _tide(_rng):
    return lambda share: 1 + 0.5 * np.sin(share * 2 * np.pi * 7)


# These were written once the thresholds were fixed, and only measure them.
UNSEEN = {
    "3 replicas, least loaded": _engines([_L4] * 3, sizes=(2500, 80, 0.9), router="least-loaded"),
    "5 replicas, one slower": _engines(
        [*[Replica(14, 0.02)] * 4, Replica(14, 0.02).slower(1.5)], sizes=(1100, 90, 0.7)
    ),
    "two models, one in eight": _two_models(_H100, Replica(12, 0.03, 0.0015, 5000, "large"), 0.125, (900, 110, 0.7)),
    "two models, even": _two_models(Replica(48), Replica(48, model="large").slower(1.7), 0.5, (400, 200, 1.0)),
    "20 bursts": _engines([_A10], lambda rng: fleet.bursts(rng, 20, 4, 0.2), (1800, 100, 0.8)),
    "6 bursts, 2 replicas": _engines([_L4] * 2, lambda rng: fleet.bursts(rng, 6, 2.5, 0.25), (800, 50, 0.5)),
    "tides": _engines([Replica(20, 0.02, 0.001)], _tide, (1200, 90, 0.8)),
    "chat sessions, 2 replicas": _sessions([_L4] * 2, 3, 8, (900, 70, 0.7), router="least-loaded"),
    "tool sessions": _sessions([_A10], 5, 1.5, (2500, 80, 0.7)),
}
