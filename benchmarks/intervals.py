"""How often the report's intervals hold the figure of a far longer run, on queues of known capacity.

Usage: python -m benchmarks.intervals [SEEDS]
"""

import sys

import numpy as np

from testbed import queues
from tracekit.analysis import metrics
from tracekit.analysis.intervals import intervals_hold, sample_of

# Each takes arrival times and can finish 10 requests a second.
SERVERS = {
    "one slot": lambda rng, due: queues.slots(due, rng.exponential(0.1, len(due))),
    "eight slots": lambda rng, due: queues.slots(due, rng.lognormal(np.log(0.8) - 0.5, 1, len(due)), 8),
    "batching": lambda rng, due: queues.batching(due, rng.integers(20, 181, len(due))),
}


def run(server, seed, load, count):
    rng = np.random.default_rng(seed)
    return server(rng, queues.poisson(rng, 10 * load, count))


def main(seeds):
    for load in (0.5, 0.7, 0.9):
        for name, server in SERVERS.items():
            truth = sample_of(run(server, 10**6, load, 1_000_000), metrics.e2e_ms()).summary()
            misses, said_to_hold = [], []
            for seed in range(seeds):
                rows = run(server, seed, load, 2000)
                intervals = sample_of(rows, metrics.e2e_ms()).summary()["intervals"]
                misses.append([not low <= truth[statistic] <= high for statistic, (low, high) in intervals.items()])
                said_to_hold.append([intervals_hold(rows)])
            missed, unwarned = (np.mean(runs, axis=0).max() for runs in (misses, np.logical_and(misses, said_to_hold)))
            print(
                f"{load:.0%} of capacity, {name}: the worst statistic's interval misses in {missed:.1%} of runs, and "
                f"without a warning in {unwarned:.1%}. {1 - np.mean(said_to_hold):.0%} of runs have the warning."
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 200)
