"""How many requests are given to the right replica: on vLLM with --data-parallel-size 2, and on eight simulators.

    python -m benchmarks.explain_replicas FOLDER [--seeds 1 2]

Runs that FOLDER already has are only scored again. It takes about four minutes.
"""

import argparse
import re
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

import tracekit
from testbed.engines import engine
from testbed.plants import traffic
from testbed.ticking import share_on_right_replica
from tracekit.analysis.steps.find import with_replicas
from tracekit.jobs.serve import simulated_server

VLLM_RATES = (0.7, 2, 4)  # at the first, both ranks are often idle
SIMULATED_RATES = (8, 24, 48)


def replay(folder, url, rate, seconds, seed):
    trace = traffic(np.random.default_rng([seed, int(10 * rate)]), rate, 600, 80, seconds)
    tracekit.replay(trace, url=url, output=folder)


def found_replicas(run):
    """From the ticks alone."""
    requests = run.requests.with_columns(url=pl.lit("http://router"))
    return with_replicas(replace(run, requests=requests), requests.collect()).sort("id")["replica"]


def show(name, found, true):
    share = share_on_right_replica(found, true)
    print(f"{name:20} {len(true):5} requests, {found.n_unique()} replicas found, {share:.1%} on the right one")


def data_parallel(folder, seeds, port):
    runs = {folder / f"vllm-{rate}-{seed}": (rate, seed) for seed in seeds for rate in VLLM_RATES}
    if missing := [run for run in runs if not run.exists()]:
        with engine("vllm", "--data-parallel-size", 2, "--step-log", f"{missing[0]}.csv", port=port) as url:
            for run in missing:
                replay(run, url, runs[run][0], int(min(30, 50 / runs[run][0])), runs[run][1])
    for path in runs:
        run = tracekit.load_run(path)
        pattern = run.info.options["request_id_prefix"] + r"-(\d+)-"
        rank_of = {
            int(id_): log.suffix for log in folder.glob("*.csv*") for id_ in re.findall(pattern, log.read_text())
        }
        show(path.name, found_replicas(run), [rank_of[request] for request in sorted(rank_of)])


def simulated(folder, seeds):
    runs = {folder / f"simulated-{rate}-{seed}": (rate, seed) for seed in seeds for rate in SIMULATED_RATES}
    if missing := [run for run in runs if not run.exists()]:
        with ExitStack() as stack:
            urls = [stack.enter_context(simulated_server(decode_speed=60)) for _ in range(8)]
            for run in missing:
                replay(run, urls, runs[run][0], 10, runs[run][1])
    for path in runs:
        run = tracekit.load_run(path)
        show(path.name, found_replicas(run), run.requests.sort("id").collect()["url"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--port", type=int)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    data_parallel(options.folder, options.seeds, options.port)
    simulated(options.folder, options.seeds)


if __name__ == "__main__":
    main()
