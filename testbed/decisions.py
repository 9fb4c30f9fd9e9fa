"""What compare and sweep decide about queues whose truth is known."""

import math
from pathlib import Path

import numpy as np
import polars as pl
from scipy.optimize import brentq

from testbed import queues
from tracekit.analysis.compare.comparison import compare_sides
from tracekit.analysis.compare.sides import Observed, Side, pair
from tracekit.analysis.intervals import sample_of
from tracekit.analysis.report.summary import summarize
from tracekit.analysis.slo import parse_slos
from tracekit.analysis.sweep.search import Levels, bracket, next_level
from tracekit.analysis.sweep.steps import judge_step
from tracekit.run.read import Run
from tracekit.run.schema import RunInfo, TargetInfo, TraceInfo

REQUESTS = 2000
# Slots, the share of time that they are busy, the spread of one request's time from run to run, the spread of a whole
# run's speed, and runs a side.
SERVERS = {
    "8 slots, 70% busy": (8, 0.7, 0.2, 0.0, 1),
    "8 slots, 70% busy, 2% between runs": (8, 0.7, 0.2, 0.02, 1),
    "1 slot, 70% busy": (1, 0.7, 0.2, 0.0, 1),
    "4 slots, 70% busy, very noisy requests": (4, 0.7, 0.8, 0.0, 1),
    "3 runs a side, 3% between runs": (8, 0.7, 0.2, 0.03, 3),
}
# An SLO on a queue with one slot, and the highest share of time busy that meets it. A request takes 1 s on average.
# In an M/M/1 queue E2E is exponential, with a mean of 1 / (1 - busy).
LIMITS = {"e2e_p90<12s": 1 - math.log(10) / 12, "e2e_p99<25s": 1 - math.log(100) / 25, "error_rate<1%": 1.0}


def verdicts(server, seed):
    """What compare says of the same server, of one 20% slower, and of one that fails its slowest tenth."""
    slots, busy, request_noise, run_noise, repeats = SERVERS[server]
    rng = np.random.default_rng(seed)
    due, size = queues.poisson(rng, busy * slots, REQUESTS), rng.lognormal(-0.125, 0.5, REQUESTS)

    def run(slowdown, sheds):
        work = size * rng.lognormal(-(request_noise**2) / 2, request_noise, REQUESTS) * rng.normal(slowdown, run_noise)
        rows = queues.slots(due, work, slots)
        if sheds:  # and is spared their work, so the rest really are faster
            took = (rows["end_ns"] - rows["due_ns"]).to_numpy()
            failed = took > np.quantile(took, 0.9)
            rows = queues.slots(due, work * ~failed, slots, status=np.where(failed, "failed", "ok"))
        return rows

    kinds = [(1, False), (1, False), (1.2, False), (1, True)]
    return [each["verdict"] for each in compared(*([run(*kind) for _ in range(repeats)] for kind in kinds))]


def compared(*sides):
    """Each side against the first. A side is one run's requests, or a list of them."""
    runs = [side if isinstance(side, list) else [side] for side in sides]
    opened = [Side("side", [Observed("run", rows) for rows in own]) for own in runs]
    return compare_sides(opened, pair(opened))["comparisons"]


def search(slo, seed):
    """The level found, over the limit for these requests and over theory's for endless traffic; and the steps."""
    rng = np.random.default_rng(seed)
    in_theory = math.exp(rng.uniform(math.log(0.1), math.log(100)))
    # As in a replay, every step has the same requests.
    due, work = queues.poisson(rng, LIMITS[slo] / in_theory, REQUESTS), rng.exponential(1, REQUESTS)
    trace = TraceInfo(name="trace", digest="", requests=REQUESTS, duration_ns=0)
    info = RunInfo(options={"speed": 1.0}, target=TargetInfo(urls=[]), trace=trace, ended="complete")
    chunks, server = (pl.LazyFrame(schema=queues.SCHEMAS[table]) for table in ("chunks", "server"))
    steps = []
    while level := next_level(steps, Levels(1, 0.001, 1000)):
        rows = queues.slots(due / level, work)
        run, no_gaps = Run(Path("run"), info, rows.lazy(), chunks, server), sample_of(rows.clear(), pl.col("id"))
        steps.append(judge_step(level, summarize(run, rows, no_gaps, slos=parse_slos(slo), by=None, gpus=None), rows))
    found = bracket(steps)[0].level
    return found / exact_limit(slo, due, work), found / in_theory, len(steps)


def exact_limit(slo, due, work):
    (bound,) = parse_slos(slo)
    if bound.is_share:
        return due[-1] / work.sum()

    def excess_s(level):
        ends = work.cumsum() + np.maximum.accumulate(due / level - work.cumsum() + work)
        return np.percentile(ends - due / level, float(bound.statistic[1:])) - bound.limit / 1000

    return brentq(excess_s, 1e-3, 1e4)
