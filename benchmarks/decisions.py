"""How often compare and sweep are right, on queues in virtual time.

From the checkout: python -m benchmarks.decisions [SEEDS]
"""

import sys

import numpy as np

from testbed.decisions import LIMITS, SERVERS, compared, search, verdicts
from testbed.loads import UNSEEN

CHANGES = ["better", "worse", "mixed"]


def same_and_slower(kind, seed):
    replay = kind(np.random.default_rng(seed), 0.7)
    return [each["verdict"] for each in compared(replay(), replay(), replay(1.2))]


def main(seeds):
    for name, kind in UNSEEN.items():
        same, slower = zip(*(same_and_slower(kind, seed) for seed in range(seeds)), strict=True)
        print(
            f"compare, {name}: A against A called a change {np.isin(same, CHANGES).mean():.1%}, "
            f"20% slower found {slower.count('worse') / seeds:.1%}",
            flush=True,
        )
    for server in SERVERS:
        same, slower, shedding = zip(*(verdicts(server, seed) for seed in range(seeds)), strict=True)
        print(
            f"compare, {server}: "
            f"A against A called a change {np.isin(same, CHANGES).mean():.1%}, "
            f"20% slower found {slower.count('worse') / seeds:.1%}, "
            f"failing a tenth called better {shedding.count('better') / seeds:.1%}",
            flush=True,
        )
    for slo in LIMITS:
        ratios, to_theory, steps = np.array([search(slo, seed) for seed in range(seeds)]).T
        print(
            f"sweep, {slo}: within 10% of the true limit {(abs(ratios - 1) <= 0.1).mean():.1%}, "
            f"from {ratios.min():.2f} to {ratios.max():.2f} of it (median {np.median(ratios):.2f}), "
            f"in at most {steps.max():.0f} steps; within 10% of theory {(abs(to_theory - 1) <= 0.1).mean():.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 200)
