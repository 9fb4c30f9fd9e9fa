"""How often compare and sweep are right, on servers in virtual time.

From the checkout: python -m benchmarks.decisions bursty|others|noise|sweep [SEEDS]
"""

import sys

import numpy as np

from testbed.decisions import LIMITS, SERVERS, compared, search, verdicts
from testbed.loads import UNSEEN

CHANGES = ["better", "worse", "mixed"]
BURSTY = ["20 bursts", "6 bursts, 2 replicas"]


def same_and_slower(kind, seed):
    replay = kind(np.random.default_rng(seed), 0.7)
    return [each["verdict"] for each in compared(replay(), replay(), replay(1.2))]


def on_kinds(names, seeds):
    for name in names:
        same, slower = zip(*(same_and_slower(UNSEEN[name], seed) for seed in range(seeds)), strict=True)
        yield (
            f"{name}: A against A called a change {np.isin(same, CHANGES).mean():.1%}, "
            f"20% slower found {slower.count('worse') / seeds:.1%}"
        )


def on_noise(seeds):
    for server in SERVERS:
        same, slower, shedding = zip(*(verdicts(server, seed) for seed in range(seeds)), strict=True)
        yield (
            f"{server}: A against A called a change {np.isin(same, CHANGES).mean():.1%}, "
            f"20% slower found {slower.count('worse') / seeds:.1%}, "
            f"failing a tenth called better {shedding.count('better') / seeds:.1%}"
        )


def on_sweeps(seeds):
    for slo in LIMITS:
        ratios, to_theory, steps = np.array([search(slo, seed) for seed in range(seeds)]).T
        yield (
            f"{slo}: within 10% of the true limit {(abs(ratios - 1) <= 0.1).mean():.1%}, "
            f"from {ratios.min():.2f} to {ratios.max():.2f} of it (median {np.median(ratios):.2f}), "
            f"in at most {steps.max():.0f} steps; within 10% of theory {(abs(to_theory - 1) <= 0.1).mean():.1%}"
        )


PARTS = {
    "bursty": lambda seeds: on_kinds(BURSTY, seeds),
    "others": lambda seeds: on_kinds([name for name in UNSEEN if name not in BURSTY], seeds),
    "noise": on_noise,
    "sweep": on_sweeps,
}

if __name__ == "__main__":
    for line in PARTS[sys.argv[1]](int(sys.argv[2]) if sys.argv[2:] else 200):
        print(line, flush=True)
