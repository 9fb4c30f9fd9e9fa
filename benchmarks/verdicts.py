"""How often the load verdict is right, on servers of known capacity.

Usage: python -m benchmarks.verdicts [SEEDS]
"""

import sys
from collections import Counter

import numpy as np
import polars as pl

from testbed import harms, loads, queues
from tracekit.analysis.verdict.load import judge_load

# Each takes arrival times and can finish 10 requests a second.
SERVERS = {
    "M/M/1": lambda rng, due: queues.slots(due, rng.exponential(0.1, len(due))),
    "M/D/1": lambda rng, due: queues.slots(due, 0.1),
    "M/M/8": lambda rng, due: queues.slots(due, rng.exponential(0.8, len(due)), 8),
    "M/lognormal/4": lambda rng, due: queues.slots(due, rng.lognormal(np.log(0.4) - 0.5, 1, len(due)), 4),
    "M/M/64": lambda rng, due: queues.slots(due, rng.exponential(6.4, len(due)), 64),
    "batching": lambda rng, due: queues.batching(due, rng.integers(20, 181, len(due))),
}


def ramp_onset(server, seed):
    """The load rises evenly from 0 to twice the capacity over 200 s, so overload begins at 100 s."""
    rng = np.random.default_rng(seed)
    return judge_load(server(rng, np.sqrt(queues.poisson(rng, 1) * 20))).began_s


def verdicts(kind, load, seeds):
    found = Counter(judge_load(kind(np.random.default_rng(seed), load)()).verdict for seed in range(seeds))
    return ", ".join(f"{verdict} {count / seeds:.1%}" for verdict, count in found.most_common())


def flattered(kind, seed):
    """Near capacity, where a verdict is easiest to tip: for each harm, whether it made a run steady."""
    rng = np.random.default_rng(seed)
    rows = kind(rng, rng.uniform(0.95, 1.15))()
    if judge_load(rows).verdict == "steady":
        return []
    return [judge_load(harm(rows, harms.victims(rng, rows))).verdict == "steady" for harm in harms.LOSSES.values()]


def main(seeds):
    for name, kind in loads.UNSEEN.items():
        print(f"{name}: at 0.8 {verdicts(kind, 0.8, seeds)}; at 1.2 {verdicts(kind, 1.2, seeds)}", flush=True)
    tipped = [each for kind in loads.UNSEEN.values() for seed in range(seeds // 2) for each in flattered(kind, seed)]
    print(f"Harmed runs that became steady: {sum(tipped)} of {len(tipped)}", flush=True)
    for name, server in SERVERS.items():
        onsets = pl.Series([ramp_onset(server, seed) for seed in range(seeds)], dtype=pl.Float64)
        low, middle, high = (onsets.quantile(share) for share in (0.05, 0.5, 0.95))
        print(f"{name}, onset at 100 s: found {onsets.count()}, median {middle:.0f} s, 90% in {low:.0f}-{high:.0f} s")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 200)
