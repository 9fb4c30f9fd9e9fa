"""The load verdict and compare on real vLLM, for four kinds of server and trace.

    python -m benchmarks.verdicts_rig FOLDER

Each kind gets five runs: two at 0.8 of capacity, two at 1.2, and one at 0.8 in which the server writes a fifth more.
Capacity is the throughput with the batch always full. It takes about eight minutes.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl

import tracekit
from testbed import fleet
from testbed.engines import engine

BATCH, REQUESTS, OUTPUT_TOKENS, TURNS = 6, 330, 20, 3
BUSY_SHARE = 0.75  # of the requests, for one of two models


def trace(kind, rate, seed):
    rng = np.random.default_rng(seed)
    shape = [fleet.bursts(rng, 8, 3, 0.2)] if kind == "bursts" else []
    arrivals_s = fleet.arrivals(rng, rate, REQUESTS, *shape)
    if kind == "sessions":
        starts_s = fleet.arrivals(rng, rate / TURNS, REQUESTS // TURNS)
        arrivals_s = np.repeat(starts_s, TURNS) + np.arange(REQUESTS) % TURNS * 0.9
    columns = {"id": range(REQUESTS), "arrival_ns": arrivals_s * 1e9, "input_tokens": rng.integers(60, 200, REQUESTS)}
    rows = pl.DataFrame(columns).cast(pl.Int64).with_columns(output_tokens=OUTPUT_TOKENS)
    if kind == "two models":
        return rows.with_columns(model=pl.Series(np.where(rng.random(REQUESTS) < BUSY_SHARE, "busy", "quiet")))
    if kind == "sessions":
        follows = pl.col("id") % TURNS > 0
        parents = pl.when(follows).then(pl.concat_list(pl.col("id") - 1))
        return rows.with_columns(parents=parents, think_ns=pl.when(follows).then(300_000_000))
    return rows


def judge(folder, kind, urls, capacity):
    def replay(name, load, seed, **options):
        return tracekit.replay(
            trace(kind, load * capacity, seed), url=urls, output=folder / f"{kind} {name}", **options
        )

    calm, again = replay("a", 0.8, 1), replay("b", 0.8, 1)
    slower = replay("slower", 0.8, 1, extra_body={"max_tokens": round(1.2 * OUTPUT_TOKENS)})
    overloads = [replay(f"overload {seed}", 1.2, seed) for seed in (2, 3)]
    loads = [run.figures["verdict"]["load"] for run in (calm, again, *overloads)]
    same, changed = (each["verdict"] for each in tracekit.compare(calm, again, slower).figures["comparisons"])
    print(f"{kind}: at 0.8 {loads[:2]}, at 1.2 {loads[2:]}; A against A: {same}; slower: {changed}", flush=True)


def main(folder):
    flags = ("--max-num-seqs", BATCH)
    with engine("vllm", *flags) as one, engine("vllm", *flags) as other:
        full = tracekit.replay(trace("", 1, 0).head(120), url=one, concurrency=2 * BATCH, output=folder / "capacity")
        capacity = full.figures["throughput"]["requests_per_s"]
        print(f"One engine finishes {capacity:.1f} requests/s.", flush=True)
        with ThreadPoolExecutor() as threads:
            list(threads.map(judge, [folder] * 2, ["bursts", "sessions"], [one, other], [capacity] * 2))
        judge(folder, "two replicas", [one, other], 2 * capacity)
        judge(folder, "two models", [f"busy={one}", f"quiet={other}"], capacity / BUSY_SHARE)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
